"""Scores a file with steps that require history, which read the stored training rows and then the file's rows.

Bins, vocabularies and all other states fitted on a split are unchanged. A column that derives from a replayed count is
recomputed for the training rows too if a later replayed step reads it, so that all rows are grouped consistently.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from zoo_featurestore.columns.column import Column, ColumnWriter, UnencodedValues, Values, open_columns
from zoo_featurestore.dataset.extended_column import ExtendedColumn
from zoo_featurestore.dataset.metadata import SplitMetadata
from zoo_featurestore.dataset.split import TRAIN, Split
from zoo_featurestore.errors import UserError
from zoo_featurestore.features.base import LookupResult, Part, Rows, name_outputs
from zoo_featurestore.graph.evaluator import Step, evaluate_partitions, write_outputs
from zoo_featurestore.graph.pipeline import Pipeline
from zoo_featurestore.readers.raw_batch import InvalidLevelError, RawBatch
from zoo_featurestore.readers.source import Source
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.storage.array_file import Pack, PackWriter


@dataclass(frozen=True)
class _BatchOrigin:
    """The file and the row numbers of one batch, for error messages."""

    source: Source
    row_indices: Sequence[int] | np.ndarray


class HistoryReplay(ExitStack):
    """Every column of `pipeline` for one input, in files under `temporary_directory` that last for the `with` block."""

    def __init__(self, pipeline: Pipeline, runtime: Runtime, temporary_directory: Path) -> None:
        super().__init__()
        self._pipeline = pipeline
        self._runtime = runtime
        self._temporary_directory = temporary_directory
        self._plan = pipeline.stored.plan_replay()
        split_file = pipeline.open_file(pipeline.stored.split_file)
        self._training_split = Split("", SplitMetadata.deserialize(split_file.meta).seed, split_file)
        # A format-1 split also has the partitions of its run's test file.
        self._history_partition_count = int(np.flatnonzero(self._training_split.count_rows(TRAIN))[-1]) + 1
        self._overlays = pipeline.create_overlays(pipeline.dictionaries)
        self._columns: dict[str, Column] = {}
        self._origins: list[_BatchOrigin] = []

    def compute_columns(self, batches: Iterable[RawBatch]) -> None:
        """Run every step over the training rows and `batches`. Each batch becomes one partition."""
        self._write_raw_columns(batches)
        sizes = [len(origin.row_indices) for origin in self._origins]
        if not sizes:
            return
        split = self._training_split.append_partitions("", self._history_partition_count, sizes)
        steps = self._pipeline.steps
        for step in self._runtime.progress.track_items("replaying history", steps, len(steps)):
            self._write_step_columns(step, split)

    def read_batch(self, batch_index: int, names: Iterable[str]) -> Part:
        """Return the columns `names` for the batch `batch_index` of those given to `compute_columns`."""
        partition = self._history_partition_count + batch_index
        return Part({name: self._columns[name][partition] for name in names}, self._overlays.get)

    def _write_raw_columns(self, batches: Iterable[RawBatch]) -> None:
        pipeline = self._pipeline
        file = self.enter_context(PackWriter(self._temporary_directory))
        writer = ColumnWriter(file, file)
        for batch in batches:
            pipeline.check_ambiguous_values(batch)
            self._origins.append(_BatchOrigin(batch.source, batch.row_indices))
            for name in pipeline.raw_columns:
                writer.add(name, pipeline.evaluator.encode_column(name, batch.read_typed(name), self._overlays))
        self._register_columns(None, file.open_unpublished(), self._history_partition_count)

    def _write_step_columns(self, step: Step, split: Split) -> None:
        partition_count = self._history_partition_count + len(self._origins)
        offset = 0 if step.name in self._plan.recomputed_steps else self._history_partition_count
        partitions = range(offset, partition_count)

        def encode_output(suffix: str, values: UnencodedValues) -> Values:
            (column,) = name_outputs(step.name, {suffix: values})
            return self._pipeline.evaluator.encode_column(column, values, self._overlays)

        file = self.enter_context(PackWriter(self._temporary_directory))
        with PackWriter(self._temporary_directory) as state:
            rows = Rows(
                columns={name: self._columns[name] for name in step.input_producers},
                state=state,
                dependency_states=step.dependency_states,
                partitions=range(partition_count),
                learn_partitions=range(self._history_partition_count),
                split=split if step.feature.per_split and step.feature.requires_history else None,
                runtime=self._runtime,
                reserved_bytes=self._runtime.memory.budget_bytes,
                temporary_directory=self._temporary_directory,
            )
            results = evaluate_partitions(step, self._pipeline.lookups.get(step.name), rows, partitions)
            write_outputs(self._locate_errors(results, offset), ColumnWriter(file, file), rows, encode_output)
        self._register_columns(step.name, file.open_unpublished(), offset)

    def _locate_errors(self, results: Iterable[LookupResult], first_partition: int) -> Iterator[LookupResult]:
        """Yield `results`, which start at `first_partition`, adding the file and the line to an invalid value."""
        batch_index = first_partition - self._history_partition_count
        try:
            for result in results:
                yield result
                batch_index += 1
        except InvalidLevelError as error:
            if batch_index < 0:
                raise
            origin = self._origins[batch_index]
            raise UserError(f"{origin.source.locate_row(origin.row_indices[error.row])}: {error}") from None

    def _register_columns(self, producer: str | None, file: Pack, offset: int) -> None:
        """Add the columns of `producer` (None for the table), whose partitions from `offset` are in `file`."""
        pipeline = self._pipeline
        history_columns: dict[str, Column] = {}
        if producer in self._plan.stored_producers:
            state = pipeline.open_file(pipeline.stored.get_state_file(producer))
            history_columns = open_columns(state, pipeline.open_file(pipeline.stored.get_rows_file(producer)))
        columns = open_columns(file, file)
        for name, column in (name_outputs(producer, columns) if producer else columns).items():
            history = history_columns.get(column.name)
            self._columns[name] = ExtendedColumn(column.name, file, file, offset, history, self._overlays.get(name))
