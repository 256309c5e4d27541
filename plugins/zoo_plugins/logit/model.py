"""The `logit` ensemble:  logit p = intercept + slope · Σ wᵢ logit pᵢ,  with wᵢ ≥ 0 and Σ wᵢ = 1.

Gaussian priors shrink the fit toward the unweighted mean. Their precision is fixed, so their effect decreases as the
hold-out grows. The fit is over vᵢ = slope · wᵢ, in which the problem is convex.
"""

from collections.abc import Iterable

import numpy as np
from pydantic import Field

from zoo.plugin import Ensemble, Settings, State
from zoo_plugins import blending

# Standard deviations of the priors.
WEIGHT_PRIOR_STD = 0.2  # about equal weights
SLOPE_PRIOR_STD = 0.1  # about 1
SHIFT_PRIOR_STD = 0.1  # about 0; the shift is the change of the median logit
FIXED_PRECISION = 1e11  # holds a coefficient at its prior mean for any hold-out size


class LogitParams(Settings):
    """The recipe keys of `logit`."""

    weights: blending.Weights | None = Field(None, description="Each member's weight, by name; fitted by default.")
    calibrate: bool = Field(True, description="Also fit a slope and an intercept.")


class Logit(Ensemble):
    """Weighted mean of logits, shrunk toward equal weights, with an optional slope and intercept."""

    Params = LogitParams

    def fit(self, held_out: np.ndarray, label: np.ndarray, weight: np.ndarray) -> State:
        """Return the weights, slope and intercept. Those that are not configured are fitted to `held_out`."""
        if self.params.weights is None:
            return self._fit_coefficients(held_out, label, weight)
        member_weights = blending.order_weights(self.params.weights, self.members)
        state = {"weights": member_weights / member_weights.sum(), "slope": np.ones(1), "intercept": np.zeros(1)}
        if self.params.calibrate:  # a regression with the blend as its only member
            blend = self.predict(state, held_out)[:, None]
            return {**self._fit_coefficients(blend, label, weight), "weights": state["weights"]}
        return state

    def check_state(self, state: State) -> None:
        """Check that `state` has one finite weight per member, a slope and an intercept."""
        blending.check_coefficients(state, weights=len(self.members), slope=1, intercept=1)

    def predict(self, state: State, predictions: np.ndarray) -> np.ndarray:
        """Return the combined probability of each row of `predictions`, with the coefficients in `state`."""
        return blending.combine_in_blocks(lambda block: self.combine_columns(state, block.T), predictions)

    def combine_columns(self, state: State, columns: Iterable[np.ndarray]) -> np.ndarray:
        """Return the combined probability from `columns`, one array per member, with the coefficients in `state`."""
        logits = (np.log(p / (1 - p)) for p in map(blending.clip_probabilities, columns))
        score = state["intercept"] + blending.compute_weighted_sum(state["slope"] * state["weights"], logits)
        return blending.clip_probabilities(_sigmoid(score))

    def _fit_coefficients(self, held_out: np.ndarray, label: np.ndarray, weight: np.ndarray) -> State:
        member_count = held_out.shape[1]
        equal_weights = np.full(member_count, 1 / member_count)
        # The logits are centred on their median, so that the slope does not change the overall level of predictions.
        sample = held_out[:: 1 + len(held_out) // blending.BLOCK_SIZE]
        center = _compute_logits(np.array([[np.median(sample)]])).item()

        def build_columns(predictions: np.ndarray) -> np.ndarray:
            return np.vstack([_compute_logits(predictions) - center, np.ones(len(predictions))])

        def compute_losses(score: np.ndarray, label: np.ndarray) -> blending.RowLosses:
            logits = score + center
            p = _sigmoid(logits)
            return blending.RowLosses(-np.log(p) + (1 - label) * logits, p - label, p * (1 - p))

        regression = blending.BoundedRegression(
            build_columns,
            compute_losses,
            prior_mean=np.append(equal_weights, 0),
            prior_precision=self._build_prior_precision(member_count),
            lower_bounds=np.append(np.zeros(member_count), -np.inf),
        )
        solution = regression.fit(held_out, label, blending.scale_to_effective_size(weight, label))
        slope = solution[:-1].sum()
        shift = solution[-1]
        member_weights = solution[:-1] / slope if slope > 0 else equal_weights
        if not self.params.calibrate:
            slope = 1.0
            shift = 0.0
        intercept = shift + (1 - slope) * center
        return {"weights": member_weights, "slope": np.array([slope]), "intercept": np.array([intercept])}

    def _build_prior_precision(self, member_count: int) -> np.ndarray:
        """Return the precision over (v₁ ... vₙ, shift): of each v about their mean, of their sum, and of the shift."""
        slope_precision = SLOPE_PRIOR_STD**-2 if self.params.calibrate else FIXED_PRECISION
        shift_precision = SHIFT_PRIOR_STD**-2 if self.params.calibrate else FIXED_PRECISION
        precision = np.zeros((member_count + 1, member_count + 1))
        precision[:-1, :-1] = (np.eye(member_count) - 1 / member_count) / WEIGHT_PRIOR_STD**2 + slope_precision
        precision[-1, -1] = shift_precision
        return precision


def _compute_logits(predictions: np.ndarray) -> np.ndarray:
    p = blending.clip_and_transpose(predictions)
    return np.log(p / (1 - p))


def _sigmoid(score: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(np.minimum(-score, 700)))
