"""Reads a stream of arrays in slices of any length."""

from collections.abc import Iterable

import numpy as np


class ChunkCursor:
    """A read position in the concatenation of `chunks`."""

    def __init__(self, chunks: Iterable[np.ndarray]) -> None:
        self._chunks = iter(chunks)
        self._buffer = np.empty(0)

    def read_rows(self, row_count: int) -> np.ndarray:
        """Return the next `row_count` values."""
        while len(self._buffer) < row_count:
            chunk = next(self._chunks)
            self._buffer = np.concatenate([self._buffer, chunk]) if len(self._buffer) else chunk
        values = self._buffer[:row_count]
        self._buffer = self._buffer[row_count:]
        return values
