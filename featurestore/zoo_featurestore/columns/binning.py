"""Quantile binning. Equal values always fall in the same bin."""

import math
from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from zoo_featurestore.runtime.jit import kernel
from zoo_featurestore.storage.array_checks import check_array, require_stored

SAMPLE_ROWS = 1 << 16
CELLS_PER_CUT = 32
ONE = np.uint64(1)

_GOLDEN_RATIO_FRACTION = 0.6180339887

# (padded cuts, bin lookup, origin, min distance, max distance, shift, step count): see `build_search_table`.
BinSearchTable = tuple[np.ndarray, np.ndarray, float, float, float, int, int]


def sample_values(chunks: Iterable[np.ndarray], row_count: int, max_count: int = SAMPLE_ROWS) -> np.ndarray:
    """Return about `max_count` of the `row_count` values in `chunks`, or all if there are no more.

    The sample is evenly spread and jittered, so that periodic data cannot alias with a fixed stride.
    """
    if row_count <= max_count:
        return np.concatenate(list(chunks))
    samples = []
    for chunk in chunks:
        sample_count = math.ceil(len(chunk) * max_count / row_count)
        samples.append(chunk.take(_compute_sample_indices(len(chunk), sample_count)))
    return np.concatenate(samples)


@lru_cache(maxsize=8)  # all columns have the same partition sizes
def _compute_sample_indices(row_count: int, sample_count: int) -> np.ndarray:
    strata = np.arange(sample_count)
    jitter = strata * _GOLDEN_RATIO_FRACTION % 1
    return ((strata + jitter) * (row_count / max(sample_count, 1))).astype(np.intp)


def compute_cuts(values: np.ndarray, bin_count: int) -> np.ndarray:
    """Return at most `bin_count - 1` cuts, each midway between two adjacent distinct `values`."""
    sorted_values = np.sort(values).astype(np.float64)
    cuts = np.empty(bin_count - 1)
    cut_count = _fill_cuts(sorted_values[: sorted_values.searchsorted(np.nan)], cuts)
    return cuts[:cut_count].copy()


@kernel(allocates=False)
def _fill_cuts(sorted_values: np.ndarray, cuts: np.ndarray) -> int:
    """Write the cuts of `sorted_values` to `cuts`, and return their count.

    A frequent value, which fills a bin alone, gets a separate bin. The other values divide the other bins evenly.
    """
    row_count = len(sorted_values)
    bin_count = len(cuts) + 1
    distinct_count = 0
    remaining_rows = row_count  # of infrequent values
    remaining_bins = bin_count
    run_length = 0
    for row in range(row_count):
        run_length += 1
        if row + 1 == row_count or sorted_values[row + 1] != sorted_values[row]:
            distinct_count += 1
            if run_length * bin_count >= row_count:
                remaining_rows -= run_length
                remaining_bins -= 1
            run_length = 0
    cut_count = 0
    bin_rows = 0
    start = 0
    while start < row_count and cut_count < bin_count - 1:
        end = start + 1
        while end < row_count and sorted_values[end] == sorted_values[start]:
            end += 1
        if end == row_count:
            break
        is_frequent = (end - start) * bin_count >= row_count
        if not is_frequent:
            bin_rows += end - start
        lookahead = end + (row_count + bin_count - 1) // bin_count - 1
        is_next_frequent = lookahead < row_count and sorted_values[lookahead] == sorted_values[end]
        is_bin_full = bin_rows * max(remaining_bins, 1) >= remaining_rows
        if distinct_count <= bin_count or is_frequent or is_next_frequent or is_bin_full:
            midpoint = 0.5 * sorted_values[start] + 0.5 * sorted_values[end]
            cuts[cut_count] = midpoint if midpoint < sorted_values[end] else sorted_values[start]
            cut_count += 1
            if bin_rows > 0:
                remaining_rows -= bin_rows
                remaining_bins -= 1
            bin_rows = 0
        start = end
    return cut_count


def check_cuts(cuts: np.ndarray) -> np.ndarray:
    """Return stored `cuts`, or raise `CorruptFileError` unless they are a sorted float64 vector without NaN."""
    check_array("cuts", cuts, dtype=np.float64, shape=(None,), minimum=-np.inf)
    require_stored((cuts[1:] >= cuts[:-1]).all(), "cuts", "must be in ascending order")
    return cuts


def build_search_table(cuts: np.ndarray) -> BinSearchTable:
    """Return `cuts` with a lookup table that reduces the binary search of `assign_bins` to one or two steps.

    The bits of a float, read as an integer, approximate its logarithm. The top bits of a value's distance above the
    lowest cut therefore index a cell, on a scale that fits both bell-shaped and long-tailed distributions. Correctness
    needs only that the cell index is monotonic in the value: many cuts in one cell only cost more steps.
    """
    check_cuts(cuts)
    finite_cuts = cuts[np.isfinite(cuts)]
    origin = float(finite_cuts[0]) if len(finite_cuts) else 0.0
    with np.errstate(over="ignore"):
        distances = cuts - origin
    positive = distances[distances > 0]
    distance_range = np.array([positive[0] / 2, positive[-1]] if len(positive) else [0.0, 0.0])
    min_distance, max_distance = distance_range.tolist()
    min_bits, max_bits = distance_range.view(np.int64).tolist()
    shift = ((max_bits - min_bits) // (CELLS_PER_CUT * len(cuts) + 1)).bit_length()
    cells = (np.where(distances > min_distance, distances, min_distance).view(np.int64) - min_bits) >> shift
    cut_counts = np.bincount(cells, minlength=1)
    step_count = int(cut_counts.max()).bit_length()
    padded_cuts = np.concatenate([cuts, np.full(1 << step_count, np.inf)])
    bin_lookup = (cut_counts.cumsum() - cut_counts).astype(np.uint32)
    return padded_cuts, bin_lookup, origin, min_distance, max_distance, shift, step_count


@kernel(allocates=False)
def assign_bins(values: np.ndarray, table: BinSearchTable, out: np.ndarray) -> None:
    """Write to `out` the bin of each of `values`: 0 for NaN, else the number of lower cuts plus one. Branch-free."""
    cuts, bin_lookup, origin, min_distance, max_distance, shift, step_count = table
    min_bits = np.float64(min_distance).view(np.int64)
    for row in range(len(values)):
        value = values[row]
        distance = value - origin if value - origin > min_distance else min_distance  # also the minimum for NaN
        cell = (np.float64(distance if distance < max_distance else max_distance).view(np.int64) - min_bits) >> shift
        lower_count = np.uint64(bin_lookup[np.uint64(cell)])
        step = np.uint64(step_count)
        while step > 1:
            step -= ONE
            lower_count += np.uint64(cuts[lower_count + (ONE << step) - ONE] < value) << step
        out[row] = (lower_count + np.uint64(cuts[lower_count] < value) + ONE) * np.uint64(value == value)


def compute_bins(values: np.ndarray, table: BinSearchTable) -> np.ndarray:
    """Return the int32 bin of each of `values` under the cuts of `table`."""
    out = np.empty(len(values), np.int32)
    assign_bins(values.astype(np.float64, copy=False), table, out)
    return out
