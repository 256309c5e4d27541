"""Combines the events of a stored index with those of a newer log that lacks their history.

Every newer event is kept, and a stored event is dropped if the newer log repeats it. If it repeats nearly all the
stored events of its period, it is an export of that period: each day that it repeats is then replaced, with its
corrections and deletions. If it spans the stored history with mostly different events, it is another log, and replaces
the stored one.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from zoo_featurestore.errors import UserError
from zoo_featurestore.events.cleaning import DATED_ACTIONS_ARRAY, RECORDS_ARRAY
from zoo_featurestore.events.gaps import find_longest_gap
from zoo_featurestore.events.ingestion import IngestionCounts, write_event_counts
from zoo_featurestore.events.log import ParsedLog
from zoo_featurestore.events.log_schema import EventCodebook, EventLogSchema
from zoo_featurestore.events.newer_log import MIN_EXPORT_SHARE, NewerLog
from zoo_featurestore.events.queries import EventIndex
from zoo_featurestore.events.records import TIME, format_time
from zoo_featurestore.events.schema import EventsSpec
from zoo_featurestore.readers.source import Source
from zoo_featurestore.readers.times import SECONDS_PER_DAY
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.storage.array_file import Pack, PackWriter
from zoo_featurestore.storage.cache import Cache, compute_code_version, compute_content_key

_BYTES_PER_COMPARED_EVENT = 64
_MIN_OVERLAP_EVENTS = 20
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class IndexedLog(ParsedLog):
    """The events of `spec` in the stored `index_state`, which lacks those with an empty key."""

    def __init__(self, spec: EventsSpec, index_state: Pack, cache: Cache, runtime: Runtime) -> None:
        super().__init__(spec, cache, runtime)
        self.stored_schema = EventLogSchema.from_state(index_state)
        self.index_state = index_state

    @cached_property
    def cache_key(self) -> str:
        """The content key of the log."""
        return compute_content_key("indexed log", compute_code_version(__name__), self.index_state.path.name)

    def write_files(self, state: PackWriter, record_file: PackWriter) -> None:
        """Copy the index's records to `record_file`, and its codebook to `state`."""
        codebook = EventCodebook(self.index_state)
        _write_log(self.spec, codebook, self.iter_blocks(), state, record_file)

    def iter_blocks(self) -> Iterator[np.ndarray]:
        """Yield the records of each block of the index."""
        return EventIndex(self.index_state).iter_blocks()


@dataclass(frozen=True)
class _Overlap:
    """The numbers of events in the period that a stored and a newer log both cover."""

    first_day: int
    stored_counts: np.ndarray  # by day from `first_day`
    shared_counts: np.ndarray
    newer_count: int

    @property
    def is_another_log(self) -> bool:
        return bool(2 * self.shared_counts.sum() < self.newer_count)

    def list_exported_days(self) -> list[int]:
        """Return the days of which the newer log repeats nearly all events, provided that it does so overall."""
        if self.shared_counts.sum() < MIN_EXPORT_SHARE * self.stored_counts.sum():
            return []
        return (self.first_day + np.flatnonzero(self.shared_counts >= MIN_EXPORT_SHARE * self.stored_counts)).tolist()


class AppendedLog(ParsedLog):
    """The events of `stored` and of `newer`. `entity_column` and the time identify an event despite corrections."""

    def __init__(self, stored: IndexedLog, newer: NewerLog, entity_column: str) -> None:
        super().__init__(newer.spec, newer.cache, newer.runtime)
        self.stored_schema = stored.stored_schema
        self._stored = stored
        self._newer = newer
        self._entity_column = entity_column

    @property
    def sources(self) -> list[Source]:
        """The opened inputs of the newer log."""
        return self._newer.sources

    @cached_property
    def cache_key(self) -> str:
        """The content key of the log."""
        return compute_content_key("appended log", self._stored.cache_key, self._newer.cache_key, self._entity_column)

    def write_files(self, state: PackWriter, record_file: PackWriter) -> None:
        """Write the combined records to `record_file`. Raise `UserError` if events are missing between the two logs."""
        self._check_no_gap()
        _write_log(self.spec, self._newer.load_codebook(), self._iter_combined_records(), state, record_file)

    def _check_no_gap(self) -> None:
        stored = self._stored.stored_schema
        assert stored
        newer = self._newer.load_schema()
        # The newer log's own gaps are no evidence: one old event among this week's would excuse any gap.
        max_gap = stored.longest_gap
        if max_gap is None:
            times = (records[:, TIME] for records in self._stored.iter_blocks())
            max_gap = find_longest_gap(times, stored.first_time, stored.last_time)
        all_times = (records[:, TIME] for records in self._newer.iter_records())
        later_times = (times[times > stored.last_time] for times in all_times)
        next_time = min((int(times.min()) for times in later_times if len(times)), default=newer.last_time)
        if next_time - stored.last_time > max(max_gap, stored.time_resolution):
            time_format = self.spec.time.format or ""
            advice = (
                f" Dates are read as {time_format!r}: check their order of day and month."
                if "%d" in time_format
                else ""
            )
            raise UserError(
                f"The model's events end at {format_time(stored.last_time)}, and the next one in --events is at "
                f"{format_time(next_time)}, so the events between them are missing. Give all events since the first "
                f"of these times, or the whole log since {format_time(stored.first_time)}.{advice}"
            )

    def _iter_combined_records(self) -> Iterator[np.ndarray]:
        schema = self._newer.load_schema()
        derived_columns = self.spec.map_derived_inputs()
        file_columns = [column for column in schema.categorical_columns if column not in derived_columns]
        exact_fields = [TIME, *map(schema.get_field, file_columns)]
        if self.spec.later_time in schema.columns:
            exact_fields.append(schema.columns.index(self.spec.later_time))
        loose_fields = [TIME, schema.get_field(self._entity_column)]
        if self._newer.has_full_history() and self._compare_logs(exact_fields).is_another_log:
            yield from self._newer.iter_records()
            return
        if not self.spec.later_time:
            self._check_overlap(loose_fields)
        # By a later time, the newer log's period also has stored events that occurred before it began.
        exported_days = [] if self.spec.later_time else self._compare_logs(loose_fields).list_exported_days()
        loose_matcher = self._create_matcher(loose_fields)
        exact_matcher = self._create_matcher(exact_fields)
        for records in self._stored.iter_blocks():
            times = records[:, TIME]
            is_covered = (times >= schema.first_time) & (times <= schema.last_time)
            is_exported = is_covered & np.isin(times // SECONDS_PER_DAY, exported_days)
            is_replaced = is_exported.copy()
            # An export may begin or end among the events of one time, such as a date.
            is_at_boundary = is_exported & np.isin(times, [schema.first_time, schema.last_time])
            is_replaced[is_at_boundary] = loose_matcher.consume_matches(records[is_at_boundary])
            is_replaced[is_covered & ~is_exported] = exact_matcher.consume_matches(records[is_covered & ~is_exported])
            yield records[~is_replaced]
        yield from self._newer.iter_records()

    def _check_overlap(self, fields: Sequence[int]) -> None:
        """Raise `UserError` if the newer log has as many events as the stored one on some days, but other `fields`.

        Late events are few beside the stored ones of their day, and those at the last stored time may simply follow.
        """
        assert self.stored_schema
        overlap = self._compare_logs(fields)
        newer_counts = np.zeros_like(overlap.stored_counts)
        for records in self._newer.iter_records():
            is_counted = (records[:, TIME] < self.stored_schema.last_time) & (records[:, fields[-1]] != 0)
            days = records[is_counted, TIME] // SECONDS_PER_DAY - overlap.first_day
            newer_counts += np.bincount(days, minlength=len(newer_counts))
        is_reexported = (overlap.stored_counts > 0) & (2 * newer_counts >= overlap.stored_counts)
        newer_count = int(newer_counts[is_reexported].sum())
        shared_count = int(overlap.shared_counts[is_reexported].sum())
        if newer_count >= _MIN_OVERLAP_EVENTS and 2 * shared_count < newer_count:
            raise UserError(
                f"--events has {newer_count:,} events on days that the model's log covers, and only {shared_count:,} "
                f"have the time and the {self._entity_column!r} of a stored one, so the others would count twice. "
                "Check the time zone and the format of the ids, or give the whole log since "
                f"{format_time(self.stored_schema.first_time)}."
            )

    def _compare_logs(self, fields: Sequence[int]) -> _Overlap:
        """Count the events that are equal in `fields`, in the period that both logs cover."""
        schema = self._newer.load_schema()
        matcher = self._create_matcher(fields)
        first_day = schema.first_time // SECONDS_PER_DAY
        day_count = schema.last_time // SECONDS_PER_DAY - first_day + 1
        stored_counts = np.zeros(day_count, np.int64)
        shared_counts = np.zeros(day_count, np.int64)
        for records in self._stored.iter_blocks():
            overlap = records[(records[:, TIME] >= schema.first_time) & (records[:, TIME] <= schema.last_time)]
            days = overlap[:, TIME] // SECONDS_PER_DAY - first_day
            stored_counts += np.bincount(days, minlength=day_count)
            shared_counts += np.bincount(days[matcher.consume_matches(overlap)], minlength=day_count)
        return _Overlap(first_day, stored_counts, shared_counts, matcher.initial_count)

    def _create_matcher(self, fields: Sequence[int]) -> _RecordMatcher:
        assert self.stored_schema
        hashes = []
        event_count = 0
        for records in self._newer.iter_records():
            hashes.append(_hash_records(records[records[:, TIME] <= self.stored_schema.last_time], fields))
            event_count += len(hashes[-1])
            required_bytes = _BYTES_PER_COMPARED_EVENT * event_count
            self.runtime.memory.check_fits(required_bytes, "Comparing --events with the model's", "give the whole log")
        return _RecordMatcher(np.concatenate(hashes), fields)


class _RecordMatcher:
    """A multiset of the `hashes` of some records' `fields`. Each member matches at most one other record."""

    def __init__(self, hashes: np.ndarray, fields: Sequence[int]) -> None:
        self._fields = fields
        self.initial_count = len(hashes)
        self._hashes, self._counts = np.unique(hashes, return_counts=True)

    def consume_matches(self, records: np.ndarray) -> np.ndarray:
        """Return a mask of the `records` that match a member, and remove those members."""
        is_matched = np.zeros(len(records), bool)
        if not len(self._hashes):
            return is_matched
        hashes = _hash_records(records, self._fields)
        order = hashes.argsort(kind="stable")
        hashes = hashes[order]
        members = self._hashes.searchsorted(hashes).clip(max=len(self._hashes) - 1)
        occurrences = np.arange(len(hashes)) - hashes.searchsorted(hashes)
        is_found = (self._hashes[members] == hashes) & (occurrences < self._counts[members])
        np.subtract.at(self._counts, members[is_found], 1)
        is_matched[order] = is_found
        return is_matched


def _hash_records(records: np.ndarray, fields: Sequence[int]) -> np.ndarray:
    hashes = np.zeros(len(records), np.uint64)
    for field in fields:
        hashes = (hashes ^ records[:, field].view(np.uint32)) * _HASH_MULTIPLIER
        hashes ^= hashes >> np.uint64(29)
    return hashes


def _write_log(
    spec: EventsSpec, codebook: EventCodebook, chunks: Iterable[np.ndarray], state: PackWriter, record_file: PackWriter
) -> None:
    """Write the cleaned records `chunks` to `record_file`, and to `state` their `codebook` with their time range."""
    schema = codebook.schema
    for records in filter(len, chunks):
        record_file.add(RECORDS_ARRAY, records)
        first_time = min(schema.first_time, int(records[:, TIME].min()))
        schema = replace(schema, first_time=first_time, last_time=max(schema.last_time, int(records[:, TIME].max())))
    written = record_file.open_unpublished()
    times = (records[:, TIME] for records in written.iter_chunks(RECORDS_ARRAY))
    longest_gap = find_longest_gap(times, schema.first_time, schema.last_time)
    schema = replace(schema, end_time=schema.last_time + schema.time_resolution, longest_gap=longest_gap)
    codebook.copy_to(state, schema.categorical_columns)
    schema.write_to(state)
    state.add(DATED_ACTIONS_ARRAY, np.zeros(len(codebook.read_action_slots()), bool))
    IngestionCounts(0, 0, {}, schema.first_time).write_to(state)
    write_event_counts(spec, schema, written, state)
