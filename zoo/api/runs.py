"""The `runs` command."""

from typing import Unpack

from zoo.artifacts.run import Run
from zoo.config.options import Options
from zoo.workspace.session import open_workspace


def runs(**options: Unpack[Options]) -> list[Run]:
    """Return the completed runs of the workspace, the newest last."""
    with open_workspace(options) as workspace:
        return workspace.repository.list_runs()
