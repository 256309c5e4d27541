"""Parses a log's lines into typed events: applies `nested`, `where`, `retime`, `later_time` and `cutoff`, in order."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo_featurestore.errors import UserError
from zoo_featurestore.events import zones
from zoo_featurestore.events.dated_events import find_date_cells
from zoo_featurestore.events.derived_columns import DerivedColumnBuilder, merge_batches
from zoo_featurestore.events.later_times import MAX_LATER_TIME, PendingEventTracker, delay_times
from zoo_featurestore.events.records import ACTION, EPOCH, format_time
from zoo_featurestore.events.schema import EventsSpec, NestedEventsSpec, list_expression_columns
from zoo_featurestore.readers.cells import CellError, read_texts, read_tokens
from zoo_featurestore.readers.raw_batch import RawBatch, iter_raw_batches
from zoo_featurestore.readers.source import Source
from zoo_featurestore.readers.times import SECONDS_PER_DAY, parse_timestamps, read_seconds
from zoo_featurestore.runtime.threads import read_ahead
from zoo_featurestore.storage.array_file import Pack

# A recent sum is a difference of two running float64 totals, so a larger value would erase the key's later ones.
MAX_MAGNITUDE = 1e14


@dataclass(frozen=True)
class EventFiles:
    """The opened files of the log that `spec` describes."""

    spec: EventsSpec
    sources: list[Source]
    columns: tuple[str, ...]  # by record field
    hidden_columns: Mapping[str, str]  # the columns that are unknown at the events' time, and the later time of each

    @classmethod
    def from_spec(cls, spec: EventsSpec, directory: Path | str) -> Self:
        """Open the files of `spec` under `directory`, and check their header against the columns that it names."""
        derived = spec.map_derived_inputs().keys()
        nested_fields = set(spec.nested.fields) if spec.nested else set()
        later_columns = [column for time, columns in spec.later_times.items() for column in (time, *columns)]
        declared = [*spec.numeric, *spec.smallest, *spec.smallest.values(), *later_columns, *derived]
        expected = list_file_columns(spec, declared)
        sources = spec.open_sources(directory, expected, "events.file")
        sources[0].get_column_indices(sorted(expected | set(spec.ignore) - nested_fields - derived))
        present = {name for name in sources[0].columns if name and not name.startswith("unnamed:_")} | nested_fields
        if duplicates := derived & present:
            raise UserError(
                f"{sources[0].name} has a column {min(duplicates)!r}, which events.computed or events.tables also "
                "defines. Rename the computed column, or rename the table's with aliases."
            )
        attributes = (present | derived) - {spec.time.column, spec.action, spec.nested and spec.nested.column}
        attributes -= set(spec.ignore)
        hidden_columns = {
            column: min(later_times)
            for column in sorted(attributes)
            if (later_times := spec.find_later_times(column) - {spec.later_time})
        }
        columns = (spec.time.column, spec.action or "", *sorted(attributes - hidden_columns.keys()))
        return cls(spec, sources, columns, hidden_columns)

    def compute_digests(self) -> list[str]:
        """Return the digest of each file. Raise `UserError` if one is a copy of another."""
        digests = [source.compute_digest() for source in self.sources]
        first_indices: dict[str, int] = {}
        for index, digest in enumerate(digests):
            first_index = first_indices.setdefault(digest, index)
            if first_index < index:
                names = f"{self.sources[index].name} is a copy of {self.sources[first_index].name}"
                raise UserError(f"{names}. Remove one.")
        return digests

    def require_columns(self, columns: Collection[str]) -> None:
        """Raise `UserError` if a file lacks one of the key `columns`, since its events would match no row."""
        for source in self.sources:
            if absent := sorted(source.absent_columns.intersection(columns)):
                raise UserError(f"{source.name} has no column {absent[0]!r}, which every event needs as its key.")


def list_file_columns(spec: EventsSpec, columns: Iterable[str]) -> set[str]:
    """Return the columns to read from the files of `spec` for `columns`, the time, the action and `where`."""
    derived_inputs = spec.map_derived_inputs()
    pending = [*columns, spec.time.column, spec.action, spec.later_time, *list_expression_columns(spec.where)]
    file_columns = {spec.nested.column} if spec.nested else set()
    while pending:
        column = pending.pop()
        if column in derived_inputs:
            pending += derived_inputs[column]
        elif column:
            file_columns.add(column)
    return file_columns.difference(spec.nested.fields if spec.nested else ())


@dataclass(frozen=True)
class EventBatch:
    """At least one event, before dictionary encoding."""

    times: np.ndarray  # int32 seconds from `EPOCH`
    is_date: np.ndarray  # whether the time is written without a time of day
    values: dict[str, pa.Array | np.ndarray]  # by column: plain or dictionary strings, or float32 bits as int32


class EventParser:
    """Reads `files`, joined to the side `tables`. With `checks_zones`, it collects `zones.classify_times`.

    With `is_parallel`, another thread splits the next lines into cells while a batch is converted. `stored` is the
    state of an earlier version of the log, if there is one.
    """

    def __init__(
        self, files: EventFiles, tables: Mapping[str, Pack], checks_zones: bool, is_parallel: bool, stored: Pack | None
    ) -> None:
        self._files = files
        self._is_parallel = is_parallel
        self._checks_zones = checks_zones
        self.derived_columns = DerivedColumnBuilder(files.spec, tables, stored)
        self.time_kinds: set[str] = set()
        self.filtered_count = 0  # events that `where` excluded
        self.after_cutoff_count = 0
        self.first_time = 1 << 31
        self.pending_events = PendingEventTracker()

    def iter_batches(self) -> Iterator[EventBatch]:
        """Yield the events that pass `where` and `cutoff`."""
        spec = self._files.spec
        cutoff = parse_time_setting(spec, spec.cutoff_time, "cutoff") if spec.cutoff_time else None
        replacements = {
            parse_time_setting(spec, old_time, "retime"): parse_time_setting(spec, new_time, "retime")
            for old_time, new_time in spec.retime.items()
        }
        for batch in self._iter_filtered_batches():
            times = _read_event_times(batch, spec.time.column, replacements)
            self.first_time = min(self.first_time, int(times.min()))
            if self._checks_zones:
                self.time_kinds.update(zones.classify_times(batch, spec.time))
                if spec.later_time:
                    later_spec = spec.time.model_copy(update={"column": spec.later_time})
                    self.time_kinds.update(zones.classify_times(batch, later_spec))
            if spec.later_time:
                later_times = self._read_later_times(batch)
                later_times[later_times > MAX_LATER_TIME] = np.nan
                self.pending_events.add_events(times, later_times)
                batch = batch.filter_rows(pa.array(~np.isnan(later_times)))
                times = delay_times(times, later_times)
            if cutoff is not None and times.max(initial=cutoff - 1) >= cutoff:
                self.after_cutoff_count += int((times >= cutoff).sum())
                batch = batch.filter_rows(pa.array(times < cutoff))
                times = times[times < cutoff]
            if len(batch):
                is_date = find_date_cells(batch.batch[spec.time.column], times)
                yield EventBatch(times, is_date, self._read_values(batch))

    def _iter_filtered_batches(self) -> Iterator[RawBatch]:
        spec = self._files.spec
        file_columns = list_file_columns(spec, self._files.columns)
        for source in self._files.sources:
            batches = iter_raw_batches(source, file_columns)
            if (spec.where or spec.computed) and not spec.nested:
                batches = merge_batches(batches)
            if self._is_parallel:
                batches = read_ahead(batches)
            for batch in batches:
                if spec.nested:
                    batch = _unnest_events(batch, spec.nested)
                if spec.where and len(batch):
                    batch = self.derived_columns.add_columns(batch, list_expression_columns(spec.where))
                    condition = f"({spec.where}\n)::BOOLEAN"
                    is_kept = self.derived_columns.evaluate_expression(batch, condition, "events.where")
                    self.filtered_count += len(batch) - is_kept.true_count
                    batch = batch.filter_rows(is_kept)
                if len(batch):
                    yield batch

    def _read_later_times(self, batch: RawBatch) -> np.ndarray:
        """Return the column `later_time` as float64 seconds from `EPOCH`, with NaN for an empty cell."""
        spec = self._files.spec
        assert spec.later_time
        timestamps = batch.convert_column(spec.later_time, lambda cells: parse_timestamps(cells, spec.time))
        return timestamps.cast(pa.int64()).to_numpy(zero_copy_only=False).astype(np.float64) - EPOCH

    def _read_values(self, batch: RawBatch) -> dict[str, pa.Array | np.ndarray]:
        spec = self._files.spec
        columns = [column for column in self._files.columns[ACTION:] if column]
        batch = self.derived_columns.add_columns(batch, columns)
        numeric_columns = spec.list_numeric_columns()
        table_columns = {column for table in spec.tables.values() for column in table.columns}
        values: dict[str, pa.Array | np.ndarray] = {}
        for column in columns:
            if column == spec.later_time:
                delays = self._read_later_times(batch) - _read_event_times(batch, spec.time.column, {})
                values[column] = _encode_numbers(batch, column, delays / SECONDS_PER_DAY)
            elif column in numeric_columns:
                values[column] = _encode_numbers(batch, column, batch.read_numbers(column))
            elif column in table_columns and column not in spec.missing:
                values[column] = _read_table_texts(batch, column)
            else:
                values[column] = batch.read_typed(column)
        return values


def parse_time_setting(spec: EventsSpec, text: str, recipe_key: str) -> int:
    """Return the time `text`, the value of `recipe_key` in `spec`, in seconds from `EPOCH`."""
    try:
        return int(read_seconds(pa.array([text]), spec.time)[0]) - EPOCH
    except CellError as error:
        raise UserError(f"events.{recipe_key} {error.problem}.") from None


def _read_table_texts(batch: RawBatch, column: str) -> pa.DictionaryArray:
    """Return the categorical side table `column` of `batch`, with its texts in order of first occurrence."""
    cells = batch.batch[column]
    encoded = cells.indices.dictionary_encode()  # `where` may have removed events since the join
    texts = read_texts(cells.dictionary.take(encoded.dictionary), batch.source.spec.level_format > 1)
    return pa.DictionaryArray.from_arrays(encoded.indices, texts, safe=False)


def _encode_numbers(batch: RawBatch, column: str, numbers: np.ndarray) -> np.ndarray:
    """Return the float32 bits of `numbers`, the values of `column` in `batch`."""
    too_large = np.flatnonzero(np.abs(numbers) > MAX_MAGNITUDE)
    if len(too_large):
        location = batch.source.locate_row(batch.row_indices[too_large[0]])
        raise UserError(
            f"{location}: {column!r} contains {numbers[too_large[0]]:g}, and an event log's limit is "
            f"{MAX_MAGNITUDE:g}. Empty the cell, rescale the column, or list it in events.ignore."
        )
    return numbers.astype(np.float32).view(np.int32)


def _read_event_times(batch: RawBatch, column: str, replacements: Mapping[int, int]) -> np.ndarray:
    parsed_times = np.asarray(batch.read_typed(column)) - EPOCH
    times = parsed_times.astype(np.int32)
    overflows = times != parsed_times
    if overflows.any():
        row = int(overflows.argmax())
        raise UserError(
            f"{batch.source.locate_row(batch.row_indices[row])}: {column!r} must lie in the years 1932 to 2067, but is "
            f"{format_time(int(parsed_times[row]))}. Correct it, or exclude the event with events.NAME.where."
        )
    for old_time, new_time in replacements.items():
        times[parsed_times == old_time] = new_time
    return times


def _unnest_events(batch: RawBatch, nested: NestedEventsSpec) -> RawBatch:
    """Return one row for each event in the nested column, with the other cells of its line."""
    events = batch.convert_column(nested.column, lambda cells: read_tokens(cells, nested.separator))
    parent_rows = np.repeat(np.arange(len(batch)), events.lengths)
    row_indices = np.asarray(batch.row_indices)[parent_rows]
    fields = pc.split_pattern(events.texts, nested.field_separator)
    malformed = np.flatnonzero(pc.list_value_length(fields).to_numpy() != len(nested.fields))
    if len(malformed):
        location = batch.source.locate_row(row_indices[malformed[0]])
        raise UserError(
            f"{location}: the event {events.texts[malformed[0]].as_py()[:60]!r} must have the "
            f"{len(nested.fields)} fields {nested.field_separator.join(nested.fields)}."
        )
    columns = {column: array.take(parent_rows) for column, array in batch.batch.items() if column != nested.column}
    columns |= {name: pc.list_element(fields, index) for index, name in enumerate(nested.fields)}
    return RawBatch(batch.source, columns, row_indices)
