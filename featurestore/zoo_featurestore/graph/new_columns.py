"""Evaluates a fitted pipeline on the rows of an update, and adds their categories to its dictionaries.

A category keeps its code, and new ones follow, so every fitted state stays valid: it treats the new codes as unseen.
"""

import uuid
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from zoo_featurestore.columns.column import (
    Column,
    ColumnWriter,
    UnencodedValues,
    Values,
    get_flat_values,
    open_columns,
    read_column_metadata,
    write_column_metadata,
)
from zoo_featurestore.columns.dictionary import OverlayDictionary
from zoo_featurestore.columns.ragged import Ragged
from zoo_featurestore.dataset.extended_column import ExtendedColumn
from zoo_featurestore.dataset.new_rows import NewRows
from zoo_featurestore.errors import UserError
from zoo_featurestore.features.base import LookupResult, Rows, name_outputs
from zoo_featurestore.graph.evaluator import Step, evaluate_partitions, write_outputs
from zoo_featurestore.graph.pipeline import Pipeline
from zoo_featurestore.graph.resolver import is_internal_name
from zoo_featurestore.readers.cells import CellError
from zoo_featurestore.storage.array_file import Pack, PackWriter


class NewColumns:
    """The columns of `pipeline` for `new_rows`, in files under `directory`. It modifies the pipeline's dictionaries."""

    def __init__(self, pipeline: Pipeline, new_rows: NewRows, directory: Path, seed: int) -> None:
        self.pipeline = pipeline
        self.new_rows = new_rows
        self.directory = directory
        self.runtime = new_rows.table.runtime
        self.split = new_rows.write_split(directory / f"{uuid.uuid4().hex}.split", seed)
        self.partitions = range(len(new_rows.labels))
        self.columns: dict[str, Column] = {}
        self.fitted_sizes = {name: len(dictionary) for name, dictionary in pipeline.dictionaries.items()}

    def write_file(self, write: Callable[[PackWriter], object]) -> Pack:
        """Return a new file in `directory` that `write` has filled."""
        with PackWriter(self.directory) as writer:
            write(writer)
            return writer.publish(self.directory / f"{uuid.uuid4().hex}.state")

    def encode_raw_columns(self) -> None:
        """Store the pipeline's raw columns in its own codes, matching other spellings as scoring does."""

        def write_columns(file: PackWriter) -> None:
            writer = ColumnWriter(file, file)
            for name in self.pipeline.raw_columns:
                for values in self._iter_encoded_values(name):
                    writer.add(name, values)

        self._register_columns(None, self.write_file(write_columns))

    def _iter_encoded_values(self, name: str) -> Iterable[Values]:
        table_dictionary = self.new_rows.table.columns[name].load_dictionary()
        if table_dictionary is None:
            yield from self.new_rows.iter_values(name)
            return
        is_used = np.zeros(len(table_dictionary), bool)
        for values in self.new_rows.iter_values(name):
            is_used[get_flat_values(values)] = True
        texts = table_dictionary.get_texts(np.flatnonzero(is_used))
        matcher = self.pipeline.matchers[name]
        if self.pipeline.column_types[name] == "level" and matcher.may_hold_dates():
            try:
                matcher.refuse_ambiguous_dates(texts)
            except CellError as error:
                raise UserError(f"The column {name!r} of the new rows {error.problem}.") from None
        codes = np.zeros(len(table_dictionary), np.int32)
        codes[is_used] = matcher.add(texts)
        for values in self.new_rows.iter_values(name):
            yield replace(values, levels=codes[values.levels]) if isinstance(values, Ragged) else codes[values]

    def create_rows(self, step: Step, state: PackWriter) -> Rows:
        """Return the fit context of `step` over the new rows, with their labels. It writes to `state`."""
        return Rows(
            columns={name: self.columns[name] for name in step.input_producers},
            state=state,
            dependency_states=step.dependency_states,
            partitions=self.partitions,
            learn_partitions=self.partitions,
            split=self.split,
            runtime=self.runtime,
            reserved_bytes=self.runtime.memory.budget_bytes,
            temporary_directory=self.directory,
        )

    def evaluate_step(self, step: Step, results: Iterable[LookupResult] | None = None) -> None:
        """Store the outputs of `step`: `results`, or by default its values for prediction rows, which see no label."""

        def encode_output(suffix: str, values: UnencodedValues) -> Values:
            (column,) = name_outputs(step.name, {suffix: values})
            return self.pipeline.evaluator.encode_column(column, values, self.pipeline.dictionaries)

        def write_columns(file: PackWriter) -> None:
            rows = replace(self.create_rows(step, file), split=None)
            outputs = results or evaluate_partitions(step, self.pipeline.lookups[step.name], rows, self.partitions)
            write_outputs(outputs, ColumnWriter(file, file), rows, encode_output)

        try:
            self._register_columns(step.name, self.write_file(write_columns))
        except UserError as error:
            raise UserError(str(error) if is_internal_name(step.name) else f"features.{step.name}: {error}") from None

    def _register_columns(self, producer: str | None, file: Pack) -> None:
        columns = open_columns(file, file)
        for name, column in (name_outputs(producer, columns) if producer else columns).items():
            dictionary = self.pipeline.dictionaries.get(name)
            # A lookup treats the base of an overlay as the stored categories, as it will after the update.
            overlay = None if dictionary is None else OverlayDictionary(dictionary)
            self.columns[name] = ExtendedColumn(column.name, file, file, 0, None, overlay)

    def extend_state(self, producer: str | None, state: Pack, meta: Mapping[str, object] | None = None) -> Pack:
        """Return `state`, of the step `producer` or else of the table, with its columns' new categories and `meta`."""
        fitted_columns = read_column_metadata(state)
        names = {
            suffix: next(iter(name_outputs(producer, {suffix: 0}))) if producer else suffix for suffix in fitted_columns
        }
        columns = dict(fitted_columns)
        dictionary_arrays: dict[str, np.ndarray] = {}
        for suffix, name in names.items():
            if name in self.columns:
                cardinality = max(columns[suffix].cardinality, self.columns[name].cardinality)
                columns[suffix] = replace(columns[suffix], cardinality=cardinality)
            if name in self.fitted_sizes and len(self.pipeline.dictionaries[name]) > self.fitted_sizes[name]:
                arrays = self.pipeline.dictionaries[name].to_arrays()
                dictionary_arrays |= {f"{suffix}/dictionary/{key}": array for key, array in arrays.items()}
        if columns == fitted_columns and not dictionary_arrays and not meta:
            return state

        def write_state(writer: PackWriter) -> None:
            copy_arrays(state, writer, dictionary_arrays)
            writer.meta |= {**state.meta, **(meta or {})}
            write_column_metadata(writer, columns)

        return self.write_file(write_state)


def copy_arrays(
    source: Pack, writer: PackWriter, replacements: Mapping[str, np.ndarray], excluded: Collection[str] = ()
) -> None:
    """Add the arrays of `source` to `writer`, except those named in `excluded`, and with `replacements` by name."""
    writer.update(replacements)
    for name in source:
        if name not in replacements and name not in excluded:
            for index, chunk in enumerate(source.iter_chunks(name)):
                info = source.get_chunk_info(name, index)
                writer.add(name, chunk, narrow=info.dtype != info.stored_dtype)
