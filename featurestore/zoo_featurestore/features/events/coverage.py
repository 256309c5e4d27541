"""Checks that an event log covers the rows: their keys occur in it, and they see its earlier events only."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from zoo_featurestore.errors import UserError
from zoo_featurestore.events import zones
from zoo_featurestore.events.records import EPOCH, format_time
from zoo_featurestore.features.base import Part, Rows
from zoo_featurestore.features.events.reader import EventReader
from zoo_featurestore.features.external_state import read_key_texts
from zoo_featurestore.storage.array_file import Pack

SAMPLE_PARTITIONS = 4
MIN_UNMATCHED_KEYS = 20
FALSE_REFUSAL_PROBABILITY = 1e-9
UNMATCHED_SHARE_KEY = "unmatched_share"  # in a state's metadata; format 1 lacks it


@dataclass(frozen=True)
class KeyCoverage:
    """`unmatched_share` is the share of training rows that see no event of `reader`'s first key, if it is known."""

    reader: EventReader
    unmatched_share: float | None

    @property
    def unmatched_key_limit(self) -> int:
        """How many distinct keys without events are too many to be new entities drawn like the training rows'."""
        if not self.unmatched_share:
            return MIN_UNMATCHED_KEYS
        return max(MIN_UNMATCHED_KEYS, math.ceil(math.log(FALSE_REFUSAL_PROBABILITY, self.unmatched_share)))


class UnmatchedKeyCounter:
    """Collects the distinct first keys of one input's rows, until any row sees an event."""

    def __init__(self, coverage: KeyCoverage) -> None:
        self.coverage = coverage
        self._keys: set[str] = set()
        self._pending_parts: list[Part] = []
        self._row_count = 0
        self._has_match = False

    def update(self, part: Part) -> None:
        """Add the rows of `part`. An input with fewer rows than the limit is never examined, so one row stays fast."""
        if self._has_match:
            return
        reader = self.coverage.reader
        limit = self.coverage.unmatched_key_limit
        self._pending_parts.append(part)
        self._row_count += len(part[reader.key_column])
        while self._row_count >= limit and self._pending_parts and not self._has_match:
            pending = self._pending_parts.pop()
            self._has_match = bool(reader.find_rows_with_events(pending).any())
            if not self._has_match and len(self._keys) < limit:
                self._keys.update(pc.unique(pending.decoded(reader.key_column))[:limit].to_pylist())

    def describe_problem(self) -> str | None:
        """Return an error message if many distinct keys were added and none has a visible event."""
        if self._has_match or len(self._keys) < self.coverage.unmatched_key_limit:
            return None
        reader = self.coverage.reader
        cutoff = reader.events.cutoff_time
        fix = "Give their events with --events"
        if cutoff:
            fix = f"events.cutoff = {cutoff!r} hides all later events: move it and train again"
        return (
            f"None of the rows to score sees an event for its {reader.key_column!r}, such as {max(self._keys)!r}. "
            f"The stored log ends at {format_time(reader.schema.last_time)}. {fix}, or check that "
            "the keys have the same format as in the log."
        )


def check_training_coverage(reader: EventReader, rows: Rows) -> None:
    """Raise `UserError` if the log of `reader` leaks into or misses the training `rows`. Record the unmatched share."""
    _check_time_order(reader, rows)
    _check_keys_occur(reader, rows)
    sampled_partitions = rows.partitions[:: math.ceil(len(rows.partitions) / SAMPLE_PARTITIONS)]
    has_events = np.concatenate([reader.find_rows_with_events(rows.part(index)) for index in sampled_partitions])
    all_masks = (reader.find_rows_with_events(rows.part(index)) for index in rows.partitions)
    if not has_events.any() and not any(mask.any() for mask in all_masks):
        raise UserError(
            f"no training row sees an event: every event of the rows' {reader.key_column!r} is at or after the row's "
            f"time. The log starts at {format_time(reader.schema.first_time)}. Supply the earlier events, or check "
            "events.row_time and time.format."
        )
    rows.state.meta[UNMATCHED_SHARE_KEY] = 1 - max(int(has_events.sum()), 1) / len(has_events)


def check_test_coverage(reader: EventReader, rows: Rows, state: Pack) -> None:
    """Raise `UserError` if the log of `reader` leaks into or misses the test `rows`. `state` is from training."""
    _check_time_order(reader, rows)
    counter = UnmatchedKeyCounter(KeyCoverage(reader, state.meta[UNMATCHED_SHARE_KEY]))
    for index in rows.partitions:
        counter.update(rows.part(index))
    if problem := counter.describe_problem():
        raise UserError(f"data.test: {problem}")


def _check_time_order(reader: EventReader, rows: Rows) -> None:
    """With timed rows, both sides must use one clock, and a fixed cutoff must precede the first row."""
    assert rows.data and rows.files
    time_spec = rows.data.time
    row_times = rows.files.times
    if time_spec is None or row_times is None or not rows.partitions:
        return
    schema = reader.schema
    if schema.required_time_kinds:
        row_kinds = zones.classify_file_times(rows.files.sources, rows.files.key, time_spec, rows.data.cache)
        zones.check_time_kinds(schema.required_time_kinds, row_kinds, f"the rows' {time_spec.column!r}")
    if reader.events.row_time:
        return
    first_row_time = min(int(row_times.read_array(index).min()) for index in rows.partitions) - EPOCH
    if schema.last_time + schema.time_resolution > first_row_time:
        raise UserError(
            f"events.cutoff = {reader.events.cutoff!r} keeps events up to {format_time(schema.last_time)}, and the "
            f"rows start at {format_time(first_row_time)}, so later events would leak into them. Replace cutoff with "
            f"row_time = {time_spec.column!r}, or set it no later than the first row."
        )


def _check_keys_occur(reader: EventReader, rows: Rows) -> None:
    is_matched = np.zeros(len(reader.keys), bool)
    for index in rows.partitions:
        is_matched |= (reader.encode_keys(rows.part(index)) >= 0).any(axis=1)
        if is_matched.all():
            return
    key_index = int(is_matched.argmin())
    column = reader.keys[key_index].row_column
    row_example = read_key_texts(rows.part(0), column)[0].as_py()
    log_example = reader.key_matchers[key_index].dictionary.get_texts()[-1].as_py()
    scope = " before events.cutoff" if reader.events.cutoff_time else ""
    raise UserError(
        f"the event log matches no training row: no value of {column!r}, such as {row_example!r}, occurs in the "
        f"log{scope}, which has values such as {log_example!r}. Check the feature's by, and the format of the keys in "
        "both files."
    )
