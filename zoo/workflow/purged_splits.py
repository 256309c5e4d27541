"""Chooses validation windows under a horizon. Each fit trains only on the labels that are known at its boundary."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from zoo.config.validation import ValidationSpec
from zoo.workflow.time_splits import MIN_CLASS_ROWS, MIN_TRAINING_SHARE, Timeline, separate_groups
from zoo_featurestore.dataset.purging import TimeRanges, read_times
from zoo_featurestore.dataset.split import PREDICT, TRAIN, UNUSED, Split, create_split, read_period_numbers
from zoo_featurestore.dataset.table import Table
from zoo_featurestore.errors import UserError

MIN_VALIDATION_SHARE = 0.1
MAX_VALIDATION_SHARE = 0.25
TARGET_TRAINING_SHARE = 1 / 3  # fewer rows are validated if the purge would leave the first fit less than this
TARGET_MINORITY_COUNT = 2000  # validation rows of the rarer class; overlapping snapshots count each outcome repeatedly
SMALL_DATA_WINDOW_COUNT = 2
MIN_SNAPSHOT_ROWS = 20  # the mean number of rows per distinct time from which a table may hold snapshots


@dataclass(frozen=True)
class PurgedSplits:
    """Expanding windows, the latest first, that validate the rows from `first_time` on."""

    splits: list[Split]
    first_time: int
    purged_count: int  # the rows before the latest window that its fit omits


class PurgedTimeline:
    """The candidate validation boundaries of `table`: the starts of its intervals of time."""

    def __init__(self, table: Table) -> None:
        self._timeline = timeline = Timeline.from_timestamps(table)
        ranges = TimeRanges.from_table(table, timeline.find_intervals, len(timeline.starts))
        self._training_stops = ranges.find_earlier_stops(table.spec.horizon_seconds)
        row_count = timeline.row_counts.sum()
        self._training_shares = self._sum_training_rows(timeline.row_counts) / row_count
        self._validation_shares = _sum_suffixes(timeline.row_counts) / row_count
        self._class_counts = (timeline.positive_counts, timeline.row_counts - timeline.positive_counts)

    def _sum_training_rows(self, counts: np.ndarray) -> np.ndarray:
        return np.r_[0, counts.cumsum()][self._training_stops]

    def _find_candidates(self) -> np.ndarray:
        """Return the intervals with enough mature rows of each class before them, and both classes from them on."""
        is_valid = self._training_shares >= MIN_TRAINING_SHARE
        for counts in self._class_counts:
            is_valid &= self._sum_training_rows(counts) >= np.clip(counts.sum() // 3, 1, MIN_CLASS_ROWS)
            is_valid &= _sum_suffixes(counts) > 0
        return np.flatnonzero(is_valid)

    def choose_boundaries(self, window_count: int | None) -> list[int]:
        """Return the start times of `window_count` windows, or of the default ones; none if history is too short."""
        candidates = self._find_candidates()
        if len(candidates) < (window_count or 1):
            return []
        shares = self._validation_shares[candidates]
        has_enough_labels = np.minimum(*map(_sum_suffixes, self._class_counts))[candidates] >= TARGET_MINORITY_COUNT
        is_sufficient = (shares >= MAX_VALIDATION_SHARE) | (has_enough_labels & (shares >= MIN_VALIDATION_SHARE))
        first = int(np.flatnonzero(is_sufficient).max(initial=0))
        target_share = min(TARGET_TRAINING_SHARE, self._training_shares[candidates[-1]])
        training_first = int(self._training_shares[candidates].searchsorted(target_share))
        smallest_first = int(np.flatnonzero(shares >= MIN_VALIDATION_SHARE).max(initial=0))
        first = max(first, min(training_first, smallest_first))
        if window_count:
            first = min(first, len(candidates) - window_count)
        else:
            window_count = 1 if has_enough_labels[first] else min(SMALL_DATA_WINDOW_COUNT, len(candidates) - first)
        windows = np.array_split(candidates[first:], window_count)
        return [int(self._timeline.starts[window[0]]) for window in windows]


def _sum_suffixes(counts: np.ndarray) -> np.ndarray:
    return counts[::-1].cumsum()[::-1]


def _assign_roles(table: Table, start: int, stop: int | None, partition: int) -> np.ndarray:
    """Return the roles in `partition` when the rows from the time `start` up to `stop` are validated."""
    times = read_times(table, partition)
    is_validated = times >= start if stop is None else (times >= start) & (times < stop)
    return np.select([is_validated, times + table.spec.horizon_seconds <= start], [PREDICT, TRAIN], UNUSED)


def _find_last_periods_start(table: Table, held_out_count: int) -> int:
    """Return the first time in the last `held_out_count` periods. Raise `UserError` if no label is known by then."""
    periods = np.array(list(table.periods))
    ranges = TimeRanges.from_table(
        table, lambda index: periods.searchsorted(read_period_numbers(table, index)), len(periods)
    )
    start = int(ranges.first_times[-min(held_out_count, len(periods))])
    if ranges.first_times[0] + table.spec.horizon_seconds > start:
        raise UserError(
            f"validation.last_periods: {held_out_count} of the {len(periods)} periods leaves no training row that is "
            f"data.horizon = {table.spec.horizon!r} earlier. Decrease it, or remove it."
        )
    return start


def create_purged_splits(table: Table, spec: ValidationSpec, seed: int) -> PurgedSplits | None:
    """Return the windows of `table` that `spec` requests, or the default ones; None if the history is too short."""
    if spec.last_periods and len(table.periods) > 1:
        boundaries = [_find_last_periods_start(table, spec.last_periods)]
    elif not (boundaries := PurgedTimeline(table).choose_boundaries(spec.windows)):
        return None
    splits = []
    for split_index, (start, stop) in enumerate(pairwise([*boundaries, None])):
        assert start is not None
        get_roles = separate_groups(table, partial(_assign_roles, table, start, stop), split_index, seed)
        splits.append(create_split(table, ["purged", start, stop, split_index], get_roles, seed))
    partitions = range(table.training_partition_count)
    purged_count = sum(int((_assign_roles(table, boundaries[-1], None, index) == UNUSED).sum()) for index in partitions)
    return PurgedSplits(splits[::-1], boundaries[0], purged_count)


def check_entity_known(table: Table, grouping: str) -> None:
    """Raise `UserError` if `table` may hold overlapping snapshots that the folds of `grouping` would separate."""
    times = read_times(table, 0)
    time_count = len(np.unique(times))
    if "grouped by" in grouping or time_count == 1 or len(times) < MIN_SNAPSHOT_ROWS * time_count:
        return
    raise UserError(
        f"The rows span too little time for a validation that is purged by data.horizon = {table.spec.horizon!r}, so "
        "it needs folds that keep each entity's rows together. Set data.entity to the column that identifies the "
        "entity, or set validation.folds if the rows are independent."
    )
