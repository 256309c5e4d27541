"""Locates the invalid cells of numeric and date columns by file line, and lists their texts under `missing`."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from zoo.autoconfig.column_types import MAX_INVALID_FRACTION, MAX_PLACEHOLDERS, ColumnProfile, is_text
from zoo.autoconfig.recipe_writer import KeyPath, RecipeBuilder
from zoo.autoconfig.sampling import Sample
from zoo.autoconfig.time_column import TimeColumn
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers import cells, times
from zoo_featurestore.readers.cells import ParsedCells
from zoo_featurestore.readers.raw_batch import RawBatch
from zoo_featurestore.readers.schema import TimeSpec
from zoo_featurestore.readers.source import Source
from zoo_featurestore.settings import normalize_name

MAX_SCAN_BYTES = 128 << 20  # larger input is scanned only for the columns whose sample has an invalid cell
MAX_INVALID_TEXTS = 100
MAX_REPORTED_CELLS = 3

BatchReader = Callable[[Source, Collection[str]], Iterable[RawBatch]]


@dataclass(frozen=True)
class TypedColumn:
    """A column that the recipe reads as numbers, or as times under `time_spec`."""

    profile: ColumnProfile
    time_spec: TimeSpec | None = None
    format_key: str = ""  # the recipe key of `time_spec.format`

    def parse_cells(self, column: pa.Array) -> ParsedCells:
        """Parse `column`, a batch of this column's cells."""
        if self.time_spec:
            return times.parse_times(column, self.time_spec)
        return cells.parse_numbers(column, self.profile.decimal)


@dataclass(frozen=True)
class _CellLocation:
    source: Source
    row: int
    text: str


@dataclass
class _InvalidCells:
    row_count: int = 0
    invalid_count: int = 0
    error_count: int = 0  # spreadsheet errors, which are read as missing without being listed
    texts: dict[str, None] = field(default_factory=dict)
    locations: list[_CellLocation] = field(default_factory=list)
    first_invalid: _CellLocation | None = None

    def add_batch(self, batch: RawBatch, column: pa.Array, parsed: ParsedCells) -> None:
        self.row_count += len(column)
        reported_rows = np.flatnonzero(parsed.invalid | parsed.spreadsheet_error)
        if not len(reported_rows):
            return
        texts = cells.read_texts(column)

        def locate_cell(index: int) -> _CellLocation:
            return _CellLocation(batch.source, int(batch.row_indices[index]), texts[index].as_py())

        self.invalid_count += int(np.count_nonzero(parsed.invalid))
        self.error_count += int(np.count_nonzero(parsed.spreadsheet_error))
        self.locations += map(locate_cell, reported_rows[: MAX_REPORTED_CELLS - len(self.locations)].tolist())
        if parsed.invalid.any():
            self.first_invalid = self.first_invalid or locate_cell(int(parsed.invalid.argmax()))
            self.texts |= dict.fromkeys(column.filter(parsed.invalid).unique().cast(pa.string()).to_pylist())

    @property
    def is_tolerable(self) -> bool:
        has_digits = any(character.isdigit() for text in self.texts for character in text)
        are_placeholders = len(self.texts) <= MAX_PLACEHOLDERS and not has_digits
        is_rare = self.invalid_count <= max(2, MAX_INVALID_FRACTION * self.row_count)
        return are_placeholders or (is_rare and len(self.texts) <= MAX_INVALID_TEXTS)


def report_invalid_cells(
    builder: RecipeBuilder, path: KeyPath, sample: Sample, columns: Iterable[TypedColumn], read_batches: BatchReader
) -> None:
    """Add a note and a `missing` entry at `path` for each of `columns` with a few invalid cells; refuse one with many.

    `read_batches` yields the rows of a source of `sample` that the recipe uses.
    """
    scanned = {}
    for column in columns:
        sampled = sample.columns[column.profile.name]
        parsed = column.parse_cells(sampled)
        if parsed.invalid.any() or parsed.spreadsheet_error.any() or (is_text(sampled) and _has_unseen_rows(sample)):
            scanned[column.profile.name] = column
    for name, invalid_cells in _scan_columns(sample, scanned, read_batches).items():
        if not invalid_cells.is_tolerable:
            raise UserError(_describe_refusal(path, scanned[name], invalid_cells))
        if invalid_cells.locations:
            builder.add_note(*path, text=_describe_cells(scanned[name], invalid_cells))
        if invalid_cells.texts:
            declared = builder.get_value(*path, "missing", default={})
            key = next((key for key in declared if normalize_name(key) == name), scanned[name].profile.header)
            known_texts = [declared[key]] if isinstance(declared.get(key), str) else declared.get(key, [])
            texts = list(dict.fromkeys([*known_texts, *(text.strip() for text in invalid_cells.texts)]))
            builder.set_value(*path, "missing", value=declared | {key: texts})


def check_times(path: KeyPath, sample: Sample, time: TimeColumn, read_batches: BatchReader) -> None:
    """Refuse the first missing or invalid cell of `time`, the time column of the table at `path`, by its file line."""
    if not np.isnan(time.seconds).any() and not _has_unseen_rows(sample):
        return
    name = time.column.name
    table_key = ".".join(path)
    for batch in _iterate_batches(sample, [name], read_batches):
        parsed = times.parse_times(batch.batch[name], time.spec)
        if not len(rows := np.flatnonzero(np.isnan(parsed.values))):
            continue
        index = int(rows[0])
        if parsed.invalid[index]:
            text = str(batch.batch[name][index].as_py())
            problem = times.describe_invalid_time(text, time.spec, f"{table_key}.time.format")
        else:
            quoted_name = '"' + name.replace('"', '""') + '"'
            problem = (
                "is empty, and every row needs a time. Fill the cell, or exclude such rows with "
                f"--set '{table_key}.where={quoted_name} IS NOT NULL'"
            )
        raise UserError(f"{batch.source.locate_row(int(batch.row_indices[index]))}: {time.column.header!r} {problem}.")


def _has_unseen_rows(sample: Sample) -> bool:
    """Return whether `sample` omits rows of an input that is small enough to scan."""
    return not sample.is_complete and sum(source.get_file_size() for source in sample.sources) <= MAX_SCAN_BYTES


def _iterate_batches(sample: Sample, names: Collection[str], read_batches: BatchReader) -> Iterator[RawBatch]:
    for source in sample.sources if names else ():
        yield from read_batches(source, names)


def _scan_columns(
    sample: Sample, columns: Mapping[str, TypedColumn], read_batches: BatchReader
) -> dict[str, _InvalidCells]:
    results = {name: _InvalidCells() for name in columns}
    for batch in _iterate_batches(sample, columns, read_batches):
        for name, column in columns.items():
            results[name].add_batch(batch, batch.batch[name], column.parse_cells(batch.batch[name]))
            if len(results[name].texts) > MAX_INVALID_TEXTS:
                return {name: results[name]}
    return results


def _describe_cells(column: TypedColumn, invalid_cells: _InvalidCells) -> str:
    count = invalid_cells.invalid_count + invalid_cells.error_count
    locations = "; ".join(
        f"{cell.text[:40]!r} in {cell.source.locate_row(cell.row)}" for cell in invalid_cells.locations
    )
    unlisted_count = count - len(invalid_cells.locations)
    remainder = f"; and {unlisted_count:,} more" if unlisted_count > 0 else ""
    subject = "1 invalid cell, which is" if count == 1 else f"{count:,} invalid cells, which are"
    kind = "Date" if column.time_spec else "Numeric"
    return f"{kind} column {column.profile.header!r} has {subject} read as missing: {locations}{remainder}."


def _describe_refusal(path: KeyPath, column: TypedColumn, invalid_cells: _InvalidCells) -> str:
    cell = invalid_cells.first_invalid
    assert cell
    if column.time_spec:
        problem = times.describe_invalid_time(cell.text, column.time_spec, column.format_key)
    else:
        problem = f"holds {cell.text[:60]!r}, which is not a number. Correct the cell"
    return (
        f"{cell.source.locate_row(cell.row)}: {column.profile.header!r} {problem}. "
        f"With {invalid_cells.invalid_count:,} invalid cells in {invalid_cells.row_count:,} rows, there are too many "
        f"to read as missing. To exclude the column, list it under {'.'.join(path)}.ignore in the recipe."
    )
