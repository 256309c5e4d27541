"""Adds to a batch of events the columns that its file lacks: those of side tables, and the computed ones."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from zoo_featurestore.columns.dictionary import Dictionary
from zoo_featurestore.errors import UserError
from zoo_featurestore.events.schema import EventsSpec, list_expression_columns
from zoo_featurestore.events.side_table import SideTableIndex, load_table_column
from zoo_featurestore.events.unmatched_keys import UnmatchedKeyTracker
from zoo_featurestore.readers.cells import read_texts
from zoo_featurestore.readers.raw_batch import RawBatch, convert_for_sql
from zoo_featurestore.readers.times import parse_timestamps
from zoo_featurestore.settings import normalize_name
from zoo_featurestore.sql.database import evaluate_expression
from zoo_featurestore.sql.expressions import find_referenced_columns
from zoo_featurestore.storage.array_file import Pack

_QUERY_ROWS = 1 << 17
_QUERY_BYTES = 8 << 20


def merge_batches(batches: Iterable[RawBatch]) -> Iterator[RawBatch]:
    """Yield the rows of one source's `batches` in larger batches: a query's overhead exceeds that of 100,000 rows."""
    pending: list[RawBatch] = []
    byte_count = 0
    for batch in batches:
        if pending and any(cells.type != pending[0].batch[name].type for name, cells in batch.batch.items()):
            yield _concatenate_batches(pending)
            pending = []
        pending.append(batch)
        byte_count += sum(cells.nbytes for cells in batch.batch.values())
        if byte_count >= _QUERY_BYTES or sum(map(len, pending)) >= _QUERY_ROWS:
            yield _concatenate_batches(pending)
            pending = []
            byte_count = 0
    if pending:
        yield _concatenate_batches(pending)


def _select_texts(dictionary: Dictionary, codes: pa.Array) -> pa.DictionaryArray:
    """Return the texts of `codes` in `dictionary`, with each distinct one stored once."""
    encoded = codes.dictionary_encode()
    return pa.DictionaryArray.from_arrays(encoded.indices, dictionary.get_texts(encoded.dictionary), safe=False)


def _concatenate_batches(batches: Sequence[RawBatch]) -> RawBatch:
    first = batches[0]
    if len(batches) == 1:
        return first
    columns = {name: pa.concat_arrays([batch.batch[name] for batch in batches]) for name in first.batch}
    return RawBatch(first.source, columns, np.arange(first.row_indices[0], batches[-1].row_indices[-1] + 1))


class DerivedColumnBuilder:
    """Derives the columns of `spec` from batches of its files, and from `tables`, the states of its side tables.

    `stored` is the state of an earlier version of the log, if there is one.
    """

    def __init__(self, spec: EventsSpec, tables: Mapping[str, Pack], stored: Pack | None) -> None:
        self._spec = spec
        self._numeric_columns = spec.list_numeric_columns()
        self._indices = {name: SideTableIndex(spec.tables[name], state) for name, state in tables.items()}
        self._table_names = {column: name for name in tables for column in spec.tables[name].columns}
        self._table_columns = {
            column: load_table_column(tables[name], column) for column, name in self._table_names.items()
        }
        self.unmatched_keys = {name: UnmatchedKeyTracker(name, stored) for name in tables}

    def add_columns(self, batch: RawBatch, columns: Iterable[str]) -> RawBatch:
        """Return `batch` with `columns` and the derived columns that they read. Numbers are parsed only once."""
        for column in columns:
            if column in batch.batch:
                is_text = pa.types.is_string(batch.batch[column].type)
                if is_text and column in self._spec.numeric and column not in self._spec.missing:
                    batch = replace(batch, batch={**batch.batch, column: pa.array(batch.read_numbers(column))})
            elif column in self._table_names:
                batch = self._join_table(batch, self._table_names[column])
            else:
                batch = self._compute_column(batch, column)
        return batch

    def evaluate_expression(self, batch: RawBatch, expression: str, recipe_key: str) -> pa.Array:
        """Return the SQL `expression`, the value of `recipe_key`, for each event of `batch`, which has its columns."""
        names = find_referenced_columns(expression)
        columns = {name: self._read_for_sql(batch, normalize_name(name)) for name in names}
        return evaluate_expression(expression, columns, recipe_key)

    def _read_for_sql(self, batch: RawBatch, column: str) -> pa.Array:
        time_spec = self._spec.time
        if column == time_spec.column or column in self._spec.later_times:
            return batch.convert_column(column, lambda cells: parse_timestamps(cells, time_spec))
        is_numeric = column in self._numeric_columns
        return convert_for_sql(batch.read_numbers(column) if is_numeric else batch.read_typed(column))

    def _compute_column(self, batch: RawBatch, column: str) -> RawBatch:
        expression = self._spec.computed[column]
        batch = self.add_columns(batch, list_expression_columns(expression))
        if column in self._numeric_columns:
            expression = f"({expression}\n)::DOUBLE"
        values = self.evaluate_expression(batch, expression, f"events.computed.{column}")
        if pa.types.is_nested(values.type):
            raise UserError(f"events.computed.{column} must give one number or text per event, got {values.type}.")
        return replace(batch, batch={**batch.batch, column: values})

    def _join_table(self, batch: RawBatch, name: str) -> RawBatch:
        table = self._spec.tables[name]
        batch = self.add_columns(batch, table.key)
        key_texts = {key: batch.convert_column(key, read_texts) for key in table.key}
        lines = self._indices[name].find_lines(key_texts)
        self.unmatched_keys[name].add_events(key_texts.values(), lines)
        columns = dict(batch.batch)
        for column in table.columns:
            values, dictionary = self._table_columns[column]
            columns[column] = pa.array(values.take(lines))
            if dictionary:
                columns[column] = _select_texts(dictionary, columns[column])
        return replace(batch, batch=columns)
