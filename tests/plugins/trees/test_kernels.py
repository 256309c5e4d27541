"""The tree kernels against naive reference implementations."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

from zoo.plugin import Binned, Input, Layout
from zoo_plugins.gbrt import BoostedTrees
from zoo_plugins.trees.forest import Forest
from zoo_plugins.trees.gradients import PACKED_GRADIENT_NORM, compute_gradient_norm, pack_gradients
from zoo_plugins.trees.grower import TreeGrower
from zoo_plugins.trees.histogram import add_all_features, add_sampled_features, interleave_features, partition_rows
from zoo_plugins.trees.records import LANES, NODE_DTYPE
from zoo_plugins.trees.splitting import sample_features

EXHAUSTIVE_SEARCH = {"cuts": 255, "column_sample": 1, "thinning": 0}
hypothesis_settings = settings(max_examples=40, deadline=None, derandomize=True)
SEEDS = st.integers(0, 2**32 - 1)


def generate_scored_rows(rng, row_count):
    logits = rng.normal(-2, 1.5, row_count).astype(np.float32)
    label = (rng.random(row_count) < expit(logits)).astype(np.float32)
    label[:2] = 0, 1
    return logits, label, rng.uniform(0.2, 3, row_count).astype(np.float32)


def compute_derivatives(logits, label, weight):
    p = expit(logits.astype(float))
    return weight * (label - p), weight * p * (1 - p)


def pack_and_unpack(arrays, scale, sample_rate=1.0, min_magnitude=0.0):
    packed = np.empty(len(arrays[0]), np.int64)
    order = np.empty(len(arrays[0]), np.uint16)
    count, total = pack_gradients(*arrays, scale, sample_rate, min_magnitude, 7, packed, order)
    assert total == packed.sum()
    assert np.array_equal(order[:count], np.flatnonzero(packed))
    return packed >> 32, packed & 0xFFFFFFFF


def is_routed_right(column, shift, cut):
    return np.where(column == 0, shift == 1, column.astype(int) - shift > cut)


def test_pack_gradients_matches_the_formula():
    arrays = generate_scored_rows(np.random.default_rng(0), 5000)
    g, h = compute_derivatives(*arrays)
    assert compute_gradient_norm(*arrays) == pytest.approx(np.abs(g).sum(), rel=1e-4)
    scale = PACKED_GRADIENT_NORM / np.abs(g).sum()
    np.testing.assert_allclose(pack_and_unpack(arrays, scale), np.array([g, h]) * scale, rtol=1e-3, atol=1.01)


@pytest.mark.parametrize(("scale", "sample_rate", "min_magnitude"), [(3.0, 1.0, 0.0), (1e4, 0.5, 0.0), (1e4, 1.0, 5e3)])
def test_pack_gradients_is_unbiased_under_rounding_sampling_and_thinning(scale, sample_rate, min_magnitude):
    arrays = generate_scored_rows(np.random.default_rng(1), 60_000)
    g, h = compute_derivatives(*arrays)
    packed_g, packed_h = pack_and_unpack(arrays, scale, sample_rate, min_magnitude)
    for side in (g > 0, g < 0):
        assert packed_g[side].sum() == pytest.approx(g[side].sum() * scale * sample_rate, rel=0.03)
        assert packed_h[side].sum() == pytest.approx(h[side].sum() * scale * sample_rate, rel=0.03)
    assert np.mean(packed_g != 0) < 0.6


@hypothesis_settings
@given(SEEDS, st.integers(1, 300), st.integers(0, 1), st.integers(0, 254))
def test_partition_rows_is_stable(seed, row_count, shift, cut):
    rng = np.random.default_rng(seed)
    bins = (rng.integers(0, 256, (3, row_count)) * (rng.random((3, row_count)) < 0.8)).astype(np.uint8)
    sampled_rows = np.flatnonzero(rng.random(row_count) < 0.7).astype(np.uint16)
    tree = np.zeros(3, NODE_DTYPE)
    order = sampled_rows.copy()
    spans = np.array([[0, len(sampled_rows)]] * 3, np.int32)
    tree[["feature", "shift", "cut", "child"]][0] = 2, shift, cut, 1
    partition_rows(bins, tree, np.array([0]), order, spans, np.empty(row_count, np.uint16))
    right = is_routed_right(bins[2, sampled_rows], shift, cut)
    assert [order[slice(*span)].tolist() for span in spans[1:]] == [
        sampled_rows[~right].tolist(),
        sampled_rows[right].tolist(),
    ]


@hypothesis_settings
@given(SEEDS, st.integers(1, 5000), st.integers(1, 90), st.integers(1, 3))
def test_histogram_kernels_match_naive_sums(seed, row_count, feature_count, worker_count):
    rng = np.random.default_rng(seed)
    bins = rng.integers(0, 256, (feature_count, row_count), np.uint8)
    packed = rng.integers(-(2**40), 2**40, row_count)
    order = rng.permutation(row_count).astype(np.uint16)
    middle = rng.integers(row_count + 1)
    spans = np.array([[0, row_count], [0, middle], [middle, row_count]], np.int32)
    nodes = np.array([2, 1])
    used_features = np.flatnonzero(np.append(rng.random(feature_count - 1) < 0.8, True)).astype(np.int32)
    groups = interleave_features(used_features, Binned(bins))
    group_count = -(-len(used_features) // LANES)
    node_features = np.full((3, group_count * LANES), -1, np.int32)
    node_features[:, : len(used_features)] = used_features
    expected = np.zeros((2, len(used_features), 256), np.int64)
    for histogram, node in zip(expected, nodes, strict=True):
        node_rows = order[slice(*spans[node])]
        np.add.at(
            histogram, (np.arange(len(used_features))[:, None], bins[used_features][:, node_rows]), packed[node_rows]
        )
    for add_rows, source in ((add_all_features, (groups,)), (add_sampled_features, (bins, node_features))):
        histograms = np.zeros((2, group_count, 256 * LANES), np.int64)
        for worker in range(worker_count):
            add_rows(*source, packed, order, spans, nodes, histograms, worker, worker_count)
        by_feature = histograms.reshape(2, group_count, 256, LANES).transpose(0, 1, 3, 2).reshape(2, -1, 256)
        assert np.array_equal(by_feature[:, : len(used_features)], expected)


@pytest.mark.parametrize("is_compact", [False, True])
def test_sample_features_is_uniform_without_replacement(is_compact):
    candidates = np.arange(0, 40, 2, dtype=np.int32)
    node_features = np.full((4000, 32), -1, np.int32)
    sample_features(candidates, 5, is_compact, 3, node_features, 0, len(node_features))
    assert all(len(set(row[row >= 0])) == (row >= 0).sum() == 5 for row in node_features)
    np.testing.assert_allclose(np.bincount(node_features[node_features >= 0])[candidates], 1000, rtol=0.1)


def compute_best_gain(bins, g, h, prior, l2, min_leaf):
    """Return the best gain over every cut of every feature, with missing values on either side."""
    sides = np.array([is_routed_right(column, shift, cut) for column in bins for shift in (0, 1) for cut in range(12)])
    min_hessian = h.sum() * (min_leaf - 0.5) / len(h)
    is_valid = (sides @ h >= min_hessian) & (~sides @ h >= min_hessian) & (len(h) >= 2 * min_leaf)
    scores = sum((side @ (g - prior * h)) ** 2 / (side @ h + l2) for side in (sides, ~sides))
    return np.max(scores[is_valid] - (g - prior * h).sum() ** 2 / (h.sum() + l2), initial=0)


@hypothesis_settings
@given(SEEDS, st.integers(20, 400), st.integers(1, 20), st.integers(1, 15), st.sampled_from([0, 0.5, 1]))
def test_grower_matches_an_exhaustive_search_at_every_node(seed, row_count, feature_count, min_leaf, inherit):
    rng = np.random.default_rng(seed)
    l2 = 0.7
    sizes = rng.integers(2, 12, feature_count)
    bins = rng.integers(rng.integers(0, 2, (feature_count, 1)), sizes[:, None], (feature_count, row_count)).astype(
        np.uint8
    )
    logits, label, weight = generate_scored_rows(rng, row_count)
    weight /= weight.mean()
    g, h = compute_derivatives(logits, label, weight)
    params = BoostedTrees.Params(leaves=8, depth=3, min_leaf=min_leaf, l2=l2, inherit=inherit, **EXHAUSTIVE_SEARCH)
    layout = Layout(tuple(map(str, range(feature_count))), tuple(sizes))
    grower = TreeGrower(params, layout, Input.from_arrays(Binned(bins), label, weight, rows=150))
    tree = grower.grow_tree([logits[start : start + 150] for start in range(0, row_count, 150)], np.abs(g).sum(), 0)

    def check_node(index, node_rows, parent_value, depth):
        feature, shift, cut, child = tree.nodes[index]
        value = (g[node_rows].sum() + l2 * inherit * parent_value) / (h[node_rows].sum() + l2)
        expected_gain = (
            compute_best_gain(bins[:, node_rows], g[node_rows], h[node_rows], inherit * value, l2, min_leaf)
            if depth < 3
            else 0
        )
        assert (tree.values[index], tree.gains[index]) == pytest.approx((value, expected_gain), rel=1e-3, abs=1e-3)
        if child:
            right = is_routed_right(bins[feature, node_rows], shift, cut)
            check_node(child, node_rows[~right], value, depth + 1)
            check_node(child + 1, node_rows[right], value, depth + 1)

    check_node(0, np.arange(row_count), 0, 0)


def generate_random_tree(rng, leaves):
    tree = np.zeros(2 * leaves - 1, NODE_DTYPE)
    open_leaves = [0]
    tree["value"] = rng.normal(size=len(tree))
    for child in range(1, len(tree), 2):
        parent = open_leaves.pop(rng.integers(len(open_leaves)))
        tree[["feature", "shift", "cut", "child"]][parent] = *rng.integers((5, 2, 255)), child
        open_leaves += [child, child + 1]
    return Forest.from_node_records(tree, 1.0)


@hypothesis_settings
@given(
    SEEDS,
    st.sampled_from([0, 1, 63, 64, 4200]),
    st.lists(st.sampled_from([1, 2, 31, 128, 129, 400]), min_size=1, max_size=4),
)
def test_forest_values_and_leaves_match_a_naive_traversal(seed, row_count, sizes):
    rng = np.random.default_rng(seed)
    x = Binned((rng.integers(0, 256, (5, row_count)) * (rng.random((5, row_count)) < 0.8)).astype(np.uint8))
    trees = [generate_random_tree(rng, leaves) for leaves in sizes]
    forest = Forest.from_forests(trees)
    totals = np.zeros(row_count, np.float32)
    expected = np.zeros(row_count, np.float32)
    forest.add_values(totals, x)
    for tree, leaves in zip(trees, forest.find_leaves(x).T, strict=True):
        row_nodes = np.zeros(row_count, int)
        for index, (feature, shift, cut, child) in enumerate(tree.nodes):
            if child:
                row_nodes = np.where(
                    row_nodes == index, child + is_routed_right(x.bins[feature], shift, cut), row_nodes
                )
        expected += tree.values[row_nodes]
        assert np.array_equal(np.flatnonzero(tree.nodes[:, 3] == 0)[leaves], row_nodes)
    assert np.array_equal(totals, expected)
