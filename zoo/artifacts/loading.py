"""Opens a stored model's array files within the memory budget."""

from collections.abc import Mapping
from pathlib import Path
from typing import Self

import numpy as np

from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.runtime.memory import MB
from zoo_featurestore.storage.array_file import Pack

MIN_AVAILABLE_BYTES = 32 * MB  # for the batches in flight
DICTIONARY_INDEX_FACTOR = 3  # the size of an indexed dictionary, relative to its stored size


class MappedArrayFile(Pack):
    """Keeps an event log's blocks memory-mapped: a single row scores faster, and the file may be removed."""

    _bytes: np.ndarray

    @classmethod
    def from_pack(cls, pack: Pack) -> Self:
        """Map the file of the open `pack`."""
        file = super().from_pack(pack)
        file._bytes = np.memmap(pack.path, mode="r").view(np.ndarray)
        return file

    def map_chunk(self, name: str, index: int) -> np.ndarray:
        """Return a view of chunk `index` of the array `name`."""
        chunk = self.get_chunk_info(name, index)
        return np.ndarray(chunk.shape, chunk.stored_dtype, self._bytes.data, chunk.offset)


def open_array_files(paths: Mapping[str, Path], runtime: Runtime, task_name: str) -> tuple[dict[str, Pack], int]:
    """Open and verify the files at `paths`. Return them by name, and the bytes that remain of `runtime`'s budget.

    Raise a `UserError` that names `task_name` if their resident arrays exceed the budget.
    """
    files = {name: Pack.open(path) for name, path in paths.items()}
    state_files = [file for file in files.values() if file.path.suffix not in (".rows", ".split")]
    mapped_bytes = sum(_get_mapped_bytes(file) or 0 for file in state_files)
    resident_bytes = sum(_estimate_array_bytes(file, name) for file in state_files for name in file) - mapped_bytes
    runtime.memory.check_fits(resident_bytes + MIN_AVAILABLE_BYTES, task_name)
    available_bytes = runtime.memory.budget_bytes - resident_bytes
    if 2 * mapped_bytes > available_bytes:
        return files, available_bytes
    for name, file in files.items():
        if _get_mapped_bytes(file) is not None:
            files[name] = MappedArrayFile.from_pack(file)
    return files, available_bytes - mapped_bytes


def _get_mapped_bytes(file: Pack) -> int | None:
    """Return the size of the arrays that `file` declares as memory-mapped, or None if it declares none."""
    return file.meta.get("mapped")


def _estimate_array_bytes(file: Pack, name: str) -> int:
    size = file.get_nbytes(name)
    return size * DICTIONARY_INDEX_FACTOR if "dictionary/" in name else size
