"""The `geometric` ensemble:  p = Π pᵢ ^ wᵢ,  with wᵢ ≥ 0."""

from collections.abc import Iterable

import numpy as np
from pydantic import Field

from zoo.plugin import Ensemble, Settings, State
from zoo_plugins import blending

PRIOR_PRECISION = 0.01  # negligible against the data; it makes the solution unique for identical members


class GeometricParams(Settings):
    """The recipe keys of `geometric`."""

    weights: blending.Weights | None = Field(None, description="Each member's exponent, by name; fitted by default.")


class Geometric(Ensemble):
    """Weighted geometric mean, with given weights or those that minimise held-out log loss."""

    Params = GeometricParams

    def fit(self, held_out: np.ndarray, label: np.ndarray, weight: np.ndarray) -> State:
        """Return the configured exponents, or those that minimise the weighted log loss of `held_out`."""
        if self.params.weights is not None:
            return {"weights": blending.order_weights(self.params.weights, self.members)}
        member_count = len(self.members)
        regression = blending.BoundedRegression(
            build_columns=_compute_log_probabilities,
            compute_losses=_compute_log_losses,
            prior_mean=np.full(member_count, 1 / member_count),
            prior_precision=PRIOR_PRECISION * np.eye(member_count),
            lower_bounds=np.zeros(member_count),
        )
        return {"weights": regression.fit(held_out, label, blending.scale_to_effective_size(weight, label))}

    def check_state(self, state: State) -> None:
        """Check that `state` has one finite weight per member."""
        blending.check_coefficients(state, weights=len(self.members))

    def predict(self, state: State, predictions: np.ndarray) -> np.ndarray:
        """Return the geometric mean of each row of `predictions`, with the exponents in `state`."""
        return blending.combine_in_blocks(lambda block: self.combine_columns(state, block.T), predictions)

    def combine_columns(self, state: State, columns: Iterable[np.ndarray]) -> np.ndarray:
        """Return the geometric mean of `columns`, one array per member, with the exponents in `state`."""
        logs = map(np.log, map(blending.clip_probabilities, columns))
        return blending.clip_probabilities(np.exp(blending.compute_weighted_sum(state["weights"], logs)))


def _compute_log_probabilities(predictions: np.ndarray) -> np.ndarray:
    return np.log(blending.clip_and_transpose(predictions))


def _compute_log_losses(log_p: np.ndarray, label: np.ndarray) -> blending.RowLosses:
    """Return −y log p − (1 − y) log(1 − p), and its derivatives in `log_p`."""
    complement = np.maximum(1 - np.exp(log_p), blending.MEMBER_PROBABILITY_EPSILON)
    is_negative = 1 - label
    losses = -label * log_p - is_negative * np.log(complement)
    gradients = is_negative / complement - 1
    return blending.RowLosses(losses, gradients, (gradients + label) / complement)
