"""Finds each new node's best split from its histogram, and applies the selected splits."""

import numpy as np
from numpy import float32, uint64

from zoo.kernels import kernel
from zoo_plugins.trees.gradients import hash_counter, unpack_sums
from zoo_plugins.trees.records import LANES
from zoo_plugins.trees.scan import compute_prefix_sums, find_best_cuts

# The candidates' bins, their left sums, and the best score and candidate of each lane.
SearchBuffers = tuple[np.ndarray, np.ndarray, np.ndarray]


def allocate_search_buffers() -> SearchBuffers:
    """Return one thread's buffers for `find_splits`."""
    return np.zeros((256, LANES), np.int64), np.zeros(256 * LANES, np.int64), np.zeros((2, LANES), np.float32)


@kernel(allocates=False)
def sample_features(
    features: np.ndarray,
    sample_size: int,
    is_compact: bool,
    seed: int,
    node_features: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Write `sample_size` of `features` to `node_features` for nodes `start` up to `stop`, by selection sampling.

    With `is_compact` they are contiguous; otherwise each keeps its index in `features`, and the other lanes get -1.
    """
    for node in range(start, stop):
        node_seed = np.int64(hash_counter(seed, ~node))
        selected_count = np.int64(0)
        for index in range(len(features)):
            random_rank = (np.int64(hash_counter(node_seed, index)) * (len(features) - index)) >> 32
            is_selected = random_rank < sample_size - selected_count
            node_features[node, selected_count if is_compact else index] = features[index] if is_selected else -1
            selected_count += is_selected
            if is_compact and selected_count == sample_size:
                break


@kernel(allocates=False)
def find_splits(
    tree: np.ndarray,
    nodes: np.ndarray,
    histograms: np.ndarray,
    cumulative_histograms: np.ndarray,
    node_features: np.ndarray,
    bin_counts: np.ndarray,
    spans: np.ndarray,
    settings_array: np.ndarray,
    buffers: SearchBuffers,
    worker: int,
    worker_count: int,
) -> None:
    """Merge, search and zero the readers' `histograms` of `worker`'s subset of `nodes`; write the splits to `tree`.

    `cumulative_histograms` are prefix sums over the bins. With subtraction, a node's sibling has inherited their
    parent's slot, and its histogram is the parent's minus the node's.
    """
    settings = settings_array[0]
    for position in range(worker, len(nodes), worker_count):
        index = np.int64(nodes[position])
        sibling = ((index - 1) ^ 1) + 1
        min_hessian = _compute_min_hessian(tree, index, spans, settings)
        sibling_min_hessian = np.inf
        if settings.uses_subtraction and index:
            sibling_min_hessian = _compute_min_hessian(tree, sibling, spans, settings)
        for group in range(histograms.shape[2]):
            for reader in range(1, len(histograms)):
                _merge_histogram(histograms[reader, position, group], histograms[0, position, group])
            cumulative = cumulative_histograms[tree[index].slot if settings.uses_subtraction else worker, group]
            compute_prefix_sums(histograms[0, position, group], cumulative, len(cumulative) // LANES)
            if min_hessian < np.inf:
                features = node_features[index, group * LANES :]
                _search_group(tree[index], index, cumulative, features, bin_counts, min_hessian, settings, buffers)
            if sibling_min_hessian < np.inf:
                remainder = cumulative_histograms[tree[sibling].slot, group]
                features = node_features[sibling, group * LANES :]
                for cell in range(len(cumulative)):
                    remainder[cell] -= cumulative[cell]
                _search_group(
                    tree[sibling], sibling, remainder, features, bin_counts, sibling_min_hessian, settings, buffers
                )


@kernel(allocates=False)
def _merge_histogram(source: np.ndarray, target: np.ndarray) -> None:
    """Add `source` to `target`, and zero `source`."""
    for cell in range(len(source)):
        target[cell] += source[cell]
        source[cell] = 0


@kernel(allocates=False)
def _compute_min_hessian(tree: np.ndarray, index: int, spans: np.ndarray, settings: np.record) -> float:
    """Return the Hessian of `min_leaf` average rows of node `index`, or infinity if it may not be split.

    The limit is on the Hessian because histograms contain no row counts.
    """
    row_count = 0
    for partition in range(len(spans)):
        row_count += spans[partition, index, 1] - spans[partition, index, 0]
    if row_count < 2 * settings.min_leaf or tree[index].depth >= settings.max_depth:
        return np.inf
    return max(1.0, unpack_sums(tree[index].sums)[1] * (settings.min_leaf - 0.5) / row_count)


@kernel(allocates=False)
def _search_group(
    node: np.record,
    index: int,
    cumulative: np.ndarray,
    features: np.ndarray,
    bin_counts: np.ndarray,
    min_hessian: float,
    settings: np.record,
    buffers: SearchBuffers,
) -> None:
    """Update the best split of `node` with one group of `features`, sending missing values left and then right.

    If the cuts are sampled, a second search tries every cut, with its gain decreased by `settings.cut_penalty`.
    """
    cuts, left_sums, best = buffers
    candidate_count = 0
    has_missing = False
    for lane in range(LANES):
        if features[lane] >= 0:
            candidate_count = max(candidate_count, bin_counts[features[lane]] - 1)
            has_missing = has_missing or cumulative[lane] != 0
    g, h = unpack_sums(node.sums)
    prior = settings.inherit * node.value
    constants = (float32(prior), float32(settings.l2), float32(min_hessian))
    parent_score = (g - prior * h) ** 2 / (h + settings.l2) * (1 + 1e-6)  # so that rounding error is not a gain
    sampled_count = settings.max_cuts + 1
    has_sampled_cuts = candidate_count > sampled_count
    if has_sampled_cuts:
        node_seed = np.int64(hash_counter(settings.seed, index))
        _sample_cuts(cumulative, features, bin_counts, node_seed, sampled_count, cuts, left_sums)
    for search in range(2 if has_sampled_cuts and settings.cut_penalty < np.inf else 1):
        is_sampled = has_sampled_cuts and search == 0
        candidates = left_sums if is_sampled else cumulative
        penalty = settings.cut_penalty if search else 0.0
        for shift in range(2 if has_missing else 1):
            find_best_cuts(
                candidates, sampled_count if is_sampled else candidate_count, shift, node.sums, constants, best
            )
            for lane in range(LANES):
                feature = features[lane]
                gain = best[0, lane] - parent_score - penalty
                candidate = int(best[1, lane])
                if feature >= 0 and gain > 0 and (gain > node.gain or (gain == node.gain and feature < node.feature)):
                    node.gain = gain
                    node.feature = feature
                    cut = cuts[candidate, lane] if is_sampled else candidate
                    _set_cut(node, cumulative[lane:], shift, cut, bin_counts[feature])


@kernel(allocates=False)
def _sample_cuts(
    cumulative: np.ndarray,
    features: np.ndarray,
    bin_counts: np.ndarray,
    seed: int,
    candidate_count: int,
    cuts: np.ndarray,
    left_sums: np.ndarray,
) -> None:
    """Write each lane's `cuts` and their `left_sums`: missing versus present, then even steps from a random start."""
    for lane in range(LANES):
        if features[lane] >= 0:
            last_bin = bin_counts[features[lane]] - 1
            step = max(1, (last_bin + candidate_count - 3) // (candidate_count - 1))
            start = 1 + ((np.int64(hash_counter(seed, np.int64(features[lane]))) * step) >> 32)
            for candidate in range(candidate_count):
                cut = min(last_bin, start + (candidate - 1) * step) if candidate else 0
                cuts[candidate, lane] = cut
                left_sums[uint64(candidate * LANES + lane)] = cumulative[uint64(cut * LANES + lane)]


@kernel(allocates=False)
def _set_cut(node: np.record, cumulative: np.ndarray, shift: int, cut: int, bin_count: int) -> None:
    """Store the split in `node`. Empty bins go to the nearer side, and an empty missing bin to the larger Hessian."""
    low = high = cut
    while low > 0 and cumulative[(low - 1) * LANES] == cumulative[cut * LANES]:
        low -= 1
    while high + 1 < bin_count and cumulative[(high + 1) * LANES] == cumulative[cut * LANES]:
        high += 1
    middle = (low + high + 1) // 2 if low else 0  # a split of missing versus present keeps all present bins together
    node.left_sums = cumulative[cut * LANES] - shift * cumulative[0]
    is_right_larger = 2 * unpack_sums(node.left_sums)[1] < unpack_sums(node.sums)[1]
    node.shift = shift or (cumulative[0] == 0 and is_right_larger)
    node.cut = middle - node.shift


@kernel(allocates=False)
def split_nodes(
    tree: np.ndarray, parents: np.ndarray, node_count: int, settings_array: np.ndarray, smaller_children: np.ndarray
) -> None:
    """Append two children for each of `parents` after `node_count` nodes, and list those with the smaller Hessian."""
    settings = settings_array[0]
    for position in range(len(parents)):
        parent = tree[parents[position]]
        left = node_count + 2 * position
        parent.child = left
        is_left_larger = 2 * unpack_sums(parent.left_sums)[1] > unpack_sums(parent.sums)[1]
        smaller_children[position] = left + 1 if is_left_larger else left
        for index in range(left, left + 2):
            child = tree[index]
            child.sums = parent.left_sums if index == left else parent.sums - parent.left_sums
            child.depth = parent.depth + 1
            child.slot = (left + 1) // 2 if index == smaller_children[position] else parent.slot
            g, h = unpack_sums(child.sums)
            child.value = (g + settings.l2 * settings.inherit * parent.value) / (h + settings.l2)
