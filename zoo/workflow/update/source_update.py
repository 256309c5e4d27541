"""Updates the steps of one source in order: feature states, vocabularies, and then the fits that read them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from zoo.artifacts.coverage import read_period_counts
from zoo.artifacts.model_records import SourceRecord
from zoo.artifacts.stored_model import get_optimizer_file_name
from zoo.encoding.encoder import Encoder
from zoo.encoding.vocabulary_growth import has_vocabulary, write_grown_vocabulary
from zoo.workflow.model_feature import ModelOutput
from zoo.workflow.update.model_step import ModelStep
from zoo_featurestore.dataset.metadata import PeriodCounts
from zoo_featurestore.features.external_state import ExternalStateFeature
from zoo_featurestore.features.window_update import is_appendable
from zoo_featurestore.features.windowed import Windowed
from zoo_featurestore.graph.evaluator import Step
from zoo_featurestore.graph.new_columns import NewColumns
from zoo_featurestore.graph.window_steps import WindowStepUpdate
from zoo_featurestore.storage.array_file import Pack


@dataclass
class UpdatedSteps:
    """The new files of a source. A step that is absent from `states` keeps its file."""

    table_state: Pack
    states: dict[str, Pack] = field(default_factory=dict)
    optimizer_files: dict[str, Pack] = field(default_factory=dict)
    trained_steps: list[str] = field(default_factory=list)  # those that have taken in the new rows
    notes: list[str] = field(default_factory=list)


class SourceUpdate:
    """The update of `source` with the rows of `columns`. `update_file_paths` has the parent's optimizer files."""

    def __init__(self, source: SourceRecord, columns: NewColumns, update_file_paths: Mapping[str, Path]) -> None:
        self.source = source
        self.columns = columns
        self._steps = columns.pipeline.steps
        self._result = UpdatedSteps(columns.pipeline.open_file(source.pipeline.table_file))
        self._fitted_periods = read_period_counts(self._result.table_state)
        self._retention = source.parse_data_spec().last_periods
        self._changed_steps: set[str | None] = set()  # whose training values differ from what the parent computed
        self._models: dict[str, ModelStep] = {}
        for step in self._steps:
            if type(step.feature) is ModelOutput:
                path = update_file_paths.get(get_optimizer_file_name(source.pipeline.steps[step.name].state_file))
                self._models[step.name] = ModelStep(step, Pack.open(path) if path else None)

    def score_rows(self) -> None:
        """Compute every step's column as the parent does in scoring. The raw columns must be encoded."""
        for step in self.columns.runtime.progress.track_items("scoring the new rows", self._steps, len(self._steps)):
            self.columns.evaluate_step(step)

    def update_steps(self) -> UpdatedSteps:
        """Train each step on the new rows, after `score_rows`. A model's column keeps the parent's predictions."""
        result = self._result
        for step in self.columns.runtime.progress.track_items("updating", self._steps, len(self._steps)):
            if step.name in self._models:
                self._update_model(self._models[step.name])
            elif isinstance(step.feature, Encoder):
                self._update_encoder(step, step.feature)
            else:
                self._update_feature(step)
        periods = self._merge_periods()
        result.table_state = self.columns.extend_state(None, result.table_state, {"periods": periods})
        return result

    def _merge_periods(self) -> list[PeriodCounts]:
        """Return the periods of the earlier and the new rows, without those that `data.last_periods` expires."""
        periods = {counts.period: counts for counts in self._fitted_periods}
        for period, row_count, positive_count in self.columns.new_rows.period_counts:
            earlier = periods.get(period, PeriodCounts(period, 0, 0))
            periods[period] = PeriodCounts(
                period, earlier.row_count + row_count, earlier.positive_count + positive_count
            )
        return sorted(periods.values())[-(self._retention or len(periods)) :]

    def _compute_decay(self) -> float:
        """Return the share of the parent's rows that do not expire."""
        first_period = self._merge_periods()[0].period
        remaining_count = sum(counts.row_count for counts in self._fitted_periods if counts.period >= first_period)
        return remaining_count / sum(counts.row_count for counts in self._fitted_periods)

    def _update_feature(self, step: Step) -> None:
        feature = step.feature
        state = step.state
        values = None
        if isinstance(feature, Windowed) and is_appendable(feature, state):
            update = WindowStepUpdate(step, feature, self.columns, self._fitted_periods, self._retention)
            state, values = update.append_rows()
            self._result.trained_steps.append(step.name)
        elif feature.has_refreshable_state and not isinstance(feature, ExternalStateFeature):
            kind = self.source.pipeline.steps[step.name].kind
            self._result.notes.append(
                f"The feature {step.name} keeps its state: the kind {kind} cannot add rows to it."
            )
        elif isinstance(feature, ModelOutput):
            self._result.notes.append(
                f"{feature.model} keeps its parameters: the feature {step.name} reads its leaves."
            )
        if values or not self._changed_steps.isdisjoint(step.input_producers.values()):
            self.columns.evaluate_step(step, values)
            self._changed_steps.add(step.name)
        self._result.states[step.name] = self.columns.extend_state(step.name, state)

    def _update_encoder(self, step: Step, encoder: Encoder) -> None:
        """Grow the vocabulary, unless a fit that keeps its parameters is indexed by its levels."""
        readers = (other.name for other in self._steps if step.name in other.dependency_states)
        is_frozen = any(name not in self._models or self._models[name].explain_frozen_parameters() for name in readers)
        if has_vocabulary(encoder) and not is_frozen:
            self._result.states[step.name] = self.columns.write_file(
                lambda writer: write_grown_vocabulary(encoder, step.state, self.columns.create_rows(step, writer))
            )

    def _update_model(self, model: ModelStep) -> None:
        name = model.step.name
        if reason := model.explain_frozen_parameters():
            assert isinstance(model.step.feature, ModelOutput)
            self._result.notes.append(f"{model.step.feature.model} keeps its parameters: {reason}.")
            if model.optimizer_file:
                self._result.optimizer_files[name] = model.optimizer_file
            return
        fit = model.continue_fit(self.columns, self._result.states, self._compute_decay())
        self._result.states[name] = fit.file
        if fit.optimizer_file:
            self._result.optimizer_files[name] = fit.optimizer_file
        self._result.trained_steps.append(name)
