"""Normalization of the path and table arguments that several commands take."""

import os
from pathlib import Path
from typing import Any

from zoo.config.overrides import Overrides, parse_overrides
from zoo_featurestore.readers import locate

PathLike = str | os.PathLike[str]


def resolve_location(location: Any) -> Any:
    """Return `location` as an absolute path if it is local. A URL and an in-memory table are returned unchanged."""
    return locate.resolve_location(location) if isinstance(location, str | os.PathLike) else location


def merge_table_overrides(overrides: Overrides, train: Any, test: Any) -> dict[str, Any]:
    """Add `train` and `test` to `overrides`. Their paths are relative to the working directory, not to the recipe."""
    tables = {"data.train": train, "data.test": test}
    table_overrides = {key: resolve_location(table) for key, table in tables.items() if table is not None}
    return table_overrides | parse_overrides(overrides)


def find_files(location: Any) -> list[Path]:
    """Return the local files that `location` names, if it is a path, a directory or a glob."""
    if not isinstance(location, str | os.PathLike):
        return []
    return list(locate.find_local_files(location, Path(), False))
