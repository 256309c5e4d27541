"""The checks of an ensemble."""

from typing import NamedTuple

import numpy as np

from zoo.core.model import Ensemble
from zoo.metrics import PROBABILITY_EPSILON, compute_log_loss, sigmoid
from zoo.testing.assertions import assert_identical, assert_true, save_and_load

MEMBERS = ("a", "b", "c")
ROW_COUNT = 4000
SINGLE_ROW_COUNT = 60


class _Sample(NamedTuple):
    """The arguments of `Ensemble.fit`."""

    predictions: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


def _generate_sample(seed: int) -> _Sample:
    """Return rows for which each member predicts the true logit plus independent noise."""
    random = np.random.default_rng(seed)
    logits = random.normal(-1.5, 1.2, ROW_COUNT)
    predictions = sigmoid(logits[:, None] + random.normal(0, 0.7, (ROW_COUNT, len(MEMBERS))))
    labels = (random.random(ROW_COUNT) < sigmoid(logits)).astype(np.float32)
    return _Sample(predictions, labels, np.ones(ROW_COUNT))


def check_accuracy(ensemble: Ensemble) -> None:
    """Check that `ensemble` has a lower log loss than each member."""
    predictions, labels, weights = _generate_sample(1)
    combined = ensemble.predict(ensemble.fit(*_generate_sample(0)), predictions)
    loss = compute_log_loss([(combined, labels, weights)])
    member_loss = min(compute_log_loss([(member, labels, weights)]) for member in predictions.T)
    assert_true(loss < member_loss, f"its log loss is {loss:.3f}, and its best member's {member_loss:.3f}")


def check_statelessness(ensemble: Ensemble) -> None:
    """Check that `ensemble` predicts from the state alone. It is fitted once per fold, and must not leak labels."""
    state = ensemble.fit(*_generate_sample(0))
    predictions = _generate_sample(1).predictions
    expected = ensemble.predict(state, predictions)
    loaded_state = save_and_load(state)
    ensemble.fit(*_generate_sample(2))
    assert_identical(ensemble.predict(state, predictions), expected, "a later fit changes an earlier fit's output")
    new_instance = type(ensemble)(ensemble.params, ensemble.members)
    message = "with its state saved and loaded, it predicts differently"
    assert_identical(new_instance.predict(loaded_state, predictions), expected, message)


def check_determinism(ensemble: Ensemble) -> None:
    """Check that two fits of `ensemble` are bit-identical."""
    predictions = _generate_sample(1).predictions
    first, second = (ensemble.predict(ensemble.fit(*_generate_sample(0)), predictions) for _ in range(2))
    assert_identical(second, first, "two fits predict differently")


def check_row_independence(ensemble: Ensemble) -> None:
    """Check that `ensemble` gives a row the same probability alone and in a batch."""
    state = ensemble.fit(*_generate_sample(0))
    predictions = _generate_sample(1).predictions
    single = np.concatenate([ensemble.predict(state, predictions[row : row + 1]) for row in range(SINGLE_ROW_COUNT)])
    batched = ensemble.predict(state, predictions)[:SINGLE_ROW_COUNT]
    assert_identical(single, batched, "a single row gets a different probability than in a batch")


def check_extreme_predictions(ensemble: Ensemble) -> None:
    """Check that `ensemble` returns ordered probabilities for member predictions near 0 and 1."""
    low = PROBABILITY_EPSILON
    high = 1 - PROBABILITY_EPSILON
    extremes = np.array([[low, low, low], [high, high, high], [low, high, 0.5]])
    combined = ensemble.predict(ensemble.fit(*_generate_sample(0)), extremes)
    is_valid = ((combined >= 0) & (combined <= 1)).all() and combined[0] < combined[1]
    assert_true(is_valid, f"predictions near 0, near 1 and mixed give {combined}")


def check_weights(ensemble: Ensemble) -> None:
    """Check that `ensemble` ignores the labels of rows of weight 0."""
    predictions, labels, weights = _generate_sample(0)
    weights[::2] = 0
    states = (ensemble.fit(predictions, np.where(weights > 0, labels, hidden), weights) for hidden in (0, 1))
    with_zeros, with_ones = (ensemble.predict(state, predictions) for state in states)
    is_close = np.allclose(with_zeros, with_ones, rtol=1e-3, atol=0)
    assert_true(is_close, "the labels of rows of weight 0 change its output")


CHECKS = (
    check_accuracy,
    check_statelessness,
    check_determinism,
    check_row_independence,
    check_extreme_predictions,
    check_weights,
)
