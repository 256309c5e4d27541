"""Hashes rows, and counts repeated hashes on a bounded sample."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from zoo_featurestore.columns.column import Column, Values
from zoo_featurestore.columns.ragged import Ragged

MAX_SAMPLE_ROWS = 1 << 20
MAX_FILE_COPIES = 10
MIN_DISTINCT_ROWS = 30  # fewer multiplicities can share a divisor by chance
NEAR_COPY_SAMPLE_ROWS = 1 << 14
MIN_EXPECTED_CONFLICTS = 15  # label conflicts that independent rows would show, for their absence to be evidence
MAX_CONFLICT_RATIO = 0.05  # observed to expected
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def combine_hashes(*arrays: np.ndarray) -> np.ndarray:
    """Return a uint64 hash of each position of the integer `arrays`, through the SplitMix64 finalizer."""
    hashes = np.zeros(len(arrays[0]), np.uint64)
    for array in arrays:
        hashes += array.astype(np.uint64) + _MULTIPLIER
        hashes ^= hashes >> np.uint64(30)
        hashes *= np.uint64(0xBF58476D1CE4E5B9)
        hashes ^= hashes >> np.uint64(27)
        hashes *= np.uint64(0x94D049BB133111EB)
        hashes ^= hashes >> np.uint64(31)
    return hashes


def compute_value_keys(values: Values) -> np.ndarray:
    """Return one uint64 per row of `values`, equal for equal rows."""
    if isinstance(values, Ragged):
        sums = np.zeros(len(values.levels) + 1, np.uint64)
        np.cumsum(combine_hashes(values.levels, compute_value_keys(values.values)), out=sums[1:])
        return np.diff(sums[values.starts])
    if values.dtype.kind != "f":
        return values.astype(np.uint64)
    bits = values.astype(np.float64).view(np.uint64)
    return bits ^ (bits >> np.uint64(32))  # round numbers differ in their high bits only


def hash_rows(columns: Sequence[Column], partition: int) -> np.ndarray:
    """Return a uint64 hash of the values of `columns` for each row of `partition`."""
    hashes = compute_value_keys(columns[0][partition])
    for column in columns[1:]:
        hashes *= _MULTIPLIER
        hashes += compute_value_keys(column[partition])
    return combine_hashes(hashes)


@dataclass(frozen=True)
class KeyCounts:
    """The rows and the positive rows of each distinct key in a sample."""

    rows: np.ndarray
    positives: np.ndarray

    @property
    def negatives(self) -> np.ndarray:
        """The negative rows of each key."""
        return self.rows - self.positives

    def count_file_copies(self) -> int:
        """Return how many times the whole table is repeated: the common divisor of all multiplicities, or 1."""
        multiplicities = np.concatenate([self.positives, self.negatives])
        divisor = int(np.gcd.reduce(multiplicities))
        if np.count_nonzero(multiplicities) < MIN_DISTINCT_ROWS or divisor > MAX_FILE_COPIES:
            return 1
        return divisor


def count_keys(chunks: Iterable[tuple[np.ndarray, np.ndarray]], row_count: int) -> KeyCounts:
    """Count `chunks` of uniform uint64 keys and labels, which have `row_count` rows in all.

    Above MAX_SAMPLE_ROWS rows only a range of keys is counted, so each sampled key keeps all its rows.
    """
    max_key = np.uint64(min(2**64 - 1, 2**64 * MAX_SAMPLE_ROWS // row_count))
    partial_counts = []
    for keys, label in chunks:
        sampled = keys <= max_key
        distinct, inverse, counts = np.unique(keys[sampled], return_inverse=True, return_counts=True)
        partial_counts.append((distinct, counts, np.bincount(inverse, label[sampled], len(distinct))))
    keys, rows, positives = (np.concatenate(arrays) for arrays in zip(*partial_counts, strict=True))
    inverse = np.unique(keys, return_inverse=True)[1]
    return KeyCounts(np.bincount(inverse, rows).astype(np.int64), np.bincount(inverse, positives).astype(np.int64))


def find_load_metadata_column(columns: Sequence[Column], labels: Column) -> Column | None:
    """Return the one of `columns` in which copies of a row differ, such as a source or a load time, or None.

    Ignoring it merges rows into small groups whose `labels` almost never conflict. A row's hash is a sum over its
    columns, so leaving one out costs a subtraction. All rows' hashes are held in memory.
    """
    if len(columns) < 2:
        return None
    label = np.concatenate(list(map(labels.read_array, range(len(labels)))))
    conflict_rate = 2 * float(label.mean()) * (1 - float(label.mean()))
    max_hash = np.uint64(min(2**64 - 1, 2**64 * NEAR_COPY_SAMPLE_ROWS // len(label)))
    multipliers = combine_hashes(np.arange(len(columns))) | np.uint64(1)

    def hash_column(index: int) -> np.ndarray:
        keys = np.concatenate([compute_value_keys(values) for values in columns[index]])
        keys *= multipliers[index]
        return keys

    row_hashes = np.zeros(len(label), np.uint64)
    for index in range(len(columns)):
        row_hashes += hash_column(index)
    best_column = None
    best_expected_conflicts = float(MIN_EXPECTED_CONFLICTS)
    for index, column in enumerate(columns):
        partial_hashes = hash_column(index)
        np.subtract(row_hashes, partial_hashes, out=partial_hashes)
        sample = np.flatnonzero(partial_hashes <= max_hash)
        merged_count = _count_repeats(partial_hashes[sample]) - _count_repeats(row_hashes[sample])
        expected_conflicts = conflict_rate * merged_count
        if expected_conflicts <= best_expected_conflicts:
            continue
        groups = count_keys([(partial_hashes[sample], label[sample])], 1)
        conflicts = int(np.minimum(groups.positives, groups.negatives).sum())
        has_small_groups = groups.rows[groups.rows > 1].mean() <= MAX_FILE_COPIES
        if has_small_groups and conflicts <= MAX_CONFLICT_RATIO * expected_conflicts:
            best_column = column
            best_expected_conflicts = expected_conflicts
    return best_column


def _count_repeats(keys: np.ndarray) -> int:
    """Return the number of `keys` that equal an earlier one."""
    return int(np.count_nonzero(np.diff(np.sort(keys)) == 0))
