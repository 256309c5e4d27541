"""Opens what a recipe or a caller names as sources that share one schema."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from zoo_featurestore.errors import UserError, format_suggestion
from zoo_featurestore.readers.alignment import AlignedSource, add_null_struct_fields, align_parts
from zoo_featurestore.readers.discovery import DataFile, discover_files, get_natural_sort_key, join_location
from zoo_featurestore.readers.formats import open_file
from zoo_featurestore.readers.remote import is_url, resolve_location
from zoo_featurestore.readers.schema import FileSpec
from zoo_featurestore.readers.source import EmptyFileError, Source, SourceProvider
from zoo_featurestore.readers.typed_sources import FrameSource
from zoo_featurestore.settings import normalize_name

__all__ = [
    "find_local_files",
    "get_natural_sort_key",
    "has_files",
    "is_url",
    "open_excerpt",
    "open_files",
    "open_sources",
    "resolve_location",
]


def find_local_files(name: str | os.PathLike[str], directory: Path | str, other_suffixes: bool = True) -> list[Path]:
    """Return the local files that `name`, a file, directory or glob under `directory`, selects. A URL gives none."""
    if is_url(name) or (is_url(directory) and not Path(name).expanduser().is_absolute()):
        return []
    return [file.path for file in discover_files(name, directory, other_suffixes) if isinstance(file.path, Path)]


def has_files(name: str | os.PathLike[str], directory: Path | str) -> bool:
    """Return whether the recipe entry `name` selects any local or remote file under `directory`."""
    return bool(discover_files(name, directory, other_suffixes=True))


def open_sources(
    location: Any,
    directory: Path | str,
    spec: FileSpec,
    expected: Collection[str],
    recipe_key: str = "",
    *,
    keep_empty_rows: bool = False,
) -> list[Source]:
    """Open `location`: an in-memory table, a `SourceProvider` or a name. `open_files` describes the parameters."""
    if isinstance(location, SourceProvider):
        return location.open_sources(spec, expected)
    if isinstance(location, str | os.PathLike):
        return open_files([location], directory, spec, expected, recipe_key, keep_empty_rows=keep_empty_rows)
    frame = FrameSource(location, spec, f"the {recipe_key} table" if recipe_key else "the table", expected)
    return [add_null_struct_fields(frame, expected)]


def open_files(
    names: Iterable[str | os.PathLike[str]],
    directory: Path | str,
    spec: FileSpec,
    expected: Collection[str],
    recipe_key: str = "",
    *,
    keep_empty_rows: bool = False,
) -> list[Source]:
    """Return one source per file, each with the union of all files' columns and partition keys.

    Each of `names` is a file, a directory, a glob or a URL, relative to `directory`. The `expected` column names
    identify the header. `recipe_key` is for error messages. `keep_empty_rows` is for rows to score.
    """
    files = [file for name in names for file in _require_files(name, directory, recipe_key)]
    parts = []
    for file in files:
        try:
            part = open_file(file.path, spec, expected)
        except EmptyFileError:  # Spark and Hive write one for each task that has no rows
            continue
        outer_values = {
            key: value for key, value in file.outer_partition_values.items() if normalize_name(key) in expected
        }
        part.partition_values = {**outer_values, **file.partition_values}
        part.keep_empty_rows = keep_empty_rows
        parts.append(part)
    if not parts:
        raise UserError(f"{files[0].path} is empty.")
    if any(part.is_sparse for part in parts):
        return parts
    aligned = align_parts(parts, check_related=not all(file.is_in_table_log for file in files))
    return [add_null_struct_fields(aligned[0], expected)] if len(aligned) == 1 else aligned


def open_excerpt(source: Source, excerpt: Path, expected: Collection[str]) -> Source:
    """Open `excerpt`, some uncompressed lines of a `source` that `is_line_based`, with the columns of `source`."""
    part = open_file(excerpt, source.spec, expected)
    part.partition_values = source.partition_values
    return part if part.columns == source.columns else AlignedSource.with_schema_of(source, part)


def _require_files(name: str | os.PathLike[str], directory: Path | str, recipe_key: str) -> list[DataFile]:
    if files := discover_files(name, directory, other_suffixes=bool(recipe_key)):
        return files
    path = join_location(name, directory)
    if path.is_dir():
        raise UserError(f"{path} holds no files.")
    message = f"There is no file {path}."
    if isinstance(path, Path):
        if path.exists():
            raise UserError(f"{path} is not a file. Save it as one.")
        if path.parent.is_dir() and (siblings := [file.name for file in path.parent.iterdir()]):
            message += f" {format_suggestion(path.name, siblings)}"
    if recipe_key:
        message += f" Give its directory as --data, or set {recipe_key}."
    raise UserError(message)
