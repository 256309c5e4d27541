"""Matches a batch of rows to a stored event index: their key codes, and the time up to which they see events."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from zoo_featurestore.errors import UserError
from zoo_featurestore.events.aggregation import AggregationPlan, aggregate_events
from zoo_featurestore.events.gaps import find_longest_gap
from zoo_featurestore.events.log_schema import EventCodebook
from zoo_featurestore.events.queries import EventIndex, EventQueries
from zoo_featurestore.events.records import EPOCH, TIME, format_time
from zoo_featurestore.events.schema import EventsSpec
from zoo_featurestore.features.base import Part
from zoo_featurestore.features.external_state import read_key_texts
from zoo_featurestore.readers.level_matching import LevelMatcher
from zoo_featurestore.storage.array_file import Pack

_TRANSPOSE_ROWS = 256


class JoinKey(NamedTuple):
    """A column of the rows, and the column of the events that must equal it."""

    row_column: str
    event_column: str


class EventReader:
    """Looks rows up by `keys` in `state`, an index or a per-key table of the log `events`, sorted by the first key."""

    def __init__(self, events: EventsSpec, keys: Sequence[JoinKey], state: Pack) -> None:
        self.events = events
        self.keys = keys
        self._lag = events.lag_seconds
        self.key_column = keys[0].row_column
        self.codebook = EventCodebook(state)
        self.schema = self.codebook.schema
        self.index = EventIndex(state)
        normalized_count = None if self.schema.normalizes_keys else 0
        self.key_matchers = [
            LevelMatcher(self.codebook.load_dictionary(key.event_column), normalized_count, match_nulls=False)
            for key in keys
        ]
        self._filter_fields = np.array([self.schema.get_field(key.event_column) for key in keys[1:]], np.int64)

    def encode_keys(self, part: Part) -> np.ndarray:
        """Return int32 (keys, rows): the log's code for each key of `part`, or -1 if it is empty or unknown."""
        pairs = zip(self.keys, self.key_matchers, strict=True)
        codes = np.array([matcher.find(read_key_texts(part, key.row_column)) for key, matcher in pairs])
        codes[codes == 0] = -1
        return codes

    def compute_end_times(self, part: Part, row_count: int) -> np.ndarray:
        """Return the exclusive bound on the visible event times for each of the `row_count` rows of `part`.

        A row's time minus the lag is rounded down to the log's resolution: an event that has only a date may have
        occurred at any time of that day, so it is visible once the day is over. Raises `UserError` for a stale log.
        """
        if not self.events.row_time:
            return np.full(row_count, self.schema.end_time)
        if self.refuses_stale_rows and (problem := self.describe_stale_rows(part)):
            raise UserError(problem)
        resolution = self.schema.time_resolution
        return (part.of_type(self.events.row_time, "time") - (EPOCH + self._lag)) // resolution * resolution

    def iter_queries(self, key_codes: np.ndarray, end_times: np.ndarray) -> Iterator[tuple[np.ndarray, EventQueries]]:
        """Yield row indices and their queries, by block. A row whose first code in `key_codes` is -1 is omitted."""
        return self.index.iter_queries(key_codes, end_times, self._filter_fields)

    def aggregate_rows(self, plan: AggregationPlan, key_codes: np.ndarray, end_times: np.ndarray) -> np.ndarray:
        """Return float32 (rows, columns): `plan` over the events of `key_codes` that precede `end_times`."""
        values = np.zeros((len(end_times), len(plan.ratios)), np.float32)
        for row_indices, queries in self.iter_queries(key_codes, end_times):
            values[row_indices] = aggregate_events(queries, plan)
        return values

    @property
    def refuses_stale_rows(self) -> bool:
        """False for a state stored in format 1, whose scores must not change."""
        return self.schema.longest_gap is not None

    def describe_stale_rows(self, part: Part) -> str | None:
        """Return an error message if a row of `part` follows the last event by over the lag plus the longest gap."""
        column = self.events.row_time
        assert column
        last_time = self.schema.last_time
        row_time = int(part.of_type(column, "time").max(initial=last_time + EPOCH)) - EPOCH
        gap = row_time - self._lag - last_time
        if gap <= self.schema.time_resolution or gap <= self._longest_gap:
            return None
        max_row_time = last_time + self._lag + max(self._longest_gap, self.schema.time_resolution)
        return (
            f"a row's {column!r} is {format_time(row_time)}, but the event log ends at "
            f"{format_time(last_time)}, so the row's recent events are missing. The log covers rows up to "
            f"{format_time(max_row_time)}. Give the newer events with --events (events= in Python), add them to "
            "the log when training, or exclude the later rows."
        )

    @cached_property
    def _longest_gap(self) -> int:
        """Format 1 does not record the gap, so it is computed from the records when a row first needs it."""
        if self.schema.longest_gap is not None:
            return self.schema.longest_gap
        time_chunks = (records[:, TIME] for records in self.index.iter_blocks())
        return find_longest_gap(time_chunks, self.schema.first_time, self.schema.last_time)

    def find_rows_with_events(self, part: Part) -> np.ndarray:
        """Return a mask of the rows of `part` that see at least one event of their first key."""
        codes = self.key_matchers[0].find(read_key_texts(part, self.key_column))
        key_starts = self.index.key_starts
        has_events = (codes > 0) & (key_starts[codes + 1] > key_starts[codes])
        if self.events.row_time:
            end_times = self.compute_end_times(part, len(codes))
            candidates = np.flatnonzero(has_events)
            order = candidates[codes[candidates].argsort()]
            for first_key, row_indices, records in self.index.iter_row_blocks(codes, order):
                first_times = records[key_starts[codes[row_indices]] - key_starts[first_key], TIME]
                has_events[row_indices] = first_times < end_times[row_indices]
        return has_events


def transpose_values(values: np.ndarray) -> np.ndarray:
    """Return a contiguous transpose of `values`, copied in tiles that fit the processor's cache."""
    columns = np.empty(values.shape[::-1], values.dtype)
    for start in range(0, len(values), _TRANSPOSE_ROWS):
        columns[:, start : start + _TRANSPOSE_ROWS] = values[start : start + _TRANSPOSE_ROWS].T
    return columns
