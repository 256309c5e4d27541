"""Trains models on splits, and caches each fit and its predictions under the key of everything that determines it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from zoo.artifacts.fit_record import FitRecord, rank_importance
from zoo.artifacts.model_config import ENCODERS, ModelConfig, get_scoring_state, restore_model
from zoo.config.recipe import Recipe
from zoo.core.partitioned_input import Input
from zoo.core.registry import get_registry
from zoo.core.spill_cache import SpillCache
from zoo.encoding.sort_keys import expand_sort_keys
from zoo.training.early_stopping import TrainingProgress
from zoo.training.loader import PartitionLoader
from zoo.training.spec import FitSpec, choose_refit_step_count, refit_needs_validation
from zoo.training.trainer import LossFunction, Trainer
from zoo.workflow.cache_keys import compute_model_key
from zoo.workflow.selection import ColumnSelector, get_sort_by
from zoo.workflow.splits import ProjectSplits
from zoo_featurestore.dataset.split import PREDICT, TRAIN, Split, assign_slices
from zoo_featurestore.errors import UserError
from zoo_featurestore.graph.store import FeatureError, FeatureStore
from zoo_featurestore.runtime.executor import RemoteFunction
from zoo_featurestore.runtime.memory import MB
from zoo_featurestore.storage.array_file import Pack, PackWriter
from zoo_featurestore.storage.cache import compute_content_key

SCORING_BYTES = 256 * MB  # beside the model
REMOTE_CACHE_FRACTION = 1 / 8  # of a worker's budget, for the partitions of a fit that another worker runs


@dataclass(frozen=True)
class StoredFit:
    """A cached fit. `file` has its record and its model state; `scores_file` the probabilities computed in training.

    `optimizer_file` has the arrays from which an update continues, if the model has any.
    """

    file: Pack
    scores_file: Pack
    optimizer_file: Pack
    record: FitRecord
    train_seconds: float


class FitStore:
    """The fits of the models of `recipe`, over the features of `store`. Methods named `fetch_` compute on a miss."""

    def __init__(self, recipe: Recipe, store: FeatureStore, selector: ColumnSelector, splits: ProjectSplits) -> None:
        self.recipe = recipe
        self.store = store
        self.selector = selector
        self.splits = splits
        self.runtime = store.table.runtime
        self._cache = store.table.cache
        self._model_configs: dict[FitSpec, ModelConfig] = {}

    def compute_model_key(self, model_name: str) -> str:
        """Return a key that changes with anything that can change a fit of `model_name` on a given split."""
        return compute_model_key(self.recipe, model_name, self.selector, self.store, self.splits.final)

    def compute_fit_key(self, spec: FitSpec) -> str:
        """Return the cache key of the fit `spec`, without training it."""
        stopping_rule = spec.step_count or self.recipe.validation.metric
        model_key = self.compute_model_key(spec.model_name)
        return compute_content_key("fit", model_key, spec.split.key, stopping_rule, spec.slice_count)

    def list_prerequisite_splits(self, model_name: str, split: Split) -> list[Split]:
        """Return the splits whose fits `resolve_spec(model_name, split)` reads."""
        if split == self.splits.final and refit_needs_validation(self.recipe.models[model_name].params):
            return self.splits.validation.get_largest_splits()
        return []

    def resolve_spec(self, model_name: str, split: Split) -> FitSpec:
        """Return the fit of `model_name` that a run uses on `split`. A refit may first train the validation fits.

        A validation fit stops early, the refit follows `choose_refit_step_count`, and any other fit takes every step.
        """
        params = self.recipe.models[model_name].params
        if split in self.splits.validation.splits:
            return FitSpec(model_name, split)
        if split != self.splits.final:
            return FitSpec(model_name, split, params.steps)
        prerequisites = (FitSpec(model_name, other) for other in self.list_prerequisite_splits(model_name, split))
        step_count = choose_refit_step_count(params, (self.fetch_fit(spec).record.best_step for spec in prerequisites))
        plugin = get_registry().get_plugin("model", self.recipe.models[model_name].plugin)
        if self.recipe.data.horizon_seconds and refit_needs_validation(params) and plugin.get_tree_count(params):
            factor = self.splits.validation.compute_tree_count_factor(split)
            step_count = min(params.steps, round(step_count * factor))
        return FitSpec(model_name, self.splits.scoring if self._uses_sorted_pass(model_name) else split, step_count)

    def fetch_fit(self, spec: FitSpec, on_loss: Callable[[float], None] | None = None) -> StoredFit:
        """Return the fit `spec`. If it is trained now, `on_loss` receives each step's validation loss."""
        build = partial(self._train_model, spec, on_loss)
        files = self._cache.get_or_build(self.compute_fit_key(spec), build, "model", "scores", "optimizer")
        fit_file, scores_file, optimizer_file = files
        return StoredFit(
            fit_file, scores_file, optimizer_file, FitRecord.from_file(fit_file), scores_file.meta["seconds"]
        )

    def fetch_scores(self, spec: FitSpec, split: Split | None = None) -> Pack:
        """Return a file whose `scores` array has a chunk for each partition of `split` that has prediction rows.

        `split` defaults to that of `spec`, and must have the same training rows.
        """
        split = split or spec.split
        fit = self.fetch_fit(spec)
        if split == spec.split and "scores" in fit.scores_file:
            return fit.scores_file
        key = compute_content_key("scores", self.compute_fit_key(spec), split.key)
        return self._cache.get_or_build(key, partial(self._write_scores, spec, split), "scores")[0]

    def fetch_run_scores(self, model_name: str, split: Split) -> Pack:
        """Return the scores of `resolve_spec(model_name, split)`. On the final split, they are the test rows'."""
        prediction_split = self.splits.scoring if split == self.splits.final else split
        return self.fetch_scores(self.resolve_spec(model_name, split), prediction_split)

    def create_model_config(self, spec: FitSpec) -> ModelConfig:
        """Return the configuration of `spec`. Materializes the model's columns, and adds its encoder to `store`."""
        if spec not in self._model_configs:
            self._model_configs[spec] = self._build_model_config(spec)
        return self._model_configs[spec]

    def list_scoring_inputs(self, spec: FitSpec) -> list[str]:
        """Return what scoring with `spec` reads: its encoder, the encoder's inputs, and its sort columns."""
        config = self.create_model_config(spec)
        return [config.encoder_name, *self.store.features[config.encoder_name].inputs(), *config.sort_by]

    def create_loader(self, spec: FitSpec, split: Split | None = None) -> PartitionLoader:
        """Return the rows of `split`, by default that of `spec`, encoded for the fit `spec`."""
        split = split or spec.split
        config = self.create_model_config(spec)
        inputs = self.store.features[config.encoder_name].inputs()
        producers = self.store.find_producers([*inputs, config.encoder_name])
        states = {name: self.store.load_state(name, split) for name in producers}
        get_slices = None
        if spec.slice_count > 1:
            get_slices = assign_slices(self.store.table, split, spec.slice_count)
        columns = self.store.load_columns(inputs, split)
        return PartitionLoader(columns, config.open_encoding(states), split, config.keep_negatives, get_slices)

    def open_predictor(self, spec: FitSpec, split: Split) -> Callable[[int], np.ndarray]:
        """Return a function from a partition index to the probabilities of its prediction rows in `split`."""
        config = self.create_model_config(spec)
        loader = self.create_loader(spec, split)
        model = restore_model(self.fetch_fit(spec).file, loader.encoding.layout)

        def predict_partition(index: int) -> np.ndarray:
            self.runtime.progress.check_cancelled()
            return config.correct_probabilities(model.predict(loader.load_prediction_rows(index)))

        return predict_partition

    def open_remote_input(self, spec: FitSpec) -> Input[Any]:
        """Return the training input of `spec`, on a worker that computes partitions for another worker's fit."""
        cache_bytes = int(self.runtime.memory.budget_bytes * REMOTE_CACHE_FRACTION)
        cache = SpillCache(cache_bytes, self._cache.temporary_directory)
        return self.create_loader(spec).create_input(self.runtime, cache, keep=True)

    def _uses_sorted_pass(self, model_name: str) -> bool:
        """Return whether the model, or one that selects its columns, trains in one pass with the prediction rows."""
        if get_sort_by(self.recipe, model_name):
            return True
        selection = self.recipe.models[model_name].select
        return selection is not None and self._uses_sorted_pass(selection.by)

    def _select_columns(self, spec: FitSpec) -> list[str]:
        training_split = spec.split.without_test_rows()
        columns = self.selector.select_columns(spec.model_name, self.store, training_split)
        selection = self.recipe.models[spec.model_name].select
        if not selection:
            return columns
        ranking_spec = self.resolve_spec(selection.by, training_split)
        if spec.split == training_split:  # a fit without the test rows must not depend on a fit with them
            ranking_spec = replace(ranking_spec, split=training_split)
        importance = self.fetch_fit(ranking_spec).record.column_importance
        if not importance:
            raise UserError(f"select.by: {selection.by!r} reports no importances. Name a gbrt or an rf.")
        top_columns = set(sorted(columns, key=lambda name: -importance[name])[: selection.top])
        return [name for name in columns if name in top_columns]

    def _build_model_config(self, spec: FitSpec) -> ModelConfig:
        model_spec = self.recipe.models[spec.model_name]
        split = spec.split.without_test_rows()
        input_form = get_registry().get_plugin("model", model_spec.plugin).input
        negative_weight, positive_weight = split.metadata.class_weights
        base_rate = positive_weight / (negative_weight + positive_weight)
        params = model_spec.params.resolve_defaults(sum(split.count_rows(TRAIN)), base_rate)
        with _prefix_errors(spec.model_name):
            encoder = ENCODERS[input_form].from_columns(self._select_columns(spec), params, self.store, split)
        encoder_params = encoder.model_dump(mode="json")
        encoder_name = f"{input_form} input {compute_content_key(encoder_params)[:8]}"
        self.store.add_internal_feature(encoder_name, encoder)
        sort_columns = expand_sort_keys(get_sort_by(self.recipe, spec.model_name), self.store, split)
        if sort_columns and self.recipe.data.time:
            sort_columns.append(self.recipe.data.time.column)
        seed_count = model_spec.seeds
        if split == self.splits.final and model_spec.refit_seeds:
            seed_count = model_spec.refit_seeds
        return ModelConfig(
            plugin=model_spec.plugin,
            params=model_spec.params.model_dump(mode="json"),
            seed=self.splits.seed,
            seed_count=seed_count,
            keep_negatives=model_spec.keep_negatives,
            negative_rate=split.negative_rate,
            encoder_name=encoder_name,
            encoder_params=encoder_params,
            sort_by=list(dict.fromkeys(sort_columns)),
        )

    def _create_loss_function(self, split: Split, on_loss: Callable[[float], None] | None) -> LossFunction:
        def compute_loss(scores: list[np.ndarray]) -> float:
            loss = self.splits.validation.compute_loss(split, scores, self.recipe.validation.metric)
            if on_loss:
                on_loss(loss)
            return loss

        return compute_loss

    def _train_model(
        self,
        spec: FitSpec,
        on_loss: Callable[[float], None] | None,
        fit_writer: PackWriter,
        scores_writer: PackWriter,
        optimizer_writer: PackWriter,
    ) -> None:
        step_count = spec.step_count or self.recipe.models[spec.model_name].params.steps
        checkpoint_path = self._cache.directory / f"{self.compute_fit_key(spec)}.snapshot"
        task_name = f"fitting {spec.model_name}"
        compute_loss = None
        if not spec.step_count:
            task_name = f"validating {spec.model_name}, split {self.splits.validation.splits.index(spec.split) + 1}"
            compute_loss = self._create_loss_function(spec.split, on_loss)
        with _prefix_errors(spec.model_name):
            config = self.create_model_config(spec)
            sort_columns = list(self.store.load_columns(config.sort_by, spec.split).values())
            trainer = Trainer(
                config,
                self.create_loader(spec),
                sort_columns,
                step_count,
                self.runtime,
                self._cache.temporary_directory,
            )
            with self.runtime.memory.reserve(trainer.memory.requested_bytes) as reserved_bytes:
                reopen_input = partial(FitStore.open_remote_input, self, spec)
                progress = trainer.train_model(reserved_bytes, task_name, compute_loss, checkpoint_path, reopen_input)
                if spec.step_count:
                    fit_writer.update(get_scoring_state(trainer.model), "model/")
                if spec.step_count and spec.split == self.splits.final:
                    optimizer_writer.update(trainer.model.get_optimizer_state())
                for chunk in progress.best_scores or ():
                    scores_writer.add("scores", chunk)
                fit_writer.meta |= self._create_record(trainer, progress).serialize()
                del trainer  # frees the model before its reservation ends
        scores_writer.meta["seconds"] = progress.train_seconds
        checkpoint_path.unlink(missing_ok=True)

    def _create_record(self, trainer: Trainer, progress: TrainingProgress) -> FitRecord:
        importance = rank_importance(trainer.model)
        loader = trainer.loader
        return FitRecord(
            model_config=trainer.config,
            training_row_count=loader.training_row_count,
            step_count=progress.step_count,
            best_step=progress.best_step,
            importance=importance,
            column_importance=loader.encoding.layout.sum_by_source_column(importance),
            curve=[abs(loss) for loss in progress.losses],
        )

    def _write_scores(self, spec: FitSpec, split: Split, writer: PackWriter) -> None:
        partitions = [index for index, count in enumerate(split.count_rows(PREDICT)) if count]
        if not partitions:
            return
        self.create_loader(spec, split)  # materializes the columns, which reserve memory themselves
        model_bytes = self.fetch_fit(spec).file.path.stat().st_size
        with _prefix_errors(spec.model_name), self.runtime.memory.reserve(SCORING_BYTES + model_bytes):
            remote = RemoteFunction(partial(FitStore.open_predictor, self, spec, split))
            chunks = self.runtime.executor.map_partitions(self.open_predictor(spec, split), partitions, remote=remote)
            for chunk in self.runtime.progress.track_items(f"scoring with {spec.model_name}", chunks, len(partitions)):
                writer.add("scores", chunk)


@contextmanager
def _prefix_errors(model_name: str) -> Iterator[None]:
    """Prefix a `UserError` with the recipe key of `model_name`, unless it already names a feature or a model."""
    try:
        yield
    except FeatureError:
        raise
    except UserError as error:
        raise FeatureError(f"models.{model_name}: {error}") from None
