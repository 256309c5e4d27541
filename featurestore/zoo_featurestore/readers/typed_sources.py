"""In-memory tables, and the column conversions that they have in common with typed file formats."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, filterfalse
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from zoo_featurestore.columns.column import PARTITION_ROWS
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers.arrow_types import convert_to_unit_counts, list_leaves, normalize_array
from zoo_featurestore.readers.schema import FileSpec
from zoo_featurestore.readers.source import Batch, Source

_SCALAR_TYPES = frozenset({str, int, float, bool})
_LIST_TYPES = (list, tuple, np.ndarray)
_COLLECTION_TYPES = (*_LIST_TYPES, set, dict)


def hide_index_names(header: list[str], expected: Collection[str]) -> list[str]:
    """Blank the names that pandas gives an unnamed index, so that it is not a feature unless it is `expected`."""
    return ["" if name.startswith("__index_level_") and name not in expected else name for name in header]


def normalize_column(source: Source, column: str, array: pa.Array, field: pa.Field | None = None) -> pa.Array:
    """Return `array`, the values of `column` in `source`, in a plain type. `field` is its stored Arrow field."""
    if source.spec.level_format == 1 and (counts := convert_to_unit_counts(array, field)) is not None:
        return normalize_array(array, field) if column in source.spec.numeric else counts
    try:
        return normalize_array(array, field, keep_weights=column in source.spec.multi)
    except (pa.ArrowException, ValueError, ImportError) as error:
        raise UserError(
            f"{source.name}: the column {column!r} of type {array.type} cannot be read ({error}). "
            "Store it as text or as numbers."
        ) from None


def convert_to_arrow(cells: Any, column: str | None = None) -> pa.Array:
    """Return `cells`, one column of an in-memory table, as a contiguous Arrow array.

    If the name `column` is given, collections among single values raise `UserError`. Otherwise they become strings.
    """
    if isinstance(cells, pa.ChunkedArray):
        return cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()
    if isinstance(cells, pa.Array):
        return cells
    try:
        array = pa.array(cells, from_pandas=True)
    except pa.ArrowException, TypeError, OverflowError:  # mixed types, or ids past 64 bits
        return _convert_mixed_cells(cells, column)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _convert_mixed_cells(cells: Any, column: str | None) -> pa.Array:
    """Return `cells` as strings, or as lists of strings if each is a flat list."""
    values = [None if _is_missing(cell) else cell for cell in cells]
    present_values = [value for value in values if value is not None]
    if not any(isinstance(value, _COLLECTION_TYPES) for value in present_values):
        return pa.array(_format_values(values), pa.string())
    if all(map(_is_flat_list, present_values)):
        return pa.array([None if value is None else _format_values(value) for value in values], pa.list_(pa.string()))
    if column is not None:
        raise UserError(f"The column {column!r} mixes lists or dicts with other values. Store one type in it.")
    return pa.array(_format_values(values), pa.string())


def _format_values(values: Iterable[Any]) -> list[str | None]:
    return [None if _is_missing(value) else str(value) for value in values]


def _is_flat_list(value: Any) -> bool:
    return isinstance(value, _LIST_TYPES) and not any(isinstance(item, _COLLECTION_TYPES) for item in value)


def _convert_single_cells(columns: Mapping[str, Any]) -> dict[str, pa.Array]:
    """Convert the one-row string and float `columns` with one call per type, because slicing is cheaper."""
    single_cells = {name: cells[0] for name, cells in columns.items() if type(cells) is list and len(cells) == 1}
    arrays: dict[str, pa.Array] = {}
    for cell_type in (str, float):
        if same_type_cells := {name: cell for name, cell in single_cells.items() if isinstance(cell, cell_type)}:
            array = convert_to_arrow(list(same_type_cells.values()))
            arrays |= {name: array.slice(index, 1) for index, name in enumerate(same_type_cells)}
    return arrays


class FrameSource(Source):
    """A pandas, Polars or Arrow table, a dict of columns, a dict that is one row, or a list of such rows."""

    def __init__(self, table: Any, spec: FileSpec, name: str = "the table", expected: Collection[str] = ()) -> None:
        self.decimal = spec.decimal
        self.is_pandas = hasattr(table, "iloc")
        self._cells: list[Any] = []
        header = []
        for key, cells in zip(*_split_columns(table), strict=True):
            # Fast path for scoring a few rows. The comparison excludes NaN, which may precede a dict.
            if type(cells) is list and cells and type(cells[0]) in _SCALAR_TYPES and cells[0] == cells[0]:
                header.append(str(key))
                self._cells.append(cells)
                continue
            for column_name, column in _flatten_column(str(key), cells):
                header.append(column_name)
                self._cells.append(column)
        super().__init__(name, hide_index_names(header, expected), spec)

    def get_column_type(self, column: str) -> pa.DataType:
        """Return the Arrow type that `column` has in batches."""
        return normalize_column(self, column, convert_to_arrow(self._cells[self.columns.index(column)])).type

    def compute_digest(self) -> str:
        """Return a digest of the header and the cells."""
        digest = xxhash.xxh3_128(repr(self.header).encode())
        for index in range(len(self.columns)):
            digest.update(serialize_batch(pa.record_batch([convert_to_arrow(self._cells[index])], ["cells"])))
        return digest.hexdigest()

    def iter_batches(self, requested_columns: Collection[str]) -> Iterator[Batch]:
        """Yield the columns in `requested_columns`. No batch is empty."""
        selected = {column: self._cells[index] for column, index in self.get_column_indices(requested_columns).items()}
        arrays = _convert_single_cells(selected)
        for column, cells in selected.items():
            if column not in arrays:
                arrays[column] = normalize_column(self, column, convert_to_arrow(cells, column))
        lengths = set(map(len, arrays.values()))
        if len(lengths) > 1:
            raise UserError(f"The columns of {self.name} differ in length.")
        row_count = lengths.pop()
        if row_count > PARTITION_ROWS:
            for start in range(0, row_count, PARTITION_ROWS):
                yield {column: array.slice(start, PARTITION_ROWS) for column, array in arrays.items()}
        elif row_count:
            yield arrays


def _flatten_column(name: str, cells: Any) -> list[tuple[str, Any]]:
    """Return the column `name`, or, if `cells` holds structs or dicts, one column `name.field` for each field."""
    if isinstance(cells, (pa.ChunkedArray, pa.Array)):
        if not pa.types.is_struct(cells.type):
            return [(name, cells)]
        array = convert_to_arrow(cells)
        return [(leaf.name, leaf.extract_array(array)) for leaf in list_leaves(pa.field(name, array.type))]
    may_hold_dicts = isinstance(cells, list | tuple) or getattr(getattr(cells, "dtype", None), "kind", "") in (
        "O",
        "V",
    )
    if not may_hold_dicts or not isinstance(next(filterfalse(_is_missing, cells), None), dict):
        return [(name, cells)]
    records: list[Any] = [{} if _is_missing(cell) else cell for cell in cells]
    if not all(isinstance(record, dict) for record in records):
        raise UserError(f"The column {name!r} mixes dicts with other values. Store one type in it.")
    keys = dict.fromkeys(key for record in records for key in record)
    fields = {f"{name}.{key}": [record.get(key) for record in records] for key in keys}
    return [column for field in fields.items() for column in _flatten_column(*field)] or [(name, [None] * len(records))]


def serialize_batch(batch: pa.RecordBatch) -> pa.Buffer:
    """Return `batch` as an Arrow IPC stream, which includes its schema and dictionaries."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return sink.getvalue()


def _is_missing(cell: Any) -> bool:
    """Return whether `cell` is None, NaN, or pandas' NA or NaT."""
    if isinstance(cell, float):
        return cell != cell
    return cell is None or (not isinstance(cell, str | dict | list) and str(cell) in ("nan", "<NA>", "NaT"))


def _split_columns(table: Any) -> tuple[list[Any], Any]:
    """Return the header and the columns of the in-memory `table`."""
    if isinstance(table, list) and all(isinstance(row, Mapping) for row in table):
        header = list({key: None for row in table for key in row})
        return header, [[row.get(key) for row in table] for key in header]
    if isinstance(table, Mapping):
        is_single_row = any(isinstance(cell, str) or not hasattr(cell, "__len__") for cell in table.values())
        return list(table), [[cell] if is_single_row else cell for cell in table.values()]
    if hasattr(table, "iloc"):  # pandas, whose own conversion to Arrow costs milliseconds however few the rows
        if len(table) == 1:
            return table.columns.tolist(), [[table.iat[0, index]] for index in range(table.shape[1])]
        if len(table) <= 16:
            columns = table.to_numpy(object).T.tolist()
            # Next to a missing value, this conversion turns the integer bounds of an interval into floats.
            if all(cell_type.__name__ != "Interval" for cell_type in set(map(type, chain.from_iterable(columns)))):
                return list(table.columns), columns
        return list(table.columns), [cells for _, cells in table.items()]
    if hasattr(table, "__arrow_c_stream__") or hasattr(table, "__arrow_c_array__"):
        arrow = pa.table(table)
        return arrow.column_names, arrow.columns
    raise UserError(f"Expected a path, or a pandas, Polars or Arrow table, and got {type(table).__name__}.")
