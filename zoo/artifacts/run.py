"""A finished run: a directory with its manifest, its predictions and its model. See docs/storage.md."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

lazy import pyarrow as pa

from zoo.artifacts.chunk_cursor import ChunkCursor
from zoo.artifacts.held_out_rows import HeldOutMetadata
from zoo.artifacts.manifest import read_manifest, write_manifest
from zoo_featurestore.storage.array_checks import refuse_malformed
from zoo_featurestore.storage.array_file import Pack

_SUMMARY_KEYS = ("name", "run_id", "plugin", "logloss", "auc", "calibration", "train_rows", "epochs", "train_seconds")


@dataclass(frozen=True)
class Run:
    """Scores are on held-out rows. `train_rows`, `epochs` and `train_seconds` describe the first validation fit."""

    folder: Path = field(compare=False)  # the run's directory
    name: str
    run_id: str
    plugin: str
    recipe: str
    created: str  # ISO 8601, UTC
    params: dict[str, Any] = field(repr=False)
    validation: str
    fingerprints: dict[str, str] = field(repr=False)  # of the data, of the recipe, and of the held-out rows
    logloss: float
    auc: float
    calibration: float  # mean prediction over mean label
    constant_logloss: float
    mean: float
    metric: str = "logloss"
    train_rows: int = 0
    epochs: int = 0
    train_seconds: float = 0.0
    steps: int = 0  # of the refit: the median best of the validation fits
    curves: list[list[float]] = field(default_factory=list, repr=False)  # `metric` after each step, for each split
    importance: dict[str, float] = field(default_factory=dict, repr=False)
    members: dict[str, str] = field(default_factory=dict)  # an ensemble's, as name: run id
    weights: dict[str, float] = field(default_factory=dict)
    parent: str = ""  # the id of the run that an update continues

    @classmethod
    def open(cls, directory: Path) -> Self:
        """Read the run stored in `directory`, in any supported format."""
        stored = read_manifest(directory / "run.json")
        with refuse_malformed(directory / "run.json"):
            return cls(
                folder=directory,
                name=stored["name"],
                run_id=stored["run_id"],
                plugin=stored["plugin"],
                recipe=stored["recipe"],
                created=stored["created"],
                params=stored["params"],
                validation=stored["validation"],
                fingerprints=stored["fingerprints"],
                logloss=stored["logloss"],
                auc=stored["auc"],
                calibration=stored["calibration"],
                constant_logloss=stored["constant_logloss"],
                mean=stored["mean"],
                metric=stored["metric"],
                train_rows=stored["train_rows"],
                epochs=stored["epochs"],
                train_seconds=stored["train_seconds"],
                steps=stored["steps"],
                curves=stored["curves"],
                importance=stored["importance"],
                members=stored["members"],
                weights=stored["weights"],
                parent=stored.get("parent", ""),
            )

    def serialize(self) -> dict[str, Any]:
        """Return the content of `run.json`. Its keys are the stored format, whatever the fields are called."""
        return {
            "name": self.name,
            "run_id": self.run_id,
            "plugin": self.plugin,
            "recipe": self.recipe,
            "created": self.created,
            "params": self.params,
            "validation": self.validation,
            "fingerprints": self.fingerprints,
            "logloss": self.logloss,
            "auc": self.auc,
            "calibration": self.calibration,
            "constant_logloss": self.constant_logloss,
            "mean": self.mean,
            "metric": self.metric,
            "train_rows": self.train_rows,
            "epochs": self.epochs,
            "train_seconds": self.train_seconds,
            "steps": self.steps,
            "curves": self.curves,
            "importance": self.importance,
            "members": self.members,
            "weights": self.weights,
            "parent": self.parent,
        }

    def write_manifest_file(self, directory: Path) -> None:
        """Write `run.json` in `directory`."""
        write_manifest(directory / "run.json", self.serialize())

    def summary(self) -> dict[str, Any]:
        """Return the identity and the main metrics, under the keys of `run.json`."""
        stored = self.serialize()
        return {key: stored[key] for key in _SUMMARY_KEYS}

    @property
    def model(self) -> Path:
        """The directory of the stored model."""
        return self.folder / "model"

    def rows(self) -> Pack:
        """Open the held-out rows and the test ids. `held_out_rows` describes the arrays."""
        return Pack.open(self.folder / "rows")

    def scores(self) -> Pack:
        """Open the probabilities: `held out`, in the chunks of `rows`, and `test`."""
        return Pack.open(self.folder / "scores")

    def iter_test_predictions(self) -> Iterator[dict[str, Any]]:
        """Yield batches of the test rows' ids and probabilities, in input order, under the output headers."""
        rows = self.rows()
        header = HeldOutMetadata.deserialize(rows.meta).prediction_header
        score_chunks = self.scores().iter_chunks("test")
        cursor = ChunkCursor(score_chunks)
        for chunk in rows.iter_chunks("test ids"):
            ids = pa.ipc.open_stream(pa.py_buffer(chunk)).read_next_batch()
            yield dict(zip(ids.column_names, ids.columns, strict=True)) | {header: cursor.read_rows(len(ids))}
        for chunk in score_chunks:  # these remain only if the test rows have no ids
            yield {header: chunk}

    def verify_files(self) -> None:
        """Raise `CorruptFileError` unless every file of the run matches its checksum."""
        self.rows()
        self.scores()
        for name in read_manifest(self.model / "model.json")["packs"]:
            Pack.open(self.model / name)


def link_or_copy_file(source: Path, target: Path) -> None:
    """Create `target` as a hard link to the immutable file `source`, or as a copy if linking fails."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
