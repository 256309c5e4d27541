"""The `geometric`, `stacking` and `logit` ensembles."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import expit, logit
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss

from zoo.plugin import UserError
from zoo_plugins.geometric.model import Geometric
from zoo_plugins.logit.model import Logit
from zoo_plugins.stacking.model import Stacking

parametrize_ensembles = pytest.mark.parametrize("ensemble_class", [Geometric, Stacking, Logit])


def generate_predictions(row_count, noise=(0.3, 0.5, 0.8), seed=0, mean_logit=-2.0):
    rng = np.random.default_rng(seed)
    true_logits = rng.normal(mean_logit, 1, row_count)
    predictions = expit(true_logits[:, None] + rng.normal(size=(row_count, len(noise))) * noise)
    return predictions, (rng.random(row_count) < expit(true_logits)).astype(np.float32)


def fit_ensemble(ensemble_class, held_out, label, weight=None, **params):
    ensemble = ensemble_class(ensemble_class.Params.parse(params, "ensemble"), list("abcdefgh"[: held_out.shape[1]]))
    return ensemble, ensemble.fit(held_out, label, np.ones(len(label), np.float32) if weight is None else weight)


def test_geometric_applies_configured_weights_by_name():
    p, label = generate_predictions(50)
    ensemble, state = fit_ensemble(Geometric, p, label, weights={"c": 0.1, "a": 0.6, "b": 0.3})
    np.testing.assert_allclose(ensemble.predict(state, p), p[:, 0] ** 0.6 * p[:, 1] ** 0.3 * p[:, 2] ** 0.1)


@pytest.mark.parametrize("ensemble_class", [Geometric, Logit])
@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"a": 1, "x": 1}, r"one key per member \(a, b\), got a, x. Set a weight"),
        ({"a": 0, "b": 0}, "all 0"),
        ({"a": -1, "b": 2}, "greater than or equal to 0"),
    ],
)
def test_ensemble_rejects_invalid_weights(ensemble_class, weights, message):
    with pytest.raises(UserError, match=message):
        fit_ensemble(ensemble_class, *generate_predictions(50, (1, 1)), weights=weights)


def test_geometric_finds_the_bounded_optimum():
    p, label = generate_predictions(5000)
    p = np.column_stack([p, expit(-4 - logit(p[:, 0]))])  # anticorrelated, so its weight is at the bound 0
    weight = np.random.default_rng(1).uniform(0.2, 3, len(label))

    def compute_loss(weights):
        return log_loss(label, np.prod(p**weights, axis=1), sample_weight=weight)

    optimum = minimize(compute_loss, np.full(4, 0.25), bounds=[(0, None)] * 4, tol=1e-13)
    np.testing.assert_allclose(fit_ensemble(Geometric, p, label, weight)[1]["weights"], optimum.x, atol=2e-3)


def test_stacking_equals_clipped_weighted_least_squares():
    p, label = generate_predictions(20_000)
    weight = np.random.default_rng(1).uniform(0.2, 3, len(label))
    ensemble, state = fit_ensemble(Stacking, p, label, weight)
    expected = LinearRegression().fit(p, label, weight).predict(p).clip(1e-6, 1 - 1e-6)
    np.testing.assert_allclose(ensemble.predict(state, p), expected, atol=1e-6)


def test_logit_converges_to_logistic_regression_on_a_large_holdout():
    p, label = generate_predictions(600_000)
    p = expit(1.5 * logit(p) + 0.4)
    ensemble, state = fit_ensemble(Logit, p, label)
    reference = LogisticRegression(alpha=1e-6, solver="newton-cholesky").fit(logit(p), label)
    np.testing.assert_allclose(ensemble.predict(state, p), reference.predict_proba(logit(p))[:, 1], atol=4e-3)
    assert state["weights"].sum() == pytest.approx(1)


def test_logit_generalizes_from_few_positives():
    noise = (0.3, 0.3, 0.4, 0.5)
    test_predictions, test_label = generate_predictions(20_000, noise, seed=99)
    losses = []
    unregularized_losses = []
    for seed in range(10):
        p, label = generate_predictions(200, noise, seed)
        ensemble, state = fit_ensemble(Logit, p, label)
        losses.append(log_loss(test_label, ensemble.predict(state, test_predictions)))
        reference = LogisticRegression(alpha=1e-6).fit(logit(p), label)
        unregularized_losses.append(log_loss(test_label, reference.predict_proba(logit(test_predictions))))
    assert np.mean(losses) < log_loss(test_label, expit(logit(test_predictions).mean(axis=1))) + 0.001
    assert np.mean(losses) < np.mean(unregularized_losses) - 0.005


def test_logit_without_calibration_is_the_optimal_weighted_mean():
    p, label = generate_predictions(100_000, (0.3, 0.9))
    ensemble, state = fit_ensemble(Logit, p, label, calibrate=False)
    optimum = minimize(lambda w: log_loss(label, expit(logit(p) @ [w[0], 1 - w[0]])), [0.5]).x[0]
    np.testing.assert_allclose(state["weights"], [optimum, 1 - optimum], atol=0.01)
    np.testing.assert_allclose(ensemble.predict(state, p), expit(logit(p) @ state["weights"]))


def test_logit_calibrates_a_blend_of_configured_weights():
    p, label = generate_predictions(100_000, (0, 0))
    _, state = fit_ensemble(Logit, expit(2 * logit(p) + 1), label, weights={"a": 3, "b": 1})
    np.testing.assert_allclose(state["weights"], [0.75, 0.25])
    np.testing.assert_allclose([state["slope"][0], state["intercept"][0]], [0.5, -0.5], atol=0.04)


@parametrize_ensembles
def test_ensemble_divides_the_weight_of_identical_members(ensemble_class):
    p, label = generate_predictions(3000, (0.3,))
    single_weights, duplicate_weights = (
        fit_ensemble(ensemble_class, np.tile(p, member_count), label)[1]["weights"] for member_count in (1, 2)
    )
    np.testing.assert_allclose(duplicate_weights, [single_weights[0] / 2] * 2, atol=1e-4)


@parametrize_ensembles
def test_ensemble_is_invariant_to_the_scale_of_row_weights(ensemble_class):
    p, label = generate_predictions(300)
    unscaled, scaled = (fit_ensemble(ensemble_class, p, label, np.full(300, unit))[1]["weights"] for unit in (1, 1000))
    np.testing.assert_allclose(unscaled, scaled)


@parametrize_ensembles
@pytest.mark.filterwarnings("error")
@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 300), st.integers(1, 6), st.sampled_from([-30, -5, 0, 30]), st.sampled_from([0, 1, 100]))
def test_ensemble_predicts_valid_probabilities_independently_per_row(
    ensemble_class, row_count, member_count, mean_logit, noise
):
    p, label = generate_predictions(row_count, (noise,) * member_count, row_count, mean_logit)
    ensemble, state = fit_ensemble(ensemble_class, p, label)
    p = np.vstack([p, np.zeros(member_count), np.ones(member_count)])
    batch_predictions = ensemble.predict(state, p)
    assert ((batch_predictions > 0) & (batch_predictions < 1)).all()
    assert batch_predictions.tolist() == [ensemble.predict(state, row[None])[0] for row in p]
