"""A random forest (Breiman 2001): p is the mean, over the trees, of the positive rate in the row's leaf.

Every tree is a Newton step from the base rate b. Its gain is then the decrease in Gini impurity, and a leaf's rate is
b + b (1 - b) value. The mean is then calibrated on the out-of-bag rows, if `row_sample` leaves any.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from zoo.plugin import Binned, Input, Layout, Range, State, check_array
from zoo_plugins.rf.calibration import apply_calibration, build_histogram, compute_logits, fit_calibration
from zoo_plugins.state_checks import check_parameters
from zoo_plugins.trees.forest import Forest
from zoo_plugins.trees.model import TreeModel
from zoo_plugins.trees.params import TreeParams
lazy from zoo_plugins.trees.gradients import compute_gradient_norm
lazy from zoo_plugins.trees.grower import TreeGrower

MIN_RELATIVE_RATE = 1e-3  # of p and 1 - p, relative to their priors, even if every leaf is pure


class ForestParams(TreeParams):
    """The recipe keys of `rf`."""

    patience: int = Field(0, ge=0, description="Stop after this many steps without improvement; 0 runs every step.")
    row_sample: float = Field(0.7, gt=0, le=1, description="Fraction of the rows sampled for each tree.")
    thinning: float = Field(1.0, ge=0, le=100, description="Subsample rows with a gradient below this times the mean.")

    def compute_defaults(self, fisher_information: float, feature_count: int) -> dict[str, float]:
        """Return larger leaves for more `fisher_information`, and about 1.7 √`feature_count` features per node."""
        return {
            "leaves": 1024,
            "min_leaf": max(15, round(fisher_information**0.5 / 3)),
            "cuts": 32,
            "column_sample": min(1.0, 1.7 / feature_count**0.5),
        }


class RandomForest(TreeModel):
    """A random forest on binned features."""

    Params = ForestParams
    search: ClassVar[Mapping[str, Range]] = {
        "min_leaf": Range(2, 200, log=True),
        "l2": Range(0.1, 30.0, log=True),
        "cuts": Range(1, 255, log=True),
        "row_sample": Range(0.3, 1.0),
        "column_sample": Range(0.05, 0.6, log=True),
    }
    bytes_per_row = TreeModel.bytes_per_row + 8  # plus the sum and the count of its out-of-bag values

    def __init__(self, params: Any, layout: Layout, seed: int) -> None:
        super().__init__(params, layout, seed)
        self._calibration: np.ndarray | None = None  # (intercept, slope)
        self._out_of_bag = np.zeros((2, 0), np.float32)  # each training row's sum of values, and its count of trees

    def fit(self, data: Input[Binned], steps: range) -> Iterator[None]:
        """Grow trees on `data`, and refit the out-of-bag calibration after each of `steps`."""
        if steps.start == 0:
            self._out_of_bag = np.zeros((2, data.rows), np.float32)
        check_array("_out_of_bag", self._out_of_bag, dtype=np.float32, shape=(2, data.rows))
        for _ in super().fit(data, steps):
            if self.params.row_sample < 1:
                self._calibration = fit_calibration(self._build_histograms(data), self.base_rate, data.rows)
            yield None

    def grow_trees(self, grower: TreeGrower, seeds: Iterator[int]) -> Iterator[Forest]:
        """Yield one independent tree for each of `seeds`, and add its values to the rows that it did not sample."""
        logits = self.create_base_logits(max(grower.data.sizes))
        out_of_bag = self._split_out_of_bag(grower.data)

        def compute_partition_norm(index: int, reader: int) -> float:
            partition = grower.data[index]
            return float(compute_gradient_norm(logits, partition.label, partition.weight))

        def add_out_of_bag(tree: Forest, index: int, reader: int) -> None:
            totals, counts = out_of_bag[index]
            values = self.create_initial_totals(len(totals))
            tree.add_values(values, grower.data[index].x)
            is_out_of_bag = grower.packed_gradients[index] == 0
            totals += values * is_out_of_bag
            counts += is_out_of_bag

        gradient_norm = sum(grower.map_partitions(compute_partition_norm))
        for seed in seeds:
            tree = grower.grow_tree([logits] * len(grower.data), gradient_norm, seed)
            if self.params.row_sample < 1:
                grower.map_partitions(partial(add_out_of_bag, tree))
            yield tree

    def create_initial_totals(self, row_count: int) -> np.ndarray:
        """Return zeros for `row_count` rows."""
        return np.zeros(row_count, np.float32)

    def compute_probabilities(self, totals: np.ndarray) -> np.ndarray:
        """Return the mean leaf rate for `totals`, calibrated if the model has a calibration."""
        rates = self._compute_rates(totals, max(1, len(self.forest)))
        return rates if self._calibration is None else apply_calibration(self._calibration, compute_logits(rates))

    def state(self) -> State:
        """Return the forest, the calibration and, for resuming, the out-of-bag sums."""
        calibration = {} if self._calibration is None else {"calibration": self._calibration}
        return {**super().state(), **calibration, "_out_of_bag": self._out_of_bag}

    def restore(self, state: State) -> None:
        """Validate and adopt the arrays of `state`."""
        super().restore(state)
        self._calibration = check_parameters(state, "calibration", (2,), np.float64) if "calibration" in state else None
        self._out_of_bag = state.get("_out_of_bag", np.zeros((2, 0), np.float32))

    def _compute_rates(self, totals: np.ndarray, tree_counts: np.ndarray | int) -> np.ndarray:
        """Return the mean leaf rate of rows whose values sum to `totals` over `tree_counts` trees."""
        base_rate = self.base_rate
        rates = base_rate + totals * (base_rate * (1 - base_rate) / tree_counts)
        return rates.clip(MIN_RELATIVE_RATE * base_rate, 1 - MIN_RELATIVE_RATE * (1 - base_rate))

    def _split_out_of_bag(self, data: Input[Binned]) -> list[np.ndarray]:
        return np.split(self._out_of_bag, np.cumsum(data.sizes)[:-1], axis=1)

    def _build_histograms(self, data: Input[Binned]) -> Iterator[np.ndarray]:
        for partition, (totals, counts) in zip(data, self._split_out_of_bag(data), strict=True):
            rates = self._compute_rates(totals.astype(np.float64), np.maximum(counts, 1))
            yield build_histogram(partition, counts > 0, rates)
