"""A stored model, loaded once, that scores files and tables."""

import copy
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from zoo.artifacts.loading import open_array_files
from zoo.artifacts.model_checks import check_stored_model
from zoo.artifacts.profile import Profile
from zoo.artifacts.stored_model import StoredModel
from zoo.scoring.batch import ScoredBatch
from zoo.scoring.drift import DriftMonitor
from zoo.scoring.drift_statistics import MIN_ROW_COUNT
from zoo.scoring.ensemble_step import EnsembleStep
from zoo.scoring.feature_times import read_feature_times
from zoo.scoring.magnitude import MagnitudeCheck
from zoo.scoring.overlap import TrainingSample
from zoo.scoring.plan_loader import PlanLoader
from zoo.scoring.request import MAX_PLAN_ROWS, RequestScores
from zoo.scoring.row_source import RowSource, align_batches
from zoo.warning_categories import emit_warnings
from zoo_featurestore.columns.column import ColumnType
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.features.base import Part
from zoo_featurestore.graph.event_checks import EventInputMonitor
from zoo_featurestore.graph.event_inputs import EventUpdate
from zoo_featurestore.graph.pipeline import Pipeline
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.storage.array_checks import refuse_malformed
lazy from zoo.scoring.current_events import load_current_events


class Scorer:
    """A fitted model or ensemble. It may be called from several threads at once."""

    def __init__(self, directory: Path, runtime: Runtime, training_sample: TrainingSample | None = None) -> None:
        """Load the model in `directory` within `runtime`. `training_sample` identifies rows that it was trained on."""
        self.runtime = runtime
        self.training_sample = training_sample
        with refuse_malformed(directory):
            self._load_model(directory, runtime)

    def _load_model(self, directory: Path, runtime: Runtime) -> None:
        self.stored_model = StoredModel.from_directory(directory)
        records = self.stored_model.sources
        files, available_bytes = open_array_files(self.stored_model.file_paths, runtime, f"Scoring with {self.name}")
        self.array_files = files
        check_stored_model(self.stored_model, files)
        source_runtime = runtime.limit_memory(available_bytes // len(records))
        self.sources = [RowSource(record, files.__getitem__, source_runtime) for record in records]
        self.profiles = [Profile(files[source.record.profile_file], source.input_columns) for source in self.sources]
        self._magnitude_check = MagnitudeCheck(self.profiles)
        self._ensembles = [EnsembleStep.from_record(record, files) for record in self.stored_model.ensembles]
        output = self.stored_model.output
        self._plan_loader = PlanLoader(
            self.sources, self._ensembles, output, self._magnitude_check, available_bytes // 2
        )

    def __repr__(self) -> str:
        return f"<clickzoo model {self.name!r} of run {self.stored_model.run_summary.run_id}>"

    @property
    def name(self) -> str:
        """The name of the model's run."""
        return self.stored_model.run_summary.name

    @property
    def spec(self) -> DataSpec:
        """How the first source reads rows."""
        return self.sources[0].spec

    @property
    def columns(self) -> list[str]:
        """The input columns that the model reads, in lower case. Others are ignored."""
        return sorted({name for source in self.sources for name in source.input_columns})

    @property
    def input_schema(self) -> dict[str, ColumnType]:
        """The type of each of `columns`: "level" (categorical), "number", "time" or "multi" (multi-valued)."""
        return {name: source.spec.get_column_type(name) for source in self.sources for name in source.input_columns}

    def with_pipelines(self, pipelines: Sequence[Pipeline]) -> Self:
        """Return a copy that runs `pipelines`, one result of `Pipeline.with_states` for each of `sources`."""
        scorer = copy.copy(self)
        scorer.sources = [source.with_pipeline(item) for source, item in zip(self.sources, pipelines, strict=True)]
        scorer._plan_loader = self._plan_loader.with_sources(scorer.sources)
        return scorer

    def with_events(self, events: Any, *, tables: Any = None, as_of: object = None) -> Self:
        """Return this model with newer `events` and side `tables`, as paths or in-memory tables, without a refit.

        A partial log is appended to the stored one. `as_of` replaces the cutoff of a log that has one.
        """
        update = EventUpdate.from_arguments(events, tables, as_of)
        current = load_current_events([source.pipeline for source in self.sources], update, self.runtime)
        emit_warnings(current.warnings)
        return self.with_pipelines(current.pipelines)

    def get_feature_times(self) -> dict[str, float]:
        """Return the Unix time of the newest training row, under "training", and of each event log's last event."""
        return read_feature_times(self.stored_model, self.sources)

    def warm_up(self) -> None:
        """Build the plan for small requests and load its kernels, which would otherwise delay one request."""
        if plan := self._plan_loader.load_plan():
            plan.load_kernels()

    def score_request(self, rows: Any, context: Mapping[str, Any] | None = None) -> RequestScores:
        """Score `rows` and `context` as `predict` does, and return counters for monitoring in place of warnings."""
        scores = self._plan_loader.score_request(rows, context, MAX_PLAN_ROWS, count_unseen=True)
        return scores or self._score_request_batches(rows, context)

    def _score_request_batches(self, rows: Any, context: Mapping[str, Any] | None) -> RequestScores:
        if isinstance(rows, list) and not rows:
            return RequestScores(np.empty(0), {}, ())
        probabilities = [np.empty(0)]
        unseen_counts: Counter[str] = Counter()
        magnitude_counts: dict[str, np.ndarray] = {}
        event_warnings: list[str] = []
        batch = None
        for batch in self.score_batches(rows, include_ids=False, context=context):
            probabilities.append(batch.probability)
            unseen_counts += self._count_unseen(batch)
            self._magnitude_check.add_counts(batch, magnitude_counts)
        if batch:
            event_warnings = batch.get_event_warnings()
        warnings = [*event_warnings, *self._magnitude_check.describe_counts(magnitude_counts)]
        return RequestScores(np.concatenate(probabilities), dict(unseen_counts), warnings)

    def _count_unseen(self, batch: ScoredBatch) -> Counter[str]:
        counts: dict[str, int] = {}
        for source, part in zip(self.sources, batch.column_batches, strict=True):
            for name in source.input_columns:
                if name not in counts and source.pipeline.column_types[name] == "level":
                    counts[name] = int(np.count_nonzero(part[name] >= len(source.pipeline.dictionaries[name])))
        return Counter(counts)

    def predict(
        self, data: Any, *, context: Mapping[str, Any] | None = None, events: Any = None, check_drift: bool = True
    ) -> np.ndarray:
        """Return a probability for each row of `data`: a file, a pandas, Polars or Arrow table, a dict or a list.

        `context` has the columns that all rows share, such as those of the user when the rows are candidate ads.
        `events` is passed to `with_events` for this call.
        With `check_drift`, 30 or more rows without a context that have drifted or were trained on issue an
        `InputWarning`, as do any number of rows with a numeric column far outside its training range.
        """
        if events is not None:
            return self.with_events(events).predict(data, context=context, check_drift=check_drift)
        max_plan_rows = MIN_ROW_COUNT - 1 if check_drift and context is None else MAX_PLAN_ROWS
        scores = self._plan_loader.score_request(data, context, max_plan_rows, count_unseen=False)
        if scores is None:
            if context is None:
                return self._predict_batches(data, check_drift)
            scores = self._score_request_batches(data, context)
        if check_drift and scores.warnings:
            emit_warnings(scores.warnings)
        return scores.probability

    def _predict_batches(self, data: Any, check_drift: bool) -> np.ndarray:
        probabilities = [np.empty(0)]
        unchecked_batches: list[ScoredBatch] = []
        monitor = None
        row_count = 0
        for batch in self.score_batches(data, include_ids=False):
            probabilities.append(batch.probability)
            row_count += len(batch.probability)
            if check_drift:
                unchecked_batches.append(batch)
            if check_drift and row_count >= MIN_ROW_COUNT:
                monitor = monitor or DriftMonitor(self)
                while unchecked_batches:
                    monitor.add_batch(unchecked_batches.pop(0))
        if monitor:
            emit_warnings(monitor.get_warnings())
        elif unchecked_batches:
            emit_warnings(unchecked_batches[-1].get_event_warnings())
            emit_warnings(self._magnitude_check.describe_small_batches(unchecked_batches))
        return np.concatenate(probabilities)

    def score_batches(
        self,
        data: Any,
        include_ids: bool = True,
        extra_columns: Collection[str] = (),
        keep_empty_rows: bool = True,
        context: Mapping[str, Any] | None = None,
    ) -> Iterator[ScoredBatch]:
        """Score `data` in batches, whose raw columns include the ids if `include_ids`, and `extra_columns`.

        With `keep_empty_rows`, a record whose cells are all empty is scored too. `context` is as for `predict`.
        """
        first_source, *other_sources = self.sources
        streams = [first_source.transform_batches(data, include_ids, extra_columns, keep_empty_rows, context)]
        streams += [source.transform_batches(data, False, (), keep_empty_rows, context) for source in other_sources]
        monitors = [EventInputMonitor(source.key_coverages) for source in self.sources]
        for batches in align_batches(streams):
            column_batches = [batch.part for batch in batches]
            for monitor, batch, column_batch in zip(monitors, batches, column_batches, strict=True):
                monitor.update(batch.raw_batch, column_batch)
            yield ScoredBatch(batches[0].raw_batch, column_batches, self.combine_outputs(column_batches), monitors)
        for monitor in monitors:
            monitor.finish()

    def combine_outputs(self, column_batches: list[Part]) -> np.ndarray:
        """Return the final probabilities from `column_batches`, which hold the columns of each source."""
        outputs = {
            output: column_batch[column]
            for source, column_batch in zip(self.stored_model.sources, column_batches, strict=True)
            for output, column in source.outputs.items()
        }
        for ensemble in self._ensembles:
            outputs[ensemble.record.output] = ensemble.combine_members(outputs)
        return outputs[self.stored_model.output]
