"""The `run` and `train` commands."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from zoo.api.arguments import PathLike, merge_table_overrides
from zoo.api.model_lookup import ModelLocation
from zoo.api.projects import create_project, open_model_project, open_training_workspace
from zoo.api.promotion import PromotionGate
from zoo.api.result import Result, create_result
from zoo.api.run_gate import evaluate_newest_period
from zoo.api.time_limit import parse_time_limit, read_choices, write_choices
from zoo.artifacts.provenance import FileFingerprint, Provenance, digest_recipe_path, write_provenance
from zoo.artifacts.run import Run
from zoo.artifacts.stored_model import StoredModel
from zoo.config.options import Options
from zoo.config.overrides import Overrides
from zoo.config.recipe import Recipe
from zoo.config.schema import EnsembleSpec
from zoo.scoring.run_checks import describe_test_overlap
from zoo.tuning.member_search import MemberSearch
from zoo.workflow import graph
from zoo.workflow.final_run import build_final_run, list_run_models
from zoo.workflow.project import Project
from zoo.workflow.publish import write_column_manifest
from zoo.workspace.output_checks import check_output_path
from zoo_featurestore.errors import UserError


def run(
    recipe: Any,
    data: PathLike | None = None,
    *,
    output: PathLike | None = None,
    set: Overrides = (),
    train: Any = None,
    test: Any = None,
    time_limit: str | float | None = None,
    choices: PathLike | None = None,
    against: Any = None,
    gate: str | Sequence[str] = (),
    promote: str | None = None,
    by: str | Sequence[str] = (),
    group: str | None = None,
    **options: Unpack[Options],
) -> Result:
    """Validate and refit every model of a recipe, combine them, and write the test rows' probabilities to `output`.

    `recipe` is a file, a built-in's name or a dict. `train` and `test`, files or tables, replace the recipe's. `data`
    is the directory of the recipe's files, and `set` overrides recipe keys.

    With a `time_limit` like "10m", variants of the models join the ensemble while time remains. The run's
    `choices.toml`, passed as `choices`, trains the same ensemble without a limit.

    `against`, `gate`, `promote`, `by` and `group` are those of `evaluate`, on the newest period and a candidate that is
    trained without it. The runs are trained on all rows. If the gate fails, nothing is promoted or written to `output`.
    """
    start_time = time.time()
    time_limit_seconds = parse_time_limit(time_limit, choices)
    with open_training_workspace(options) as workspace:
        loaded_recipe = Recipe.load(recipe, data, merge_table_overrides(set, train, test) | read_choices(choices))
        project = create_project(loaded_recipe, workspace)
        models = list_run_models(project)
        output_path = _check_project_output(project, output)
        promotion_gate = PromotionGate(workspace, against, gate, promote, by, group)
        if time_limit_seconds and promotion_gate.has_comparison:
            raise UserError("A gate cannot follow --time-limit. Run with --time-limit, then gate a run with --choices.")
        graph.read_data(project)
        judgement = None
        if promotion_gate.has_comparison:
            judgement = evaluate_newest_period(loaded_recipe, project, promotion_gate)
            project = create_project(loaded_recipe, workspace)  # the candidate's project has replaced the executor
            output_path = output_path if judgement.passed else None
        if time_limit_seconds:
            selected = MemberSearch(project, start_time, time_limit_seconds).select_members()
            result = _publish_runs(selected.project, selected.runs, selected.project.recipe.ensemble, output_path)
            write_choices(selected.project, result.final)
        else:
            result = _publish_runs(project, graph.train_models(project, models), project.recipe.ensemble, output_path)
        promotion = promotion_gate.promote_model(ModelLocation(result.final.model, result.final), judgement)
        return replace(result, judgement=judgement, promotion=promotion)


def train(
    recipe: Any,
    model: str,
    data: PathLike | None = None,
    *,
    output: PathLike | None = None,
    set: Overrides = (),
    train: Any = None,
    test: Any = None,
    **options: Unpack[Options],
) -> Result:
    """Like `run`, for one of the recipe's models or for any plugin. In `set`, a plain key is the model's."""
    with open_training_workspace(options) as workspace:
        project = open_model_project(workspace, recipe, model, data, merge_table_overrides(set, train, test))
        output_path = _check_project_output(project, output)
        graph.read_data(project)
        return _publish_runs(project, graph.train_models(project, [model]), None, output_path)


def _publish_runs(
    project: Project, model_runs: Sequence[Run], ensemble: EnsembleSpec | None, output_path: Path | None
) -> Result:
    runs = list(model_runs)
    final = build_final_run(project, ensemble, runs)
    if ensemble:
        runs.append(final)
    write_column_manifest(project)
    provenance = _create_provenance(project, final)
    for completed_run in runs:
        write_provenance(completed_run, provenance, project.workspace.temporary_directory)
    return create_result(project.workspace, final, runs, output_path)


def _check_project_output(project: Project, output: PathLike | None) -> Path | None:
    if output is None:
        return None
    recipe = project.recipe
    inputs = [*recipe.list_input_locations(), recipe.path and recipe.path.absolute()]
    path = check_output_path(project.workspace, output, "table", inputs=inputs, base_directory=recipe.data_directory)
    if not project.table.test_sources:
        if recipe.data.test:
            raise UserError(f"-o needs test rows. There is no file {Path(recipe.data_directory, recipe.data.test)}.")
        if recipe.data.labels:
            raise UserError(
                "-o needs rows to score, and no entity is eligible at the end of the log. "
                "Run without -o, then use `zoo predict --as-of`."
            )
        raise UserError("-o needs test rows. Set data.test.")
    return path


def _create_provenance(project: Project, final: Run) -> Provenance:
    recipe = project.recipe
    table = project.table
    columns = [name for name in table.training_sources[0].columns if name not in table.spec.outcome_columns]
    fingerprints = {FileFingerprint.from_path(path) for path in project.list_input_files() if path.is_file()}
    return Provenance(
        recipe_name=recipe.name,
        label=StoredModel.from_directory(final.model).describe_label(),
        path_digests=digest_recipe_path(recipe.path, project.workspace.directory) if recipe.path else (),
        columns=tuple(sorted(columns)),
        input_files=tuple(sorted(fingerprints)),
        test_overlap=describe_test_overlap(final, table),
    )
