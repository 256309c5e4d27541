"""Opens the workspace and the project of a training command, and injects the Dask executor."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from zoo.api.arguments import PathLike
from zoo.config.options import Options
from zoo.config.recipe import Recipe
from zoo.execution.local import LocalExecutor
from zoo.tracking import open_tracked_workspace
from zoo.workflow.project import Project
from zoo.workspace.session import Workspace
from zoo_featurestore.runtime.jit import announce_compilation
lazy from zoo.execution.cluster import ClusterExecutor


@contextmanager
def open_training_workspace(options: Options) -> Iterator[Workspace]:
    """Open the workspace of `options` with MLflow tracking, and announce kernel compilation."""
    with open_tracked_workspace(options) as workspace, announce_compilation(workspace.log_message):
        yield workspace


def create_project(recipe: Recipe, workspace: Workspace) -> Project:
    """Return the project of `recipe`. It runs on the cluster of the `scheduler` option, or else on local threads."""
    if not workspace.options.get("scheduler"):
        LocalExecutor(workspace).install()
        return Project(recipe, workspace)
    executor = ClusterExecutor(workspace)
    executor.install()
    project = Project(recipe, workspace)
    executor.set_project(project)
    return project


def open_model_project(
    workspace: Workspace, recipe: Any, model: str, data: PathLike | None, overrides: Mapping[str, Any]
) -> Project:
    """Return the project of `recipe` with `model`, which may be a plugin's name. Plain `overrides` are the model's."""
    data_overrides = {key: value for key, value in overrides.items() if key.startswith("data.")}
    other_overrides = {key: value for key, value in overrides.items() if key not in data_overrides}
    return create_project(Recipe.load(recipe, data, data_overrides).with_model(model, other_overrides), workspace)
