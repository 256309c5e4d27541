"""The base class of `gbrt` and `rf`: a forest with its steps, state and predictions."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from xxhash import xxh32_intdigest

from zoo.plugin import Binned, Input, Layout, Model, State, require_stored
from zoo_plugins.state_checks import check_parameters
from zoo_plugins.trees.forest import Forest
from zoo_plugins.trees.params import TREES_PER_STEP, HistogramPlan
from zoo_plugins.trees.records import FEATURE
lazy from zoo_plugins.trees.grower import TreeGrower

BUFFER_BYTES = 1 << 21  # the threads' small arrays
BYTES_PER_NODE = 24


class TreeModel(Model[Binned]):
    """An additive model of trees. A subclass defines how they are grown and how their sum becomes a probability."""

    input = "binned"
    bytes_per_row = 10  # a packed gradient and an index in the row order

    def __init__(self, params: Any, layout: Layout, seed: int) -> None:
        super().__init__(params, layout, seed)
        self.forest = Forest()
        self.base_rate = 0.5

    @classmethod
    def get_tree_count(cls, params: Any) -> int:
        """Return the maximum number of trees under `params`."""
        return int(params.trees)

    @abstractmethod
    def grow_trees(self, grower: TreeGrower, seeds: Iterator[int]) -> Iterator[Forest]:
        """Yield the trees that follow `self.forest`, one from `grower` for each of `seeds`."""

    @abstractmethod
    def create_initial_totals(self, row_count: int) -> np.ndarray:
        """Return the array that the trees' values are added to, float32 (`row_count`,)."""

    @abstractmethod
    def compute_probabilities(self, totals: np.ndarray) -> np.ndarray:
        """Return the probabilities for `totals`, the initial totals plus the values of all trees."""

    def create_base_logits(self, row_count: int) -> np.ndarray:
        """Return the logit of the base rate, repeated as float32 (`row_count`,)."""
        return np.full(row_count, math.log(self.base_rate / (1 - self.base_rate)), np.float32)

    def memory(self, rows: int) -> int:
        """Return the bytes of the per-row arrays for `rows` rows, of the histograms and of the forest."""
        feature_count = len(self.layout.sizes)
        params = self.params.resolve_tree_defaults(rows, 0.5, feature_count)
        plan = HistogramPlan.from_params(params, self.layout, rows, feature_count)
        node_count = params.trees * 2 * plan.max_leaves
        forest_bytes = 2 * node_count * BYTES_PER_NODE  # two copies exist while a step's trees are appended
        return int(rows * self.bytes_per_row + plan.estimate_bytes(rows // 65_536 + 1) + forest_bytes + BUFFER_BYTES)

    def fit(self, data: Input[Binned], steps: range) -> Iterator[None]:
        """Grow `TREES_PER_STEP` trees on `data` for each of `steps`."""
        if steps.start == 0:
            self.forest = Forest()
            self.base_rate = data.base_rate
        grower = TreeGrower(self.params, self.layout, data)
        tree_indices = range(len(self.forest), self.params.trees)
        trees = self.grow_trees(grower, (xxh32_intdigest(f"{self.seed} {index}".encode()) for index in tree_indices))
        for _ in steps:
            grower.update_worker_count()
            self.forest = Forest.from_forests([self.forest, *islice(trees, TREES_PER_STEP)])
            yield None

    def predict(self, x: Binned) -> np.ndarray:
        """Return the probability of each row of `x`."""
        return self.create_incremental_predictor()(x)

    def create_incremental_predictor(self) -> Callable[[Binned], np.ndarray]:
        """Return a predictor for one partition that evaluates only the trees added since its previous call."""
        totals = np.zeros(0, np.float32)
        evaluated_count = 0

        def predict_incrementally(x: Binned) -> np.ndarray:
            nonlocal totals, evaluated_count
            if not 0 < evaluated_count <= len(self.forest):
                totals = self.create_initial_totals(len(x))
                evaluated_count = 0
            self.forest.add_values(totals, x, evaluated_count)
            evaluated_count = len(self.forest)
            return self.compute_probabilities(totals.astype(np.float64))

        return predict_incrementally

    def leaves(self, x: Binned) -> np.ndarray:
        """Return the leaf of each row of `x` in each tree, int32 (rows, trees), numbered consecutively from 0."""
        return self.forest.find_leaves(x)

    def state(self) -> State:
        """Return the arrays of the forest, and the base rate."""
        return {**self.forest.to_state(), "base_rate": np.array([self.base_rate])}

    def restore(self, state: State) -> None:
        """Validate and adopt the arrays of `state`."""
        self.forest = Forest.from_state(state, len(self.layout.sizes))
        self.base_rate = float(check_parameters(state, "base_rate", (1,), np.float64)[0])
        require_stored(0 < self.base_rate < 1, "base_rate", f"is {self.base_rate}, expected a value between 0 and 1")

    def importance(self) -> Mapping[str, float]:
        """Return the total gain of each feature's splits."""
        gains = np.bincount(self.forest.nodes[:, FEATURE], self.forest.gains, len(self.layout.names))
        return dict(zip(self.layout.names, gains.tolist(), strict=False))
