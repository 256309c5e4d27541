"""Reads and writes manifests: JSON files with a format version and a checksum."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from zoo_featurestore.errors import UserError
from zoo_featurestore.storage.array_file import CorruptFileError
from zoo_featurestore.storage.cache import compute_content_key

FORMAT = 2


def write_manifest(path: Path, content: dict[str, Any]) -> None:
    """Write `content` to `path` in the current format."""
    content = json.loads(json.dumps(content))  # the checksum must be that of the content as it will be read
    manifest = {"format": FORMAT, "checksum": compute_content_key(content), **content}
    path.write_text(json.dumps(manifest, indent=1), "utf-8")


def read_manifest(path: Path, migrate: Callable[[dict[str, Any]], dict[str, Any]] | None = None) -> dict[str, Any]:
    """Return the verified content of the manifest at `path`, passed through `migrate` if it is in format 1."""
    try:
        content = json.loads(path.read_text("utf-8"))
        format_version = content.pop("format")
        if format_version > FORMAT:
            raise UserError(f"{path} was written by a newer clickzoo (format {format_version}). Upgrade clickzoo.")
        if content.pop("checksum") == compute_content_key(content):
            return migrate(content) if migrate and format_version == 1 else content
    except UserError:
        raise
    except OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError:
        pass
    raise CorruptFileError(f"{path} is missing or damaged. Create it again, or restore it from a copy.")
