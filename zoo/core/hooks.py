"""The hooks that a plugin may implement. Plugins are discovered through the entry-point group `zoo`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pluggy

hook = pluggy.HookimplMarker("zoo")
_specification = pluggy.HookspecMarker("zoo")


@_specification
def zoo_models() -> Mapping[str, type]:  # type: ignore[empty-body]
    """Return the plugin's `Model` subclasses, by the name that recipes use."""


@_specification
def zoo_ensembles() -> Mapping[str, type]:  # type: ignore[empty-body]
    """Return the plugin's `Ensemble` subclasses, by the name that recipes use."""


@_specification
def zoo_feature_kinds() -> Mapping[str, type]:  # type: ignore[empty-body]
    """Return the plugin's `Feature` subclasses, by the `kind` that recipes use."""


@_specification
def zoo_recipes() -> Mapping[str, Path]:  # type: ignore[empty-body]
    """Return the paths of the plugin's recipe files, by the name that commands accept."""


@_specification
def zoo_run_started(name: str) -> None:
    """Called when work starts on the run `name`, which is not in the workspace yet."""


@_specification
def zoo_run_finished(run: Any) -> None:
    """Called when the `Run` `run` has been published to the workspace, or reused from it."""


@_specification
def zoo_progress(task: str, done: int, total: int) -> None:
    """Called when `task` has completed `done` of `total` units. It is finished when they are equal."""


@_specification
def zoo_message(text: str) -> None:
    """Called with each message `text` for the user."""
