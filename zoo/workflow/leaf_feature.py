"""The leaves of a forest as categorical columns (He et al. 2014), from one fit on a reserved slice of the rows."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from zoo.artifacts.fit_record import FitRecord
from zoo.artifacts.model_config import restore_model
from zoo.core.registry import get_registry
from zoo.workflow.model_feature import ModelOutput, get_fit_store
from zoo_featurestore.dataset.split import TRAIN, Split
from zoo_featurestore.errors import UserError
from zoo_featurestore.features.base import Part, Rows
from zoo_featurestore.storage.array_file import Pack
lazy from zoo.training.spec import FitSpec
lazy from zoo.workflow.fits import FitStore

MAX_TREES = 100


class Leaves(ModelOutput):
    """One column for each tree of `model`. The forest's training rows get category 0, which prevents leakage."""

    multi_output: ClassVar[bool] = True
    folds: int = Field(5, ge=2, le=100, description="The forest trains on one row, or group, in this many.")

    def list_fit_specs(self, fits: FitStore, split: Split) -> list[FitSpec]:
        """Return the one fit of the forest, on the first of `folds` slices of the training rows of `split`."""
        spec = fits.recipe.models[self.model]
        tree_count = get_registry().get_plugin("model", spec.plugin).get_tree_count(spec.params)
        seed_count = max(spec.seeds, spec.refit_seeds or 1)
        if not 0 < tree_count <= MAX_TREES or seed_count > 1:
            raise UserError(
                f"models.{self.model} is used by a leaves feature, so it must be a tree model with one seed and "
                f"trees <= {MAX_TREES}; got {spec.plugin} with {tree_count} trees and "
                f"seeds or refit_seeds = {seed_count}."
            )
        return [FitSpec(self.model, split.without_test_rows(), spec.params.steps, self.folds)]

    def compute_partitions(self, rows: Rows) -> Iterator[Any]:
        """Yield the leaf columns of each partition of `rows`, with 0 in the forest's training rows and their purge."""
        assert rows.split
        fits = get_fit_store(rows.data)
        find_leaves = self.lookup(rows.state.open_unpublished(), rows.dependency_states)
        get_slices = fits.create_loader(self.list_fit_specs(fits, rows.split)[0]).get_slices
        assert get_slices
        for index in rows.partitions:
            is_hidden = rows.split.read_roles(index) == TRAIN
            if is_hidden.any():
                is_hidden &= get_slices(index) <= 0
            yield {tree: np.where(is_hidden, 0, codes) for tree, codes in find_leaves(rows.part(index)).items()}

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> Callable[[Part], dict[str, np.ndarray]]:
        """Return a function that gives each tree's leaf number, from 1, under the forest in `state`."""
        encoding = FitRecord.from_file(state).model_config.open_encoding(implied)
        forest = restore_model(state, encoding.layout)

        def find_leaves(batch: Part) -> dict[str, np.ndarray]:
            leaves_by_tree = forest.leaves(encoding.encode(batch)).T
            return {str(tree): leaves + 1 for tree, leaves in enumerate(leaves_by_tree, 1)}

        return find_leaves
