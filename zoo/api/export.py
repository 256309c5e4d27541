"""The `export` command."""

import shutil
import tempfile
from pathlib import Path
from typing import Unpack

from zoo.api.arguments import PathLike
from zoo.api.model_lookup import ModelLocation, find_model
from zoo.artifacts.provenance import get_input_files, write_export_inputs
from zoo.artifacts.run import Run
from zoo.artifacts.stored_model import StoredModel
from zoo.config.options import Options
from zoo.scoring.overlap import read_training_sample
from zoo.workspace.output_checks import is_workspace_path
from zoo.workspace.session import open_workspace
from zoo_featurestore.errors import UserError
from zoo_featurestore.storage.array_file import Pack


def export(run: str | Run, folder: PathLike, **options: Unpack[Options]) -> Path:
    """Copy the model of `run` into `folder`, a new or empty directory that scores with no workspace."""
    with open_workspace(options) as workspace:
        source = find_model(workspace, run)
        target = Path(folder).expanduser()
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise UserError(f"{target} exists and is not empty. Name a new directory.")
        if is_workspace_path(workspace, target):
            raise UserError(f"{target} is among the workspace's own files. Name another directory.")
        stored_model = StoredModel.from_directory(source.directory)
        array_files = [Pack.open(path) for path in stored_model.file_paths.values()]
        write_export(source, target.resolve())
        if stored_model.requires_history:
            workspace.log_message(
                "This model recounts or sorts over its history, so the export holds the coded training rows and their "
                "labels, and a row's probability depends on the other rows of its file."
            )
        if any("log" in file.meta for file in array_files):
            workspace.log_message("The export holds what the model looks up in the event log, as it stood in training.")
        return target


def write_export(source: ModelLocation, target: Path) -> None:
    """Copy the model of `source` to the absent or empty directory `target`, by an atomic rename."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as temporary_directory:
        directory = Path(temporary_directory, "model")
        directory.mkdir()
        for path in source.directory.iterdir():  # shutil.copytree would hide the errno of a full disk
            shutil.copy(path, directory)
        if source.run:
            write_export_inputs(directory, get_input_files(source.run))
            if sample := read_training_sample(source.run):
                sample.write(directory)
        if target.exists():
            shutil.copymode(target, directory)
        directory.replace(target)
