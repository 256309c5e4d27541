"""The `stacking` ensemble:  p = b + Σ wᵢ pᵢ,  clipped into (0, 1)."""

import numpy as np

from zoo.plugin import Ensemble, State
from zoo_plugins import blending

CLIP_EPSILON = 1e-6  # a linear prediction can be outside (0, 1); this bounds the log loss of such a row
RIDGE_PENALTY = 1e-6  # negligible against the data; it makes the solution unique for identical members


class Stacking(Ensemble):
    """Least-squares linear regression of the label on the members' probabilities."""

    def fit(self, held_out: np.ndarray, label: np.ndarray, weight: np.ndarray) -> State:
        """Return the weights and the intercept that minimise the weighted squared error on `held_out`."""
        member_count = len(self.members)
        regression = blending.BoundedRegression(
            build_columns=_build_columns,
            compute_losses=_compute_squared_errors,
            prior_mean=np.append(np.full(member_count, 1 / member_count), 0),
            prior_precision=RIDGE_PENALTY * np.eye(member_count + 1),
            lower_bounds=np.full(member_count + 1, -np.inf),
        )
        solution = regression.fit(held_out, label, blending.scale_to_effective_size(weight, label))
        return {"weights": solution[:-1], "intercept": solution[-1:]}

    def check_state(self, state: State) -> None:
        """Check that `state` has one finite weight per member, and an intercept."""
        blending.check_coefficients(state, weights=len(self.members), intercept=1)

    def predict(self, state: State, predictions: np.ndarray) -> np.ndarray:
        """Return the clipped linear combination of each row of `predictions`, with the coefficients in `state`."""

        def combine_block(block: np.ndarray) -> np.ndarray:
            return state["intercept"] + blending.compute_weighted_sum(state["weights"], block.T)

        return blending.combine_in_blocks(combine_block, predictions, CLIP_EPSILON)


def _build_columns(predictions: np.ndarray) -> np.ndarray:
    return np.vstack([blending.clip_and_transpose(predictions), np.ones(len(predictions))])


def _compute_squared_errors(score: np.ndarray, label: np.ndarray) -> blending.RowLosses:
    errors = score - label
    return blending.RowLosses(errors**2 / 2, errors, np.ones(1))
