"""Runs trials in parallel rounds. A trial is the validation fits of one model, with changes to its settings."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

from zoo.training.spec import FitSpec
from zoo.tuning.pruning import PrunedError, Pruner, compute_loss_thresholds
from zoo.workflow.graph import TaskGraphBuilder
from zoo.workflow.project import Project
from zoo_featurestore.errors import UserError
from zoo_featurestore.runtime.executor import Task
from zoo_featurestore.storage.array_file import PackWriter
from zoo_featurestore.storage.cache import compute_content_key


@dataclass(frozen=True)
class Trial:
    """The result of validating a model with `changes` to its settings."""

    changes: Mapping[str, Any]
    losses: Sequence[float] = ()  # one for each split; negated if the metric is auc
    stopped: str = ""  # the reason why there are no losses

    @property
    def loss(self) -> float:
        """The mean loss over the splits; infinite for a stopped trial."""
        return fmean(self.losses) if self.losses else math.inf


class TrialRunner:
    """Runs trials of `model_name` in rounds of `round_size`, so that any machine runs the same trials.

    No round starts after `timeout_seconds`. `on_trial` receives each finished trial after its number. The constructor
    runs trial 0, the unchanged model.
    """

    def __init__(
        self,
        project: Project,
        model_name: str,
        round_size: int,
        timeout_seconds: float,
        on_trial: Callable[[int, Trial], None],
    ) -> None:
        if model_name in project.selector.feature_models:  # a model feature is trained without early stopping
            project = project.create_variant(model_name, {"patience": 0})
        self.project = project
        self.model_name = model_name
        self.finished_trials: list[Trial] = []
        self._round_size = round_size
        self._on_trial = on_trial
        self._deadline = time.monotonic() + timeout_seconds
        builder = TaskGraphBuilder(project)
        for split in project.validation.splits:
            builder.add_fit(model_name, split)
        builder.execute()
        self.run_round([{}])

    @property
    def best_trial(self) -> Trial:
        """The earliest trial with the lowest loss."""
        return min(self.finished_trials, key=lambda trial: trial.loss)

    def iter_round_sizes(self, trial_count: int) -> Iterator[int]:
        """Yield the size of each round, until they add up to `trial_count` or the timeout expires."""
        starts = range(0, trial_count, self._round_size)
        for start in self.project.runtime.progress.track_items(f"tuning {self.model_name}", starts, len(starts)):
            if time.monotonic() > self._deadline:
                self.project.workspace.log_message("The --time limit is reached. The same command resumes the search.")
                return
            yield min(self._round_size, trial_count - start)

    def run_round(self, trial_changes: Sequence[Mapping[str, Any]], prune: bool = False) -> list[Trial]:
        """Run one trial for each of `trial_changes` in parallel, and return them in order. `prune` enables pruning."""
        loss_thresholds = []
        if prune:
            loss_thresholds = compute_loss_thresholds([trial.losses for trial in self.finished_trials if trial.losses])
        graph = {
            f"trial-{index}": Task(_run_trial, (self.project, self.model_name, index, changes, loss_thresholds))
            for index, changes in enumerate(trial_changes)
        }
        indexed_trials: list[tuple[int, Trial]] = []
        self.project.runtime.executor.run_graph(graph, indexed_trials.append)
        trials = [trial for _, trial in sorted(indexed_trials)]
        for trial in trials:
            self._on_trial(len(self.finished_trials), trial)
            self.finished_trials.append(trial)
        return trials


def _run_trial(
    base: Project, model_name: str, index: int, changes: Mapping[str, Any], loss_thresholds: Sequence[float]
) -> tuple[int, Trial]:
    try:
        project = base.create_variant(model_name, changes)
        model_key = project.fits.compute_model_key(model_name)
        key = compute_content_key("trial", model_key, project.recipe.validation.model_dump(), loss_thresholds)
        write_result = partial(_write_trial_result, project, model_name, loss_thresholds)
        losses = project.table.cache.get_or_build(key, write_result, "scores")[0].meta["losses"]
    except UserError as error:  # the fit diverged, or exceeds the memory budget
        return index, Trial(changes, stopped=str(error))
    return index, Trial(changes, losses) if losses else Trial(changes, stopped="pruned")


def _write_trial_result(
    project: Project, model_name: str, loss_thresholds: Sequence[float], writer: PackWriter
) -> None:
    """Store the loss on each split, or no loss if the trial is pruned."""
    losses: list[float] = []
    try:
        for index, split in enumerate(project.validation.splits):
            if loss_thresholds and sum(losses) > sum(loss_thresholds[:index]):
                raise PrunedError
            loss_threshold = loss_thresholds[index] if loss_thresholds else math.inf
            losses.append(_compute_split_loss(project, FitSpec(model_name, split), loss_threshold))
    except PrunedError:
        losses = []
    writer.meta["losses"] = losses


def _compute_split_loss(project: Project, spec: FitSpec, loss_threshold: float) -> float:
    params = project.recipe.models[spec.model_name].params
    curve = project.fits.fetch_fit(spec, Pruner(params, loss_threshold).add_loss).record.curve
    losses = [-auc for auc in curve] if project.recipe.validation.metric == "auc" else curve
    # A cached fit is pruned as a new one would be, so that the result does not depend on the cache.
    pruner = Pruner(params, loss_threshold)
    for loss in losses:
        pruner.add_loss(loss)
    return min(losses) if params.patience else losses[-1]
