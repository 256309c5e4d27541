"""Reads the rows and the context of a request into the registers of one source."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from zoo.scoring.plan import cell_kernels
from zoo.scoring.plan.cell_formats import UnsupportedRequestError, format_cell, join_cells
from zoo.scoring.plan.conversions import TextConversion, read_raw_batch
from zoo.scoring.plan.program import Program, Register, Workspace
from zoo.scoring.plan.request_rows import ColumnRows, KeySelector, RequestRows
from zoo.scoring.row_source import RowSource
from zoo_featurestore.readers.raw_batch import RawBatch
from zoo_featurestore.readers.schema import MAX_COLUMNS
from zoo_featurestore.readers.typed_sources import FrameSource
from zoo_featurestore.settings import normalize_name

MAX_CACHED_LAYOUTS = 32
_NUMBER_TYPES = frozenset({float, int, NoneType, np.float64, np.int64})
# A column of one of these types converts to a list of Python cells and back without change.
_LIST_TYPES = frozenset({pa.string(), pa.large_string(), pa.int64(), pa.int32(), pa.float64(), pa.bool_(), pa.null()})


@dataclass(frozen=True)
class RawColumns:
    """How the compiled steps of a source receive its raw columns."""

    conversions: Sequence[TextConversion]
    numbers: Mapping[str, Register]
    batch_columns: Sequence[str]  # those that uncompiled steps need as a `RawBatch`


@dataclass(frozen=True, slots=True)
class _Layout:
    """Where the cells under one header go."""

    text_selector: KeySelector
    conversions: Sequence[TextConversion]
    conversion_matrix: np.ndarray
    number_selector: KeySelector
    number_names: Sequence[str]
    number_rows: np.ndarray
    number_limits: np.ndarray
    batch_selector: KeySelector
    batch_names: Sequence[str]


class RequestReader:
    """Reads the `raw_columns` of `source` for `program`. `magnitude_limits` has the largest usual value of numbers."""

    def __init__(
        self, source: RowSource, raw_columns: RawColumns, program: Program, magnitude_limits: Mapping[str, float]
    ) -> None:
        self._source = source
        self._raw_columns = raw_columns
        self._register_rows = program.register_rows
        self._magnitude_limits = magnitude_limits
        self._fixed_row = RequestRows({name: cell[0].as_py() for name, cell in source.fixed_cells.items()})
        fixed_keys = {name: name for name in source.pipeline.raw_columns if name in source.fixed_cells}
        self._fixed_layout = self._build_layout(fixed_keys) if fixed_keys else None
        self._get_layouts = lru_cache(MAX_CACHED_LAYOUTS)(self._build_layouts)
        time = source.spec.time
        time_modes = [item.mode for item in raw_columns.conversions if time and item.column == time.column]
        self._accepts_dates = cell_kernels.UNRECOGNIZED not in time_modes
        self._missing_numbers: set[float] = set()
        for name in raw_columns.numbers:
            for text in source.spec.missing.get(name, ()):
                with suppress(ValueError):
                    self._missing_numbers.add(float(text.replace(",", ".")))

    def convert_table(self, table: Any) -> RequestRows:
        """Return the columns of the in-memory `table` that the source reads, as lists."""
        frame = FrameSource(table, self._source.spec)
        names = [name for name in self._source.input_columns if name in frame.columns]
        batches = list(frame.iter_batches(names)) if names and not self._has_context_rows(frame.columns) else []
        if len(batches) != 1:
            raise UnsupportedRequestError
        (batch,) = batches
        self._source.pipeline.check_ambiguous_values(RawBatch(frame, batch, range(len(batch[names[0]]))))
        keys = dict(zip(frame.columns, frame.header, strict=True))
        return ColumnRows({keys[name]: self._convert_to_list(name, array) for name, array in batch.items()})

    def _convert_to_list(self, name: str, array: pa.Array) -> list[Any]:
        column_type = self._source.spec.get_column_type(name)
        if column_type == "time" and pa.types.is_timestamp(array.type) and not array.type.tz:
            return array.to_numpy(zero_copy_only=False).astype("datetime64[s]").tolist()
        if column_type == "number" and (pa.types.is_floating(array.type) or pa.types.is_integer(array.type)):
            is_supported = array.type in _LIST_TYPES or name not in self._source.spec.missing
        else:
            is_supported = array.type in _LIST_TYPES
        if not is_supported:
            raise UnsupportedRequestError
        return array.to_pylist()

    def _has_context_rows(self, columns: Sequence[str]) -> bool:
        spec = self._source.spec
        return bool(spec.context_label) and spec.outcome_columns[0] in columns

    def read_request(
        self, rows: RequestRows, context: RequestRows | None, workspace: Workspace
    ) -> tuple[bool, RawBatch | None]:
        """Write `rows` and `context` to `workspace`.

        Return whether a number exceeds its limit, and the batch for the uncompiled steps if they need one.
        """
        row_layout, context_layout = self._get_layouts(rows.header, context.header if context else ())
        parts = [(row_layout, rows)]
        if context:
            parts.append((context_layout, context))
        if self._fixed_layout:
            parts.append((self._fixed_layout, self._fixed_row))
        exceeds_limit = False
        for layout, part in parts:
            if layout.conversions:
                self._read_texts(layout, part, workspace.registers)
            if layout.number_names:
                exceeds_limit |= self._read_numbers(layout, part, workspace.registers)
        if not self._raw_columns.batch_columns:
            return exceeds_limit, None
        columns = {}
        for layout, part in parts:
            cells = part.select_cells(layout.batch_selector)
            for index, name in enumerate(layout.batch_names):
                column = list(cells[index * part.row_count : (index + 1) * part.row_count])
                columns[name] = column * (rows.row_count // part.row_count)
        return exceeds_limit, read_raw_batch(self._source, columns)

    def _read_texts(self, layout: _Layout, rows: RequestRows, registers: np.ndarray) -> None:
        row_count = rows.row_count
        cells = rows.select_cells(layout.text_selector)
        text = join_cells(cells, row_count, self._accepts_dates).encode()
        matrix = layout.conversion_matrix
        unresolved_count = cell_kernels.read_texts(text, len(cells) // row_count, row_count, matrix, registers)
        if unresolved_count < 0:
            raise UnsupportedRequestError
        if not unresolved_count:
            return
        unresolved_rows: dict[int, list[int]] = {}
        for position in cell_kernels.list_unresolved_cells(row_count, matrix, registers, unresolved_count).tolist():
            unresolved_rows.setdefault(position // row_count, []).append(position % row_count)
        for index, row_indices in unresolved_rows.items():
            first_cell = matrix.item(index, cell_kernels.COLUMN) * row_count
            texts = [format_cell(cells[first_cell + row], self._accepts_dates) for row in row_indices]
            values = layout.conversions[index].convert_texts(texts)
            out = registers[matrix.item(index, cell_kernels.REGISTER)]
            if row_indices[0] == 0:
                out[row_count:] = values[0]
            for row, value in zip(row_indices, values, strict=True):
                out[row] = value

    def _read_numbers(self, layout: _Layout, rows: RequestRows, registers: np.ndarray) -> bool:
        cells = rows.select_cells(layout.number_selector)
        if not self._are_plain_numbers(cells):
            cells = list(cells)
            for index, name in enumerate(layout.number_names):
                column = slice(index * rows.row_count, (index + 1) * rows.row_count)
                if not self._are_plain_numbers(cells[column]):
                    cells[column] = read_raw_batch(self._source, {name: cells[column]}).read_numbers(name).tolist()
        numbers = np.array(cells, np.float64)
        return cell_kernels.read_numbers(numbers, layout.number_rows, layout.number_limits, registers)

    def _are_plain_numbers(self, cells: Sequence[Any]) -> bool:
        has_number_types = _NUMBER_TYPES.issuperset(map(type, cells))
        return has_number_types and (not self._missing_numbers or self._missing_numbers.isdisjoint(cells))

    def _build_layouts(self, row_header: Sequence[Any], context_header: Sequence[Any]) -> tuple[_Layout, _Layout]:
        """Return the layouts of the rows and of the context, if each input column is in exactly one of them."""
        header = [*row_header, *context_header]
        if len(header) > MAX_COLUMNS or not all(type(key) is str for key in header):
            raise UnsupportedRequestError
        aliases = self._source.spec.aliases
        names = [aliases.get(name, name) for name in map(normalize_name, header)]
        input_columns = set(self._source.input_columns)
        if sorted(filter(input_columns.__contains__, names)) != sorted(input_columns) or self._has_context_rows(names):
            raise UnsupportedRequestError
        pairs = list(zip(names, header, strict=True))
        row_keys = {name: key for name, key in pairs[: len(row_header)] if name in input_columns}
        context_keys = {name: key for name, key in pairs[len(row_header) :] if name in input_columns}
        if not row_keys:
            raise UnsupportedRequestError
        return self._build_layout(row_keys), self._build_layout(context_keys)

    def _build_layout(self, keys: Mapping[str, str]) -> _Layout:
        """Return the layout for `keys`, which has the request's key of each column that it supplies."""
        conversions = [conversion for conversion in self._raw_columns.conversions if conversion.column in keys]
        text_indices = {name: index for index, name in enumerate(dict.fromkeys(item.column for item in conversions))}
        matrix = np.zeros((len(conversions), cell_kernels.CONVERSION_LENGTH), np.int64)
        for row, item in zip(matrix, conversions, strict=True):
            code_row = -1 if item.code_register is None else self._register_rows[item.code_register.index]
            fields = [item.mode, text_indices[item.column], self._register_rows[item.register.index], code_row]
            fields += item.kernel_parameters
            row[: len(fields)] = fields
        number_names = [name for name in self._raw_columns.numbers if name in keys]
        batch_names = [name for name in self._raw_columns.batch_columns if name in keys]
        return _Layout(
            text_selector=KeySelector([keys[name] for name in text_indices]),
            conversions=conversions,
            conversion_matrix=matrix,
            number_selector=KeySelector([keys[name] for name in number_names]),
            number_names=number_names,
            number_rows=self._register_rows[[self._raw_columns.numbers[name].index for name in number_names]],
            number_limits=np.array([self._magnitude_limits.get(name, np.inf) for name in number_names], np.float64),
            batch_selector=KeySelector([keys[name] for name in batch_names]),
            batch_names=batch_names,
        )
