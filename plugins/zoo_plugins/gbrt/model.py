"""Gradient boosting on the log loss (Friedman 1999): logit p = logit(base rate) + learning_rate Σ tree(x)."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np
from pydantic import Field

from zoo.plugin import Binned, Input, ParentFit, Range
from zoo_plugins.trees.forest import Forest
from zoo_plugins.trees.model import TreeModel
from zoo_plugins.trees.params import TreeParams
lazy from zoo_plugins.trees.gradients import compute_gradient_norm
lazy from zoo_plugins.trees.grower import TreeGrower
lazy from zoo_plugins.trees.online import bind_totals
lazy from zoo_plugins.trees.refresh import refresh_leaves

MAX_LEAF_VALUE = 2.0  # in logits: the Newton step of a leaf with almost no Hessian is unbounded
# A few random cuts regularise a smooth effect but miss a sharp one, which the search of all cuts then finds.
CUT_PENALTY = 12.0  # a gain is about χ² with one degree of freedom, and the best of many cuts on noise is near this
MAX_PENALIZED_CUTS = 32  # more cuts than this miss too little to repay the second search


class BoostingParams(TreeParams):
    """The recipe keys of `gbrt`."""

    patience: int = Field(5, ge=0, description="Stop after this many steps without improvement; 0 runs every step.")
    trees: int = Field(2000, ge=1, le=100_000, description="Maximum trees; a step is ten.")
    learning_rate: float | None = Field(None, gt=0, le=1, description="Shrinkage per tree; default by data size.")
    l2: float = Field(30.0, ge=0, le=1e9, description="Hessian added to each leaf to shrink its value.")

    def compute_defaults(self, fisher_information: float, feature_count: int) -> dict[str, float]:
        """Return larger trees, more cuts and a higher learning rate for more `fisher_information`."""
        cut_count = min(255, max(4, round(fisher_information**0.5 / 10)))
        defaults = {
            "learning_rate": min(0.1, max(0.03, 0.004 * fisher_information**0.25)),
            "leaves": max(6, round(fisher_information**0.3)),
            "min_leaf": 20,
            "column_sample": 0.3,
            "cuts": cut_count,
        }
        if (self.cuts or cut_count) <= MAX_PENALIZED_CUTS:
            defaults["cut_penalty"] = CUT_PENALTY
        return defaults


class BoostedTrees(TreeModel):
    """Gradient-boosted trees on binned features."""

    Params = BoostingParams
    search: ClassVar[Mapping[str, Range]] = {
        "learning_rate": Range(0.01, 0.2, log=True),
        "leaves": Range(4, 128, log=True),
        "min_leaf": Range(5, 500, log=True),
        "l2": Range(1.0, 1000.0, log=True),
        "cuts": Range(1, 255, log=True),
        "thinning": Range(0.0, 4.0),
        "column_sample": Range(0.1, 1.0),
    }
    step_setting = "learning_rate"
    bytes_per_row = TreeModel.bytes_per_row + 4  # plus a logit
    supports_update = True

    def grow_trees(self, grower: TreeGrower, seeds: Iterator[int]) -> Iterator[Forest]:
        """Yield one shrunken tree for each of `seeds`, fitted to the gradients of all earlier trees."""
        logits = [self.create_initial_totals(row_count) for row_count in grower.data.sizes]

        def update_logits(trees: Forest, index: int, reader: int) -> float:
            """Add `trees` to the logits of partition `index`, and return its new Σ |g|."""
            partition = grower.data[index]
            trees.add_values(logits[index], partition.x)
            return float(compute_gradient_norm(logits[index], partition.label, partition.weight))

        pending_trees = self.forest  # not yet included in `logits`
        for seed in seeds:
            gradient_norm = sum(grower.map_partitions(partial(update_logits, pending_trees)))
            tree = grower.grow_tree(logits, gradient_norm, seed)
            values = (tree.values * grower.params.learning_rate).clip(-MAX_LEAF_VALUE, MAX_LEAF_VALUE)
            pending_trees = replace(tree, values=values)
            yield pending_trees

    def update(self, data: Input[Binned], parent: ParentFit) -> None:
        """Keep the splits of `parent`, and move its leaf values toward `data`."""
        self.base_rate = parent.model.base_rate
        logits = [self.create_initial_totals(row_count) for row_count in data.sizes]
        share = data.rows / (data.rows + parent.row_count)
        self.forest = refresh_leaves(parent.model.forest, data, logits, share, self.params.l2)

    def bind_scores(self, x: Binned, out: np.ndarray) -> Callable[[], object]:
        """Return a function that writes the logits of `x` to `out`."""
        return bind_totals(self.forest, self.create_initial_totals(1)[0], x, out)

    def convert_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return the probabilities for the logits `scores`."""
        return self.compute_probabilities(scores)

    def create_initial_totals(self, row_count: int) -> np.ndarray:
        """Return the logit of the base rate for `row_count` rows."""
        return self.create_base_logits(row_count)

    def compute_probabilities(self, totals: np.ndarray) -> np.ndarray:
        """Return σ(`totals`)."""
        return 1 / (1 + np.exp(-totals.clip(-30, 30)))
