"""Reads prediction rows under one `[data]` table, and runs one pipeline of features and models on them."""

import copy
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from zoo.artifacts.model_records import SourceRecord
from zoo.artifacts.stored_model import get_step_class
from zoo.scoring.request import read_context
from zoo_featurestore.columns.column import PARTITION_ROWS
from zoo_featurestore.dataset.constant_columns import get_fixed_cells, read_prediction_batches, set_constant_columns
from zoo_featurestore.features.base import Part
from zoo_featurestore.graph.event_checks import open_key_coverages
from zoo_featurestore.graph.pipeline import Pipeline
from zoo_featurestore.graph.replay import HistoryReplay
from zoo_featurestore.readers import locate
from zoo_featurestore.readers.raw_batch import RawBatch
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.runtime.threads import map_ordered
from zoo_featurestore.settings import normalize_name
from zoo_featurestore.storage.array_file import CorruptFileError, Pack

COLUMN_BYTES = 32  # per row in flight: a column's values, the models' inputs, and temporaries
MIN_BATCH_ROWS = 512


@dataclass(frozen=True, slots=True)
class FeatureBatch:
    """A batch as it was read, and the pipeline's columns for it."""

    raw_batch: RawBatch
    part: Part

    def __getitem__(self, rows: slice) -> FeatureBatch:
        values = {name: column[rows] for name, column in self.part.values.items()}
        return FeatureBatch(_slice_batch(self.raw_batch, rows), Part(values, self.part.get_dictionary))


def _slice_batch(batch: RawBatch, rows: slice) -> RawBatch:
    return RawBatch(batch.source, {name: column[rows] for name, column in batch.batch.items()}, batch.row_indices[rows])


def align_batches(streams: Sequence[Iterator[FeatureBatch]]) -> Iterator[list[FeatureBatch]]:
    """Yield one batch from each of `streams`, all with the same rows, whatever the streams' batch sizes."""
    remainders: list[FeatureBatch | None] = [None] * len(streams)
    while True:
        candidates = (remainder or next(stream, None) for remainder, stream in zip(remainders, streams, strict=True))
        batches = list(filter(None, candidates))
        if not batches:
            return
        row_count = min(len(batch.raw_batch) for batch in batches)
        remainders = [batch[row_count:] if len(batch.raw_batch) > row_count else None for batch in batches]
        yield [batch[:row_count] if remainder else batch for batch, remainder in zip(batches, remainders, strict=True)]


class RowSource:
    """The loaded source `record`, whose files `open_file` opens by name. Its batches are sized to `runtime`."""

    def __init__(self, record: SourceRecord, open_file: Callable[[str], Pack], runtime: Runtime) -> None:
        self._runtime = runtime
        self.record = record
        self.spec = record.parse_data_spec()
        self.pipeline = Pipeline(record.pipeline, get_step_class, open_file)
        self.key_coverages = open_key_coverages(self.pipeline.steps)
        self.fixed_cells = get_fixed_cells(self.spec)
        self.input_columns = [name for name in self.pipeline.raw_columns if name not in self.fixed_cells]
        self.outputs: Mapping[str, str] = record.outputs
        self.typical_values: Mapping[str, Sequence[float | None]] = record.typical_values
        self._spec_without_ids = self.spec.model_copy(update={"id": ()})
        self._expected_columns = {*self.pipeline.raw_columns, *map(normalize_name, self.spec.id)}
        max_rows_in_flight = runtime.memory.budget_bytes // (COLUMN_BYTES * (len(self.pipeline.column_types) + 4))
        self._worker_count = runtime.executor.get_worker_count(max_rows_in_flight // (4 * MIN_BATCH_ROWS))
        self._batch_rows = min(max(max_rows_in_flight // (self._worker_count + 2), MIN_BATCH_ROWS), PARTITION_ROWS)

    def with_pipeline(self, pipeline: Pipeline) -> Self:
        """Return a copy that runs `pipeline`, which has the same steps and columns."""
        source = copy.copy(self)
        source.pipeline = pipeline
        source.key_coverages = open_key_coverages(pipeline.steps)
        return source

    def read_raw_batches(
        self,
        data: Any,
        ids: bool,
        also: Collection[str] = (),
        keep_empty_rows: bool = True,
        context: Mapping[str, Any] | None = None,
    ) -> Iterator[RawBatch]:
        """Yield the pipeline's raw columns of `data`, the columns `also`, and the id columns if `ids` is set.

        Rows without any value are skipped unless `keep_empty_rows` is set. `context` has the columns that all rows
        share. A column of `data.fixed` has its fixed value, unless it is among `also`.
        """
        spec = self.spec if ids else self._spec_without_ids
        expected_columns = self._expected_columns.union(also)
        requested_columns = {*self.input_columns, *also}
        fixed_cells = {name: cell for name, cell in self.fixed_cells.items() if name not in also}
        for source in locate.open_sources(data, Path(), self.spec, expected_columns, keep_empty_rows=keep_empty_rows):
            context_cells = {} if context is None else read_context(context, source, requested_columns)
            for batch in read_prediction_batches(spec, source, requested_columns, {**context_cells, **fixed_cells}):
                if len(batch) <= self._batch_rows:
                    yield batch
                    continue
                for start in range(0, len(batch), self._batch_rows):
                    yield _slice_batch(batch, slice(start, start + self._batch_rows))

    def transform_batches(
        self,
        data: Any,
        ids: bool = False,
        also: Collection[str] = (),
        keep_empty_rows: bool = True,
        context: Mapping[str, Any] | None = None,
    ) -> Iterator[FeatureBatch]:
        """Yield each batch of `read_raw_batches`, which takes the same parameters, with the pipeline's columns."""
        read_batches = partial(self.read_raw_batches, data, ids, also, keep_empty_rows, context)
        if self.pipeline.requires_history:
            return self._replay_history(read_batches)
        is_sized = not isinstance(data, str | os.PathLike) and hasattr(data, "__len__")
        worker_count = 0 if is_sized and len(data) <= self._batch_rows else self._worker_count
        return map_ordered(self._transform_batch, read_batches(), worker_count)

    def _transform_batch(self, batch: RawBatch) -> FeatureBatch:
        return FeatureBatch(batch, self.pipeline.transform_batch(set_constant_columns(batch, self.fixed_cells)))

    def _replay_history(self, read_batches: Callable[[], Iterator[RawBatch]]) -> Iterator[FeatureBatch]:
        for name in self.pipeline.stored.list_history_files():
            path = self.pipeline.open_file(name).path
            if not path.exists():
                raise CorruptFileError(f"{path} is gone, and this model reads its history for each file. Restore it.")
        column_names = {*self.pipeline.column_types, *self.outputs.values()}
        with (
            tempfile.TemporaryDirectory(prefix="zoo-") as temporary_directory,
            HistoryReplay(self.pipeline, self._runtime, Path(temporary_directory)) as replay,
        ):
            replay.compute_columns(set_constant_columns(batch, self.fixed_cells) for batch in read_batches())
            for index, batch in enumerate(read_batches()):
                yield FeatureBatch(batch, replay.read_batch(index, column_names))
