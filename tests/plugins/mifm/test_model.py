"""The `mifm` model against a direct transcription of the paper's equations."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

from zoo.plugin import Bags, Input, Layout
from zoo_plugins.mifm import passes
from zoo_plugins.mifm.kernels import BIAS, FIRST_FEATURE, FLAG, LANES, LEAK
from zoo_plugins.mifm.model import Mifm


def generate_bags(row_count, sizes=(4, 6), numeric_count=2, max_bag_size=6, seed=0):
    """Return the layout and rows of random users. Bags may be shared, a prefix of another, or empty."""
    rng = np.random.default_rng(seed)
    layout = Layout(tuple(f"f{i}" for i in range(len(sizes))), sizes, 0, tuple(f"n{i}" for i in range(numeric_count)))
    starts = np.cumsum([0, *rng.integers(0, max_bag_size + 1, row_count)])
    user = rng.integers(0, row_count, row_count)
    first = starts[user]
    last = np.maximum(starts[user], starts[user + 1] - (rng.random(row_count) < 0.3))
    levels = (rng.random((starts[-1], len(sizes))) * sizes + layout.offsets[:-1]).astype(np.int32)
    match = rng.integers(-1, sizes[0] if sizes else 0, row_count, np.int32)
    return layout, Bags(first, last, match, levels, rng.normal(size=(starts[-1], numeric_count)).astype(np.float32))


def generate_random_labels(x, seed=0):
    label = np.random.default_rng(seed).random(len(x)) < 0.3
    label[:2] = True, False
    return label


def fit_model(layout, data, **params):
    model = Mifm(Mifm.Params(**params), layout, 0)
    list(model.fit(data, range(model.params.steps)))
    return model


def generate_random_table(layout, k):
    shape = (FIRST_FEATURE + len(layout.numbers) + layout.levels + LANES, 1 + k)
    table = np.random.default_rng(k).normal(0, 0.3, shape).astype(np.float32)
    table[BIAS, 0] = table[LEAK, 0] = -2
    return table


def predict_reference(table, x):
    """Equations 1 to 3, term by term."""
    table = table.astype(np.float64)
    numeric_count = x.numbers.shape[1]
    probabilities = []
    for first, last, match in zip(x.first, x.last, x.match, strict=True):
        negative_probability = 1 - expit(table[LEAK, 0])
        for levels, numbers in zip(x.levels[first:last], x.numbers[first:last], strict=True):
            terms = [table[FIRST_FEATURE + numeric_count + level] for level in levels]
            terms += [table[FIRST_FEATURE + column] * value for column, value in enumerate(numbers)]
            terms += [table[FLAG]] if list(levels[:1]) == [match] else []
            pairs = sum(a[1:] @ b[1:] for a, b in combinations(terms, 2))
            negative_probability *= 1 - expit(table[BIAS, 0] + sum(term[0] for term in terms) + pairs)
        probabilities.append(1 - negative_probability)
    return np.array(probabilities)


FEATURE_SHAPES = st.sampled_from([((4, 6), 2), ((3,), 0), ((), 5), ((2, 50, 3, 9), 0)])


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(1, 30), FEATURE_SHAPES, st.sampled_from([0, 1, 4, 15]))
def test_mifm_predictions_match_the_reference_and_are_independent_per_row(row_count, shape, k):
    layout, x = generate_bags(row_count, *shape, seed=row_count)
    model = Mifm(Mifm.Params(k=k), layout, 0)
    table = generate_random_table(layout, k)
    model.restore({"table": table, "squares": np.zeros((len(table), 2), np.float32)})
    np.testing.assert_allclose(model.predict(x), predict_reference(table, x), rtol=1e-5)
    assert model.predict(x).tolist() == [model.predict(x[row : row + 1])[0] for row in range(row_count)]


@pytest.mark.parametrize("shape", [((3, 4), 2), ((), 3)])
def test_log_loss_gradient_matches_finite_differences(shape):
    layout, x = generate_bags(24, *shape)
    label = generate_random_labels(x)
    weight = np.linspace(0.5, 2, len(x))
    table = generate_random_table(layout, 2)

    def compute_reference_loss(table):
        p = predict_reference(table, x)
        return -weight @ np.log(np.where(label, p, 1 - p))

    loss, gradient = passes.compute_log_loss(table, Input.from_arrays(x, label, weight, rows=15))
    steps = 1e-5 * np.eye(table.size).reshape(-1, *table.shape)[: table[:-LANES].size]
    expected = [(compute_reference_loss(table + h) - compute_reference_loss(table - h)) / 2e-5 for h in steps]
    assert loss == pytest.approx(compute_reference_loss(table), rel=1e-5)
    np.testing.assert_allclose(gradient[:-LANES].ravel(), expected, atol=1e-4)


def test_mifm_initial_mean_prediction_is_the_base_rate():
    layout, x = generate_bags(2000, max_bag_size=200)
    label = generate_random_labels(x)
    model = fit_model(layout, Input.from_arrays(x, label), epochs=1, iterations=0, learning_rate=1e-9)
    assert model.predict(x).mean() == pytest.approx(label.mean(), abs=0.01)


def test_mifm_predicts_valid_probabilities_for_very_large_and_empty_bags():
    layout, x = generate_bags(3000, max_bag_size=20)
    x.first[:3] = 0
    x.last[:3] = (10_000, 10_000, 0)
    label = generate_random_labels(x)
    model = fit_model(layout, Input.from_arrays(x, label))
    assert 0.2 < model.predict(x)[2] < 0.35 and 0.2 < model.predict(x)[0] < 1
    model.state()["table"][BIAS, 0] = 1000  # every event has probability 1
    assert 0.999 < model.predict(x)[0] < 1
    assert np.isfinite(passes.compute_log_loss(model.state()["table"], Input.from_arrays(x, label))[1]).all()


def test_mifm_outperforms_regression_on_bag_means_when_one_event_determines_the_label():
    layout, x = generate_bags(3000, (), 5, max_bag_size=30)
    events = [x.numbers[first:last] for first, last in zip(x.first, x.last, strict=True)]
    label = np.array([(bag[:, 0] + bag[:, 1] > 2.7).any() for bag in events])
    means = np.array([bag.sum(axis=0) / max(len(bag), 1) for bag in events])
    is_training = x.first < np.median(x.first)
    predictions = fit_model(layout, Input.from_arrays(x[is_training], label[is_training])).predict(x[~is_training])
    baseline_scores = (
        LogisticRegression().fit(means[is_training], label[is_training]).decision_function(means[~is_training])
    )
    assert roc_auc_score(label[~is_training], predictions) > max(
        0.95, roc_auc_score(label[~is_training], baseline_scores) + 0.1
    )


def test_mifm_fits_an_interaction_with_the_flag():
    layout, x = generate_bags(6000, (5, 4, 30), 0, max_bag_size=12)
    events = [x.levels[first:last] for first, last in zip(x.first, x.last, strict=True)]
    label = np.array(
        [((bag[:, 0] == match) & (bag[:, 1] == 5)).any() for bag, match in zip(events, x.match, strict=True)]
    )
    model = fit_model(layout, Input.from_arrays(x[:4000], label[:4000]))
    assert roc_auc_score(label[4000:], model.predict(x[4000:])) > 0.99
    assert roc_auc_score(label[4000:], model.predict(replace(x, match=x.match[::-1].copy())[4000:])) < 0.8
    assert set(sorted(model.importance(), key=model.importance().get)[-2:]) == {"(flag)", "f1"}


def test_mifm_detects_rare_flagged_events_in_one_epoch():
    layout, x = generate_bags(3000, (100, 30), 0, max_bag_size=300)
    flagged_counts = np.array(
        [(x.levels[a:b, 0] == match).sum() for a, b, match in zip(x.first, x.last, x.match, strict=True)]
    )
    true_probabilities = 1 - 0.95 * 0.9**flagged_counts
    model = fit_model(
        layout,
        Input.from_arrays(x, np.random.default_rng(1).random(len(x)) < true_probabilities),
        epochs=1,
        iterations=0,
    )
    assert np.corrcoef(model.predict(x), true_probabilities)[0, 1] > 0.95


def test_mifm_defaults_do_not_overfit_noise():
    layout, x = generate_bags(6000, (50, 20_000, 300, 4), 0, max_bag_size=100)
    label = generate_random_labels(x)
    p = fit_model(layout, Input.from_arrays(x[:3000], label[:3000])).predict(x[3000:])
    assert log_loss(label[3000:], p) < log_loss(label[3000:], np.full(3000, label.mean())) + 0.005


@pytest.mark.parametrize("stop", [1, 2, 3])
def test_mifm_resumes_bit_identically_with_any_thread_count(stop, monkeypatch):
    monkeypatch.setattr(passes, "MIN_EVENTS_PER_THREAD", 0)
    layout, x = generate_bags(1500, (5, 300), max_bag_size=30)
    label = generate_random_labels(x)
    data = Input.from_arrays(x, label, threads=3, rows=600)
    interrupted, resumed = (Mifm(Mifm.Params(), layout, 0) for _ in range(2))
    list(interrupted.fit(data, range(stop)))
    resumed.restore({name: array.copy() for name, array in interrupted.state().items()})
    list(resumed.fit(data, range(stop, resumed.params.steps)))
    uninterrupted = fit_model(layout, Input.from_arrays(x, label, rows=600))
    assert resumed.predict(x).tolist() == uninterrupted.predict(x).tolist() != interrupted.predict(x).tolist()
