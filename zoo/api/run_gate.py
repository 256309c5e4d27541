"""The gate of `zoo run`: a candidate is trained without the newest period, and evaluated on that period."""

from typing import Any

from zoo.api.model_lookup import ModelLocation
from zoo.api.projects import create_project
from zoo.api.promotion import PromotionGate
from zoo.config.recipe import Recipe
from zoo.evaluation.backtest.period_rows import PeriodRows
from zoo.evaluation.backtest.refit import isolate_runs, set_origin, train_isolated_models
from zoo.evaluation.backtest.schedule import EvaluationPeriod
from zoo.evaluation.judgement import Judgement
from zoo.workflow.final_run import build_final_run, list_run_models
from zoo.workflow.project import Project
from zoo.workflow.update.hold_out import find_first_held_out_period
from zoo_featurestore.dataset.table import Table
from zoo_featurestore.errors import UserError
from zoo_featurestore.features.events.timeline import EventFeature
from zoo_featurestore.graph.event_inputs import get_log_name
from zoo_featurestore.readers.discovery import join_location
from zoo_featurestore.readers.times import compute_periods


def evaluate_newest_period(recipe: Recipe, project: Project, gate: PromotionGate) -> Judgement:
    """Test `gate` on the newest period of `project`, for `recipe` as it would have been trained before that period."""
    workspace = project.workspace
    rows = PeriodRows(project.table, _find_newest_period(project.table))
    gate.check_hold_out(rows)
    workspace.log_message("Training the gate's candidate without the newest period.")
    try:
        with isolate_runs(workspace):
            earlier_project = create_project(set_origin(recipe, rows.period.origin), workspace)
            runs = train_isolated_models(earlier_project, list_run_models(earlier_project))
            candidate = build_final_run(earlier_project, earlier_project.recipe.ensemble, runs)
    except UserError as error:
        raise UserError(f"Without the newest period, which the gate holds out: {error}") from None
    return gate.evaluate_hold_out(ModelLocation(candidate.model, candidate), rows, _list_event_files(project))


def _list_event_files(project: Project) -> dict[str, list[Any]] | None:
    """Return the files of each point-in-time log that `project` reads, since a baseline holds only earlier events."""
    features = project.recipe.features.values()
    logs = [feature.events for feature in features if isinstance(feature, EventFeature) and not feature.events.cutoff]
    directory = project.recipe.data_directory
    return {get_log_name(log): [join_location(name, directory) for name in log.file] for log in logs} or None


def _find_newest_period(table: Table) -> EvaluationPeriod:
    """Return the time range of the training rows in the last period of `table`, or last few if it has just begun."""
    time = table.spec.time
    first_period = find_first_held_out_period(table.metadata.periods)
    if not time or first_period == min(table.periods):
        problem = "the rows have only one complete period (data.time.period)" if time else "the recipe has no data.time"
        raise UserError(
            f"--against and --gate hold out the newest period, and {problem}. "
            "Gate on a separate file with `zoo evaluate`."
        )
    column = table.columns[time.column]
    bounds = []
    for times in map(column.read_array, range(len(column))):
        newest_times = times[compute_periods(times, time.period) >= first_period]
        if len(newest_times):
            bounds += [int(newest_times.min()), int(newest_times.max())]
    return EvaluationPeriod(min(bounds), max(bounds) + 1)
