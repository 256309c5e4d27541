"""Purging: which training rows have label windows `[t, t + horizon)` that do not overlap."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from zoo_featurestore.dataset.metadata import PurgeBounds
from zoo_featurestore.dataset.table import Table

MIN_VISIBLE_SHARE = 0.1  # of the training rows, which purged cross-fitting must leave to every period


def read_times(table: Table, partition: int) -> np.ndarray:
    """Return the time of each row in `partition` of `table`, which must have a time column."""
    assert table.spec.time
    return table.columns[table.spec.time.column].read_array(partition)


@dataclass(frozen=True)
class TimeRanges:
    """The first time, the last time and the row count of consecutive, non-empty sets of rows."""

    first_times: np.ndarray
    last_times: np.ndarray
    row_counts: np.ndarray

    @classmethod
    def from_table(cls, table: Table, get_indexes: Callable[[int], np.ndarray], range_count: int) -> Self:
        """Measure the sets that `get_indexes` gives a partition's rows. The index `range_count` omits a row."""
        first_times = np.full(range_count + 1, np.iinfo(np.int64).max)
        last_times = np.full(range_count + 1, np.iinfo(np.int64).min)
        row_counts = np.zeros(range_count + 1, np.int64)
        for partition in range(table.training_partition_count):
            indexes = get_indexes(partition)
            times = read_times(table, partition)
            np.minimum.at(first_times, indexes, times)
            np.maximum.at(last_times, indexes, times)
            row_counts += np.bincount(indexes, minlength=range_count + 1)
        return cls(first_times[:-1], last_times[:-1], row_counts[:-1])

    def find_earlier_stops(self, horizon: int) -> np.ndarray:
        """Return for each range the number of ranges whose label windows of `horizon` seconds end by its start."""
        return (self.last_times + horizon).searchsorted(self.first_times, "right")

    def find_purge_bounds(self, horizon: int) -> PurgeBounds | None:
        """Return the bounds under `horizon`, or None if a range would read under `MIN_VISIBLE_SHARE` of the rows."""
        earlier_stops = self.find_earlier_stops(horizon)
        later_starts = self.first_times.searchsorted(self.last_times + horizon)
        cumulative = np.r_[0, self.row_counts.cumsum()]
        purged_counts = cumulative[later_starts] - cumulative[earlier_stops]
        if purged_counts.max() > (1 - MIN_VISIBLE_SHARE) * cumulative[-1]:
            return None
        range_count = len(self.row_counts)
        return PurgeBounds((*earlier_stops.tolist(), range_count), (*later_starts.tolist(), range_count))

    def select_disjoint_ranges(self, horizon: int) -> np.ndarray:
        """Return a mask of ranges, including the last, between which no label windows of `horizon` seconds overlap."""
        earlier_stops = self.find_earlier_stops(horizon)
        is_selected = np.zeros(len(earlier_stops), bool)
        index = len(earlier_stops) - 1
        while index >= 0:
            is_selected[index] = True
            index = earlier_stops[index] - 1
        return is_selected
