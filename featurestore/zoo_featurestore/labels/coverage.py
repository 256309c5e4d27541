"""The time range over which a log is complete, which a few wrongly dated events must not extend."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from zoo_featurestore.errors import UserError
from zoo_featurestore.labels.queries import QueryRunner
from zoo_featurestore.readers.times import SECONDS_PER_DAY
from zoo_featurestore.sql.database import BatchStream

MAX_OUTLIER_SHARE = 0.01  # of the events
OUTLIER_GAP_FACTOR = 3  # times the longest gap among the other events
MIN_OUTLIER_GAP = 2 * SECONDS_PER_DAY


def format_time(seconds: int) -> str:
    """Return `seconds` since 1970 in ISO 8601, without the time of day at midnight."""
    return str(np.datetime64(seconds, "s")).replace("T", " ").removesuffix(" 00:00:00")


@dataclass(frozen=True)
class DailyCounts:
    """For each day with an event, in order: its first and its last time in seconds since 1970, and its event count."""

    first_times: np.ndarray
    last_times: np.ndarray
    event_counts: np.ndarray

    @classmethod
    def from_events(cls, events: BatchStream, runner: QueryRunner, count_expression: str = "1") -> Self:
        """Count `events` by their column `time`, with `runner`. A row stands for the SQL `count_expression` events."""
        statement = f"""
            SELECT min(time), max(time), sum({count_expression})::BIGINT FROM events
            WHERE time IS NOT NULL GROUP BY floor(time / {SECONDS_PER_DAY}) ORDER BY 1
        """
        table = pa.Table.from_batches(list(runner.iter_batches(statement, {"events": events})))
        return cls(*(column.to_numpy() for column in table.columns))

    def _find_dense_days(self) -> range:
        """Return the indices of the days that no unusually long gap separates from most events."""
        shares = self.event_counts.cumsum() / self.event_counts.sum()
        first, last = shares.searchsorted([MAX_OUTLIER_SHARE, 1 - MAX_OUTLIER_SHARE]).tolist()
        gaps = self.first_times[1:] - self.last_times[:-1]  # gap i follows day i
        max_gap = max(MIN_OUTLIER_GAP, OUTLIER_GAP_FACTOR * gaps[first:last].max(initial=0))
        long_gaps = np.flatnonzero(gaps > max_gap)
        start = long_gaps[long_gaps < first].max(initial=-1) + 1
        stop = long_gaps[long_gaps >= last].min(initial=len(gaps)) + 1
        return range(start, stop)

    def find_start(self) -> int:
        """Return the time of the first event, apart from isolated early ones."""
        return int(self.first_times[self._find_dense_days().start])

    def check_end(self, horizon: int, table_name: str) -> None:
        """Raise `UserError` if isolated late events would make labels with `horizon` seconds look complete."""
        stop = self._find_dense_days().stop
        dense_end = int(self.last_times[stop - 1])
        last_time = int(self.last_times[-1])
        if last_time - dense_end <= horizon // 4:
            return
        next_day = (dense_end // SECONDS_PER_DAY + 1) * SECONDS_PER_DAY
        raise UserError(
            f"The end of {table_name} is unclear: its events are dense until {format_time(dense_end)}, and "
            f"{self.event_counts[stop:].sum():,} isolated ones follow, up to {format_time(last_time)}. A label is "
            f"known only up to the time of the export. Give that time, like --set data.origin={format_time(next_day)}."
        )
