"""Continues one stored fit on the new rows, through the plugin's `update`."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

from zoo.artifacts.fit_record import FitRecord, rank_importance
from zoo.artifacts.model_config import get_scoring_state, restore_model
from zoo.core.model import Model, ParentFit
from zoo.core.spill_cache import SpillCache
from zoo.encoding.vocabulary_growth import map_levels
from zoo.training.loader import PartitionLoader
from zoo.training.memory import estimate_fit_memory
from zoo_featurestore.graph.evaluator import Step
from zoo_featurestore.graph.new_columns import NewColumns
from zoo_featurestore.storage.array_file import Pack, PackWriter


@dataclass(frozen=True)
class UpdatedFit:
    """The files of a continued fit. `optimizer_file` is None if the plugin has no optimizer state."""

    file: Pack
    optimizer_file: Pack | None


@dataclass(frozen=True)
class ModelStep:
    """The pipeline `step` that holds a fit, and that fit's optimizer state, if it is stored."""

    step: Step
    optimizer_file: Pack | None

    @cached_property
    def record(self) -> FitRecord:
        """The record of the fit."""
        return FitRecord.from_file(self.step.state)

    def explain_frozen_parameters(self) -> str:
        """Return why the fit cannot be continued, or "" if it can."""
        config = self.record.model_config
        if not config.model_class.supports_update:
            return f"the plugin {config.plugin} cannot continue training"
        needs_optimizer_state = config.model_class.get_optimizer_state is not Model.get_optimizer_state
        if needs_optimizer_state and self.optimizer_file is None:
            return "the parent has no optimizer state for it; a new `zoo run` stores one"
        return ""

    def continue_fit(self, columns: NewColumns, states: Mapping[str, Pack], decay: float) -> UpdatedFit:
        """Train on `columns`, encoded by the updated `states`. `decay` is the share of earlier rows that remain."""
        config = self.record.model_config
        runtime = columns.runtime
        fitted_states = self.step.dependency_states
        encoding = config.open_encoding({name: states.get(name, state) for name, state in fitted_states.items()})
        inputs = {name: columns.columns[name] for name in config.encoder_params["of"] if name in columns.columns}
        loader = PartitionLoader(inputs, encoding, columns.split, config.keep_negatives)
        model = config.create_model(encoding.layout)
        sample = loader.load_training_sample()
        estimate = estimate_fit_memory(model, config.model_class.input, loader, sample, 2, is_sorted=False)
        parent_bytes = sum(file.path.stat().st_size for file in (self.step.state, self.optimizer_file) if file)
        runtime.memory.check_fits(estimate.minimum_bytes + parent_bytes, f"Updating {config.plugin}")
        with runtime.memory.reserve(estimate.requested_bytes + parent_bytes) as reserved_bytes:
            encoder_state = fitted_states[config.encoder_name]
            mapping = map_levels(encoder_state, states.get(config.encoder_name, encoder_state), encoding.layout.levels)
            parent = ParentFit(
                model=restore_model(self.step.state, config.open_encoding(fitted_states).layout),
                optimizer_state=dict(self.optimizer_file or {}),
                level_sources=mapping.sources,
                is_new_level=mapping.is_new,
                row_count=round(decay * self.record.training_row_count),
                step_count=self.record.step_count,
                decay=decay,
            )
            cache_bytes = estimate.compute_cache_bytes(reserved_bytes - parent_bytes)
            with closing(SpillCache(cache_bytes, columns.directory)) as cache:
                model.update(loader.create_input(runtime, cache, estimate.caches_partitions), parent)
            config.correct_probabilities(model.predict(sample.x))  # raises if the update diverged
            importance = rank_importance(model)
            record = replace(
                self.record,
                training_row_count=parent.row_count + loader.training_row_count,
                importance=importance,
                column_importance=encoding.layout.sum_by_source_column(importance),
            )
            return self._write_files(columns, model, record)

    def _write_files(self, columns: NewColumns, model: Model[object], record: FitRecord) -> UpdatedFit:
        def write_fit(writer: PackWriter) -> None:
            writer.update(get_scoring_state(model), "model/")
            writer.meta |= self.step.state.meta | record.serialize()

        optimizer_state = model.get_optimizer_state()
        optimizer_file = columns.write_file(lambda writer: writer.update(optimizer_state)) if optimizer_state else None
        return UpdatedFit(columns.write_file(write_fit), optimizer_file)
