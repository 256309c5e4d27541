"""Materializes the features of a table in the content-addressed cache.

A feature has two artifacts. The first is its state and its values for the training rows; it depends on the test files
only if the feature, or one that it derives from, counts the prediction rows. The second is its values for the test
rows, which is built only for a split that has them attached.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import pyarrow.compute as pc

from zoo_featurestore.columns.column import Column, ColumnWriter, open_columns
from zoo_featurestore.dataset.extended_column import extend_columns, flush_extended_dictionaries
from zoo_featurestore.dataset.parsed_files import ColumnFiles
from zoo_featurestore.dataset.split import TRAIN, Split, attach_test_rows
from zoo_featurestore.dataset.table import Table
from zoo_featurestore.errors import UserError, format_suggestion
from zoo_featurestore.features.base import Feature, Rows, name_outputs
from zoo_featurestore.features.context import RowFiles
from zoo_featurestore.graph.evaluator import Step, evaluate_partitions, fit_step, write_outputs
from zoo_featurestore.graph.resolver import FeatureGraph, is_internal_name
from zoo_featurestore.readers.raw_batch import InvalidLevelError, iter_raw_batches
from zoo_featurestore.readers.source import Source
from zoo_featurestore.runtime.memory import MB
from zoo_featurestore.storage.array_file import Pack, PackWriter
from zoo_featurestore.storage.cache import compute_code_version, compute_content_key

BASE_BYTES = 32 * MB
BYTES_PER_ROW = 64


class FeatureError(UserError):
    """An error whose message already names the feature or the model that caused it."""


class FeatureStore(FeatureGraph):
    """Computes each of `features` over `table` at most once. It is the `DataContext` of those features."""

    def __init__(self, table: Table, features: Mapping[str, Feature]) -> None:
        super().__init__(table, features)
        self.data_directory = table.data_directory
        self.cache = table.cache
        self.runtime = table.runtime
        self.time = table.spec.time
        self.decimal: str | None = table.spec.decimal
        self.services: dict[type, Any] = {}
        self._training_keys: dict[tuple[str, str], str] = {}

    def get_cache_key(self, column: str, split: Split) -> str:
        """Return the key of the files of `column` on `split`: its test values, if `split` has test rows attached."""
        name = self.find_producer(column)
        training_key = self._get_training_key(name, split.without_test_rows()) if name else self.table.key
        test_rows = self.table.test_rows
        if test_rows is None or split.appended is None:
            return training_key
        return compute_content_key("test values", training_key, test_rows.key) if name else test_rows.key

    def _get_training_key(self, name: str, split: Split) -> str:
        split_key = split.key if self.depends_on_split(name) else ""
        if (name, split_key) not in self._training_keys:
            feature = self.features[name]
            kind = type(feature)
            input_split = self._get_input_split(feature, split)
            self._training_keys[name, split_key] = compute_content_key(
                [kind.__name__, compute_code_version(kind.__module__), compute_code_version(__name__)],
                feature.model_dump(mode="json"),
                [self.get_cache_key(column, input_split) for column in feature.inputs()],
                feature.describe_external_inputs(self),
                split_key,
            )
        return self._training_keys[name, split_key]

    def _get_input_split(self, feature: Feature, split: Split) -> Split:
        """Return `split`, with the test rows attached if they affect the state of `feature`."""
        return attach_test_rows(self.table, split) if _counts_prediction_rows(feature) else split

    def load_state(self, name: str, split: Split) -> Pack:
        """Return the state of the feature `name`, which is fitted on `split` if it is not cached."""
        return self.materialize_feature(name, split.without_test_rows()).state

    def materialize_feature(self, name: str, split: Split) -> ColumnFiles:
        """Return the state and the training values of the feature `name` on `split`, computing them if necessary.

        If `split` has test rows attached, their values are computed too.
        """
        training_split = split.without_test_rows()
        write = partial(self._write_training_values, name, training_split)
        files = self.cache.get_or_build(self.get_cache_key(name, training_split), write, "state", "rows")
        if split.appended:
            self._materialize_test_values(name, split)
        return ColumnFiles(*files)

    def _materialize_test_values(self, name: str, split: Split) -> ColumnFiles:
        write = partial(self._write_test_values, name, split)
        return ColumnFiles(*self.cache.get_or_build(self.get_cache_key(name, split), write, "state", "rows"))

    def load_columns(self, names: Iterable[str], split: Split) -> dict[str, Column]:
        """Return the columns `names` over the partitions of `split`. A multi-output feature gives all its columns."""
        test_rows = self.table.test_rows if split.appended else None
        load_outputs = cache(partial(self._load_outputs, split=split))
        columns: dict[str, Column] = {}
        for column in names:
            producer = self.find_producer(column)
            if producer is None:
                columns[column] = (test_rows or self.table).columns[column]
                continue
            outputs = load_outputs(producer)
            if column == producer:
                columns |= outputs
            elif column in outputs:
                columns[column] = outputs[column]
            else:
                suggestion = format_suggestion(column, outputs)
                raise UserError(f"The feature {producer!r} has no column {column!r}. {suggestion}")
        return columns

    def _load_outputs(self, name: str, split: Split) -> dict[str, Column]:
        columns = open_columns(*self.materialize_feature(name, split))
        if split.appended:
            columns = extend_columns(columns, *self._materialize_test_values(name, split))
        return name_outputs(name, columns)

    def _create_rows(self, name: str, split: Split, state: PackWriter, partitions: range, files: RowFiles) -> Rows:
        """Materialize the inputs of the feature `name` on `split`, and return its context over `partitions`."""
        inputs = self.features[name].resolve_inputs(self, split.without_test_rows())
        depends_on_split = self.depends_on_split(name)
        training_partitions: Sequence[int] = range(self.table.training_partition_count)
        if depends_on_split:
            training_partitions = [index for index, count in enumerate(split.count_rows(TRAIN)) if count]
        return Rows(
            columns=self.load_columns(inputs, split),
            state=state,
            dependency_states={producer: self.load_state(producer, split) for producer in self.find_producers(inputs)},
            partitions=partitions,
            learn_partitions=training_partitions,
            split=split if depends_on_split else None,
            runtime=self.runtime,
            reserved_bytes=0,
            temporary_directory=self.cache.temporary_directory,
            data=self,
            files=files,
        )

    def _write_training_values(self, name: str, split: Split, state: PackWriter, values: PackWriter) -> None:
        feature = self.features[name]
        table = self.table
        input_split = self._get_input_split(feature, split)
        files = RowFiles(table.training_sources, table.key, table.columns[self.time.column] if self.time else None)
        rows = self._create_rows(name, input_split, state, range(len(input_split.metadata.role_counts)), files)
        with self._attribute_errors(name, rows, table.training_sources):
            required_bytes = _estimate_base_bytes(input_split) + feature.estimate_memory(rows)
            with self.runtime.memory.reserve(required_bytes) as rows.reserved_bytes:
                results = fit_step(feature, rows, range(table.training_partition_count))
                writer = ColumnWriter(state, values)
                write_outputs(results, writer, rows)
                writer.flush()

    def _write_test_values(self, name: str, split: Split, state: PackWriter, values: PackWriter) -> None:
        feature = self.features[name]
        test_rows = self.table.test_rows
        assert test_rows
        training_files = self.materialize_feature(name, split.without_test_rows())
        training_columns = open_columns(*training_files)
        files = RowFiles(test_rows.sources, test_rows.key, test_rows.columns[self.time.column] if self.time else None)
        rows = self._create_rows(name, split, state, test_rows.partitions, files)
        input_producers = {column: self.find_producer(column) for column in rows.columns}
        step = Step(name, feature, training_files.state, input_producers, rows.dependency_states)
        is_replayed = feature.requires_history and not _counts_prediction_rows(feature)
        with self._attribute_errors(name, rows, test_rows.sources):
            feature.check_test_rows(rows, step.state)
            if not training_columns:
                return
            required_bytes = _estimate_base_bytes(split) + feature.estimate_memory(rows)
            if is_replayed:
                required_bytes = self.runtime.memory.budget_bytes
                rows.partitions = range(test_rows.partitions.stop)
            with self.runtime.memory.reserve(required_bytes) as rows.reserved_bytes:
                lookup = None if is_replayed else step.open_lookup()
                results = evaluate_partitions(step, lookup, rows, test_rows.partitions)
                if is_replayed:  # a replay also yields the split's validation rows, which come first
                    results = iter(deque(results, len(test_rows.partitions)))
                writer = ColumnWriter(state, values)
                for suffix, column in training_columns.items():
                    if (dictionary := column.load_dictionary()) is not None:
                        writer.dictionaries[suffix] = dictionary
                training_sizes = {suffix: len(dictionary) for suffix, dictionary in writer.dictionaries.items()}
                write_outputs(results, writer, rows)
                flush_extended_dictionaries(writer, training_sizes)

    @contextmanager
    def _attribute_errors(self, name: str, rows: Rows, sources: Sequence[Source]) -> Iterator[None]:
        """Re-raise a `UserError` as a `FeatureError` that names the feature `name`, computed from `sources`."""
        try:
            yield
        except FeatureError:
            raise
        except UserError as error:
            self.runtime.progress.check_cancelled()
            prefix = f"The {name}" if is_internal_name(name) else f"features.{name}"
            if isinstance(error, InvalidLevelError) and (location := _locate_text(error.text, rows, sources)):
                prefix = f"{prefix}: {location}"
            raise FeatureError(f"{prefix}: {error}") from None


def _counts_prediction_rows(feature: Feature) -> bool:
    """Return whether the prediction rows affect the state of `feature`, and so its values for the training rows."""
    return feature.requires_history and not feature.per_split


def _estimate_base_bytes(split: Split) -> int:
    return BASE_BYTES + BYTES_PER_ROW * sum(map(sum, split.metadata.role_counts))


def _locate_text(text: str, rows: Rows, sources: Sequence[Source]) -> str | None:
    """Return the file and line of the first `text` in a categorical column of `rows`, by reading `sources` again."""
    names = [name for name, column in rows.columns.items() if column.type == "level"]
    for source in sources:
        for name in filter(source.columns.__contains__, names):
            for batch in iter_raw_batches(source, {name}):
                index = pc.index(batch.read_typed(name), text).as_py()
                if index >= 0:
                    return source.locate_row(batch.row_indices[index])
    return None
