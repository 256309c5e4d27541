"""The `backtest` command."""

from collections.abc import Sequence
from typing import Any, Unpack

from zoo.api.arguments import PathLike, merge_table_overrides
from zoo.api.pages import write_page
from zoo.api.projects import create_project, open_training_workspace
from zoo.config.options import Options
from zoo.config.overrides import Overrides
from zoo.config.recipe import Recipe
from zoo.evaluation import held_out
from zoo.evaluation.backtest import schedule
from zoo.evaluation.backtest.baselines import RFM, add_rfm_model, select_baselines
from zoo.evaluation.backtest.period_rows import PeriodRows
from zoo.evaluation.backtest.refit import isolate_runs, replace_data_keys, set_origin, train_isolated_models
from zoo.evaluation.backtest.result import Backtest
from zoo.evaluation.backtest.schedule import EvaluationPeriod
from zoo.evaluation.backtest.scoring import ScoredOrigin, pool_origins, score_origin
from zoo.evaluation.leakage import describe_leakage
from zoo.evaluation.prediction_target import describe_target
from zoo.reporting.page import render_backtest_page
from zoo.tracking import log_backtest
from zoo.warning_categories import LeakageWarning, emit_warnings
from zoo.workflow import graph
from zoo.workflow.final_run import build_final_run, list_run_models
from zoo.workflow.label_resolution import open_label_log
from zoo.workflow.project import Project
from zoo.workspace.output_checks import check_output_path
from zoo_featurestore.durations import parse_duration
from zoo_featurestore.errors import UserError
from zoo_featurestore.labels.snapshots import list_eligible_rows


def backtest(
    recipe: Any,
    data: PathLike | None = None,
    *,
    origins: int = 4,
    step: str | None = None,
    against: str | Sequence[str] = (),
    output: PathLike | None = "backtest.html",
    set: Overrides = (),
    train: Any = None,
    **options: Unpack[Options],
) -> Backtest:
    """Refit `recipe` at each of `origins` past times, `step` apart, and evaluate each fit on the period after it.

    `against` names the baselines beside a constant: "rfm", the default with an event log, or models of the recipe.
    The HTML report is written to `output` unless it is None. `data`, `set` and `train` are as for `run`.
    """
    step_seconds = _parse_step(step)
    schedule.check_schedule_options(origins, step_seconds)
    with open_training_workspace(options) as workspace:
        loaded_recipe = Recipe.load(recipe, data, merge_table_overrides(set, train, None))
        if not loaded_recipe.data.time:
            raise UserError("A backtest needs the time of each row. Set data.time, or use `zoo run` to cross-validate.")
        path = None
        if output is not None:
            inputs = [*loaded_recipe.list_input_locations(), loaded_recipe.path and loaded_recipe.path.absolute()]
            path = check_output_path(
                workspace, output, "page", inputs=inputs, base_directory=loaded_recipe.data_directory
            )
        history = create_project(replace_data_keys(loaded_recipe, {"test": None, "last_periods": None}), workspace)
        baselines = select_baselines(history, [against] if isinstance(against, str) else against)
        graph.read_data(history)
        periods = _plan_periods(history, origins, step_seconds)
        scored_origins = [_evaluate_origin(loaded_recipe, history, period, baselines) for period in periods]

        last_runs = held_out.include_members(scored_origins[-1].runs[:1])
        result = Backtest.from_origins(describe_target(history.table.spec), scored_origins, describe_leakage(last_runs))
        emit_warnings(result.warnings, LeakageWarning)
        page = render_backtest_page(result, pool_origins(workspace, scored_origins), last_runs)
        if path:
            write_page(workspace, page, path, [])
        params = {"target": result.target, "origins": ", ".join(origin.origin for origin in scored_origins)}
        log_backtest(workspace, loaded_recipe.name, params, result.collect_metric_series(), page)
        return result


def _parse_step(step: str | None) -> int | None:
    try:
        return None if step is None else parse_duration(step)
    except UserError as error:
        raise UserError(f"--step: {error}.") from None


def _plan_periods(history: Project, origin_count: int, step: int | None) -> list[EvaluationPeriod]:
    labels = history.recipe.data.labels
    if labels is None:
        return schedule.plan_row_periods(history.table, origin_count, step)
    assert history.table.origin is not None
    log_schema = open_label_log(history.recipe, history.workspace).load_schema()
    return schedule.plan_snapshot_periods(labels, log_schema, history.table.origin, origin_count, step)


def _open_labelled_rows(history: Project, period: EvaluationPeriod) -> Any:
    labels = history.recipe.data.labels
    if labels is None:
        return PeriodRows(history.table, period)
    log = open_label_log(history.recipe, history.workspace)
    rows = list_eligible_rows(labels, log, period.origin, with_labels=True)
    if not len(rows):
        raise UserError(f"No entity is eligible ({labels.describe()}).")
    return rows


def _evaluate_origin(
    recipe: Recipe, history: Project, period: EvaluationPeriod, baselines: Sequence[str]
) -> ScoredOrigin:
    """Train `recipe` and `baselines` at the origin of `period`, and score that period's rows of `history`."""
    assert recipe.data.time
    workspace = history.workspace
    origin = schedule.format_origin(period.origin, recipe.data.time)
    workspace.log_message(f"Refitting at {origin}.")
    try:
        labelled_rows = _open_labelled_rows(history, period)
        with isolate_runs(workspace):
            project = create_project(set_origin(recipe, period.origin), workspace)
            model_runs = train_isolated_models(project, list_run_models(project))
            final_run = build_final_run(project, project.recipe.ensemble, model_runs)
            runs_by_name = {run.name: run for run in model_runs}
            if RFM in baselines and RFM not in runs_by_name:
                rfm_project = create_project(add_rfm_model(project.recipe), workspace)
                (runs_by_name[RFM],) = train_isolated_models(rfm_project, [RFM])
        name = f"recipe {recipe.name}" if recipe.name in baselines else recipe.name
        compared_runs = {name: final_run} | {baseline: runs_by_name[baseline] for baseline in baselines}
        return score_origin(project, origin, compared_runs, labelled_rows)
    except UserError as error:
        raise UserError(
            f"At the origin {origin}: {error} To choose other origins, set --origins or --step, or end the data "
            "earlier with data.origin."
        ) from None
