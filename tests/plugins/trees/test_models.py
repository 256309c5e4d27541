"""The `gbrt` and `rf` models, against LightGBM and scikit-learn and on edge cases."""

import lightgbm
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import log_loss, roc_auc_score

from tests.plugins.tree_samples import bin_features, fit_tree_model, generate_buyer_rows, generate_click_rows
from zoo.plugin import Binned, Input, Layout
from zoo_plugins.gbrt.model import BoostedTrees
from zoo_plugins.rf.model import RandomForest

TRAIN = slice(100_000)
TEST = slice(100_000, None)
parametrize_models = pytest.mark.parametrize("model_class", [BoostedTrees, RandomForest])


@pytest.fixture(scope="module")
def small_dataset():
    x, label = generate_click_rows(4000, 14, 0)
    return *bin_features(x, 4000), label


@pytest.fixture(scope="module", params=[generate_buyer_rows, generate_click_rows])
def large_dataset(request):
    """Return values (rows, features), their layout and bins, and labels: 100,000 training rows, then test rows."""
    x, label = request.param(200_000, 16, 1)
    return x.T, *bin_features(x, 100_000), label


def has_equal_state(model, other):
    return all(np.array_equal(array, other.state()[name]) for name, array in model.state().items())


def assert_no_worse(label, predictions, reference_predictions):
    assert roc_auc_score(label, predictions) > roc_auc_score(label, reference_predictions) - 0.002
    assert log_loss(label, predictions) < log_loss(label, reference_predictions) + 0.001


def test_gbrt_is_no_worse_than_lightgbm_with_equivalent_and_default_params(large_dataset):
    values, layout, x, label = large_dataset
    lightgbm_params = {
        "learning_rate": 0.08,
        "num_leaves": 15,
        "min_data_in_leaf": 50,
        "lambda_l2": 10,
        "num_threads": 1,
    }
    reference = lightgbm.train(
        lightgbm_params | {"objective": "binary", "verbose": -1}, lightgbm.Dataset(values[TRAIN], label[TRAIN])
    )
    reference_predictions = reference.predict(values[TEST], num_threads=1)
    equivalent_params = {"trees": 100, "learning_rate": 0.08, "leaves": 15, "min_leaf": 50, "l2": 10, "cuts": 255}
    for params in (equivalent_params | {"column_sample": 1, "inherit": 0, "thinning": 0}, {"trees": 200}):
        model = fit_tree_model(BoostedTrees, layout, x[TRAIN], label[TRAIN], **params)
        assert_no_worse(label[TEST], model.predict(x[TEST]), reference_predictions)


def test_rf_is_no_worse_than_scikit_learn_with_equivalent_params(large_dataset):
    values, layout, x, label = large_dataset
    training_rows = slice(20_000)
    reference = RandomForestClassifier(30, min_samples_leaf=40, max_features=0.25, random_state=0)
    reference_predictions = reference.fit(values[training_rows], label[training_rows]).predict_proba(values[TEST])[:, 1]
    equivalent_params = {"trees": 30, "min_leaf": 40, "column_sample": 0.25, "row_sample": 0.632}
    model = fit_tree_model(
        RandomForest, layout, x[training_rows], label[training_rows], cuts=255, l2=0, thinning=0, **equivalent_params
    )
    assert_no_worse(label[TEST], model.predict(x[TEST]), reference_predictions)


@parametrize_models
@pytest.mark.parametrize("partition_size", [700, 2000, 65_536])
@pytest.mark.parametrize("column_sample", [0.2, 1.0])
def test_tree_model_is_deterministic_for_any_thread_count(model_class, partition_size, column_sample, monkeypatch):
    monkeypatch.setattr("zoo_plugins.trees.grower.MIN_CELLS_PER_WORKER", 1)
    values, label = generate_buyer_rows(4000, 100, 0)
    params = {"partition_size": partition_size, "trees": 3, "leaves": 40, "min_leaf": 5, "column_sample": column_sample}
    single_threaded, *multi_threaded = (
        fit_tree_model(model_class, *bin_features(values, 4000), label, threads=threads, **params)
        for threads in (1, 2, 13)
    )
    assert len(single_threaded.state()["nodes"]) > 150
    assert all(has_equal_state(single_threaded, model) for model in multi_threaded)


def test_tree_defaults_scale_with_the_fisher_information():
    default_params = BoostedTrees.Params()
    explicit_params = BoostedTrees.Params(leaves=9, learning_rate=0.5)
    small, rare, large = (
        default_params.resolve_tree_defaults(*size, 30) for size in ((1000, 0.2), (10**6, 0.002), (10**6, 0.2))
    )
    assert small.leaves < rare.leaves < large.leaves
    assert small.learning_rate < large.learning_rate
    assert (
        explicit_params.resolve_tree_defaults(10**6, 0.2, 30).leaves,
        explicit_params.resolve_tree_defaults(10**6, 0.2, 30).learning_rate,
    ) == (9, 0.5)


@parametrize_models
def test_tree_model_resumes_bit_identically(model_class, small_dataset):
    layout, x, label = small_dataset
    uninterrupted = fit_tree_model(model_class, layout, x, label, partition_size=1500, trees=25)
    data = Input.from_arrays(x, label, rows=1500)
    interrupted = model_class(uninterrupted.params, layout, 0)
    resumed = model_class(uninterrupted.params, layout, 0)
    list(interrupted.fit(data, range(1)))
    resumed.restore({name: array.copy() for name, array in interrupted.state().items()})
    assert np.array_equal(resumed.predict(x), interrupted.predict(x))
    list(resumed.fit(data, range(1, 3)))
    assert len(resumed.forest) == 25
    assert has_equal_state(uninterrupted, resumed)
    assert not has_equal_state(
        uninterrupted, fit_tree_model(model_class, layout, x, label, partition_size=1500, trees=25, seed=1)
    )


@parametrize_models
def test_incremental_and_single_row_predictions_match_batch_predictions(model_class, small_dataset):
    layout, x, label = small_dataset
    model = model_class(model_class.Params(trees=30), layout, 0)
    predict_incrementally = model.create_incremental_predictor()
    for _ in model.fit(Input.from_arrays(x, label), range(3)):
        assert np.array_equal(predict_incrementally(x), model.predict(x))
    assert [model.predict(x[row : row + 1])[0] for row in range(20)] == model.predict(x)[:20].tolist()


@parametrize_models
def test_tree_importance_ranks_the_informative_features_first(model_class, small_dataset):
    layout, x, _ = small_dataset
    importance = fit_tree_model(model_class, layout, x, (x.bins[3] > 128) & (x.bins[7] > 100), trees=30).importance()
    assert tuple(importance) == layout.names
    assert set(sorted(importance, key=importance.get)[-2:]) == {"x3", "x7"}


@pytest.mark.parametrize(("cut_penalty", "is_exact"), [(12, True), (1e9, False)])
def test_unsampled_cut_is_found_if_its_gain_exceeds_the_penalty(cut_penalty, is_exact):
    bins = 1 + np.arange(6000) % 200
    label = bins > 77
    x = Binned(bins[None].astype(np.uint8))
    params = {"trees": 1, "leaves": 2, "cuts": 2, "cut_penalty": cut_penalty}
    model = fit_tree_model(BoostedTrees, Layout(("x",), (201,)), x, label, **params)
    assert (roc_auc_score(label, model.predict(x)) == 1) == is_exact


@parametrize_models
@pytest.mark.parametrize("missing_side", ["low", "high", "neither"])
def test_missing_values_are_routed_to_the_side_with_the_same_label(model_class, missing_side):
    bins = np.arange(6000) % 6
    label = {"low": bins < 3, "high": (bins == 0) | (bins > 2), "neither": bins == 0}[missing_side]
    x = Binned(bins[None].astype(np.uint8))
    extra_params = {"learning_rate": 0.5} if model_class is BoostedTrees else {}
    model = fit_tree_model(
        model_class, Layout(("x",), (6,)), x, label, trees=1, leaves=2, l2=0, cuts=255, **extra_params
    )
    assert roc_auc_score(label, model.predict(x)) == 1


@parametrize_models
def test_row_weights_correct_for_negative_sampling_at_any_scale(model_class):
    values, label = generate_click_rows(80_000, 14, 2)
    layout, x = bin_features(values, 40_000)
    sampled_rows = np.flatnonzero((label[:40_000] == 1) | (np.arange(40_000) % 5 == 0))
    validation_rows = x[40_000:]
    weight = np.where(label[sampled_rows], 1, 5)
    unscaled, scaled = (
        fit_tree_model(
            model_class, layout, x[sampled_rows], label[sampled_rows], weight * scale, trees=60, min_leaf=100
        ).predict(validation_rows)
        for scale in (1, 2**-20)
    )
    assert unscaled.mean() == pytest.approx(label[:40_000].mean(), rel=0.05)
    assert np.array_equal(unscaled, scaled)


@parametrize_models
def test_trees_respect_leaves_depth_and_min_leaf(model_class, small_dataset):
    layout, x, label = small_dataset
    params = {"trees": 1, "row_sample": 1, "thinning": 0, "l2": 1}
    assert fit_tree_model(model_class, layout, x, label, leaves=11, **params).leaves(x).max() == 10
    assert fit_tree_model(model_class, layout, x, label, depth=2, **params).leaves(x).max() == 3
    model = fit_tree_model(model_class, layout, x, label, min_leaf=300, leaves=99, **params)
    assert 300 <= np.bincount(model.leaves(x)[:, 0]).min() < 600


@parametrize_models
@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.integers(0, 2**32 - 1),
    st.integers(2, 300),
    st.lists(st.sampled_from([1, 2, 3, 256]), max_size=20),
    st.fixed_dictionaries(
        {
            "leaves": st.sampled_from([2, 7, 32_768]),
            "min_leaf": st.sampled_from([1, 20, 10**9]),
            "l2": st.sampled_from([0, 1, 1e9]),
            "cuts": st.sampled_from([1, 4, 255]),
            "row_sample": st.sampled_from([1e-6, 0.5, 1]),
            "column_sample": st.sampled_from([1e-6, 0.2, 1]),
            "thinning": st.sampled_from([0, 100]),
        }
    ),
)
def test_tree_model_predicts_valid_probabilities_for_any_rows_and_params(model_class, seed, row_count, sizes, params):
    rng = np.random.default_rng(seed)
    x = Binned(rng.integers(0, np.array(sizes, int)[:, None], (len(sizes), row_count)).astype(np.uint8))
    label = np.append([0, 1], rng.random(row_count - 2) < 0.3)
    weight = 10 ** rng.uniform(-3, 3, row_count)
    layout = Layout(tuple(map(str, range(len(sizes)))), tuple(sizes))
    model = fit_tree_model(model_class, layout, x, label, weight, partition_size=100, trees=12, **params)
    probability = model.predict(x)
    assert ((probability > 0) & (probability < 1)).all()
    assert np.isfinite(list(model.importance().values())).all()
