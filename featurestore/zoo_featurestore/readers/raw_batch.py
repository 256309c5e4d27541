"""Converts the batches of a source to typed columns. Training and scoring both read rows through this module."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo_featurestore.columns.column import Tokens, UnencodedValues
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers import cells, times
from zoo_featurestore.readers.source import Batch, Source
from zoo_featurestore.settings import normalize_name
from zoo_featurestore.sql import database, expressions


def convert_for_sql(values: UnencodedValues) -> pa.Array:
    """Return `values` as the Arrow array that an SQL expression reads, in which an empty cell is NULL."""
    if isinstance(values, Tokens):
        return pa.LargeListArray.from_arrays(np.r_[0, np.cumsum(values.lengths)], values.texts)
    if not isinstance(values, np.ndarray):
        return pc.if_else(pc.equal(pc.binary_length(values), 0), None, values)
    if values.dtype.kind == "f" and not np.isnan(values).any():
        return pa.array(values)  # without a copy
    return pa.array(values, pa.timestamp("s") if values.dtype == np.int64 else None, from_pandas=True)


class InvalidLevelError(UserError):
    """A feature cannot parse the `text` of `column` in row `row` of a part. The caller adds the file and the line."""

    def __init__(self, column: str, row: int, text: str, problem: str) -> None:
        super().__init__(f"{column!r} {problem}.")
        self.row = row
        self.text = text


@dataclass(frozen=True)
class RawBatch:
    """One unconverted `batch` of `source`. An invalid cell is reported with its line number."""

    source: Source
    batch: Batch
    row_indices: Sequence[int] | np.ndarray  # of each row in the source

    def __len__(self) -> int:
        return len(self.row_indices)

    def convert_column[T](self, column_name: str, convert: Callable[[pa.Array], T], array: pa.Array | None = None) -> T:
        """Return `convert` of the column `column_name`, or of `array`. Texts listed under `missing` become nulls."""
        try:
            if array is None:
                array = cells.nullify_cells(self.batch[column_name], self.source.spec.missing.get(column_name, ()))
            return convert(array)
        except cells.CellError as error:
            raise UserError(
                f"{self.source.locate_row(self.row_indices[error.row])}: {column_name!r} {error.problem}."
            ) from None
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise UserError(
                f"{self.source.name}: {column_name!r} cannot be read ({error}). Store it as text."
            ) from None

    def read_numbers(self, column: str) -> np.ndarray:
        """Return `column` as float64, with NaN for missing values."""
        return self.convert_column(column, lambda array: cells.read_numbers(array, self.source.decimal))

    def read_typed(self, column: str) -> UnencodedValues:
        """Return `column` in the type that the recipe declares."""
        spec = self.source.spec
        if (time := spec.time) and column == time.column:
            return self.convert_column(column, lambda array: times.read_seconds(array, time))
        if column in spec.multi:
            return self.convert_column(column, lambda array: cells.read_tokens(array, spec.multi[column]))
        if column in spec.numeric:
            return self.read_numbers(column)
        return self.convert_column(column, lambda array: cells.read_texts(array, spec.level_format > 1))

    def evaluate_expression(self, expression: str, error_location: str) -> pa.Array:
        """Return the SQL `expression` for each row. `error_location` is the recipe key that errors name."""
        columns = {
            name: self._read_for_sql(normalize_name(name)) for name in expressions.find_referenced_columns(expression)
        }
        return database.evaluate_expression(expression, columns, error_location)

    def _read_for_sql(self, column: str) -> pa.Array:
        """Return `column` for an expression. A missing time is NULL, so that `where` can exclude its row."""
        time = self.source.spec.time
        if time and column == time.column:
            return self.convert_column(column, lambda array: times.parse_timestamps(array, time))
        return convert_for_sql(self.read_typed(column))

    def read_ids(self, names: Sequence[str]) -> dict[str, pa.Array]:
        """Return the id columns `names` unmodified. In a headerless file, an absent one is the row number."""
        return {
            name: self.batch[normalize_name(name)]
            if normalize_name(name) in self.batch
            else pa.array(np.add(self.row_indices, 1))
            for name in names
        }

    def filter_rows(self, condition: pa.Array) -> RawBatch:
        """Return the rows for which `condition` is true."""
        mask = condition.cast(pa.bool_()).fill_null(False)
        rows = np.asarray(self.row_indices)[mask.to_numpy(zero_copy_only=False)]
        return RawBatch(self.source, {column: array.filter(mask) for column, array in self.batch.items()}, rows)


def iter_raw_batches(
    source: Source, requested_columns: Collection[str], id_columns: Sequence[str] = ()
) -> Iterator[RawBatch]:
    """Yield the batches of `source` with `requested_columns` and `id_columns`."""
    id_names = [
        column
        for column in map(normalize_name, id_columns)
        if column in source.columns or not source.has_implicit_row_ids
    ]
    source.read_row_count = 0
    for batch in source.iter_batches(dict.fromkeys([*sorted(requested_columns), *id_names])):
        rows = range(source.read_row_count, source.read_row_count + len(next(iter(batch.values()))))
        source.read_row_count = rows.stop
        yield RawBatch(source, batch, rows)
