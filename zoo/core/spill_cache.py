"""The cache of a fit's partitions: in memory up to a capacity, and beyond it in a temporary file."""

import os
import pickle
import tempfile
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from zoo_featurestore.storage.array_file import aligned


def serialize_out_of_band(value: object) -> tuple[bytes, list[memoryview]]:
    """Return the pickled structure of `value` (its tuples and dataclasses), and views of its arrays' bytes."""
    buffers: list[pickle.PickleBuffer] = []
    structure = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    return structure, [buffer.raw() for buffer in buffers]


def compute_size_bytes(value: object) -> int:
    """Return the size of `value`, including the arrays that it contains."""
    structure, buffers = serialize_out_of_band(value)
    return len(structure) + sum(buffer.nbytes for buffer in buffers)


@dataclass(frozen=True)
class _SpilledEntry:
    structure: bytes  # stays in memory; only the arrays' bytes reach the disk
    offset: int
    buffer_sizes: list[int]


class SpillCache:
    """Holds `capacity_bytes` of arrays in memory, and spills later entries to a file in `temporary_directory`."""

    def __init__(self, capacity_bytes: int, temporary_directory: Path | None = None) -> None:
        self._available_bytes = capacity_bytes
        self._temporary_directory = temporary_directory
        self._entries: dict[Hashable, Any] = {}
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def is_resident(self, key: Hashable) -> bool:
        """Return whether the entry `key` is in memory."""
        return key in self._entries and not isinstance(self._entries[key], _SpilledEntry)

    def get_or_create[T](self, key: Hashable, create: Callable[[], T]) -> T:
        """Return the entry `key`. If it is absent, store and return the result of `create`."""
        entry = self._entries.get(key)
        if entry is None:
            value = create()
            self._store_entry(key, value)
            return value
        return self._read_entry(entry) if isinstance(entry, _SpilledEntry) else entry

    def _store_entry(self, key: Hashable, value: object) -> None:
        structure, buffers = serialize_out_of_band(value)
        buffer_sizes = [buffer.nbytes for buffer in buffers]
        with self._lock:
            if sum(buffer_sizes) <= self._available_bytes:
                self._available_bytes -= sum(buffer_sizes)
                self._entries[key] = value
                return
            self._file = self._file or tempfile.TemporaryFile(dir=self._temporary_directory)  # noqa: SIM115
            offset = self._file.seek(0, os.SEEK_END)
            self._file.writelines(buffers)
            self._entries[key] = _SpilledEntry(structure, offset, buffer_sizes)

    def _read_entry(self, entry: _SpilledEntry) -> Any:
        assert self._file
        buffers = [aligned(size, np.uint8) for size in entry.buffer_sizes]
        with self._lock:
            self._file.seek(entry.offset)
            for buffer in buffers:
                self._file.readinto(buffer.data)  # type: ignore[attr-defined]
        return pickle.loads(entry.structure, buffers=buffers)

    def close(self) -> None:
        """Drop every entry and delete the temporary file."""
        self._entries.clear()
        if self._file:
            self._file.close()
