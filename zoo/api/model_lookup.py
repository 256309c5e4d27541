"""Resolves the argument that names a run, an export, or a model in MLflow."""

import os
from pathlib import Path

from zoo.api.arguments import PathLike
from zoo.artifacts.run import Run
from zoo.tracking.model_uri import is_model_uri, parse_model_uri
from zoo.tracking.registry import ModelLocation, get_model_registry
from zoo.workspace.session import Workspace
from zoo_featurestore.errors import UserError

__all__ = ["ModelLocation", "find_model", "find_run", "is_export"]


def is_export(path: PathLike) -> bool:
    """Return True if `path` contains `model.json` or a `*.state` file. Incomplete exports also match."""
    directory = Path(path).expanduser()
    return (directory / "model.json").exists() or any(directory.glob("*.state"))


def find_model(workspace: Workspace, reference: PathLike | Run) -> ModelLocation:
    """Return the model that `reference` names: an MLflow URI, the path of an export, or a run in `workspace`."""
    if is_model_uri(reference):
        return get_model_registry(workspace).fetch_model(parse_model_uri(str(reference)))
    if not isinstance(reference, Run):
        directory = Path(reference).expanduser().absolute()
        if is_export(reference) or not isinstance(reference, str) or os.sep in reference:
            if not directory.is_dir():
                target = f" (a link to {directory.readlink()})" if directory.is_symlink() else ""
                raise UserError(
                    f"There is no export directory {reference}{target}. Create one with `zoo export`, or name a run."
                )
            return ModelLocation(directory, None)
    run = workspace.repository.find_run(reference)
    return ModelLocation(run.model, run)


def find_run(workspace: Workspace, reference: str | Run) -> Run:
    """Return the run that `reference` names in `workspace`, or in MLflow if it has its held-out predictions there."""
    if not is_model_uri(reference):
        return workspace.repository.find_run(reference)
    run = get_model_registry(workspace).fetch_model(parse_model_uri(str(reference)), include_held_out=True).run
    assert run
    return run
