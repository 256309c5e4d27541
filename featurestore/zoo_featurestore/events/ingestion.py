"""Encodes a log's files as records, and derives the log's schema and event counts."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from zoo_featurestore.columns.dictionary import Dictionary
from zoo_featurestore.errors import UserError
from zoo_featurestore.events import zones
from zoo_featurestore.events.cleaning import (
    DATED_ACTIONS_ARRAY,
    RECORDS_ARRAY,
    iter_clean_records,
    iter_delayed_records,
    write_smallest_codes,
)
from zoo_featurestore.events.dated_events import DatedActionDetector
from zoo_featurestore.events.gaps import find_longest_gap
from zoo_featurestore.events.log_schema import (
    ACTION_SLOTS_ARRAY,
    TABLES_PREFIX,
    EventCodebook,
    EventLogSchema,
    get_dictionary_prefix,
)
from zoo_featurestore.events.parsing import EventBatch, EventFiles, EventParser, parse_time_setting
from zoo_featurestore.events.records import ACTION, TIME, count_codes, interleave_fields
from zoo_featurestore.events.schema import ALL, ANY, MAX_ACTIONS, EventsSpec
from zoo_featurestore.readers.level_matching import LevelMatcher
from zoo_featurestore.readers.times import SECONDS_PER_DAY
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.runtime.threads import read_ahead
from zoo_featurestore.settings import normalize_name
from zoo_featurestore.storage.array_file import Pack, PackWriter

EVENT_COUNTS_PREFIX = "counts/"
MIN_UNMATCHED_EVENTS = 20  # fewer events that all lack a line of a side table may be those of new products
_TIME_RESOLUTIONS = (SECONDS_PER_DAY, 3600, 60, 1)

type _Encoder = Callable[[pa.Array], np.ndarray]


@dataclass
class _TimeRange:
    """The extremes of the event times added so far, and the largest unit that divides all of them."""

    first_time: int = 1 << 31
    last_time: int = -(1 << 31)
    resolution: int = SECONDS_PER_DAY

    def add_times(self, times: np.ndarray) -> None:
        self.first_time = min(self.first_time, int(times.min()))
        self.last_time = max(self.last_time, int(times.max()))
        self.resolution = next(
            unit for unit in _TIME_RESOLUTIONS if unit <= self.resolution and (times // unit * unit == times).all()
        )


@dataclass(frozen=True)
class IngestionCounts:
    """The events that were excluded from a log or lack the columns of a side table, and when its files start."""

    filtered_count: int  # excluded by `where`
    after_cutoff_count: int
    # By side table: the events whose key is empty or has no line, unless it had none in the stored log either.
    unmatched_counts: Mapping[str, int]
    first_time: int  # the earliest of the events' own times, whatever their later times

    @classmethod
    def from_state(cls, state: Pack) -> Self:
        """Return the counts that `write_to` stored in `state`."""
        return cls(**state.meta["ingestion_counts"])

    def write_to(self, state: PackWriter) -> None:
        """Store these counts in the metadata of `state`."""
        state.meta["ingestion_counts"] = asdict(self)

    def describe_unmatched_events(self) -> list[str]:
        """Return a message for each side table that lacks the key of an event."""
        return [
            f"{count:,} events match no line of the table {name!r}, so their columns from it are empty."
            for name, count in self.unmatched_counts.items()
            if count
        ]


def ingest_log(
    files: EventFiles,
    tables: Mapping[str, Pack],
    runtime: Runtime,
    state: PackWriter,
    record_file: PackWriter,
    *,
    checks_zones: bool,
    stored: EventCodebook | None = None,
) -> None:
    """Write the records of `files`, joined to `tables`, to `record_file`, and their codebook and counts to `state`.

    With `checks_zones`, the schema records whether the times have a UTC offset, and the cutoff must agree. With
    `stored`, the codebook of an earlier version of the log, its codes, actions and time resolution are kept.
    """
    spec = files.spec
    file_name = Path(files.sources[0].name).name
    numeric_columns = spec.list_numeric_columns()
    dictionaries = {column: Dictionary() for column in files.columns[ACTION:] if column not in numeric_columns}
    encoders = {column: _create_encoder(dictionary, column, stored) for column, dictionary in dictionaries.items()}
    time_range = _TimeRange()
    detector = DatedActionDetector()
    is_parallel = runtime.executor.thread_count > 1
    parser = EventParser(files, tables, checks_zones, is_parallel, stored.state if stored else None)
    batches = parser.iter_batches()
    if is_parallel:
        batches = read_ahead(batches)
    for batch in runtime.progress.track_items(f"reading {file_name}", batches, 0):
        records = _encode_records(batch, files.columns, encoders)
        if stored:
            records[:, TIME] -= records[:, TIME] % stored.schema.time_resolution
        record_file.add(RECORDS_ARRAY, records)
        time_range.add_times(records[:, TIME])
        detector.add_records(records, batch.is_date)
        required_bytes = 2 * sum(dictionary.nbytes for dictionary in dictionaries.values())
        runtime.memory.check_fits(
            required_bytes, f"Encoding the categories of {file_name}", "add its unique columns to events.NAME.ignore"
        )
    _write_side_tables(parser, tables, runtime, state, file_name)
    time_kinds = parser.time_kinds
    parsed_records = record_file.open_unpublished()
    cutoff = parse_time_setting(spec, spec.cutoff_time, "cutoff") if spec.cutoff_time else None
    resolution = stored.schema.time_resolution if stored else time_range.resolution
    dated_actions = detector.create_action_mask(resolution)
    state.add(DATED_ACTIONS_ARRAY, dated_actions)
    iter_records = partial(iter_delayed_records, parsed_records, dated_actions, resolution, cutoff)
    if dated_actions.any():
        time_range = _TimeRange(resolution=resolution)
        for records in iter_records():
            time_range.add_times(records[:, TIME])
    if time_range.first_time > time_range.last_time:
        condition = " that pass cutoff and where" if spec.cutoff_time or spec.where else ""
        raise UserError(f"{file_name} has no events{condition}.")
    if time_kinds and spec.cutoff_time:
        zones.check_time_kinds(time_kinds, [zones.classify_time_text(spec.cutoff_time, spec.time)], "events.cutoff")

    action_names, action_slots = _assign_action_slots(spec, dictionaries[spec.action or ""], stored)
    state.add(ACTION_SLOTS_ARRAY, action_slots)
    for column, dictionary in dictionaries.items():
        state.update(dictionary.to_arrays(), get_dictionary_prefix(column))
    longest_gap = None
    if spec.row_time:
        time_chunks = (records[:, TIME] for records in iter_records())
        longest_gap = find_longest_gap(time_chunks, time_range.first_time, time_range.last_time)
    schema = EventLogSchema(
        columns=files.columns,
        numeric_columns=tuple(column for column in files.columns if column in numeric_columns),
        cardinalities=tuple(len(dictionaries.get(column, ())) for column in files.columns),
        actions=(ANY, *action_names),
        time_resolution=resolution,
        first_time=time_range.first_time,
        last_time=time_range.last_time,
        end_time=time_range.last_time + resolution if cutoff is None else cutoff,
        longest_gap=longest_gap,
        normalizes_keys=True,
        required_time_kinds=tuple(sorted(time_kinds)),
        hidden_columns=files.hidden_columns,
        pending_since=parser.pending_events.find_first_time(),
    )
    schema.write_to(state)
    write_smallest_codes(spec, parsed_records, state)
    write_event_counts(spec, schema, parsed_records, state)


def _create_encoder(dictionary: Dictionary, column: str, stored: EventCodebook | None) -> _Encoder:
    """Fill the empty `dictionary` with the empty category or the `stored` ones, and return its encoding function."""
    if stored is None or not stored.has_dictionary(column):
        dictionary.add(pa.array([""]))
        return dictionary.add
    dictionary.add(stored.load_dictionary(column).get_texts())
    return LevelMatcher(dictionary, match_nulls=False).add


def _write_side_tables(
    parser: EventParser, tables: Mapping[str, Pack], runtime: Runtime, state: PackWriter, file_name: str
) -> None:
    """Copy `tables` and the counts of `parser` to `state`. Raise `UserError` if a table matches no event."""
    trackers = parser.derived_columns.unmatched_keys
    for name, table in tables.items():
        if MIN_UNMATCHED_EVENTS <= trackers[name].unmatched_count == trackers[name].event_count:
            raise UserError(
                f"the table {name!r} matches no event of {file_name}. Check its key, and the format of the keys in "
                "both files."
            )
        state.update(table, f"{TABLES_PREFIX}{name}/")
        trackers[name].write_to(state)
    unmatched_counts = {name: tracker.new_unmatched_count for name, tracker in trackers.items()}
    counts = IngestionCounts(parser.filtered_count, parser.after_cutoff_count, unmatched_counts, parser.first_time)
    counts.write_to(state)
    for message in counts.describe_unmatched_events():
        runtime.progress.log_message(f"{file_name}: {message}")


def _encode_records(batch: EventBatch, columns: tuple[str, ...], encoders: Mapping[str, _Encoder]) -> np.ndarray:
    fields = np.zeros((len(columns), len(batch.times)), np.int32)
    fields[TIME] = batch.times
    for column, values in batch.values.items():
        if isinstance(values, pa.DictionaryArray):
            values = encoders[column](values.dictionary).take(values.indices.to_numpy())
        elif column in encoders:
            values = encoders[column](values)
        fields[columns.index(column)] = values
    return interleave_fields(fields)


def _assign_action_slots(
    spec: EventsSpec, dictionary: Dictionary, stored: EventCodebook | None
) -> tuple[list[str], np.ndarray]:
    """Return the action names in slot order, from slot 1, and the slot of each code. Matching ignores letter case."""
    values = [normalize_name(value) for value in dictionary.get_texts().to_pylist()]
    distinct_values = sorted(set(values) - {""})
    if stored:  # an action that training did not see counts only as `ANY`
        distinct_values = [
            name.removesuffix("_") if name[:-1] in (ANY, ALL) else name for name in stored.schema.actions[1:]
        ]
    elif len(distinct_values) > MAX_ACTIONS and not spec.actions:
        raise UserError(
            f"events.action: {spec.action!r} has {len(distinct_values):,} values, and the limit is {MAX_ACTIONS}. "
            "List the relevant values in events.NAME.actions."
        )
    values_by_name = spec.actions or {f"{value}_" if value in (ANY, ALL) else value: value for value in distinct_values}
    slots_by_value = {normalize_name(value): slot for slot, value in enumerate(values_by_name.values(), 1)}
    if values_by_name and not stored and not slots_by_value.keys() & distinct_values:
        examples = ", ".join(map(repr, distinct_values[:8])) or "no values"
        raise UserError(f"events.actions: no event has any of these values. {spec.action!r} contains {examples}.")
    return list(values_by_name), np.array([slots_by_value.get(value, 0) for value in values], np.int32)


def write_event_counts(spec: EventsSpec, schema: EventLogSchema, record_file: Pack, state: PackWriter) -> None:
    """Add to `state` the number of cleaned events with each code of each categorical column."""
    counts = {column: np.zeros(schema.get_cardinality(column), np.int64) for column in schema.categorical_columns}
    for records in iter_clean_records(spec, state.open_unpublished(), record_file):
        for column, column_counts in counts.items():
            count_codes(records, schema.get_field(column), column_counts)
    state.update(counts, EVENT_COUNTS_PREFIX)
