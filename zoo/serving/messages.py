"""What the supervisor sends to a worker: `WorkerSettings` once, then `ModelSnapshot`s to load and `Command`s.

A worker answers each snapshot with a `LoadResult`, and keeps serving its current model until `Command.ACTIVATE`.
"""

import enum
from dataclasses import dataclass
from pathlib import Path

from zoo.config.options import Options
from zoo.serving.access import AccessPolicy

DRAIN_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class WorkerSettings:
    """A worker's access `policy`, the `options` of its runtime, and the descriptor of the shared socket."""

    policy: AccessPolicy
    options: Options
    listener_descriptor: int
    is_replacement: bool = False  # other workers are serving, so it accepts no connection before it has a model


@dataclass(frozen=True)
class ModelSnapshot:
    """The server's private copy of a model in `directory`, its `source` path or URI, and the newer `events`."""

    directory: Path
    source: str
    events: tuple[str, ...]


@dataclass(frozen=True)
class LoadResult:
    """The `error` that prevented loading a snapshot, or else the `warnings` about it."""

    error: str | None = None
    warnings: tuple[str, ...] = ()


class Command(enum.Enum):
    """An instruction. Only `ACTIVATE` is answered, with an empty `LoadResult`."""

    ACTIVATE = enum.auto()  # serve the snapshot that was loaded last
    DISCARD = enum.auto()  # free it
    COUNT_FAILURE = enum.auto()
