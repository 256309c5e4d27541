"""Saves and restores the model state and the progress of an unfinished fit."""

from pathlib import Path
from typing import Any

from zoo.core.model import Model
from zoo.training.early_stopping import TrainingProgress
from zoo_featurestore.storage.array_file import CorruptFileError, Pack, PackWriter


def write_checkpoint(path: Path, model: Model[Any], progress: TrainingProgress, temporary_directory: Path) -> None:
    """Write the state of `model` and `progress` in `temporary_directory`, and move it atomically to `path`."""
    with PackWriter(temporary_directory) as writer:
        writer.update(model.state(), "model/")
        for chunk in progress.best_scores or ():
            writer.add("scores", chunk)
        writer.meta |= {
            "step": progress.step_count,
            "best": progress.best_step,
            "seconds": progress.train_seconds,
            "losses": progress.losses,
        }
        writer.publish(path)


def restore_checkpoint(path: Path, model: Model[Any]) -> TrainingProgress | None:
    """Restore `model` from `path` and return the saved progress, or None if the file is absent or corrupt."""
    if not path.exists():
        return None
    try:
        checkpoint = Pack.open(path)
        model.restore(checkpoint.read_prefixed("model/"))
    except CorruptFileError:
        return None
    return TrainingProgress(
        step_count=checkpoint.meta["step"],
        best_step=checkpoint.meta["best"],
        train_seconds=checkpoint.meta["seconds"],
        losses=checkpoint.meta["losses"],
        best_scores=list(checkpoint.iter_chunks("scores")) or None,
    )
