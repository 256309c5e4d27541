"""The training loop of every model: steps, validation, early stopping and checkpoints."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from zoo.artifacts.model_config import ModelConfig
from zoo.core.model import Model
from zoo.core.partitioned_input import Input
from zoo.core.spill_cache import SpillCache
from zoo.metrics import compute_log_loss
from zoo.training.checkpoint import restore_checkpoint, write_checkpoint
from zoo.training.early_stopping import EarlyStopping, TrainingProgress
from zoo.training.loader import PartitionLoader
from zoo.training.memory import estimate_fit_memory
from zoo.training.sorted_loader import SortedLoader
from zoo_featurestore.columns.column import Column
from zoo_featurestore.errors import UserError
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.runtime.memory import check_disk_space

CHECKPOINT_INTERVAL_SECONDS = 30.0
# A fit has diverged if its training loss exceeds DIVERGENCE_FACTOR * the base rate's loss + DIVERGENCE_MARGIN.
DIVERGENCE_FACTOR = 2
DIVERGENCE_MARGIN = 0.3

LossFunction = Callable[[list[np.ndarray]], float]  # from the validation rows' probabilities, by partition


class Trainer:
    """Trains the model of `config` on the rows of `loader` for up to `step_count` steps, sorted by `sort_columns`.

    The constructor raises `UserError` if the fit exceeds the memory budget or the free space of `temporary_directory`.
    """

    def __init__(
        self,
        config: ModelConfig,
        loader: PartitionLoader,
        sort_columns: Sequence[Column],
        step_count: int,
        runtime: Runtime,
        temporary_directory: Path,
    ) -> None:
        input_form = config.model_class.input
        if sort_columns and input_form != "fields":
            raise UserError(f"sort_by requires a model whose input is 'fields'; {config.plugin} takes {input_form!r}.")
        self.config = config
        self.loader = loader
        self.sort_columns = sort_columns
        self.step_count = step_count
        self.runtime = runtime
        self.temporary_directory = temporary_directory
        self.model: Model[Any] = config.create_model(loader.encoding.layout)
        self._sample = loader.load_training_sample()
        self.memory = estimate_fit_memory(self.model, input_form, loader, self._sample, step_count, bool(sort_columns))
        self._check_resources()

    def train_model(
        self,
        reserved_bytes: int,
        task_name: str,
        compute_loss: LossFunction | None = None,
        checkpoint_path: Path | None = None,
        reopen_input: Callable[[], Input[Any]] | None = None,
    ) -> TrainingProgress:
        """Train `model` within `reserved_bytes`, reporting progress as `task_name`, and resume from `checkpoint_path`.

        With `compute_loss`, training stops early; the result has the best step's scores, and `model` the last step's
        state. `reopen_input` builds the unsorted input on another worker of a cluster.
        """
        step_start_time = time.perf_counter()
        early_stopping = EarlyStopping(self.model.params.patience if compute_loss else 0)
        with ExitStack() as stack:
            data, cache, sorted_loader = self._open_input(stack, reserved_bytes, reopen_input)
            progress = self._resume_training(checkpoint_path)
            checkpoint_time = time.monotonic()
            predict_validation_rows = self._create_validation_predictor(cache)
            steps = self.model.fit(data, range(progress.step_count, self.step_count))
            remaining_step_count = self.step_count - progress.step_count
            for pass_scores in self.runtime.progress.track_items(task_name, steps, remaining_step_count):
                progress.step_count += 1
                progress.train_seconds += time.perf_counter() - step_start_time

                scores = []
                if sorted_loader:
                    scores = sorted_loader.restore_row_order(np.asarray(pass_scores))
                elif compute_loss:
                    scores = predict_validation_rows()
                scores = [self.config.correct_probabilities(chunk) for chunk in scores]
                if compute_loss and scores:
                    progress.losses.append(compute_loss(scores))

                if early_stopping.is_best_step(progress):
                    progress.best_step = progress.step_count
                    progress.best_scores = scores
                if early_stopping.should_stop(progress):
                    break

                is_checkpoint_due = time.monotonic() - checkpoint_time > CHECKPOINT_INTERVAL_SECONDS
                if checkpoint_path and is_checkpoint_due and progress.step_count < self.step_count:
                    self._save_checkpoint(progress, checkpoint_path)
                    checkpoint_time = time.monotonic()
                step_start_time = time.perf_counter()
        self._check_divergence()
        return progress

    def _check_resources(self) -> None:
        layout = self.loader.encoding.layout
        operation = (
            f"{self.config.plugin}, with {self.loader.training_row_count:,} rows and "
            f"{layout.levels:,} levels in {len(layout.names)} fields,"
        )
        budget = self.runtime.memory
        budget.check_fits(self.memory.minimum_bytes, operation, "raise min_count, or make the model smaller")
        spilled_bytes = (self.memory.requested_bytes - budget.budget_bytes) / 2
        check_disk_space(self.temporary_directory, spilled_bytes, "Spilling the partitions that exceed --memory")

    def _open_input(
        self, stack: ExitStack, reserved_bytes: int, reopen_input: Callable[[], Input[Any]] | None
    ) -> tuple[Input[Any], SpillCache, SortedLoader | None]:
        """Return the model's input, its cache, and its sorted loader if it has one. `stack` releases them."""
        cache_bytes = self.memory.compute_cache_bytes(reserved_bytes)
        cache = SpillCache(0 if self.sort_columns else cache_bytes, self.temporary_directory)
        stack.callback(cache.close)
        if not self.sort_columns:
            data = self.loader.create_input(self.runtime, cache, self.memory.caches_partitions, reopen_input)
            return data, cache, None
        sorted_loader = stack.enter_context(
            SortedLoader(self.loader, self.sort_columns, cache_bytes, self.runtime, self.temporary_directory)
        )
        return sorted_loader.create_input(cache), cache, sorted_loader

    def _create_validation_predictor(self, cache: SpillCache) -> Callable[[], list[np.ndarray]]:
        """Return a function that predicts the validation rows, reusing each partition's work from earlier steps."""
        predictors: dict[int, Callable[[Any], np.ndarray]] = {}

        def predict_partition(index: int) -> np.ndarray:
            self.runtime.progress.check_cancelled()
            if self.memory.caches_partitions:
                rows = cache.get_or_create(index, lambda: self.loader.load_prediction_rows(index))
            else:
                rows = self.loader.load_prediction_rows(index)
            if index not in predictors:
                predictors[index] = self.model.create_incremental_predictor()
            return predictors[index](rows)

        partitions = self.loader.prediction_partitions
        return lambda: list(self.runtime.executor.map_partitions(predict_partition, partitions))

    def _check_divergence(self) -> None:
        """Raise `UserError` if the model fits a sample of its training rows much worse than their base rate does."""
        sample = self._sample
        probabilities = self.model.predict(sample.x)
        self.config.correct_probabilities(probabilities)  # raises if a probability is not finite
        base_rates = np.full(len(sample), self.loader.totals.base_rate)
        model_loss = compute_log_loss([(probabilities, sample.label, sample.weight)])
        constant_loss = compute_log_loss([(base_rates, sample.label, sample.weight)])
        if model_loss > DIVERGENCE_FACTOR * constant_loss + DIVERGENCE_MARGIN:
            raise self.config.create_divergence_error()

    def _save_checkpoint(self, progress: TrainingProgress, path: Path) -> None:
        write_checkpoint(path, self.model, progress, self.temporary_directory)

    def _resume_training(self, checkpoint_path: Path | None) -> TrainingProgress:
        progress = restore_checkpoint(checkpoint_path, self.model) if checkpoint_path else None
        if progress is None:
            return TrainingProgress()
        self.runtime.progress.log_message(f"Resuming {self.config.plugin} after step {progress.step_count}.")
        return progress
