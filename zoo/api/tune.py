"""The `tune` command."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Unpack

from zoo.api.arguments import PathLike, merge_table_overrides
from zoo.api.projects import open_model_project, open_training_workspace
from zoo.autoconfig.recipe_writer import RecipeBuilder
from zoo.config.options import Options
from zoo.config.overrides import Overrides
from zoo.core.model import SortedParams
from zoo.tracking import log_trial
from zoo.tuning.feature_search import search_features
from zoo.tuning.parameter_search import get_search_space, search_parameters
from zoo.tuning.sort_order_search import search_sort_order
from zoo.tuning.trials import Trial, TrialRunner
from zoo.workflow import graph
from zoo.workflow.project import Project
from zoo_featurestore.errors import UserError
from zoo_featurestore.storage.cache import compute_content_key

DEFAULT_TRIAL_COUNTS = {"parameters": 40, "features": 40, "order": 8}
MAX_TRIAL_COUNT = 10_000
_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600}


@dataclass(frozen=True)
class TuningResult:
    """The validation `metric` of `model` `before` and `after` the best trial's `changes`, and all the `trials`."""

    model: str
    metric: str
    before: float
    after: float  # the best of many trials on the same rows, so slightly optimistic
    changes: dict[str, Any]
    lines: str  # the model's TOML table, for the recipe
    trials: list[Trial]


def tune(
    recipe: Any,
    model: str,
    data: PathLike | None = None,
    *,
    search: Literal["parameters", "features", "order"] | str = "parameters",
    trials: int | None = None,
    time: str | float | None = None,
    parallel: int = 2,
    set: Overrides = (),
    train: Any = None,
    test: Any = None,
    **options: Unpack[Options],
) -> TuningResult:
    """Search on validation rows, `parallel` trials at once, for at most `trials` trials and a `time` like "10m".

    Parameters in `set` stay fixed. The same call resumes, and with more trials it continues.
    """
    if search not in DEFAULT_TRIAL_COUNTS:
        raise UserError(f"--search {search}: choose parameters, features or order.")
    if trials is None:
        trials = DEFAULT_TRIAL_COUNTS[search] if time is None else MAX_TRIAL_COUNT
    if not 1 <= trials <= MAX_TRIAL_COUNT:
        raise UserError(f"--trials must be between 1 and {MAX_TRIAL_COUNT:,}, got {trials}.")
    if parallel < 1:
        raise UserError(f"--parallel must be at least 1, got {parallel}.")
    time_limit_seconds = _parse_duration(time)
    overrides = merge_table_overrides(set, train, test)
    with open_training_workspace(options) as workspace:
        project = open_model_project(workspace, recipe, model, data, overrides)
        fixed_keys = sorted(key.removeprefix(f"models.{model}.") for key in overrides)
        run_search = _select_search(project, model, search, fixed_keys)
        graph.read_data(project)
        validation = project.recipe.validation
        model_key = project.fits.compute_model_key(model)
        study_key = compute_content_key(model_key, validation.model_dump(), fixed_keys, parallel)
        report_trial = partial(_report_trial, project, f"tune {model} {search} {study_key[:8]}")
        runner = TrialRunner(project, model, parallel, time_limit_seconds, report_trial)
        try:
            run_search(runner, trials)
        except KeyboardInterrupt:
            best_table = _format_model_table(project, model, runner.best_trial)
            workspace.log_message(f"Repeat the command to resume. The best so far:\n{best_table}")
            raise
        return TuningResult(
            model=model,
            metric=validation.metric,
            before=abs(runner.finished_trials[0].loss),
            after=abs(runner.best_trial.loss),
            changes=dict(runner.best_trial.changes),
            lines=_format_model_table(project, model, runner.best_trial),
            trials=runner.finished_trials,
        )


def _select_search(
    project: Project, model: str, search: str, fixed_keys: Collection[str]
) -> Callable[[TrialRunner, int], None]:
    """Return the function for `search`. Raise UserError if it cannot apply to `model`, before any row is read."""
    spec = project.recipe.models[model]
    if search == "parameters":
        return partial(search_parameters, get_search_space(spec.plugin, fixed_keys))
    if search == "order" and not isinstance(spec.params, SortedParams):
        raise UserError(f"--search order: {spec.plugin} takes no sort_by. Name a model of ftrl_batch or ffm.")
    return search_sort_order if search == "order" else search_features


def _report_trial(project: Project, study_name: str, trial_number: int, trial: Trial) -> None:
    metric = str(project.recipe.validation.metric)
    description = ", ".join(f"{key} {value}" for key, value in trial.changes.items()) or "unchanged"
    outcome = trial.stopped or f"{metric} {abs(trial.loss):.5f}"
    project.workspace.log_message(f"Trial {trial_number} ({description}): {outcome}")
    params = {**trial.changes, "stopped": trial.stopped or None}
    metrics = {} if trial.stopped else {metric: abs(trial.loss)}
    log_trial(project.workspace, project.recipe.name, study_name, trial_number, params, metrics)


def _format_model_table(project: Project, model: str, trial: Trial) -> str:
    table = {"plugin": project.recipe.models[model].plugin, **project.recipe.tables["models"][model], **trial.changes}
    values = {key: value for key, value in table.items() if value is not None}  # TOML has no null
    return RecipeBuilder({"models": {model: values}}).format_toml(Path()).strip()


def _parse_duration(duration: str | float | None) -> float:
    if duration is None:
        return math.inf
    match = re.fullmatch(r"(\d+\.?\d*) ?([smh]?)", str(duration).strip().lower())
    if not match:
        raise UserError(f"--time {duration}: write a duration like 90s, 10m or 2h.")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]
