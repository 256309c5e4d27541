"""Scores an evaluation file with every model, and stores the result in the layout of a run's held-out rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from zoo.artifacts.chunk_cursor import ChunkCursor
from zoo.artifacts.held_out_rows import HeldOutMetadata
from zoo.evaluation.bootstrap import BootstrapStatistics, Candidate, disambiguate_names
from zoo.evaluation.breakdown import ValueEncoder, ValueMetrics, compute_breakdown
from zoo.evaluation.external_predictions import ExternalPredictions
from zoo.evaluation.group_auc import GroupAuc, compute_group_auc
from zoo.evaluation.maturity import MaturityFilter
from zoo.metrics import compute_metrics
from zoo.scoring.drift import DriftMonitor
from zoo_featurestore.columns.column import repartition_values
from zoo_featurestore.columns.dictionary import compute_fingerprints
from zoo_featurestore.dataset.negative_sampling import correct_weights
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers import cells
from zoo_featurestore.readers.raw_batch import RawBatch
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.settings import normalize_name
from zoo_featurestore.storage.array_file import Pack, PackWriter

Columns = dict[str, np.ndarray]
ComparedModel = DriftMonitor | ExternalPredictions
_AUC_GROUP_ARRAY = "auc group"


@dataclass(frozen=True)
class MetricColumns:
    """The columns `by` whose every value is measured, and the column `group` of the group AUC."""

    by: tuple[str, ...] = ()
    group: str | None = None

    @classmethod
    def from_options(cls, by: str | Sequence[str], group: str | None) -> Self:
        """Normalize the column names in the options `by` and `group`."""
        names = map(normalize_name, [by] if isinstance(by, str) else by)
        return cls(tuple(dict.fromkeys(names)), normalize_name(group) if group else None)


class FileEvaluation:
    """Scores `data` with `model` and `compared_models`. `spec` gives the labels, weights and row filter for all.

    `metric_columns` are stored for the metrics by value and by group. `maturity` excludes immature rows.
    """

    def __init__(
        self,
        data: Any,
        spec: DataSpec,
        model: DriftMonitor,
        compared_models: Sequence[ComparedModel],
        metric_columns: MetricColumns | None = None,
        maturity: MaturityFilter | None = None,
    ) -> None:
        self._data = data
        self._spec = spec
        self._model = model
        self._compared_models = compared_models
        self._external_models = [other for other in compared_models if isinstance(other, ExternalPredictions)]
        profile = model.profile
        self._segment_columns = [name for name in profile.record.segment_columns if name in profile.columns]
        self._metric_columns = metric_columns or MetricColumns()
        self._value_encoders = [ValueEncoder(column) for column in self._metric_columns.by]
        self._maturity = maturity
        self._resampled_column = spec.group or next(iter(spec.entity), None)
        self._rows: Pack | None = None
        self.row_count = 0  # input rows that pass the row filter and are mature
        self.first_time: int | None = None  # of those rows, in seconds since 1970
        self.notes: list[str] = []  # on the excluded rows

    def compute_statistics(self, runtime: Runtime, writer: PackWriter) -> BootstrapStatistics:
        """Score the rows within `runtime`, spill them to `writer`, and return their sums."""
        rows = self._write_rows(runtime, writer)
        self._rows = rows
        models = [self._model, *self._compared_models]
        runs = [model.scorer.stored_model.run_summary for model in models if isinstance(model, DriftMonitor)]
        run_names = iter(disambiguate_names([(run.name, run.run_id) for run in runs]))
        candidates = []
        for index, model in enumerate(models):
            iter_scores = partial(rows.iter_chunks, f"score/{index}")
            chunks = zip(iter_scores(), rows.iter_chunks("label"), rows.iter_chunks("weight"), strict=True)
            metrics = compute_metrics(chunks)
            if isinstance(model, ExternalPredictions):
                candidates.append(Candidate(model.name, "external predictions", metrics, iter_scores))
            else:
                run = model.scorer.stored_model.run_summary
                candidates.append(Candidate(next(run_names), f"{run.plugin}, {run.run_id[:8]}", metrics, iter_scores))
        return BootstrapStatistics(rows, candidates)

    def compute_group_auc(
        self, statistics: BootstrapStatistics, runtime: Runtime, spill_directory: Path
    ) -> GroupAuc | None:
        """Return the group AUC of the candidates of `statistics` within `runtime`, or None without a group column."""
        assert self._rows is not None
        if not (column := self._metric_columns.group):
            return None
        return compute_group_auc(self._rows, _AUC_GROUP_ARRAY, column, statistics.candidates, runtime, spill_directory)

    def compute_breakdown(self, statistics: BootstrapStatistics) -> list[ValueMetrics]:
        """Return the metrics of the models of `statistics` for each value of each `by` column."""
        assert self._rows is not None
        return [
            metrics
            for encoder in self._value_encoders
            for metrics in compute_breakdown(self._rows, encoder, statistics.candidates[:-1], not self._spec.weight)
        ]

    def _write_rows(self, runtime: Runtime, writer: PackWriter) -> Pack:
        """Partitions have a fixed size, so that no sum depends on the batch size."""
        segment_names = {name: self._model.profile.columns[name].bin_names for name in self._segment_columns}
        writer.meta |= HeldOutMetadata(self._resampled_column or self._spec.trials, segment_names).serialize()
        class_weights = np.zeros(2)
        array_names: list[str] = []

        def iter_matrices() -> Iterator[np.ndarray]:
            for arrays in runtime.progress.track_items("scoring", self._iter_labelled_rows(), 0):
                array_names[:] = arrays
                class_weights[:] += np.bincount(arrays["label"], arrays["weight"], 2)
                yield np.array(list(arrays.values()), np.float64).T

        for matrix in repartition_values(iter_matrices()):
            for name, values in zip(array_names, np.asarray(matrix).T, strict=True):
                is_float = name in ("weight", _AUC_GROUP_ARRAY) or name.startswith("score/")
                writer.add(name, values if is_float else values.astype(np.int32), narrow=True)
        if not class_weights.all():
            absent_label = int(class_weights[0] > 0)
            raise UserError(f"The labelled rows have no label {absent_label}, and evaluation needs both classes.")
        return writer.open_unpublished()

    def _iter_scores(self, monitor: DriftMonitor) -> Iterator[np.ndarray]:
        has_ids = monitor.scorer.spec.id == self._spec.id  # the file need not have another model's id columns
        for batch in monitor.scorer.score_batches(self._data, include_ids=has_ids, keep_empty_rows=False):
            monitor.add_batch(batch)
            yield batch.probability

    def _create_score_reader(self, model: ComparedModel) -> Callable[[RawBatch], np.ndarray]:
        """Return a function that gives the scores of `model` for each successive batch."""
        if isinstance(model, ExternalPredictions):
            return model.match_rows
        cursor = ChunkCursor(self._iter_scores(model))
        return lambda batch: cursor.read_rows(len(batch))

    def _iter_scored_batches(self) -> Iterator[tuple[RawBatch, Columns]]:
        """Yield each batch of input rows with every model's scores, the segment bins and the row indexes."""
        spec = self._spec
        score_readers = [self._create_score_reader(model) for model in self._compared_models]
        optional_columns = [self._resampled_column, self._metric_columns.group, spec.time.column if spec.time else None]
        extra_columns = [*spec.label_columns, *self._metric_columns.by, *filter(None, optional_columns)]
        extra_columns += [name for model in self._external_models for name in model.key_columns]
        for batch in self._model.scorer.score_batches(self._data, extra_columns=extra_columns, keep_empty_rows=False):
            first_index = self._model.row_count
            bins = self._model.add_batch(batch)
            columns = {"score/0": batch.probability} | {f"segment/{name}": bins[name] for name in self._segment_columns}
            for index, read_scores in enumerate(score_readers, 1):
                columns[f"score/{index}"] = read_scores(batch.raw_batch)
            if spec.trials:  # the bootstrap resamples an input row's positives and negatives together
                columns["group"] = np.arange(first_index, self._model.row_count) % 2**31
            yield batch.raw_batch, columns
        for model in self._external_models:
            model.check_exhausted()

    def _iter_labelled_rows(self) -> Iterator[Columns]:
        spec = self._spec
        latest: list[tuple[RawBatch, Columns]] = []

        def iter_raw_batches() -> Iterator[RawBatch]:
            for batch, columns in self._iter_scored_batches():
                latest[:] = [(batch, columns)]
                yield batch

        selected_count = 0
        # One call covers the whole file, so that the label values are validated across batches.
        for labelled, label, weight in spec.decode_labels(iter_raw_batches()):
            batch, columns = latest[0]
            # The row filter omits input rows, and data.trials yields up to two weighted rows for each.
            indexes = np.searchsorted(batch.row_indices, labelled.row_indices)
            selected_count += int(np.count_nonzero(np.bincount(indexes)))
            arrays = {name: values[indexes] for name, values in columns.items()} | {"label": label}
            arrays["weight"] = correct_weights(1.0 if weight is None else weight, label, spec.negative_rate)
            if spec.time:
                times = np.asarray(labelled.read_typed(spec.time.column))
                arrays["hour"] = times // 3600
                if self._maturity:
                    is_mature = self._maturity.select_rows(times, label, weight)
                    if not is_mature.any():
                        continue
                    arrays = {name: values[is_mature] for name, values in arrays.items()}
                    labelled = labelled.filter_rows(pa.array(is_mature))
                    indexes = indexes[is_mature]
                    times = times[is_mature]
                first_time = int(times.min())
                self.first_time = first_time if self.first_time is None else min(self.first_time, first_time)
            self.row_count += int(np.count_nonzero(np.bincount(indexes)))
            yield arrays | self._encode_columns(labelled)
        if excluded_count := self._model.row_count - selected_count:
            reason = f"data.where = {spec.where!r}" if spec.where else "no trials"
            self.notes.append(f"Left out {excluded_count:,} of {self._model.row_count:,} rows ({reason}).")
        if self._maturity:
            self.notes += self._maturity.check_rows()

    def _encode_columns(self, batch: RawBatch) -> Columns:
        """Return the bootstrap's group, the AUC's group and the codes of the `by` columns for the rows of `batch`."""

        def read_texts(column: str) -> pa.Array:
            return batch.convert_column(column, partial(cells.read_texts, replace_no_break_spaces=True))

        arrays = {
            encoder.array_name: encoder.encode_texts(read_texts(encoder.column)) for encoder in self._value_encoders
        }
        if self._resampled_column:
            arrays["group"] = compute_fingerprints(read_texts(self._resampled_column)) >> 32
        if self._metric_columns.group:
            arrays[_AUC_GROUP_ARRAY] = (
                compute_fingerprints(read_texts(self._metric_columns.group)) >> 10
            )  # fits float64
        return arrays
