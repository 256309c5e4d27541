"""A table of integer sums per key and period, and the kernel that totals it over a window.

Key k has the cells `starts[k]` up to `starts[k + 1]`, in period order. In memory `sums[c]` is the total of all cells
before c, so a range of cells costs one subtraction. It may wrap around 64 bits; the differences stay exact. On disk
each cell has its individual sums, which take one or two bytes.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from zoo_featurestore.errors import UserError
from zoo_featurestore.runtime.jit import kernel, prefetch
from zoo_featurestore.storage.array_checks import check_array, check_offsets, require_stored
from zoo_featurestore.storage.array_file import Pack, PackWriter

ALL_PERIODS, OTHER_PERIODS, EARLIER_PERIODS, LATEST_EARLIER_PERIOD = range(4)
WINDOW_MODES = {"all": ALL_PERIODS, "other_periods": OTHER_PERIODS}  # any other window is EARLIER_PERIODS
_CELLS_PER_CHUNK = 1 << 18
_MIN_KEYS_TO_PREFETCH = 1 << 13


class PeriodTable(NamedTuple):
    """A loaded table, in the order of the arguments of `compute_window_sums`."""

    starts: np.ndarray  # int32 (keys + 1,)
    periods: np.ndarray  # int16 (cells,)
    sums: np.ndarray  # int64 (cells + 1, sums), cumulative


@dataclass(frozen=True)
class TableSummary:
    """The totals and the in-memory size of a stored table."""

    period_totals: np.ndarray  # int64 (sums, periods + 1), starting at period -1
    nbytes: int


def store_table(
    batches: Iterable[pa.RecordBatch], key_count: int, period_count: int, state: PackWriter, prefix: str
) -> TableSummary:
    """Write `batches` of `key, period, sum, sum...` rows, in any order, to the arrays of `state` under `prefix`."""
    pending = []
    starts = np.zeros(key_count + 2, np.int32)
    for batch in batches:
        keys, periods, values = _read_batch(batch, key_count, period_count)
        np.add.at(starts[2:], keys, np.int32(1))
        pending.append((keys, periods, values))
    sum_count = len(values)
    np.cumsum(starts, out=starts)
    cell_periods = np.empty(starts[-1], np.int16)
    cell_sums = np.empty((starts[-1], sum_count), np.int64)
    period_totals = np.zeros((sum_count, period_count + 1), np.int64)
    while pending:
        _scatter_rows(*pending.pop(), starts, cell_periods, cell_sums, period_totals)
    _sort_cells(starts[:-1], cell_periods, cell_sums)
    write_cells(starts[:-1], cell_periods, cell_sums, state, prefix)
    return TableSummary(period_totals, starts.nbytes + cell_periods.nbytes + cell_sums.nbytes)


def write_cells(starts: np.ndarray, periods: np.ndarray, sums: np.ndarray, state: PackWriter, prefix: str) -> None:
    """Write a table to the arrays of `state` under `prefix`. `sums` are each cell's own, not cumulative."""
    state.update({"starts": starts, "periods": periods}, prefix)
    for start in range(0, len(sums) + 1, _CELLS_PER_CHUNK):
        state.add(f"{prefix}sums", sums[start : start + _CELLS_PER_CHUNK], narrow=True)


def _read_batch(batch: pa.RecordBatch, key_count: int, period_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the validated keys, periods and (sums, rows) values of `batch`."""
    if not all(pa.types.is_integer(column_type) for column_type in batch.schema.types):
        raise UserError("its SQL must select integers, whose sums do not depend on the order. Cast with ::BIGINT.")
    keys, periods, *sums = ((array.fill_null(0) if array.null_count else array).to_numpy() for array in batch.columns)
    if len(keys):
        are_keys_valid = keys.min() >= 0 and keys.max() < key_count
        if not (are_keys_valid and periods.min() >= -1 and periods.max() < period_count):
            raise UserError("its SQL must select key and period first, with their values unchanged.")
    return keys.astype(np.int32), periods.astype(np.int16), np.array(sums, np.int64)


def load_table(state: Pack, prefix: str, sum_count: int) -> PeriodTable:
    """Return the validated table with `sum_count` sums that `state` holds under `prefix`."""
    periods = check_array(f"{prefix}periods", state[f"{prefix}periods"], dtype=np.int16, shape=(None,))
    starts = check_array(f"{prefix}starts", state[f"{prefix}starts"], dtype=np.int32)
    check_offsets(f"{prefix}starts", starts, len(periods))
    sums_name = f"{prefix}sums"
    chunk_count = len(periods) // _CELLS_PER_CHUNK + 1
    require_stored(state.get_chunk_count(sums_name) == chunk_count, sums_name, f"must have {chunk_count} chunks")
    sums = np.zeros((len(periods) + 1, sum_count), np.int64)
    for index, cell_sums in enumerate(state.iter_chunks(sums_name)):
        start = index * _CELLS_PER_CHUNK
        cell_count = min(_CELLS_PER_CHUNK, len(periods) - start)
        check_array(sums_name, cell_sums, dtype=np.int64, shape=(cell_count, sum_count))
        _accumulate_sums(cell_sums, sums[start:])
    return PeriodTable(starts, periods, sums)


@kernel(allocates=False)
def _scatter_rows(
    row_keys: np.ndarray,
    row_periods: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    periods: np.ndarray,
    sums: np.ndarray,
    period_totals: np.ndarray,
) -> None:
    """Copy each row to `starts[key + 1]`, its key's next free cell, which ends as the start of the next key."""
    for row in range(len(row_keys)):
        cell = starts[row_keys[row] + 1]
        starts[row_keys[row] + 1] = cell + 1
        periods[cell] = row_periods[row]
        for sum_index in range(len(values)):
            sums[cell, sum_index] = values[sum_index, row]
            period_totals[sum_index, row_periods[row] + 1] += values[sum_index, row]


@kernel(allocates=False)
def _sort_cells(starts: np.ndarray, periods: np.ndarray, sums: np.ndarray) -> None:
    """Sort each key's cells by period, with Shell sort: most keys have a few cells, and some have thousands."""
    for key in range(len(starts) - 1):
        start = starts[key]
        end = starts[key + 1]
        gap = (end - start) >> 1
        while gap:
            for cell in range(start + gap, end):
                while cell >= start + gap and periods[cell - gap] > periods[cell]:
                    periods[cell - gap], periods[cell] = periods[cell], periods[cell - gap]
                    for sum_index in range(sums.shape[1]):
                        swapped = sums[cell - gap, sum_index]
                        sums[cell - gap, sum_index] = sums[cell, sum_index]
                        sums[cell, sum_index] = swapped
                    cell -= gap
            gap = 1 if gap == 2 else gap * 5 // 11


@kernel(allocates=False)
def _accumulate_sums(cell_sums: np.ndarray, sums: np.ndarray) -> None:
    for sum_index in range(cell_sums.shape[1]):
        total = sums[0, sum_index]
        for cell in range(len(cell_sums)):
            total += cell_sums[cell, sum_index]
            sums[cell + 1, sum_index] = total


@kernel(allocates=False, forceinline=True)
def _search_period(periods: np.ndarray, low: int, high: int, period: int) -> int:
    """Return the first cell from `low` up to `high` whose period is at least `period`, without branching."""
    while low < high:
        middle = (low + high) >> 1
        is_below = periods[np.uint64(middle)] < period
        low = middle + 1 if is_below else low
        high = high if is_below else middle
    return low


@kernel(allocates=False)
def compute_window_sums(
    row_keys: np.ndarray,
    row_periods: np.ndarray,
    starts: np.ndarray,
    periods: np.ndarray,
    sums: np.ndarray,
    mode: int,
    window_length: int,
    out: np.ndarray,
) -> None:
    """Fill `out` (sums, rows) with the totals of each row's key over the window that `mode` selects.

    `row_periods` may hold one value for all rows. `EARLIER_PERIODS` covers `window_length` periods.
    """
    key_count = len(starts) - 1
    row_count = len(row_keys)
    for row in range(row_count):
        if row + 16 < row_count and key_count > _MIN_KEYS_TO_PREFETCH:
            prefetch(starts, row_keys[row + 16])
            cell = starts[min(max(row_keys[row + 8], 0), key_count)]
            prefetch(periods, cell)
            prefetch(sums, cell * sums.shape[1])
        key = max(row_keys[row], 0)  # only a corrupt state gives a negative code
        start = np.int64(starts[min(key, key_count)])
        end = np.int64(starts[min(key + 1, key_count)])
        period = row_periods[min(row, len(row_periods) - 1)]
        excluded_start = 0
        excluded_end = 0
        if mode == OTHER_PERIODS:
            excluded_start = _search_period(periods, start, end, period)
            has_period = excluded_start < end and periods[excluded_start] == period
            excluded_end = excluded_start + 1 if has_period else excluded_start
        elif mode != ALL_PERIODS:
            end = _search_period(periods, start, end, period)
            if mode == LATEST_EARLIER_PERIOD:
                start = max(start, end - 1)
            else:
                start = _search_period(periods, start, end, period - window_length)
        for sum_index in range(sums.shape[1]):
            excluded = sums[excluded_end, sum_index] - sums[excluded_start, sum_index]
            out[sum_index, row] = sums[end, sum_index] - sums[start, sum_index] - excluded
