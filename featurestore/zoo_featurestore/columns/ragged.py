"""Ragged arrays: a variable number of category codes per row."""

from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Ragged:
    """Compressed sparse rows: row i holds `levels[starts[i]:starts[i + 1]]`, each with its value."""

    starts: np.ndarray  # int64 (rows + 1,)
    levels: np.ndarray  # int32 (entries,)
    values: np.ndarray  # float32 (entries,); ones unless the file gave values

    @classmethod
    def from_lengths(cls, lengths: np.ndarray, levels: np.ndarray, values: np.ndarray | None = None) -> Self:
        """Return the array whose row i has the next `lengths[i]` of `levels` and of `values` (by default 1)."""
        starts = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=starts[1:])
        return cls(starts, levels, np.ones(len(levels), np.float32) if values is None else values)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        lengths = np.diff(self.starts)[rows]
        entries = np.repeat(self.starts[:-1][rows] - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())
        return self.from_lengths(lengths, self.levels[entries], self.values[entries])
