"""Validates an output path before any work, so that no command destroys or pollutes an input."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from zoo.artifacts.profile import ProfileRecord
from zoo.artifacts.provenance import EXPORT_FILE_NAME, FileFingerprint, get_input_files, read_export_inputs, read_prefix
from zoo.workspace.layout import MANAGED_ENTRIES
from zoo.workspace.output import (
    COMPRESSIONS,
    PARQUET_EXTENSIONS,
    WORKBOOK_EXTENSION,
    check_writable_path,
    get_format_extension,
)
from zoo.workspace.session import Workspace
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers import locate
from zoo_featurestore.storage.array_file import MAGIC, CorruptFileError, Pack, compute_file_digest

OutputKind = Literal["table", "page"]

_PAGE_EXTENSIONS = {".html", ".htm"}
_BINARY_EXTENSIONS = {WORKBOOK_EXTENSION, *PARQUET_EXTENSIONS}
_TABLE_EXTENSIONS = {".csv", ".tsv", *_BINARY_EXTENSIONS}
_UNSUPPORTED_EXTENSIONS = {
    *(".xlsm", ".xlsb", ".xls", ".ods", ".numbers", ".docx", ".pdf", ".png", ".svg", ".md"),
    *(".json", ".jsonl", ".ndjson", ".xml", ".yaml", ".yml", ".toml", ".py", ".ipynb"),
    *(".feather", ".arrow", ".ipc", ".orc", ".avro", ".npy", ".npz", ".h5", ".hdf5", ".pkl", ".pickle", ".rds"),
    *(".db", ".sqlite", ".duckdb", ".zip", ".xz", ".lz4", ".br", ".7z", ".tar", ".tgz", ".gzip", ".zstd"),
}


def check_output_path(
    workspace: Workspace,
    output: str | os.PathLike[str],
    kind: OutputKind,
    *,
    inputs: Iterable[Any] = (),
    base_directory: Path | str = ".",
    model_directories: Sequence[Path] = (),
) -> Path:
    """Return `output` as a path for a file of `kind`, or raise `UserError`. "-" is standard output.

    `inputs` are the files, directories and globs that the command reads, relative to `base_directory`; in-memory
    tables are skipped. The input files of `model_directories` and of every run in `workspace` are protected too.
    """
    input_names = [name for name in inputs if isinstance(name, str | os.PathLike) and not locate.is_url(name)]
    input_files = (file for name in input_names for file in locate.find_local_files(name, base_directory))
    path = check_writable_path("/dev/stdout" if output == "-" else output, input_files)
    target = path.resolve()
    for name in input_names:
        if _is_matched_by(path, Path(base_directory, Path(name).expanduser())):
            raise UserError(
                f"-o {path} would become part of {name}, one of this command's inputs. Name a file outside it."
            )
    if is_workspace_path(workspace, target) or _is_model_file(target):
        raise UserError(f"-o {path} is among the files of a workspace or an export. Name another file.")
    if target.is_file() and _is_training_input(target, workspace, model_directories):
        raise UserError(
            f"-o {path} has the content of a file that a run was trained on (its data or its recipe). "
            "Name another file."
        )
    _check_extension(path, kind)
    return path


def is_workspace_path(workspace: Workspace, path: Path) -> bool:
    """Return whether `path` is, or is inside, a file or directory that `workspace` manages."""
    return any(path.resolve().is_relative_to((workspace.directory / name).resolve()) for name in MANAGED_ENTRIES)


def _check_extension(path: Path, kind: OutputKind) -> None:
    extension = get_format_extension(path)
    is_compressed = path.suffix.lower() in COMPRESSIONS
    if kind == "page":
        if is_compressed or extension in _UNSUPPORTED_EXTENSIONS | _TABLE_EXTENSIONS:
            raise UserError(f"-o {path}: cannot write a {path.suffix} file. The report is HTML: use .html.")
    elif extension in _UNSUPPORTED_EXTENSIONS | _PAGE_EXTENSIONS or (is_compressed and extension in _BINARY_EXTENSIONS):
        full_extension = extension + path.suffix if is_compressed else extension
        raise UserError(
            f"-o {path}: cannot write a {full_extension} file. Use .parquet, .xlsx, or .csv or .tsv, "
            "which .gz, .zst or .bz2 compresses."
        )


def _is_matched_by(path: Path, input_path: Path) -> bool:
    """Return whether a later command would read `path` when given `input_path`, a file, a directory or a glob."""
    if input_path.is_file():
        return False
    pattern = input_path.resolve()
    for target in (path.resolve(), path.parent.resolve() / path.name):
        if target == pattern or target.full_match(pattern):
            return True
        for directory in (pattern, pattern.parent / pattern.name.removesuffix(".csv")):
            if directory.is_dir() and target.is_relative_to(directory):
                return not any(part.startswith((".", "_")) for part in target.relative_to(directory).parts)
    return False


def _is_model_file(path: Path) -> bool:
    if not (path.is_file() and any(path.with_name(name).exists() for name in ("model.json", "run.json"))):
        return False
    return path.name in ("model.json", "run.json", EXPORT_FILE_NAME) or read_prefix(path).startswith(MAGIC)


def _is_training_input(path: Path, workspace: Workspace, model_directories: Sequence[Path]) -> bool:
    fingerprints = set[FileFingerprint]()
    profile_paths = set[Path]()
    recorded = [(directory, set(read_export_inputs(directory))) for directory in model_directories]
    for run in workspace.repository.list_runs():
        with suppress(CorruptFileError):
            recorded.append((run.model, get_input_files(run)))
    has_fingerprints = {directory for directory, input_files in recorded if input_files}
    for directory, input_files in recorded:
        fingerprints |= input_files
        if directory not in has_fingerprints:
            profile_paths.update(directory.glob("*.profile"))
    size = path.stat().st_size
    prefix = read_prefix(path) if os.access(path, os.R_OK) else b""
    if any(fingerprint.matches(size, prefix) for fingerprint in fingerprints):
        return True
    # A model without fingerprints still has the full digests of its training files in its profile.
    digests = set[str]()
    for profile_path in profile_paths:
        with suppress(CorruptFileError):
            digests.update(ProfileRecord.deserialize(Pack.open(profile_path).meta).training_digests)
    return bool(prefix and digests) and compute_file_digest(path).hex() in digests
