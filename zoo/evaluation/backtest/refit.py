"""Trains a recipe as of a past origin, without adding runs to the workspace."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from zoo.artifacts.run import Run
from zoo.config.recipe import Recipe
from zoo.evaluation.backtest.schedule import format_origin
from zoo.workflow.graph import TaskGraphBuilder
from zoo.workflow.project import Project
from zoo.workflow.publish import build_model_run
from zoo.workspace.layout import WorkspaceLayout
from zoo.workspace.repository import RunRepository
from zoo.workspace.session import Workspace


def replace_data_keys(recipe: Recipe, values: Mapping[str, Any]) -> Recipe:
    """Return `recipe` with `values` in its `[data]` table. None removes a key."""
    data = {key: value for key, value in {**recipe.tables["data"], **values}.items() if value is not None}
    return Recipe.from_tables({**recipe.tables, "data": data}, recipe.name, recipe.data_directory, recipe.path)


def set_origin(recipe: Recipe, origin: int) -> Recipe:
    """Return `recipe` without test files, and restricted to the labels known before `origin`, in seconds since 1970."""
    assert recipe.data.time
    # Without a horizon, a row at exactly `data.origin` counts as mature, and that row is among those to score.
    fit_time = origin if recipe.data.horizon_seconds else origin - 1
    return replace_data_keys(recipe, {"origin": format_origin(fit_time, recipe.data.time), "test": None})


@contextmanager
def isolate_runs(workspace: Workspace) -> Iterator[None]:
    """Publish runs in the temporary directory of `workspace`, and omit each fit's notes. Fits are still cached."""
    repository = workspace.repository
    log_message = workspace.log_message
    layout = WorkspaceLayout(workspace.temporary_directory / "backtest", log_message)
    workspace.exit_stack.enter_context(layout.exit_stack)
    workspace.repository = RunRepository(layout, lambda run: None)
    workspace.log_message = lambda text: None
    try:
        yield
    finally:
        workspace.repository = repository
        workspace.log_message = log_message


def train_isolated_models(project: Project, model_names: Sequence[str]) -> list[Run]:
    """Return the runs of `model_names`. This process publishes them, since a worker would use the shared repository."""
    builder = TaskGraphBuilder(project)
    for model_name in model_names:
        for split in (*project.validation.splits, project.final_split):
            builder.add_fit(model_name, split)
    builder.execute()
    return [build_model_run(project, model_name) for model_name in model_names]
