"""Chooses an ensemble's members under a time limit, by greedy forward selection on the validation rows."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

from zoo.artifacts.run import Run
from zoo.config.overrides import apply_overrides
from zoo.config.recipe import Recipe
from zoo.training.spec import FitSpec
from zoo.tuning.member_candidates import CandidateQueue
from zoo.workflow.ensemble import EnsembleValidation, validate_ensemble
from zoo.workflow.ensemble_fitting import DEFAULT_PLUGIN
from zoo.workflow.final_run import list_run_models
from zoo.workflow.graph import TaskGraphBuilder, train_models
from zoo.workflow.project import Project
from zoo_featurestore.errors import UserError
from zoo_featurestore.runtime.executor import Task

FINAL_TIME_SHARE = 0.03  # of the time limit, reserved for fitting the ensemble and writing the output
REFIT_COST = 2.0  # the time reserved for a refit with one seed, in validation fits


class _DeadlineError(Exception):
    """Stops a validation fit after the step in which its deadline passed."""


@dataclass(frozen=True)
class SelectedMembers:
    """The members' `runs`, and the `project` whose recipe has exactly that ensemble."""

    project: Project
    runs: list[Run]


class MemberSearch:
    """Trains the members of `project`, then variants of them, for `time_limit_seconds` from `start_time`.

    `start_time` is a `time.time()`, which the workers of a cluster share. The first member is trained whatever the
    limit. The clock decides only which models become members, and never changes a model.
    """

    def __init__(self, project: Project, start_time: float, time_limit_seconds: float) -> None:
        ensemble = project.recipe.ensemble
        if ensemble and getattr(ensemble.params, "weights", None):
            raise UserError("--time-limit chooses the members, and ensemble.weights fixes them. Remove one of the two.")
        self._base_project = project
        self._recipe_members = list(ensemble.members if ensemble and ensemble.members else list_run_models(project))
        self._project = project if ensemble else self._create_project(project, {"ensemble.plugin": DEFAULT_PLUGIN})
        self._deadline = start_time + time_limit_seconds * (1 - FINAL_TIME_SHARE)
        self._runs: dict[str, Run] = {}
        self._log_message = project.workspace.log_message

    def select_members(self) -> SelectedMembers:
        """Return the best ensemble that is found before the deadline."""
        durations = self._train_recipe_members()
        if len(durations) == len(self._recipe_members):
            self._add_variants(durations)
        required_names = self._list_required_models()
        models = {
            name: table for name, table in self._project.recipe.tables["models"].items() if name in required_names
        }
        project = self._create_project(self._project, {"models": models, "ensemble.members": list(self._runs)})
        return SelectedMembers(project, list(self._runs.values()))

    def _train_recipe_members(self) -> dict[str, float]:
        """Train the recipe's members in order, and return the validation seconds of those that finish in time."""
        durations = {}
        for name in self._recipe_members:
            start_time = time.time()
            deadline = self._compute_validation_deadline(self._project, name) if self._runs else math.inf
            if not _validate_model(self._project, name, deadline):
                self._log_message(f"Skipped {name}: it does not finish within --time-limit.")
                continue
            measured_seconds = time.time() - start_time
            [self._runs[name]] = train_models(self._project, [name])
            durations[name] = max(measured_seconds, self._runs[name].train_seconds)  # the fits may have been cached
        return durations

    def _add_variants(self, durations: Mapping[str, float]) -> None:
        """Validate variants of the members, whose validation took `durations`, and refit those that lower the loss."""
        best = _validate_members(self._project, list(self._runs))
        queues = [
            CandidateQueue.from_member(name, run.plugin, best.weights.get(name, 1.0), durations[name])
            for name, run in self._runs.items()
        ]
        while queues := [queue for queue in queues if queue.pending_settings and self._has_time_for(queue)]:
            queue = max(queues, key=CandidateQueue.compute_priority)
            models = self._project.recipe.tables["models"]
            name = next(name for number in count(2) if (name := f"{queue.model_name}_{number}") not in models)
            settings = queue.pending_settings.pop(0)
            table = {"plugin": self._runs[queue.model_name].plugin, **models[queue.model_name], **settings}
            project = self._create_project(self._project, {"models": {**models, name: table}})
            description = f"{queue.model_name} with " + ", ".join(f"{key} {value}" for key, value in settings.items())
            start_time = time.time()
            try:
                if not _validate_model(project, name, self._compute_validation_deadline(project, name)):
                    queue.pending_settings.clear()
                    continue
                result = _validate_members(project, [*self._runs, name])
                queue.record_result((best.loss - result.loss) / abs(best.loss), time.time() - start_time)
                if result.loss >= best.loss:
                    self._log_message(f"Rejected {description}: the ensemble does not improve.")
                    continue
                [self._runs[name]] = train_models(project, [name])
            except UserError as error:  # the fit diverged, or exceeds the memory budget
                self._log_message(f"Rejected {description}: {error}")
                continue
            self._log_message(
                f"Added {name}, {description}: {project.recipe.validation.metric} {abs(result.loss):.5f}."
            )
            self._project = project
            best = result

    def _has_time_for(self, queue: CandidateQueue) -> bool:
        deadline = self._compute_validation_deadline(self._project, queue.model_name)
        return time.time() + min(queue.durations) < deadline

    def _compute_validation_deadline(self, project: Project, model_name: str) -> float:
        """Return the time at which the validation of `model_name` must end for its refit to meet the deadline."""
        spec = project.recipe.models[model_name]
        refit_cost = REFIT_COST * (spec.refit_seeds or spec.seeds) / spec.seeds
        validation_cost = math.ceil(len(project.validation.splits) / project.runtime.executor.thread_count)
        now = time.time()
        return now + (self._deadline - now) * validation_cost / (validation_cost + refit_cost)

    def _list_required_models(self) -> set[str]:
        """Return the members, the models that compute features, and the models that select columns for any of them."""
        specs = self._project.recipe.models
        names = list({*self._runs, *self._project.selector.feature_models})
        for name in names:
            if (selection := specs[name].select) and selection.by not in names:
                names.append(selection.by)
        return set(names)

    def _create_project(self, project: Project, overrides: Mapping[str, Any]) -> Project:
        recipe = project.recipe
        tables = apply_overrides(recipe.tables, overrides)
        variant = Recipe.from_tables(tables, recipe.name, recipe.data_directory, recipe.path)
        return Project(variant, project.workspace, base=self._base_project)


def _validate_model(project: Project, model_name: str, deadline: float) -> bool:
    """Run the validation fits of `model_name`, and return whether all of them finish before `deadline`."""
    if time.time() > deadline:
        return False
    builder = TaskGraphBuilder(project)
    for index, split in enumerate(project.validation.splits):
        dependencies = builder.add_features(project.selector.list_required_columns(model_name), split)
        arguments = (project, FitSpec(model_name, split), deadline)
        builder.graph[f"candidate-{index}"] = Task(_fit_before_deadline, arguments, dependencies)
    results: list[bool | None] = []
    builder.execute(results.append)
    return False not in results


def _fit_before_deadline(project: Project, spec: FitSpec, deadline: float) -> bool:
    def check_deadline(loss: float = 0.0) -> None:
        if time.time() > deadline:
            raise _DeadlineError

    try:
        check_deadline()
        project.fits.fetch_fit(spec, check_deadline)
    except _DeadlineError:
        return False
    return True


def _validate_members(project: Project, member_names: list[str]) -> EnsembleValidation:
    assert project.recipe.ensemble
    splits = project.validation.splits
    scores = {name: [project.fits.fetch_run_scores(name, split) for split in splits] for name in member_names}
    return validate_ensemble(project.recipe.ensemble, scores, project.validation.rows, project.recipe.validation.metric)
