"""A content-addressed cache: each entry is keyed by a hash of its inputs."""

import json
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from zoo_featurestore.storage.array_file import CorruptFileError, Pack, PackWriter


def compute_content_key(*inputs: Any) -> str:
    """Return the cache key of the result of `inputs`, which are JSON values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(inputs, sort_keys=True).encode())


@cache
def compute_code_version(module: str) -> str:
    """Return a digest of the source code of the top-level package of `module`."""
    package = sys.modules[module.partition(".")[0]]
    files = [file for directory in getattr(package, "__path__", ()) for file in sorted(Path(directory).rglob("*.py"))]
    if not files:
        module_file = Path(getattr(package, "__file__", None) or "")
        if not module_file.is_file():
            return f"interactive {id(package)}"
        files = [module_file]
    return xxhash.xxh3_64_hexdigest(b"".join(file.read_bytes() for file in files))


class Cache:
    """A `directory` of packs. Each is verified when this process first opens it, and rebuilt if it is corrupt."""

    def __init__(self, directory: Path, temporary_directory: Path, log_message: Callable[[str], None]) -> None:
        self.directory = directory
        self.temporary_directory = temporary_directory
        self._log_message = log_message
        self._open_packs: dict[str, tuple[Pack, ...]] = {}
        self._locks: dict[str, threading.Lock] = {}

    def get_or_build(self, key: str, build: Callable[..., None], *suffixes: str) -> tuple[Pack, ...]:
        """Return the pack `key.suffix` for each of `suffixes`. If any is absent, `build` gets their writers."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._open_packs:
                paths = [self.directory / f"{key}.{suffix}" for suffix in suffixes]
                with FileLock(
                    self.directory / f"{key}.lock", poll_interval=0.02
                ):  # another process may be building them
                    self._open_packs[key] = self._load_packs(paths) or self._build_packs(build, paths)
            return self._open_packs[key]

    def has_rows(self, key: str) -> bool:
        """Return whether the rows of the table or feature with `key` are cached."""
        return (self.directory / f"{key}.rows").exists()

    def _load_packs(self, paths: list[Path]) -> tuple[Pack, ...]:
        try:
            return tuple(Pack.open(path) for path in paths) if all(path.exists() for path in paths) else ()
        except CorruptFileError as error:
            self._log_message(f"{error} Rebuilding it.")
            return ()

    def _build_packs(self, build: Callable[..., None], paths: list[Path]) -> tuple[Pack, ...]:
        with ExitStack() as stack:
            writers = [stack.enter_context(PackWriter(self.temporary_directory)) for _ in paths]
            build(*writers)
            return tuple(writer.publish(path) for writer, path in zip(writers, paths, strict=True))
