"""Which recipe and which input files produced a run. Paths and file contents are stored only as digests.

Several recipes can produce the same run, so `runs/ID/provenance/` holds one immutable record for each.
"""

import os
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import xxhash

from zoo.artifacts.manifest import read_manifest, write_manifest
from zoo.artifacts.run import Run
from zoo_featurestore.storage.cache import compute_content_key
lazy from zoo.artifacts.stored_model import StoredModel

PREFIX_BYTES = 1 << 20
EXPORT_FILE_NAME = "provenance.json"


@dataclass(frozen=True, order=True)
class FileFingerprint:
    """A file's size and the digest of its first `PREFIX_BYTES`. It still matches after rows are appended."""

    size: int
    prefix_digest: str

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Compute the fingerprint of the regular file `path`."""
        return cls(path.stat().st_size, xxhash.xxh3_128_hexdigest(read_prefix(path)))

    def matches(self, size: int, prefix: bytes) -> bool:
        """Return whether a file of `size` bytes that starts with `prefix` is this file or an extension of it."""
        return 0 < self.size <= size and xxhash.xxh3_128_hexdigest(prefix[: self.size]) == self.prefix_digest


def read_prefix(path: Path) -> bytes:
    """Read the first `PREFIX_BYTES` of `path`."""
    with path.open("rb") as file:
        return file.read(PREFIX_BYTES)


@dataclass(frozen=True)
class Provenance:
    """One recipe's record in a run. An empty `path_digests` or `columns` is unknown, and matches any value."""

    recipe_name: str
    label: str
    path_digests: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()  # of the training table, without the label
    input_files: tuple[FileFingerprint, ...] = ()
    test_overlap: str = ""  # the evidence that the test rows were trained on, if any

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> Self:
        """Return the record that `serialize` gave as `stored`."""
        return cls(
            recipe_name=stored["recipe_name"],
            label=stored["label"],
            path_digests=tuple(stored["path_digests"]),
            columns=tuple(stored["columns"]),
            input_files=_parse_input_files(stored),
            test_overlap=stored["test_overlap"],
        )

    def serialize(self) -> dict[str, Any]:
        """Return the record under the stored keys."""
        return {
            "recipe_name": self.recipe_name,
            "label": self.label,
            "path_digests": list(self.path_digests),
            "columns": list(self.columns),
            "input_files": _serialize_input_files(self.input_files),
            "test_overlap": self.test_overlap,
        }

    def is_same_recipe(self, other: Provenance) -> bool:
        """Return whether `other` comes from this recipe, possibly edited or run on newer data."""
        if (self.recipe_name, self.label) != (other.recipe_name, other.label):
            return False
        if self.path_digests and other.path_digests and set(self.path_digests).isdisjoint(other.path_digests):
            return False
        shared_column_count = len(set(self.columns) & set(other.columns))
        return 2 * shared_column_count >= min(len(self.columns), len(other.columns))


def digest_recipe_path(path: Path, workspace_directory: Path) -> tuple[str, ...]:
    """Return digests of `path`, absolute and relative to `workspace_directory`, so that one survives a move."""
    absolute_path = path.resolve()
    relative_path = os.path.relpath(absolute_path, workspace_directory.resolve())
    return compute_content_key(str(absolute_path)), compute_content_key(relative_path)


def write_provenance(run: Run, provenance: Provenance, temporary_directory: Path) -> None:
    """Add `provenance` to `run` by an atomic rename from `temporary_directory`."""
    content = provenance.serialize()
    path = run.folder / "provenance" / f"{compute_content_key(content)}.json"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        temporary_path = temporary_directory / uuid.uuid4().hex
        write_manifest(temporary_path, content)
        temporary_path.replace(path)


def read_provenance(run: Run) -> list[Provenance]:
    """Return the records of `run`. Without one, derive the recipe name and the label from its manifests."""
    paths = sorted(run.folder.glob("provenance/*.json"))
    if paths:
        return [Provenance.deserialize(read_manifest(path)) for path in paths]
    return [Provenance(run.recipe, StoredModel.from_directory(run.model).describe_label())]


def get_input_files(run: Run) -> set[FileFingerprint]:
    """Return the fingerprints of the recipes and data files that produced `run`."""
    return {fingerprint for record in read_provenance(run) for fingerprint in record.input_files}


def write_export_inputs(export_directory: Path, input_files: Iterable[FileFingerprint]) -> None:
    """Store `input_files` in `export_directory`."""
    write_manifest(export_directory / EXPORT_FILE_NAME, {"input_files": _serialize_input_files(sorted(input_files))})


def read_export_inputs(export_directory: Path) -> tuple[FileFingerprint, ...]:
    """Return the fingerprints stored in `export_directory`, if any."""
    path = export_directory / EXPORT_FILE_NAME
    return _parse_input_files(read_manifest(path)) if path.exists() else ()


def _serialize_input_files(input_files: Iterable[FileFingerprint]) -> list[dict[str, Any]]:
    return [{"size": file.size, "prefix_digest": file.prefix_digest} for file in input_files]


def _parse_input_files(content: Mapping[str, Any]) -> tuple[FileFingerprint, ...]:
    return tuple(FileFingerprint(entry["size"], entry["prefix_digest"]) for entry in content["input_files"])
