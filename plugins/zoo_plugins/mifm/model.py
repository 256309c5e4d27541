"""The `mifm` model: its parameters, initialisation, steps and state.

A factorisation machine M scores each event in a row's bag, and the row is positive if any event is (noisy-OR):

    p = 1 − (1 − σ(leak)) · Π (1 − σ(M(event)))

The leak models causes outside the log, and is the logit of an empty bag. SGD finds a starting point; L-BFGS then
minimises  Σ weight · log loss + ½ l2 ‖w‖² + ½ l2_factors ‖v‖².
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import ClassVar

import numpy as np
from pydantic import Field

from zoo.plugin import Bags, Input, Model, ModelParams, Range, State
from zoo_plugins.state_checks import check_parameters
lazy from zoo_plugins.lbfgs.optimizer import Lbfgs, Objective
lazy from zoo_plugins.mifm.kernels import BIAS, FIRST_FEATURE, FLAG, LANES, LEAK
lazy from zoo_plugins.mifm.passes import MiniBatchAdaGrad, compute_hazards, compute_log_loss, estimate_event_weights

ITERATIONS_PER_STEP = 5
TOLERANCE = 1e-6
MAX_HAZARD = 30.0  # p stays below 1
INITIAL_FLAGGED_RATIO = 15  # initial hazard of an average bag's flagged events, relative to its unflagged events
EPSILON = 1e-3  # keeps divisors positive when a penalty is 0
OPTIMIZER_VECTOR_COUNT = 24  # peak count of table-sized vectors in L-BFGS
SPARSE_GRADIENT_COUNT = 3


class MifmParams(ModelParams):
    """The recipe keys of `mifm`."""

    min_count: int = Field(5, ge=1, description="Levels with fewer training events share the rare level.")
    k: int = Field(4, ge=0, le=15, description="Factors per feature; 0 disables the interactions.")
    epochs: int = Field(2, ge=1, description="Passes of SGD; each is a step.")
    iterations: int = Field(10, ge=0, description="Maximum L-BFGS iterations after SGD; a step is five.")
    learning_rate: float = Field(0.1, gt=0, le=10, description="AdaGrad learning rate.")
    l2: float = Field(10.0, ge=0, description="L2 penalty on the weights, relative to the summed loss.")
    l2_factors: float = Field(100.0, ge=0, description="L2 penalty on the factors, relative to the summed loss.")

    @property
    def steps(self) -> int:
        """One step per epoch, and then one per `ITERATIONS_PER_STEP` iterations."""
        return self.epochs + math.ceil(self.iterations / ITERATIONS_PER_STEP)


class Mifm(Model[Bags]):
    """Multi-instance factorisation machine: noisy-OR over the events in a row's bag."""

    Params = MifmParams
    input = "bags"
    search: ClassVar = {
        "k": (2, 4, 8),
        "learning_rate": Range(0.02, 0.5, log=True),
        "l2": Range(0.3, 300.0, log=True),
        "l2_factors": Range(1.0, 1000.0, log=True),
    }
    step_setting = "learning_rate"

    _table: np.ndarray  # float32 (features, 1 + k); `kernels.py` describes the layout
    _squared_gradients: np.ndarray  # float32 (features, 2): AdaGrad's Σ g², of w and of v
    _lbfgs_state: State

    def memory(self, rows: int) -> int:
        """Return the bytes of the optimisers' vectors, which do not depend on `rows`."""
        feature_count = self.layout.levels + len(self.layout.numbers)
        return feature_count * (4 * (1 + self.params.k) * OPTIMIZER_VECTOR_COUNT + 72 * SPARSE_GRADIENT_COUNT)

    def fit(self, data: Input[Bags], steps: range) -> Iterator[None]:
        """Train on `data`. Those of `steps` below `epochs` are SGD epochs, and the rest run L-BFGS."""
        params = self.params
        if steps.start == 0:
            self._initialize_table(data)
        yield from self._run_sgd(data, range(steps.start, min(steps.stop, params.epochs)))
        lbfgs_steps = range(max(steps.start, params.epochs), steps.stop)
        if lbfgs_steps:
            yield from self._run_lbfgs(data, lbfgs_steps)

    def predict(self, x: Bags) -> np.ndarray:
        """Return the probability of each row of `x`."""
        return -np.expm1(-np.minimum(compute_hazards(self._table, x), MAX_HAZARD))

    def state(self) -> State:
        """Return the parameter table, AdaGrad's Σ g² and, for resuming, the L-BFGS state."""
        return {**self._lbfgs_state, "table": self._table, "squares": self._squared_gradients}

    def restore(self, state: State) -> None:
        """Validate and adopt the arrays of `state`."""
        row_count = FIRST_FEATURE + len(self.layout.numbers) + self.layout.levels + LANES
        self._table = check_parameters(state, "table", (row_count, 1 + self.params.k))
        self._squared_gradients = check_parameters(state, "squares", (row_count, 2))
        self._lbfgs_state = {name: array for name, array in state.items() if name.startswith("_")}

    def importance(self) -> dict[str, float]:
        """Return √(Σ parameter² · curvature) per feature; its square approximates the loss increase without it."""
        names = ("(flag)", *self.layout.numbers, *self.layout.names)
        dense_count = 1 + len(self.layout.numbers)
        saliencies = (self._table**2 * self._estimate_curvature()).sum(axis=1)
        feature_starts = FLAG + np.concatenate([np.arange(dense_count), dense_count + self.layout.offsets])
        return dict(zip(names, np.sqrt(np.add.reduceat(saliencies, feature_starts)[:-1]).tolist(), strict=True))

    def _initialize_table(self, data: Input[Bags]) -> None:
        """Draw small random factors. The leak and an average bag's events each get half the base rate's hazard.

        Flagged events are few, so they start with a higher hazard, which SGD would need many epochs to reach.
        """
        layout = self.layout
        rng = np.random.default_rng([self.seed, 0])
        row_count = FIRST_FEATURE + len(layout.numbers) + layout.levels
        table = rng.random((row_count + LANES, 1 + self.params.k), np.float32) - np.float32(0.5)
        table *= np.float32(0.5 / math.sqrt(1 + len(layout.names) + len(layout.numbers)))
        table[:, 0] = 0
        table[:FLAG] = 0
        table[row_count:] = 0
        mean_unflagged, mean_flagged = np.sum(list(data.map(estimate_event_weights)), axis=0) / data.weight
        flag_odds_ratio = 1 + INITIAL_FLAGGED_RATIO * mean_unflagged * min(mean_flagged, 1) / max(mean_flagged, 1)
        leak_hazard = -math.log1p(-data.base_rate) / 2
        event_hazard = leak_hazard / max(mean_unflagged + flag_odds_ratio * mean_flagged, 0.1)
        leak_odds, event_odds = np.expm1([leak_hazard, event_hazard])
        table[[LEAK, BIAS, FLAG], 0] = np.log([leak_odds, event_odds, flag_odds_ratio])
        self._table = table
        self._squared_gradients = np.zeros((len(table), 2), np.float32)
        self._lbfgs_state = {}

    def _run_sgd(self, data: Input[Bags], epochs: range) -> Iterator[None]:
        params = self.params
        # With this damping a rare level ends near −Σg / l2, its penalised optimum, without decaying the whole table.
        damping = np.array([params.l2, params.l2_factors], np.float32) * params.epochs + EPSILON
        optimizer = MiniBatchAdaGrad(self._table, self._squared_gradients, params.learning_rate, damping)
        for epoch in epochs:
            optimizer.run_epoch(data, np.random.default_rng([self.seed, 1 + epoch]))
            yield None

    def _run_lbfgs(self, data: Input[Bags], steps: range) -> Iterator[None]:
        params = self.params
        if steps.start == params.epochs:
            # Rare levels still hold their random initial factors, whose penalty would dominate the line search.
            curvature = self._estimate_curvature()[:, 1:]
            self._table[:, 1:] *= curvature / (curvature + params.l2_factors + EPSILON)
        optimizer = Lbfgs(self._build_objective(data), self._table.ravel(), self._lbfgs_state)
        for step in steps:
            self._lbfgs_state = {}  # releases the references to the optimiser's older vectors
            remaining_iterations = params.iterations - (step - params.epochs) * ITERATIONS_PER_STEP
            is_improving = optimizer.run_iterations(min(ITERATIONS_PER_STEP, remaining_iterations), TOLERANCE)
            self._table = optimizer.point.x.reshape(self._table.shape)
            self._lbfgs_state = optimizer.to_state()
            yield None
            if not is_improving:
                return

    def _build_objective(self, data: Input[Bags]) -> Objective:
        """Return the loss on `data` over the flattened table. The bias, the leak and the flag's w have no penalty."""
        l2 = np.full_like(self._table, self.params.l2_factors)
        l2[:, 0] = self.params.l2
        l2[:FLAG] = 0
        l2[FLAG, 0] = 0

        def compute_flat_loss(x: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = compute_log_loss(x.reshape(l2.shape), data)
            return value, gradient.ravel()

        inverse_curvature = 1 / (self._estimate_curvature() + l2 + EPSILON)
        return Objective(compute_flat_loss, partial(np.multiply, inverse_curvature.ravel()), l2.ravel())

    def _estimate_curvature(self) -> np.ndarray:
        """Return the Hessian's diagonal, estimated by an epoch's squared gradients (the Fisher information)."""
        return np.repeat(self._squared_gradients / self.params.epochs, (1, self.params.k), axis=1)
