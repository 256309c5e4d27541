"""External stable sorting. Only the permutation is in memory, at `SORT_BYTES_PER_ROW`; the rows spill to disk."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from zoo_featurestore.storage.array_file import PackWriter

SORT_BYTES_PER_ROW = 20
_BLOCK_ROWS = 1 << 20
Arrays = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class SortKey:
    """An integer sort key. Each call of `iter_chunks` returns its values from the first row on."""

    cardinality: int  # values are in [0, cardinality), and cardinality < 2 ** 31
    iter_chunks: Callable[[], Iterable[np.ndarray]]


def build_rank_key(chunks: Callable[[], Iterable[np.ndarray]]) -> SortKey:
    """Return the key of the dense ranks of the numbers or times in `chunks()`, with NaN last."""
    distinct = np.unique(np.concatenate([np.unique(chunk) for chunk in chunks()]))

    def compute_ranks(chunk: np.ndarray) -> np.ndarray:
        run_starts = np.flatnonzero(np.r_[True, chunk[1:] != chunk[:-1]][: len(chunk)])  # times come in long runs
        return np.repeat(distinct.searchsorted(chunk[run_starts]), np.diff(run_starts, append=len(chunk)))

    return SortKey(len(distinct), lambda: map(compute_ranks, chunks()))


def compute_destinations(keys: Sequence[SortKey], row_count: int) -> np.ndarray:
    """Return the int32 index of each of `row_count` rows after a stable sort by `keys`.

    Each pass packs as many keys as fit into a 64-bit word above the row's current index, and sorts the words. The
    least significant keys go first, and each pass preserves the order of the previous one among ties.
    """
    index_bits = row_count.bit_length()
    pending_keys = list(keys)
    destinations = np.arange(row_count, dtype=np.int32)
    while pending_keys:
        words = destinations.astype(np.uint64)
        used_bits = index_bits
        while pending_keys and used_bits + (pending_keys[-1].cardinality - 1).bit_length() <= 64:
            key = pending_keys.pop()
            start = 0
            for chunk in key.iter_chunks():
                words[start : start + len(chunk)] |= chunk.astype(np.uint64) << np.uint64(used_bits)
                start += len(chunk)
            used_bits += (key.cardinality - 1).bit_length()
        words.sort()
        new_indices = np.empty(row_count, np.int32)
        for start in range(0, row_count, _BLOCK_ROWS):
            old_indices = (words[start : start + _BLOCK_ROWS] & np.uint64((1 << index_bits) - 1)).view(np.int64)
            new_indices[old_indices] = np.arange(start, start + len(old_indices), dtype=np.int32)
        del words
        for start in range(0, row_count, _BLOCK_ROWS):
            destinations[start : start + _BLOCK_ROWS] = new_indices.take(destinations[start : start + _BLOCK_ROWS])
    return destinations


def _view_as_records(array: np.ndarray) -> np.ndarray:
    """Return a matrix as a vector of rows, so that NumPy moves each row with one copy."""
    return array if array.ndim == 1 or not array.size else array.view(f"V{array.strides[0]}")[:, 0]


def _scatter_rows(arrays: Arrays, indices: np.ndarray, targets: Arrays, row_count: int) -> Arrays:
    """Copy the rows of `arrays` to `indices` of `targets`, which are allocated with `row_count` rows if empty."""
    targets = targets or tuple(np.empty((row_count, *array.shape[1:]), array.dtype) for array in arrays)
    for target, array in zip(targets, arrays, strict=True):
        _view_as_records(target)[indices] = _view_as_records(array)
    return targets


class ReorderedRows:
    """The rows of `chunks`, each moved to its index in `destination`, as a sequence of buckets of `bucket_rows`.

    A single bucket stays in memory. Several are written to `spill`.
    """

    def __init__(self, chunks: Iterable[Arrays], destination: np.ndarray, bucket_rows: int, spill: PackWriter) -> None:
        self.row_count = len(destination)
        self.bucket_rows = bucket_rows
        self._bucket_offsets: list[np.ndarray] = []  # for each spilled chunk
        self._resident: Arrays = ()
        start = 0
        for arrays in chunks:
            indices = destination[start : start + len(arrays[0])]
            start += len(arrays[0])
            if len(self) == 1:
                self._resident = _scatter_rows(arrays, indices, self._resident, self.row_count)
                continue
            buckets = (indices // bucket_rows).astype(np.uint16)
            order = buckets.argsort(kind="stable")
            self._bucket_offsets.append(buckets[order].searchsorted(np.arange(len(self) + 1)))
            for array_index, array in enumerate((indices, *arrays)):
                spill.add(str(array_index), array.take(order, axis=0))
        self._spill = spill.open_unpublished()

    def __len__(self) -> int:
        return -(-self.row_count // self.bucket_rows)

    def __getitem__(self, bucket: int) -> Arrays:
        targets = self._resident
        first_row = bucket * self.bucket_rows
        row_count = min(self.bucket_rows, self.row_count - first_row)
        for chunk_index, offsets in enumerate(self._bucket_offsets):
            start, stop = offsets[bucket : bucket + 2].tolist()
            if stop > start:
                rows = slice(start, stop)
                indices, *arrays = (self._spill.read_chunk(name, chunk_index, rows) for name in self._spill)
                targets = _scatter_rows(tuple(arrays), indices - first_row, targets, row_count)
        return targets
