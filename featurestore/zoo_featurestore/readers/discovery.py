"""Resolves a file name, a directory or a glob to data files and their Hive partition values."""

import glob
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from zoo_featurestore.errors import UserError
from zoo_featurestore.readers.delta import LOG_DIRECTORY, list_delta_files
from zoo_featurestore.readers.remote import FilePath, RemotePath, is_url, parse_url

_SUFFIXES = (
    *(".csv", ".csv.gz", ".gz", ".csv.zst", ".zst", ".parquet", ".tsv", ".tsv.gz", ".txt", ".txt.gz", ""),
    *(".jsonl", ".jsonl.gz", ".xlsx"),
)
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_PARTITION = re.compile(r"([^=]+)=(.*)")
_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class DataFile:
    """A file to read, with the values of its `key=value` directories."""

    path: FilePath
    partition_values: Mapping[str, str | None] = field(default_factory=dict)  # below the given directory
    outer_partition_values: Mapping[str, str | None] = field(default_factory=dict)  # at or above it
    is_in_table_log: bool = False


def get_natural_sort_key(name: object) -> list[Any]:
    """Return a sort key under which `part2` comes before `part10`."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d+)", str(name)))]


def join_location(name: str | os.PathLike[str], directory: Path | str) -> FilePath:
    """Return the path of `name`, which is a URL, an absolute path, or relative to `directory`."""
    if is_url(name):
        return parse_url(str(name))
    path = Path(name).expanduser()
    if is_url(directory) and not path.is_absolute():
        return parse_url(f"{str(directory).rstrip('/')}/{path.as_posix()}")
    return Path(directory) / path


def discover_files(name: str | os.PathLike[str], directory: Path | str, other_suffixes: bool) -> list[DataFile]:
    """Return the files that `name` selects, in natural order. `other_suffixes` tries `train.gz` for `train.csv`."""
    path = join_location(name, directory)
    stem = path.name.removesuffix(".csv")
    suffixes = _SUFFIXES if other_suffixes and "*" not in os.fspath(name) else ()
    for candidate in (path, *(path.parent / (stem + suffix) for suffix in suffixes)):
        if candidate.is_file():
            return [DataFile(candidate, {}, _parse_outer_partitions(candidate.parent))]
        if candidate.is_dir():
            return _list_directory(candidate)
    return _expand_glob(path, len(Path(name).parts))


def _list_directory(directory: FilePath) -> list[DataFile]:
    if (directory / LOG_DIRECTORY).is_dir():
        live_files = sorted(list_delta_files(directory).items(), key=lambda item: get_natural_sort_key(item[0]))
        return [DataFile(path, values, is_in_table_log=True) for path, values in live_files]
    if isinstance(directory, RemotePath):
        return _select_parts(directory, directory.list_files())
    paths = directory.rglob("*", recurse_symlinks=True)
    return _select_parts(directory, [path for path in paths if path.is_file()])


def _expand_glob(path: FilePath, name_length: int) -> list[DataFile]:
    """Expand the wildcards in the last `name_length` components of `path`. A matched directory gives all its files."""
    components = path.parts[-name_length:]
    first_wildcard = next((index for index, component in enumerate(components) if _WILDCARD.search(component)), None)
    if first_wildcard is None:
        return []
    components = components[first_wildcard:]
    root = path
    for _ in components:
        root = root.parent
    pattern = "/".join(components)
    files: set[FilePath] = set()
    if isinstance(root, RemotePath):
        for remote_match in root.glob(pattern):
            files.update([remote_match] if remote_match.is_file() else remote_match.list_files())
    else:
        for relative_name in glob.glob(pattern, root_dir=root, recursive=True):  # noqa: PTH207
            match = root / relative_name
            files.update(file for file in (match, *match.rglob("*", recurse_symlinks=True)) if file.is_file())
    selected = _select_parts(root, files, tuple(component[0] for component in components if component[0] in "._"))
    # A glob can match the data files of a table below `root` and none of its metadata.
    for directory in {parent for file in selected for parent in _list_table_candidates(file.path, root)}:
        _refuse_table_directory(directory)
    return selected


def _select_parts(root: FilePath, files: Iterable[FilePath], named_prefixes: tuple[str, ...] = ()) -> list[DataFile]:
    """Return the data files among `files`. Hidden names are skipped, unless a glob has their `named_prefixes`."""
    outer_values = _parse_outer_partitions(root)
    depth = len(root.parts)
    selected = []
    for file in sorted(files, key=get_natural_sort_key):
        components = file.parts[depth:]
        _refuse_table_metadata(root, components)
        if not any(_is_hidden(name) and not name.startswith(named_prefixes) for name in components):
            selected.append(DataFile(file, _parse_partitions(components[:-1]), outer_values))
    if any(_may_be_table_data(file.path) for file in selected):
        _refuse_enclosing_table(root)
    return selected


def _is_hidden(name: str) -> bool:
    """Match marker, checksum and lock files. A partition key may start with an underscore."""
    return name.startswith((".", "~$")) or (name.startswith("_") and "=" not in name)


def _parse_partitions(directory_names: Iterable[str]) -> dict[str, str | None]:
    matches = filter(None, map(_PARTITION.fullmatch, directory_names))
    return {unquote(match[1]): None if match[2] == _HIVE_NULL else unquote(match[2]) for match in matches}


def _parse_outer_partitions(directory: FilePath) -> dict[str, str | None]:
    """Return the values of the unbroken sequence of `key=value` names that ends at `directory`."""
    names = (directory.absolute() if isinstance(directory, Path) else directory).parts
    start = len(names)
    while start and _PARTITION.fullmatch(names[start - 1]):
        start -= 1
    return _parse_partitions(names[start:])


def _refuse_table_metadata(root: FilePath, components: tuple[str, ...]) -> None:
    """Refuse a file, given by its `components` below `root`, that is the metadata of a table format."""
    for index, name in enumerate(components[:-1]):
        is_iceberg = name == "metadata" and components[-1].endswith((".metadata.json", ".metadata.json.gz"))
        if is_iceberg or name in (LOG_DIRECTORY, ".hoodie"):
            raise _build_table_error("/".join([str(root), *components[:index]]), name)


def _may_be_table_data(file: FilePath) -> bool:
    return file.suffix == ".parquet"


def _list_table_candidates(file: FilePath, root: FilePath) -> list[FilePath]:
    """Return the directories between `root` and `file` that may be tables: not the partitions, by key or by date."""
    candidates = []
    directory = root
    for name in file.parts[len(root.parts) : -1] if _may_be_table_data(file) else ():
        directory /= name
        if not (_PARTITION.fullmatch(name) or name[0].isdigit()):
            candidates.append(directory)
    return candidates


def _refuse_enclosing_table(root: FilePath) -> None:
    """Refuse a `root` that is a table's directory or lies inside one."""
    directory = root.absolute() if isinstance(root, Path) else root
    _refuse_table_directory(directory)
    while directory.parent != directory:
        directory = directory.parent
        _refuse_table_directory(directory)


def _refuse_table_directory(directory: FilePath) -> None:
    """Refuse a `directory` that is a Delta or Hudi table, or the `data` directory of an Iceberg table."""
    marker = None
    with suppress(UserError, OSError):  # permissions may cover only the data files
        marker = next((name for name in (LOG_DIRECTORY, ".hoodie") if (directory / name).is_dir()), None)
        if directory.name == "data" and any((directory.parent / "metadata").glob("*.metadata.json*")):
            directory = directory.parent
            marker = "metadata"
    if marker:
        raise _build_table_error(str(directory), marker)


def _build_table_error(table: str, marker: str) -> UserError:
    reason = "Its files include deleted and rewritten rows"
    if marker == LOG_DIRECTORY:
        return UserError(f"{table} is a Delta table. {reason}. Give exactly that directory, so that its log is read.")
    table_format = "Hudi" if marker == ".hoodie" else "Iceberg"
    return UserError(f"{table} is an Apache {table_format} table, which is not read. {reason}. Export it to Parquet.")
