"""Locates the code of clickzoo and of its installed plugins, in regular and editable installations."""

import re
import sys
from collections.abc import Iterator
from importlib.metadata import Distribution, distribution, entry_points
from importlib.util import find_spec
from pathlib import Path

CORE_DISTRIBUTION = "clickzoo"
ENTRY_POINT_GROUP = "zoo"
_ABSOLUTE_IMPORT = re.compile(rb"^[ \t]*(?:lazy )?(?:from (\w+)[\w.]* import|import (\w+))", re.MULTILINE)
_INSTALL_DIRECTORIES = {"site-packages", "dist-packages"}


def list_plugin_distributions() -> list[str]:
    """Return the sorted names of the distributions with a `zoo` entry point, including clickzoo itself."""
    return sorted({entry_point.dist.name for entry_point in entry_points(group=ENTRY_POINT_GROUP) if entry_point.dist})


def find_package_files(distribution_name: str) -> dict[str, Path]:
    """Return the files of the top-level packages that the distribution's `zoo` entry points need, by relative path.

    An editable installation records no file list, so this follows the import statements from the entry points.
    The result does not depend on which modules the calling process has imported.
    """
    metadata = distribution(distribution_name)
    entry_packages = {point.module.partition(".")[0] for point in metadata.entry_points.select(group=ENTRY_POINT_GROUP)}
    recorded_packages = _get_top_level_names(find_recorded_files(metadata))
    source_roots = [path.parent for package in entry_packages for path in _locate_package(package)]
    visited = set(sys.stdlib_module_names)
    if distribution_name != CORE_DISTRIBUTION:
        visited |= _get_top_level_names(find_package_files(CORE_DISTRIBUTION))

    def is_in_distribution(package: str) -> bool:
        if entry_packages <= recorded_packages:
            return package in recorded_packages
        paths = [path for path in _locate_package(package) if _INSTALL_DIRECTORIES.isdisjoint(path.parts)]
        return any(path.is_relative_to(root) for path in paths for root in source_roots)

    files: dict[str, Path] = {}
    pending = list(entry_packages)
    visited |= entry_packages
    while pending:
        for relative_path, path in _iter_package_files(pending.pop()):
            files[relative_path] = path
            imported_packages = _read_imported_packages(path) - visited
            visited |= imported_packages
            pending.extend(filter(is_in_distribution, imported_packages))
    return dict(sorted(files.items()))


def find_recorded_files(metadata: Distribution) -> dict[str, Path]:
    """Return the files that the installer recorded for `metadata`, without scripts, bytecode and metadata."""
    return {
        file.as_posix(): Path(file.locate())
        for file in metadata.files or ()
        if file.parts[0] != ".." and file.suffix != ".pyc" and not file.parts[0].endswith((".dist-info", ".egg-info"))
    }


def _get_top_level_names(files: dict[str, Path]) -> set[str]:
    return {re.split(r"[/.]", relative_path)[0] for relative_path in files}


def _locate_package(name: str) -> list[Path]:
    """Return the directories of the top-level package `name`, or the file of a module, without importing it."""
    try:
        spec = find_spec(name)
    except ValueError:  # an imported module without a specification
        return []
    if spec is None:
        return []
    if spec.submodule_search_locations is not None:
        return [Path(directory).absolute() for directory in spec.submodule_search_locations]
    return [Path(spec.origin).absolute()] if spec.origin and spec.has_location else []


def _iter_package_files(name: str) -> Iterator[tuple[str, Path]]:
    for location in _locate_package(name):
        for path in location.rglob("*") if location.is_dir() else [location]:
            relative_path = path.relative_to(location.parent)
            is_excluded = any(part == "__pycache__" or part.startswith(".") for part in relative_path.parts)
            if path.is_file() and not is_excluded:
                yield relative_path.as_posix(), path


def _read_imported_packages(path: Path) -> set[str]:
    if path.suffix != ".py":
        return set()
    return {(match[1] or match[2]).decode() for match in _ABSOLUTE_IMPORT.finditer(path.read_bytes())}
