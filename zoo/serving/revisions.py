"""Detects changes to a model and its event logs, and copies the model so that later changes cannot affect it."""

import glob
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from zoo.artifacts.stored_model import StoredModel
from zoo_featurestore.graph.event_inputs import EventUpdate
from zoo_featurestore.storage.array_checks import refuse_malformed


@dataclass(frozen=True)
class ModelOrigin:
    """The `directory` that a model reference resolves to now, and its `source`: that path, or a version's URI."""

    directory: Path
    source: str


@dataclass(frozen=True)
class Revision:
    """A model's `origin`, and the status of its files and those of its events. A write gives an unequal revision."""

    origin: ModelOrigin
    file_statuses: frozenset[tuple[str, int, int, int]]

    @classmethod
    def from_origin(cls, origin: ModelOrigin, events: Sequence[str]) -> Self:
        """Return the current revision of `origin` and of the `--events` values `events`."""
        paths = list(origin.directory.iterdir())
        for pattern in EventUpdate(list(events)).list_paths():
            expanded_pattern = os.path.expanduser(pattern)  # noqa: PTH111
            for match in {expanded_pattern, *glob.glob(expanded_pattern, recursive=True)}:  # noqa: PTH207
                paths += [Path(match), *Path(match).rglob("*")]
        return cls(origin, frozenset(_iter_file_statuses(paths)))


def _iter_file_statuses(paths: Iterable[Path]) -> Iterator[tuple[str, int, int, int]]:
    for path in paths:
        with suppress(OSError):  # an absent file is a status too, and loading reports it
            status = path.stat()
            yield str(path), status.st_ino, status.st_size, status.st_mtime_ns


def copy_model(model_directory: Path, output_directory: Path) -> None:
    """Copy the files of `model_directory` that scoring reads to `output_directory`.

    A link would not do: overwriting a memory-mapped file in place changes the scores or crashes the worker.
    """
    with refuse_malformed(model_directory):
        stored_model = StoredModel.from_directory(model_directory)
    for path in (model_directory / "model.json", *stored_model.file_paths.values()):
        shutil.copyfile(path, output_directory / path.name)
