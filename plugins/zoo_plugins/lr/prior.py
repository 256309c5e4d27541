"""The earlier rows' loss as a quadratic about the parent's optimum x₀ (a Laplace approximation), for updates.

    loss(x) ≈ g · (x − x₀) + ½ Σ hᵢ (xᵢ − x₀ᵢ)²

h is the accumulated diagonal of the Hessian. g is the negative gradient of the penalties at x₀, since x₀ is optimal.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from zoo.plugin import ParentFit
from zoo_plugins.lbfgs.kernels import dot
from zoo_plugins.lbfgs.optimizer import Objective
from zoo_plugins.state_checks import check_parameters

# The diagonal omits the correlation between fields, so it understates the curvature where they move together.
CURVATURE_FACTOR = 2.0


@dataclass(frozen=True)
class Moments:
    """The `mean` and the `curvature` of `CenteredLoss`. The curvature has a last element for c."""

    mean: np.ndarray
    curvature: np.ndarray

    def add_moments(self, other: Moments, fraction: float) -> Moments:
        """Return the moments of these rows together with those of `other`, which are `fraction` of all rows."""
        return Moments(self.mean + np.float32(fraction) * (other.mean - self.mean), self.curvature + other.curvature)


@dataclass(frozen=True)
class QuadraticPrior:
    """The parent's optimum `center` = (w, c) and its rows' `moments`, in the columns of the new layout."""

    center: np.ndarray
    moments: Moments

    @classmethod
    def from_parent(cls, parent: ParentFit, numeric_count: int) -> Self:
        """Return the prior of `parent`, which has `numeric_count` numeric features. A new level has no earlier rows."""
        state = parent.model.state()
        column_count = len(state["weights"])
        mean = check_parameters(parent.optimizer_state, "mean", (column_count,))
        curvature = check_parameters(parent.optimizer_state, "curvature", (column_count + 1,))
        sources = np.concatenate([np.arange(numeric_count), numeric_count + parent.level_sources])
        is_new = np.concatenate([np.zeros(numeric_count, bool), parent.is_new_level])
        mean_score = state["intercept"] + dot(state["weights"], mean)
        center = np.append(state["weights"][sources], mean_score).astype(np.float32)
        new_curvature = np.append(np.where(is_new, 0, curvature[sources]), curvature[-1]) * np.float32(parent.decay)
        return cls(center, Moments(np.where(is_new, 0, mean[sources]), new_curvature))

    def add_to_objective(self, objective: Objective) -> Objective:
        """Return `objective`, which has the new rows' loss and the penalties, plus the earlier rows' loss."""
        curvature = self.moments.curvature * np.float32(CURVATURE_FACTOR)
        slope = -objective.l2 * self.center
        if objective.l1 is not None:
            slope -= objective.l1 * np.sign(self.center)

        def compute_loss(x: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = objective.loss(x)
            displacement = x - self.center
            prior_gradient = curvature * displacement
            value += dot(slope, displacement) + dot(prior_gradient, displacement) / 2
            gradient += slope + prior_gradient
            return value, gradient

        return replace(objective, loss=compute_loss)
