"""The rows that an update trains on: a selection of the rows of a table of new data."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from zoo_featurestore.columns.column import Values, repartition_values
from zoo_featurestore.dataset.metadata import PeriodCounts, SplitMetadata
from zoo_featurestore.dataset.parsed_files import LABEL, WEIGHT
from zoo_featurestore.dataset.split import TRAIN, Split, compute_weight_scale
from zoo_featurestore.dataset.table import Table
from zoo_featurestore.readers.times import compute_periods
from zoo_featurestore.storage.array_file import PackWriter


@dataclass(frozen=True)
class NewRows:
    """The rows of `table` with a time from `start_time` up to `stop_time`, in partitions of their own.

    A bound of None does not apply. Both are None if the table has no time column.
    """

    table: Table
    start_time: int | None = None
    stop_time: int | None = None

    @cached_property
    def _masks(self) -> Sequence[np.ndarray]:
        masks = [np.ones(size, bool) for size in self.table.partition_sizes]
        if time := self.table.spec.time:
            for index, mask in enumerate(masks):
                times = self.table.columns[time.column].read_array(index)
                if self.start_time is not None:
                    mask &= times >= self.start_time
                if self.stop_time is not None:
                    mask &= times < self.stop_time
        return masks

    @property
    def row_count(self) -> int:
        """The number of selected rows."""
        return int(sum(map(np.count_nonzero, self._masks)))

    def iter_values(self, name: str) -> Iterator[Values]:
        """Yield the column `name` for each partition, in the codes of `table`."""
        chunks = zip(self.table.columns[name], self._masks, strict=True)
        return repartition_values(values if mask.all() else values[np.flatnonzero(mask)] for values, mask in chunks)

    def read_arrays(self, name: str) -> list[np.ndarray]:
        """Return the single-valued column `name` for each partition."""
        return [np.asarray(values) for values in self.iter_values(name)]

    @cached_property
    def labels(self) -> list[np.ndarray]:
        """The labels of each partition."""
        return self.read_arrays(LABEL)

    @cached_property
    def times(self) -> list[np.ndarray]:
        """The times of each partition, in seconds; all 0 without a time column."""
        time = self.table.spec.time
        return self.read_arrays(time.column) if time else [np.zeros(len(labels), np.int64) for labels in self.labels]

    @cached_property
    def periods(self) -> list[np.ndarray]:
        """The calendar period of the rows of each partition; all 0 without a time column."""
        time = self.table.spec.time
        return [compute_periods(times, time.period if time else "none") for times in self.times]

    @cached_property
    def period_counts(self) -> list[PeriodCounts]:
        """The rows and the positives of each calendar period, in time order."""
        periods, indexes, row_counts = np.unique(np.concatenate(self.periods), return_inverse=True, return_counts=True)
        positive_counts = np.bincount(indexes, np.concatenate(self.labels)).astype(np.int64)
        return list(map(PeriodCounts, periods.tolist(), row_counts.tolist(), positive_counts.tolist(), strict=True))

    def read_weights(self) -> list[np.ndarray]:
        """Return the weights of each partition, without the correction for `data.negative_rate`."""
        if WEIGHT in self.table.columns:
            return self.read_arrays(WEIGHT)
        return [np.ones(len(labels)) for labels in self.labels]

    def compute_class_weights(self) -> np.ndarray:
        """Return the total weight of the negative and of the positive rows."""
        pairs = zip(self.labels, self.read_weights(), strict=True)
        return sum((np.bincount(labels.astype(np.intp), weights, 2) for labels, weights in pairs), np.zeros(2))

    def write_split(self, path: Path, seed: int) -> Split:
        """Write to `path` the split in which every row is a training row, and return it."""
        has_weights = WEIGHT in self.table.columns
        scale = 1.0
        if has_weights:
            scale = compute_weight_scale(self.table, [np.full(size, TRAIN) for size in self.table.partition_sizes])
        negative_weight, positive_weight = (scale * self.compute_class_weights()).tolist()
        with PackWriter(path.parent) as writer:
            for labels, weights in zip(self.labels, self.read_weights(), strict=True):
                writer.add("role", np.full(len(labels), TRAIN, np.int8))
                writer.add("label", labels, narrow=True)
                writer.add("weight", (scale * weights).astype(np.float32), narrow=True)
                writer.add("period", np.zeros(len(labels), np.int16), narrow=True)
            writer.meta |= SplitMetadata(
                seed=seed,
                period_count=1,
                is_time_ordered=True,
                negative_rate=self.table.spec.negative_rate,
                role_counts=[[len(labels), 0, 0] for labels in self.labels],
                class_weights=(negative_weight, positive_weight),
                is_weighted=has_weights or self.table.spec.negative_rate < 1,
            ).serialize()
            return Split(path.stem, seed, writer.publish(path))
