"""The `lr` model: its parameters, steps and state.   p = σ(b + w · x)

It minimises  Σ weight · log loss + ½ l2 ‖w‖² + l1 ‖w‖₁  by L-BFGS (OWL-QN when l1 > 0). b has no penalty.
By default each feature has a separate l2, which `evidence.py` estimates in the first steps.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar

import numpy as np
from pydantic import Field

from zoo.plugin import Input, Model, ModelParams, ParentFit, Range, Sparse, State, check_array
from zoo_plugins.state_checks import check_parameters
lazy from zoo_plugins.lbfgs.optimizer import Lbfgs, Objective
lazy from zoo_plugins.lr.evidence import estimate_penalties
lazy from zoo_plugins.lr.kernels import compute_scores
lazy from zoo_plugins.lr.loss import CenteredLoss
lazy from zoo_plugins.lr.prior import Moments, QuadraticPrior

ITERATIONS_PER_STEP = 10
UPDATE_ITERATIONS = 20
INITIAL_L2 = 15.0
L2_ESTIMATION_STEPS = 4  # steps after the first that begin by estimating the penalties
OPTIMIZER_VECTOR_COUNT = 34  # peak count of weight-sized vectors in L-BFGS
PROBE_VECTOR_COUNT = 20  # additional vectors while the penalties are estimated
MAX_LOGIT = 35.0  # σ stays strictly inside (0, 1)


class LrParams(ModelParams):
    """The recipe keys of `lr`."""

    l2: float | None = Field(
        None, ge=0, description="L2 penalty on the summed loss; by default estimated per feature (with `l1`: 15)."
    )
    l1: float = Field(0.0, ge=0, description="L1 penalty on the summed loss.")
    iterations: int = Field(200, ge=1, description="Maximum L-BFGS iterations; a step is ten.")
    tolerance: float = Field(
        1e-6, ge=0, description="Stop when the predicted decrease is below this fraction of the loss."
    )

    @property
    def steps(self) -> int:
        """One step per `ITERATIONS_PER_STEP` iterations."""
        return math.ceil(self.iterations / ITERATIONS_PER_STEP)

    @property
    def estimates_l2(self) -> bool:
        """Whether the L2 penalties are estimated from the training rows."""
        return self.l2 is None and not self.l1


def _compute_importance(loss: CenteredLoss, x: np.ndarray) -> np.ndarray:
    return np.sqrt(loss.sum_by_feature(x * x * loss.curvature) / loss.curvature[-1])


class Lr(Model[Sparse]):
    """Logistic regression with L2 and L1 penalties, for millions of sparse columns."""

    Params = LrParams
    input = "sparse"
    search: ClassVar = {"l2": Range(0.3, 300.0, log=True), "l1": (0, 0.1, 1)}
    step_setting = "iterations"
    supports_update = True

    _state: State
    _moments: Moments

    def memory(self, rows: int) -> int:
        """Return the bytes of the optimiser's vectors, which do not depend on `rows`."""
        vector_count = OPTIMIZER_VECTOR_COUNT
        if self.params.estimates_l2:
            vector_count += PROBE_VECTOR_COUNT
        return 4 * (self.layout.levels + len(self.layout.numbers)) * vector_count

    def fit(self, data: Input[Sparse], steps: range) -> Iterator[None]:
        """Run `ITERATIONS_PER_STEP` L-BFGS iterations on `data` for each of `steps`, until convergence."""
        params = self.params
        loss = CenteredLoss(data, self.layout)
        self._moments = Moments(loss.mean, loss.curvature)
        if steps.start == 0:
            self._state = {
                "weights": np.zeros_like(loss.mean),
                "_centre": np.array([math.log(data.base_rate / (1 - data.base_rate))], np.float32),
                "l2": np.full(len(loss.feature_starts) - 1, INITIAL_L2 if params.l2 is None else params.l2),
            }
        l2 = self._state["l2"]
        x = np.concatenate([self._state["weights"], self._state["_centre"]])
        optimizer = Lbfgs(self._build_objective(loss, l2), x, self._state)
        for step in steps:
            self._state = {}  # releases the references to the optimiser's older vectors
            if params.estimates_l2 and 0 < step <= L2_ESTIMATION_STEPS:
                l2 = estimate_penalties(optimizer, loss, INITIAL_L2, self.seed)
                optimizer = Lbfgs(self._build_objective(loss, l2), optimizer.point.x, {})
            iteration_count = min(ITERATIONS_PER_STEP, params.iterations - step * ITERATIONS_PER_STEP)
            is_improving = optimizer.run_iterations(iteration_count, params.tolerance)
            x = optimizer.point.x
            self._state = {
                "weights": x[:-1],
                "intercept": np.array([loss.compute_intercept(x)]),
                "_centre": x[-1:],
                **optimizer.to_state(),
                "l2": l2,
                "importance": _compute_importance(loss, x),
            }
            yield None
            has_pending_estimate = params.estimates_l2 and step < L2_ESTIMATION_STEPS
            if not is_improving and not has_pending_estimate:
                return

    def get_optimizer_state(self) -> State:
        """Return the mean row, and the diagonal of the Hessian of all rows so far."""
        return {"mean": self._moments.mean, "curvature": self._moments.curvature}

    def update(self, data: Input[Sparse], parent: ParentFit) -> None:
        """Minimise the loss on `data` plus a quadratic approximation of the objective that `parent` minimised."""
        loss = CenteredLoss(data, self.layout)
        new_moments = Moments(loss.mean, loss.curvature)
        prior = QuadraticPrior.from_parent(parent, len(self.layout.numbers))
        self._moments = prior.moments.add_moments(new_moments, data.rows / (data.rows + parent.row_count))
        loss.mean = prior.moments.mean  # the prior's coordinates
        loss.curvature = self._moments.curvature
        l2 = parent.model.state()["l2"]
        optimizer = Lbfgs(prior.add_to_objective(self._build_objective(loss, l2)), prior.center, {})
        optimizer.run_iterations(min(UPDATE_ITERATIONS, self.params.iterations), 0)
        x = optimizer.point.x
        self._state = {
            "weights": x[:-1],
            "intercept": np.array([loss.compute_intercept(x)]),
            "l2": l2,
            "importance": _compute_importance(loss, x),
        }

    def predict(self, x: Sparse) -> np.ndarray:
        """Return the probability of each row of `x`."""
        scores = np.empty(len(x))
        self.bind_scores(x, scores)()
        return self.convert_scores(scores)

    def bind_scores(self, x: Sparse, out: np.ndarray) -> Callable[[], object]:
        """Return a function that writes w · x for each row of `x` to `out`."""
        return partial(compute_scores, x.hot.starts, x.hot.levels, x.hot.values, x.numbers, self._state["weights"], out)

    def convert_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return σ(`scores` + intercept)."""
        logits = scores + self._state["intercept"]
        return 1 / (1 + np.exp(-logits.clip(-MAX_LOGIT, MAX_LOGIT)))

    def state(self) -> State:
        """Return the weights, the intercept, the penalties, the importances and, for resuming, the optimiser state."""
        return self._state

    def restore(self, state: State) -> None:
        """Validate and adopt the arrays of `state`."""
        numeric_count = len(self.layout.numbers)
        check_parameters(state, "weights", (numeric_count + self.layout.levels,))
        check_parameters(state, "intercept", (1,), np.float64)
        for name in ("l2", "importance"):
            check_array(name, state[name], dtype=np.floating, shape=(numeric_count + len(self.layout.names),))
        self._state = state

    def importance(self) -> dict[str, float]:
        """Return the approximate standard deviation, over the training rows, of each feature's term in the score."""
        return dict(zip(self.layout.numbers + self.layout.names, self._state["importance"].tolist(), strict=True))

    def _build_objective(self, loss: CenteredLoss, l2_by_feature: np.ndarray) -> Objective:
        """Return `loss` with a diagonal preconditioner, and penalties on every coordinate except the last."""
        l2 = np.zeros_like(loss.curvature)
        l2[:-1] = l2_by_feature.astype(np.float32).repeat(np.diff(loss.feature_starts))
        l1 = None
        if self.params.l1:
            l1 = np.zeros_like(loss.curvature)
            l1[:-1] = self.params.l1
        inverse_curvature = 1 / np.maximum(loss.curvature + l2, 1e-12)
        return Objective(loss, partial(np.multiply, inverse_curvature), l2, l1)
