"""Chooses the time ranges that are validated, each by a fit on earlier rows only."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from zoo_featurestore.dataset.folds import PartitionArray, assign_folds
from zoo_featurestore.dataset.split import PREDICT, TRAIN, UNUSED, read_period_numbers
from zoo_featurestore.dataset.table import LABEL, Table

MAX_INTERVALS = 60  # the interval count of a table with too few periods
INITIAL_SHARE = 1 / 3  # of the rows, which expanding windows only train on
MIN_TRAINING_SHARE = 0.1
MIN_CLASS_ROWS = 10  # that the first window trains on, if the data has three times as many
GROUP_FOLDS = 3  # one in this many of the groups on both sides of a boundary is validated


@dataclass(frozen=True)
class Timeline:
    """Consecutive intervals of the training rows. `starts` is in the unit of `get_times`: periods or seconds."""

    get_times: PartitionArray
    starts: np.ndarray
    row_counts: np.ndarray
    positive_counts: np.ndarray

    @classmethod
    def from_periods(cls, table: Table) -> Self:
        """Return one interval for each period of `table`."""
        row_counts, positive_counts = np.array(list(table.periods.values())).T
        return cls(
            lambda index: read_period_numbers(table, index), np.array(list(table.periods)), row_counts, positive_counts
        )

    @classmethod
    def from_timestamps(cls, table: Table) -> Self:
        """Return up to MAX_INTERVALS intervals of `table`, about equal in rows. Equal timestamps share one."""
        assert table.spec.time
        get_times = table.columns[table.spec.time.column].read_array
        partitions = range(table.training_partition_count)
        sample = np.concatenate([get_times(index)[:: len(partitions)] for index in partitions])
        starts = np.unique(np.quantile(sample, np.arange(MAX_INTERVALS) / MAX_INTERVALS, method="lower"))
        starts[0] = min(get_times(index).min() for index in partitions)
        row_counts = np.zeros(len(starts), np.int64)
        positive_counts = np.zeros(len(starts), np.int64)
        for index in partitions:
            intervals = starts.searchsorted(get_times(index), "right") - 1
            row_counts += np.bincount(intervals, minlength=len(starts))
            positive_counts += np.bincount(intervals[table.columns[LABEL].read_array(index) > 0], minlength=len(starts))
        return cls(get_times, starts, row_counts, positive_counts)

    def count_last_intervals(self, positive_count: int) -> int | None:
        """Return how many last intervals hold `positive_count` positives, or None if that is over half of them."""
        interval_count = int(np.searchsorted(self.positive_counts[::-1].cumsum(), positive_count)) + 1
        if interval_count > len(self.starts) // 2 or not self._find_valid_boundaries()[-interval_count]:
            return None
        return interval_count

    def choose_boundaries(self, window_count: int) -> list[int]:
        """Return the first interval of each of up to `window_count` windows; none if no time split is possible."""
        candidates = np.flatnonzero(self._find_valid_boundaries())
        if not len(candidates):
            return []
        earlier_shares = (self.row_counts.cumsum() - self.row_counts) / self.row_counts.sum()
        window_count = min(window_count, len(self.starts) - candidates[0])
        first = candidates[np.abs(earlier_shares[candidates] - INITIAL_SHARE).argmin()]
        boundaries = [int(min(first, len(self.starts) - window_count))]
        for remaining in range(window_count - 1, 0, -1):
            previous = boundaries[-1]
            target = earlier_shares[previous] + (1 - earlier_shares[previous]) / (remaining + 1)
            nearest = np.abs(earlier_shares - target).argmin()
            boundaries.append(int(np.clip(nearest, previous + 1, len(self.starts) - remaining)))
        return boundaries

    def _find_valid_boundaries(self) -> np.ndarray:
        """Mark the intervals with enough of each class before them, and with both classes from them on."""
        is_valid = self.row_counts.cumsum() - self.row_counts >= MIN_TRAINING_SHARE * self.row_counts.sum()
        for counts in (self.positive_counts, self.row_counts - self.positive_counts):
            earlier = counts.cumsum() - counts
            is_valid &= earlier >= np.clip(counts.sum() // 3, 1, MIN_CLASS_ROWS)
            is_valid &= earlier < counts.sum()
        return is_valid

    def find_intervals(self, index: int) -> np.ndarray:
        """Return the interval of each row in partition `index`."""
        return self.starts.searchsorted(self.get_times(index), "right") - 1

    def assign_roles(self, first: int, stop: int, index: int) -> np.ndarray:
        """Return the roles in partition `index` when intervals `first` to `stop` (exclusive) are validated."""
        intervals = self.find_intervals(index)
        return np.where(intervals < first, TRAIN, np.where(intervals < stop, PREDICT, UNUSED))


def separate_groups(table: Table, get_roles: PartitionArray, split_index: int, seed: int) -> PartitionArray:
    """Return `get_roles`, with each `data.group` value on one side only. Its rows on the other side are unused.

    Of the groups on both sides, a seeded share is validated, which rotates with `split_index`.
    """
    if not table.spec.group:
        return get_roles
    group = table.columns[table.spec.group]
    get_folds = assign_folds(table, GROUP_FOLDS, seed, "validation")
    has_role = np.zeros((3, group.cardinality), bool)
    for index in range(table.training_partition_count):
        has_role[get_roles(index), group.read_array(index)] = True
    is_on_both_sides = has_role[TRAIN] & has_role[PREDICT]

    def get_separated_roles(index: int) -> np.ndarray:
        roles = get_roles(index)
        kept_role = np.where(get_folds(index) == split_index % GROUP_FOLDS, PREDICT, TRAIN)
        return np.where(is_on_both_sides[group.read_array(index)] & (roles != kept_role), UNUSED, roles)

    return get_separated_roles
