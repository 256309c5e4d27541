"""One update: the parent scores the new rows, and then each of its sources and ensembles is trained on them."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from pathlib import Path

import numpy as np

from zoo.artifacts.coverage import read_coverage
from zoo.artifacts.model_records import EnsembleRecord, SourceRecord, TrainingCoverage
from zoo.artifacts.stored_model import StoredModel, get_optimizer_file_name
from zoo.core.model import Ensemble, State
from zoo.core.registry import get_registry
from zoo.scoring import overlap
from zoo.scoring.ensemble_step import predict_ensemble
from zoo.workflow.publish import RUN_ID_LENGTH
from zoo.workflow.update.new_data import check_unseen_content, compute_batch_digest
from zoo.workflow.update.parent import ParentModel
from zoo.workflow.update.profile_update import extend_training_sample, write_updated_profile
from zoo.workflow.update.recalibration import MAX_SAMPLE_ROWS, recalibrate_ensemble
from zoo.workflow.update.source_update import SourceUpdate
from zoo_featurestore.dataset.negative_sampling import correct_weights
from zoo_featurestore.dataset.new_rows import NewRows
from zoo_featurestore.errors import UserError
from zoo_featurestore.graph.new_columns import NewColumns
from zoo_featurestore.storage.array_file import Pack
from zoo_featurestore.storage.cache import compute_content_key


@dataclass(frozen=True)
class UpdateInput:
    """For each source of `parent`, its new rows and the states that newer event logs give its steps."""

    parent: ParentModel
    rows: Sequence[NewRows]
    event_states: Sequence[Mapping[str, Pack]]
    seed: int
    notes: Sequence[str] = ()  # on the rows that were excluded


class ModelUpdate:
    """The update `run_id` of `inputs`, whose files are written under `temporary_directory`.

    The constructor scores the new rows with the parent. Call `train_model` once, after reading those scores.
    """

    def __init__(self, inputs: UpdateInput, run_id: str, temporary_directory: Path) -> None:
        self.parent = inputs.parent
        self.run_id = run_id
        self.notes = list(inputs.notes)
        self._directory = temporary_directory / uuid.uuid4().hex
        self._directory.mkdir()
        self._file_paths: dict[str, Path] = {}
        self._update_file_paths: dict[str, Path] = {}
        self._is_trained = any(inputs.event_states)
        self._sources: list[SourceUpdate] = []
        model = self.parent.model
        for index, source in enumerate(model.sources):
            coverage = read_coverage(model, index)
            pipeline = self.parent.open_pipeline(index, inputs.event_states[index])
            seed = int(compute_content_key(inputs.seed, coverage.row_count)[:7], 16)
            columns = NewColumns(pipeline, inputs.rows[index], self._directory, seed)
            columns.encode_raw_columns()
            if not index and coverage.last_time is None:
                check_unseen_content(columns, coverage, self.parent.sample)
            self._sources.append(SourceUpdate(source, columns, model.update_file_paths))
            self._sources[-1].score_rows()
        self.columns = self._sources[0].columns
        self._ensembles = [(record, *self._open_ensemble(record)) for record in model.ensembles]

    def _open_ensemble(self, record: EnsembleRecord) -> tuple[Ensemble, State]:
        ensemble_class = get_registry().get_plugin("ensemble", record.plugin, "This model needs a plugin")
        ensemble = ensemble_class(ensemble_class.Params.parse(record.params, record.plugin), list(record.members))
        state = dict(self.parent.files[record.state_file])
        ensemble.check_state(state)
        return ensemble, state

    def iter_parent_outputs(self) -> Iterator[dict[str, np.ndarray]]:
        """Yield the parent's predictions for each partition of the new rows, by output."""
        for index in self.columns.partitions:
            outputs = {
                output: update.columns.columns[column].read_array(index)
                for update in self._sources
                for output, column in update.source.outputs.items()
            }
            for record, ensemble, state in self._ensembles:
                predictions = np.column_stack([outputs[member] for member in record.members.values()])
                factor = outputs[record.factor] if record.factor else 1.0
                outputs[record.output] = predict_ensemble(ensemble, state, predictions, factor)
            yield outputs

    def read_corrected_weights(self) -> list[np.ndarray]:
        """Return the weights of each partition of the new rows, corrected for `data.negative_rate`."""
        rows = self.columns.new_rows
        pairs = zip(rows.read_weights(), rows.labels, strict=True)
        return [correct_weights(weights, labels, rows.table.spec.negative_rate) for weights, labels in pairs]

    def train_model(self) -> StoredModel:
        """Return the updated model, whose output is `run_id`. Raise `UserError` if no part of it can be updated."""
        ensembles = self._recalibrate_ensembles()
        sources = [self._update_source(index, update) for index, update in enumerate(self._sources)]
        if not self._is_trained:
            raise UserError(f"No part of the model can be updated. {' '.join(self.notes)}")
        if self.parent.sample:
            row_count = read_coverage(self.parent.model).row_count
            extend_training_sample(self.parent.sample, row_count, self.columns).write(self._directory)
            self._update_file_paths[overlap.EXPORT_FILE_NAME] = self._directory / overlap.EXPORT_FILE_NAME
        return StoredModel(self.run_id, sources, ensembles, self._file_paths, update_file_paths=self._update_file_paths)

    def _rename_output(self, output: str) -> str:
        return (
            self.run_id
            if output == self.parent.model.output
            else compute_content_key(self.run_id, output)[:RUN_ID_LENGTH]
        )

    def _add_file(self, parent_name: str, file: Pack | None, source_index: int = 0) -> str:
        """Add `file`, which replaces the parent's `parent_name`, or else that file itself. Return its name."""
        name = parent_name
        if file is None:
            file = self.parent.files[parent_name]
        elif file.path != self.parent.files[parent_name].path:
            name = compute_content_key(self.run_id, source_index, parent_name) + Path(parent_name).suffix
        self._file_paths[name] = file.path
        return name

    def _recalibrate_ensembles(self) -> list[EnsembleRecord]:
        if not self._ensembles:
            return []
        rows = self.columns.new_rows
        generator = np.random.default_rng(self.columns.split.seed)
        masks = [generator.random(len(labels)) < MAX_SAMPLE_ROWS / rows.row_count for labels in rows.labels]
        samples = [
            {output: values[mask] for output, values in outputs.items()}
            for outputs, mask in zip(self.iter_parent_outputs(), masks, strict=True)
        ]
        is_sampled = np.concatenate(masks)
        labels = np.concatenate(rows.labels)[is_sampled]
        weights = np.concatenate(self.read_corrected_weights())[is_sampled]
        records = []
        for record, ensemble, state in self._ensembles:
            members = record.members.values()
            predictions = np.concatenate([np.column_stack([sample[name] for name in members]) for sample in samples])
            new_state = recalibrate_ensemble(ensemble, state, predictions, labels, weights)
            file = self.columns.write_file(methodcaller("update", new_state))
            renamed = replace(
                record,
                output=self._rename_output(record.output),
                members={name: self._rename_output(output) for name, output in record.members.items()},
                factor=record.factor and self._rename_output(record.factor),
                state_file=self._add_file(record.state_file, file),
            )
            records.append(renamed)
        self._is_trained = True
        return records

    def _update_source(self, index: int, update: SourceUpdate) -> SourceRecord:
        source = update.source
        result = update.update_steps()
        self.notes += result.notes
        self._is_trained |= bool(result.trained_steps)
        steps = {}
        for name, step in source.pipeline.steps.items():
            steps[name] = replace(step, state_file=self._add_file(step.state_file, result.states.get(name), index))
            if name in result.optimizer_files:
                optimizer_name = get_optimizer_file_name(steps[name].state_file)
                self._update_file_paths[optimizer_name] = result.optimizer_files[name].path
        pipeline = replace(
            source.pipeline,
            table_file=self._add_file(source.pipeline.table_file, result.table_state, index),
            split_file=f"{compute_content_key(self.run_id, index)}.split",  # only identifies the training rows
            steps=steps,
        )
        coverage = _extend_coverage(read_coverage(self.parent.model, index), update.columns)
        write_profile = partial(write_updated_profile, self.parent.files[source.profile_file], update.columns, coverage)
        return replace(
            source,
            pipeline=pipeline,
            outputs={self._rename_output(output): column for output, column in source.outputs.items()},
            profile_file=self._add_file(source.profile_file, update.columns.write_file(write_profile), index),
            coverage=coverage,
        )


def _extend_coverage(coverage: TrainingCoverage, columns: NewColumns) -> TrainingCoverage:
    rows = columns.new_rows
    coverage = replace(
        coverage,
        row_count=coverage.row_count + rows.row_count,
        file_digests=list(dict.fromkeys([*coverage.file_digests, *rows.table.training_digests])),
    )
    if coverage.last_time is None:
        return replace(coverage, batch_digests=[*coverage.batch_digests, compute_batch_digest(columns)])
    return replace(coverage, last_time=max(int(times.max()) for times in rows.times))
