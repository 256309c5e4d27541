"""Features that are computed from a single row."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

import numpy as np
import pyarrow as pa
from pydantic import Field

from zoo_featurestore.columns import binning
from zoo_featurestore.columns.column import PARTITION_ROWS, UnencodedValues, infer_column_type
from zoo_featurestore.columns.dictionary import Dictionary
from zoo_featurestore.errors import UserError
from zoo_featurestore.features.base import Feature, Lookup, Part, Rows
from zoo_featurestore.readers import cells
from zoo_featurestore.readers.raw_batch import convert_for_sql
from zoo_featurestore.readers.schema import Expression
from zoo_featurestore.readers.times import SECONDS_PER_DAY
from zoo_featurestore.settings import Name, Names, normalize_name
from zoo_featurestore.sql import database
from zoo_featurestore.sql.expressions import find_referenced_columns
from zoo_featurestore.storage.array_file import Pack

_MIN_ROWS_TO_DEDUPLICATE = 1024
_MAX_BIN_SAMPLE_SIZE = 1 << 20
_SECONDS_PER_HOUR = 3600
_EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday


class Sql(Feature):
    """The DuckDB expression `expr`. Text is categorical, a list is multi-valued, and anything else is a number."""

    expr: Expression

    def inputs(self) -> Sequence[str]:
        """Return the columns that `expr` references."""
        return [normalize_name(name) for name in find_referenced_columns(self.expr)]

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> Lookup:
        """Return the function that evaluates `expr`."""
        referenced_names = find_referenced_columns(self.expr)
        input_names = self.inputs()

        def evaluate_expression(part: Part) -> UnencodedValues:
            distinct_rows, inverse = _deduplicate_rows(part, input_names)
            columns = {name: convert_for_sql(distinct_rows.decoded(normalize_name(name))) for name in referenced_names}
            values = database.evaluate_expression(self.expr, columns, "expr")
            return _convert_sql_result(values if inverse is None else values.take(inverse))

        return evaluate_expression


def _convert_sql_result(values: pa.Array) -> UnencodedValues:
    try:
        if pa.types.is_nested(values.type):
            return cells.read_tokens(values, "")
        if pa.types.is_temporal(values.type) or "string" in str(values.type):
            return cells.read_texts(values)
        return cells.read_numbers(values, None)
    except cells.CellError, pa.ArrowException:
        raise UserError(f"expr has the type {values.type}. Cast it to text or to a number.") from None


def _deduplicate_rows(part: Part, names: Sequence[str]) -> tuple[Part, np.ndarray | None]:
    """Return one row per combination of the levels of `names`, and each original row's index among them.

    Decoding levels is the expensive step. A small or non-categorical `part` is returned unchanged, with None.
    """
    columns = [part[name] for name in names]
    if len(columns[0]) < _MIN_ROWS_TO_DEDUPLICATE or any(infer_column_type(column) != "level" for column in columns):
        return part, None
    combinations = Dictionary(4 * len(columns))
    inverse = combinations.add(_stack_columns(columns))
    distinct_columns = combinations.to_arrays()["data"].view(np.int32).T
    return Part(dict(zip(names, distinct_columns, strict=True)), part.get_dictionary), inverse


def _stack_columns(columns: Sequence[np.ndarray]) -> np.ndarray:
    matrix = np.empty((len(columns[0]), len(columns)), np.int32)
    for index, column in enumerate(columns):
        matrix[:, index] = column
    return matrix


class Block(Feature):
    """A feature cross: one level for each combination of the values of `of`."""

    reads_text: ClassVar[bool] = False
    of: Names = Field(min_length=1)

    def inputs(self) -> Sequence[str]:
        """Return `of`."""
        return self.of

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> Lookup:
        """Return the function that gives each row's values as int32 words, which the store encodes as one level."""

        def combine_columns(part: Part) -> np.ndarray:
            words = []
            for name in self.of:
                values = part.of_type(name, "level", "number", "time")
                if values.dtype.kind == "f":  # compared by bits, so normalize to one zero and one NaN
                    values = np.where(values == values, values.astype(np.float64) + 0.0, np.nan)
                if values.itemsize == 4:
                    words.append(values)
                else:
                    words.extend(values.view(np.int32).reshape(-1, 2).T)
            return words[0] if len(words) == 1 else _stack_columns(words)

        return combine_columns


def get_key_name(columns: Sequence[str]) -> str:
    """Return the name, part of the stored format, of the internal feature that encodes `columns` as one key."""
    return f"key {', '.join(columns)}"


def build_key_feature(columns: Sequence[str]) -> tuple[str, Block]:
    """Return the name and the definition of the internal feature that encodes `columns` as one key."""
    return get_key_name(columns), Block(of=tuple(columns))


class Bins(Feature):
    """At most `bins` equal-frequency bins of the number `of`, numbered from 1. A missing value is in bin 0."""

    reads_text: ClassVar[bool] = False
    of: Name
    bins: int = Field(32, ge=2, le=10_000)

    def inputs(self) -> Sequence[str]:
        """Return `of`."""
        return [self.of]

    def fit(self, rows: Rows) -> Mapping[str, np.ndarray]:
        """Return the bin boundaries, from a sample of the training rows in `rows`."""
        partitions = rows.learn_partitions
        chunks = (rows.part(index).of_type(self.of, "number", "time")[rows.learn(index)] for index in partitions)
        values = binning.sample_values(chunks, len(partitions) * PARTITION_ROWS, max_count=_MAX_BIN_SAMPLE_SIZE)
        return {"cuts": binning.compute_cuts(values, self.bins)}

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> Lookup:
        """Return the function that bins `of` by the boundaries in `state`."""
        table = binning.build_search_table(state["cuts"])
        return lambda part: binning.compute_bins(part[self.of], table)


class Clock(Feature):
    """A `part` of the time column `of`: hour of the day, day of the week from Monday = 0, or day of the month."""

    reads_text: ClassVar[bool] = False
    of: Name
    part: Literal["hour", "weekday", "day"]

    def inputs(self) -> Sequence[str]:
        """Return `of`."""
        return [self.of]

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> Lookup:
        """Return the function that extracts `part` as a float32."""

        def extract_time_part(part: Part) -> np.ndarray:
            seconds = part.of_type(self.of, "time")
            if self.part == "hour":
                return (seconds // _SECONDS_PER_HOUR % 24).astype(np.float32)
            days = seconds // SECONDS_PER_DAY
            if self.part == "weekday":
                return ((days + _EPOCH_WEEKDAY) % 7).astype(np.float32)
            dates = np.arange(days.min(), days.max() + 1).astype("datetime64[D]")
            days_of_month = (dates - dates.astype("datetime64[M]")).astype(np.float32) + 1
            return days_of_month[days - days.min()]

        return extract_time_part
