"""Merges one new period into a table of `period_sums`, and drops or combines the table's own periods."""

from dataclasses import dataclass

import numpy as np

from zoo_featurestore.features.period_sums import PeriodTable
from zoo_featurestore.runtime.jit import kernel

EXPIRED = -1


@dataclass(frozen=True)
class PeriodCells:
    """The sums of one period: distinct int32 `keys` in ascending order, and their int64 (keys, sums) `sums`."""

    keys: np.ndarray
    sums: np.ndarray


def merge_period(
    table: PeriodTable, period_map: np.ndarray, cells: PeriodCells, new_period: int, keeps_latest: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the starts, the periods and each cell's individual sums of `table` followed by `cells`.

    The table's period p becomes `period_map[p]`, which does not decrease and may be `EXPIRED`, and `cells` get
    `new_period`. Cells of one key and period are added. With `keeps_latest`, a key retains only its last cell.
    """
    key_count = max(len(table.starts) - 1, int(cells.keys.max(initial=-1)) + 1)
    starts = np.zeros(key_count + 1, np.int32)
    periods = np.empty(len(table.periods) + len(cells.keys), np.int16)
    sums = np.empty((len(periods), table.sums.shape[1]), np.int64)
    period_map = np.append(period_map, new_period).astype(np.int16)
    _merge_cells(*table, period_map, cells.keys, cells.sums, keeps_latest, starts, periods, sums)
    return starts, periods[: starts[-1]], sums[: starts[-1]]


@kernel(allocates=False)
def _merge_cells(
    old_starts: np.ndarray,
    old_periods: np.ndarray,
    cumulative_sums: np.ndarray,
    period_map: np.ndarray,
    new_keys: np.ndarray,
    new_sums: np.ndarray,
    keeps_latest: bool,
    starts: np.ndarray,
    periods: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Fill `starts`, `periods` and `sums`. The last element of `period_map` is the period of the new cells."""
    old_key_count = len(old_starts) - 1
    cell_count = 0
    new_index = 0
    for key in range(len(starts) - 1):
        old_end = old_starts[min(key + 1, old_key_count)]
        has_new_cell = new_index < len(new_keys) and new_keys[new_index] == key
        for cell in range(old_starts[min(key, old_key_count)], old_end + 1 if has_new_cell else old_end):
            is_new = cell == old_end
            period = period_map[-1] if is_new else period_map[old_periods[cell]]
            if period == EXPIRED:
                continue
            is_first = cell_count == starts[key]
            is_added = not is_first and not keeps_latest and periods[cell_count - 1] == period
            if is_first or not (keeps_latest or is_added):
                cell_count += 1
            periods[cell_count - 1] = period
            for index in range(sums.shape[1]):
                if is_new:
                    value = new_sums[new_index, index]
                else:
                    value = cumulative_sums[cell + 1, index] - cumulative_sums[cell, index]
                sums[cell_count - 1, index] = sums[cell_count - 1, index] + value if is_added else value
        if has_new_cell:
            new_index += 1
        starts[key + 1] = cell_count
