"""Writes the HTML pages of `report` and `evaluate`."""

from collections.abc import Sequence
from pathlib import Path

from zoo.artifacts.run import Run
from zoo.tracking import log_file
from zoo.workspace.output import is_stream, open_output
from zoo.workspace.session import Workspace


def write_page(workspace: Workspace, page: str, path: Path, runs: Sequence[Run]) -> None:
    """Write the HTML `page` to `path`, and add it to the MLflow artifacts of `runs`."""
    with open_output(path) as file:
        file.write(page.encode("utf-8", "replace"))
    if not is_stream(path):
        for run in runs:
            log_file(workspace, run, path)
    workspace.log_message(f"Wrote {path}.")
