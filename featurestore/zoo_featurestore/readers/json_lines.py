"""JSON lines, plain or compressed: one object per line."""

import json
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa

from zoo_featurestore.errors import UserError
from zoo_featurestore.readers.arrow_types import format_json
from zoo_featurestore.readers.file_probe import FileProbe
from zoo_featurestore.readers.remote import FilePath
from zoo_featurestore.readers.schema import MAX_COLUMNS, FileSpec
from zoo_featurestore.readers.source import Batch, Source
from zoo_featurestore.readers.text_streams import iter_lines

_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_BATCH_CHARACTERS = 2 << 20
_BATCH_CELLS = 1 << 22


class _FloatText(str):
    """A JSON number with a decimal point, as written."""

    __slots__ = ()


def open_json_lines(probe: FileProbe) -> JsonLinesFile | None:
    """Open the file of `probe` if it is JSON lines."""
    return JsonLinesFile(probe.file, probe.spec) if _is_json_lines(probe.file, probe.read_first_lines()) else None


def _is_json_lines(file: FilePath, lines: Sequence[str]) -> bool:
    """Return whether `file` has a JSON suffix, or the first of its `lines` starts an object."""
    if any(suffix.lower() in _SUFFIXES for suffix in file.suffixes[-2:]) and file.suffix.lower() != ".csv":
        return True
    first_line = next(filter(None, map(str.strip, lines)))
    return first_line.startswith('{"') and first_line.endswith("}")


class JsonLinesFile(Source):
    """The columns are the keys of all records, so opening reads the whole file. Scalars are text, as in a CSV file."""

    file: FilePath
    is_line_based = True

    def __init__(self, file: FilePath, spec: FileSpec) -> None:
        self.set_file(file)
        self.spec = spec
        self.decimal = spec.decimal
        value_types: dict[str, set[type]] = {}
        for _, record in self._iter_records():
            for key, value in record.items():
                if key not in value_types:
                    value_types[key] = set()
                value_types[key].add(type(value))
            if len(value_types) > MAX_COLUMNS:
                raise UserError(f"{file} has more than {MAX_COLUMNS:,} distinct keys, which is the limit on columns.")
        if not value_types:
            raise UserError(f"{file} has no keys. Each line must be an object with one key for each column.")
        parents = {key[:index] for key in value_types for index, character in enumerate(key) if character == "."}
        # A null in the position of a nested object stands for that object's fields, and is not a column.
        self._types = {key: types for key, types in value_types.items() if key not in parents or types != {type(None)}}
        super().__init__(str(file), list(self._types), spec)

    def get_column_type(self, column: str) -> pa.DataType:
        """Return the Arrow type that `column` has in batches."""
        return _select_arrow_type(self._types[self.header[self.columns.index(column)]])

    def locate_row(self, row: int) -> str:
        """Return the file name and the line number of the row with index `row`."""
        line_numbers = (
            line_number
            for line_number, record in self._iter_records()
            if self.keep_empty_rows or any(value not in (None, "", []) for value in record.values())
        )
        return f"{self.name}, line {next(islice(line_numbers, row, None))}"

    def iter_batches(self, requested_columns: Collection[str]) -> Iterator[Batch]:
        """Yield the columns in `requested_columns`. No batch is empty."""
        column_indices = self.get_column_indices(requested_columns)
        for batch in self._filter_empty_rows(self._parse_batches()):
            yield {column: batch.column(index) for column, index in column_indices.items()}

    def _parse_batches(self) -> Iterator[pa.RecordBatch]:
        records = []
        character_count = 0
        for _, record in self._iter_records():
            records.append(record)
            character_count += self._line_length
            if character_count >= _BATCH_CHARACTERS or len(records) * len(self.columns) >= _BATCH_CELLS:
                yield self._build_batch(records)
                records = []
                character_count = 0
        if records:
            yield self._build_batch(records)

    def _build_batch(self, records: Sequence[dict[str, Any]]) -> pa.RecordBatch:
        arrays = []
        for column, key in zip(self.columns, self.header, strict=True):
            values = [record.get(key) for record in records]
            value_types = self._types[key]
            if list in value_types:
                values = [_format_list(value) for value in values]
            elif bool in value_types:
                values = [_format_scalar(value) for value in values]
            if _FloatText in value_types and column in self.spec.numeric:  # strings use the recipe's decimal comma
                values = [value.replace(".", ",") if type(value) is _FloatText else value for value in values]
            try:
                arrays.append(pa.array(values, _select_arrow_type(value_types)))
            except UnicodeError:
                raise UserError(f"{self.name}: {key!r} holds a string with an unpaired surrogate escape.") from None
        return pa.record_batch(arrays, list(self.header))

    def _iter_records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield each line's number and flattened object. Numbers stay text, so that long ids keep every digit."""
        parse_float = _FloatText if self.spec.decimal == "," else str
        decode = json.JSONDecoder(parse_int=str, parse_float=parse_float, parse_constant=_parse_constant).decode
        for line_number, line in enumerate(iter_lines(self.file, self.spec.encoding), 1):
            if line.isspace():
                continue
            try:
                record = decode(line)
                if type(record) is not dict:
                    raise ValueError("the value is not an object")
                is_flat = dict not in map(type, record.values())
                flattened = record if is_flat else dict(_iter_fields(record, ""))
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{self.file}, line {line_number}: invalid JSON lines ({getattr(error, 'msg', error)}). "
                    "Write one object per line, as with orient='records', lines=True in pandas."
                ) from None
            self._line_length = len(line)
            yield line_number, flattened


def _parse_constant(name: str) -> str | None:
    return None if name == "NaN" else name


def _iter_fields(record: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if type(value) is dict:
            yield from _iter_fields(value, f"{prefix}{key}.") if value else [(prefix + key, None)]
        else:
            yield prefix + key, value


def _select_arrow_type(value_types: set[type]) -> pa.DataType:
    if list in value_types:
        return pa.list_(pa.string())
    return pa.null() if value_types == {type(None)} else pa.string()


def _format_scalar(value: Any) -> str | None:
    if isinstance(value, bool):
        return "true" if value else "false"
    return format_json(value) if isinstance(value, dict | list) else value


def _format_list(value: Any) -> list[str | None] | None:
    if value is None or value == "":
        return None
    return [_format_scalar(item) for item in value] if isinstance(value, list) else [_format_scalar(value)]
