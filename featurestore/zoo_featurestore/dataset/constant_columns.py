"""Columns that have one value for all prediction rows: those of `data.fixed`, and those of a request's context."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from zoo_featurestore.columns.column import Column
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.errors import UserError, format_suggestion
from zoo_featurestore.readers import cells
from zoo_featurestore.readers.level_matching import LevelMatcher
from zoo_featurestore.readers.raw_batch import RawBatch
from zoo_featurestore.readers.source import Batch, Source


def get_fixed_cells(spec: DataSpec) -> dict[str, pa.Array]:
    """Return an array of one cell for each column of `spec.fixed`."""
    return {name: pa.array([value]) for name, value in spec.fixed.items()}


def set_constant_columns(batch: RawBatch, constant_cells: Batch) -> RawBatch:
    """Return `batch` with each one-cell array of `constant_cells` repeated for every row."""
    if not constant_cells:
        return batch
    indices = np.zeros(len(batch), np.int32)
    return replace(batch, batch={**batch.batch, **{name: cell.take(indices) for name, cell in constant_cells.items()}})


def read_prediction_batches(
    spec: DataSpec, source: Source, requested_columns: Collection[str], constant_cells: Batch
) -> Iterator[RawBatch]:
    """Yield the batches of `spec.read_batches`. The columns of `constant_cells` are not read from `source`."""
    source_columns = [name for name in requested_columns if name not in constant_cells]
    if not source_columns and not source.columns:
        raise UserError(f"{source.name} has no columns, so its row count is unknown.")
    for batch in spec.read_batches(source, source_columns or source.columns[:1]):
        yield set_constant_columns(batch, constant_cells)


def check_fixed_values(spec: DataSpec, columns: Mapping[str, Column]) -> None:
    """Raise `UserError` unless each value of `spec.fixed` is a number or a category of its training column."""
    for name, cell in get_fixed_cells(spec).items():
        if name not in columns:
            raise UserError(f"data.fixed: {name!r} is not a feature column. {format_suggestion(name, columns)}")
        column_type = spec.get_column_type(name)
        if column_type not in ("level", "number"):
            raise UserError(f"data.fixed: {name!r} must be a categorical or a numeric column.")
        if column_type == "number" and cells.parse_numbers(cell, spec.decimal).invalid.any():
            raise UserError(f"data.fixed.{name} must be a number, got {cell[0].as_py()!r}.")
        dictionary = columns[name].load_dictionary()
        if dictionary is not None and LevelMatcher(dictionary).find(cells.read_texts(cell))[0] < 0:
            examples = ", ".join(map(repr, dictionary.get_texts()[:5].to_pylist()))
            raise UserError(
                f"data.fixed.{name} must be a category of the training rows, such as {examples}, "
                f"got {cell[0].as_py()!r}."
            )


def describe_fixed_values(spec: DataSpec) -> list[str]:
    """Return the note that validation metrics use the logged values of the columns of `spec.fixed`, if it has any."""
    settings = ", ".join(f"{name} = {cell[0].as_py()!r}" for name, cell in get_fixed_cells(spec).items())
    note = (
        f"Predictions use {settings} (data.fixed). Validation uses the logged values, so it is optimistic: "
        "`zoo evaluate` on later rows measures the model as it is served."
    )
    return [note] if settings else []
