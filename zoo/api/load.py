"""The `load` function."""

from typing import Unpack

from zoo.api.arguments import PathLike
from zoo.api.model_lookup import find_model
from zoo.artifacts.run import Run
from zoo.config.options import Options
from zoo.scoring.loading import open_scorer
from zoo.scoring.scorer import Scorer
from zoo.workspace.session import open_workspace


def load(run: PathLike | Run, **options: Unpack[Options]) -> Scorer:
    """Return a reusable, thread-safe scorer for `run`, which is a run or an export directory."""
    with open_workspace({**options, "quiet": True}) as workspace:
        model = find_model(workspace, run)
        return open_scorer(model.directory, model.run, workspace.runtime)
