"""Loads the rows of a split, partition by partition, encoded for one model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from zoo.core.inputs import Partition
from zoo.core.partitioned_input import Input
from zoo.core.spill_cache import SpillCache
from zoo.encoding.encoder import Encoding
from zoo_featurestore.columns.column import Column
from zoo_featurestore.columns.dictionary import Dictionary
from zoo_featurestore.dataset.split import PREDICT, TRAIN, Split
from zoo_featurestore.errors import UserError
from zoo_featurestore.features.base import Part
from zoo_featurestore.runtime.context import Runtime

SAMPLE_ROW_COUNT = 1024


class TrainingTotals(NamedTuple):
    """The total weight of the training rows, and the positive share of it."""

    weight: float
    base_rate: float


@dataclass(frozen=True)
class PartitionLoader:
    """Encodes `columns` for the rows of `split`. Training uses a seeded share `keep_negatives` of the negative rows.

    `get_slices` returns each row's slice for a partition index. If it is given, training uses only slice 0.
    """

    columns: Mapping[str, Column]
    encoding: Encoding
    split: Split
    keep_negatives: float = 1.0
    get_slices: Callable[[int], np.ndarray] | None = None
    _dictionaries: dict[str, Dictionary | None] = field(default_factory=dict)

    @cached_property
    def training_row_counts(self) -> dict[int, int]:
        """The training row count of each partition that has training rows."""
        partitions = (index for index, count in enumerate(self.split.count_rows(TRAIN)) if count)
        counts = {index: np.count_nonzero(self.get_training_weights(index)) for index in partitions}
        return {index: int(count) for index, count in counts.items() if count}

    @property
    def training_row_count(self) -> int:
        """The number of rows with a positive training weight."""
        return sum(self.training_row_counts.values())

    @property
    def prediction_row_count(self) -> int:
        """The number of validation or test rows."""
        return sum(self.split.count_rows(PREDICT))

    @property
    def prediction_partitions(self) -> list[int]:
        """The indexes of the partitions that have prediction rows."""
        return [index for index, count in enumerate(self.split.count_rows(PREDICT)) if count]

    @cached_property
    def totals(self) -> TrainingTotals:
        """The training rows' weight and base rate. Raises `UserError` if a class has no row."""
        class_weights = np.zeros(2)
        for index in self.training_row_counts:
            labels = self.split.read_labels(index).astype(np.intp)
            class_weights += np.bincount(labels, self.get_training_weights(index), 2)
        negative_weight, positive_weight = class_weights
        if not negative_weight:
            raise UserError(
                f"with keep_negatives = {self.keep_negatives}, the {self.training_row_count:,} training rows contain "
                "no negative label. Increase keep_negatives."
            )
        if not positive_weight:
            raise UserError(
                f"the {self.training_row_count:,} training rows of the model's slice contain no positive label. "
                "Decrease folds in the leaves feature that uses this model."
            )
        total_weight = negative_weight + positive_weight
        return TrainingTotals(float(total_weight), float(positive_weight / total_weight))

    def encode_rows(self, index: int, mask: np.ndarray) -> Any:
        """Return the encoded rows of partition `index` where `mask` is true."""
        if mask.all():
            values = {name: column[index] for name, column in self.columns.items()}
        else:
            rows = np.flatnonzero(mask)
            values = {name: column[index][rows] for name, column in self.columns.items()}
        return self.encoding.encode(Part(values, self._get_dictionary))

    def get_training_mask(self, index: int) -> np.ndarray:
        """Return the mask of the training rows of partition `index`, before negative sampling."""
        is_training = self.split.read_roles(index) == TRAIN
        if self.get_slices and is_training.any():
            return is_training & (self.get_slices(index) == 0)
        return is_training

    def get_training_weights(self, index: int) -> np.ndarray:
        """Return the row weights of partition `index`: 0 outside the training rows, and for dropped negatives."""
        weights = self.split.read_weights(index)
        if self.get_slices:
            weights = weights * self.get_training_mask(index)
        if self.keep_negatives == 1:
            return weights
        generator = np.random.default_rng([self.split.seed, index, *b"negatives"])
        is_sampled = generator.random(len(weights)) < self.keep_negatives
        return weights * (is_sampled | (self.split.read_labels(index) > 0))

    def load_prediction_rows(self, index: int) -> Any:
        """Return the encoded prediction rows of partition `index`."""
        return self.encode_rows(index, self.split.read_roles(index) == PREDICT)

    def load_training_rows(self, index: int, max_row_count: int | None = None) -> Partition[Any]:
        """Return the training rows of partition `index`, or only the first `max_row_count` of them."""
        weights = self.get_training_weights(index)
        mask = weights > 0
        if max_row_count is not None:
            mask &= mask.cumsum() <= max_row_count
        return Partition(self.encode_rows(index, mask), self.split.read_labels(index)[mask], weights[mask])

    def load_training_sample(self) -> Partition[Any]:
        """Return the first `SAMPLE_ROW_COUNT` training rows of the first partition that has any."""
        return self.load_training_rows(next(iter(self.training_row_counts)), SAMPLE_ROW_COUNT)

    def create_input(
        self, runtime: Runtime, cache: SpillCache, keep: bool, reopen: Callable[[], Input[Any]] | None = None
    ) -> Input[Any]:
        """Return the training rows as a model's input. With `keep`, encoded partitions are stored in `cache`.

        `reopen` is a picklable function that builds the same input on another worker of a cluster.
        """
        partitions = list(self.training_row_counts)
        sizes = tuple(self.training_row_counts.values())

        def load_partition(position: int) -> Partition[Any]:
            return self.load_training_rows(partitions[position])

        return Input(sizes, self.totals.weight, self.totals.base_rate, load_partition, runtime, cache, keep, reopen)

    def _get_dictionary(self, name: str) -> Dictionary | None:
        if name not in self._dictionaries:
            self._dictionaries[name] = self.columns[name].load_dictionary()
        return self._dictionaries[name]
