"""Finds the input columns that restate a part of the row time's date whose later values no training row has."""

from collections.abc import Iterator, Sequence

import numpy as np

from zoo.autoconfig.column_types import ColumnProfile
from zoo.autoconfig.time_column import TimeColumn
from zoo_featurestore.readers.times import SECONDS_PER_DAY

MAX_COMPARED_ROWS = 4000
MIN_ROWS_PER_VALUE = 4  # on average; with fewer, unrelated columns would determine each other
MAX_CARDINALITY = 400
MAX_RELATIVE_ERROR = 0.15
# A column may be in local time beside a time in UTC, and its weeks may start on Sunday.
OFFSET_HOURS = (0, -10, -5, 5, 10, 24)
DAYS_PER_YEAR = 365


def find_extrapolating_columns(columns: Sequence[ColumnProfile], row_time: TimeColumn) -> list[ColumnProfile]:
    """Return those of `columns` that are, in any spelling, a date part of `row_time` whose cycle the rows do not cover.

    Examples are the year, and the month of rows that span less than a year.
    """
    rows = np.flatnonzero(~np.isnan(row_time.seconds))
    if not len(rows):
        return []
    day_count = np.ptp(row_time.seconds[rows]) / SECONDS_PER_DAY
    if len(rows) > MAX_COMPARED_ROWS:
        rows = np.random.default_rng(0).choice(rows, MAX_COMPARED_ROWS, replace=False)
    parts = [
        np.unique(values, return_inverse=True)[1]
        for hours in OFFSET_HOURS
        for cycle_days, values in _iter_date_parts(row_time.seconds[rows] + 3600 * hours)
        if cycle_days > day_count + 2
    ]
    matches = []
    for column in columns:
        if column.cardinality > MAX_CARDINALITY:
            continue
        codes = np.unique(column.codes[rows], return_inverse=True)[1]
        if any(_correspond_one_to_one(codes, part_codes) for part_codes in parts):
            matches.append(column)
    return matches


def _iter_date_parts(seconds: np.ndarray) -> Iterator[tuple[float, np.ndarray]]:
    """Yield the days in each date part's cycle, and its values for `seconds`."""
    days = (seconds // SECONDS_PER_DAY).astype(np.int64).astype("datetime64[D]")
    months = days.astype("datetime64[M]")
    years = days.astype("datetime64[Y]")
    thursdays = days + (3 - (days.astype(np.int64) + 3) % 7)  # a week belongs to the year of its Thursday
    yield np.inf, years
    yield np.inf, months  # with their year
    yield DAYS_PER_YEAR, months.astype(np.int64) // 3  # the quarter
    yield DAYS_PER_YEAR, months.astype(np.int64) % 12
    yield DAYS_PER_YEAR, (thursdays - thursdays.astype("datetime64[Y]")).astype(np.int64) // 7  # the ISO week


def _correspond_one_to_one(codes: np.ndarray, other_codes: np.ndarray) -> bool:
    """Return whether each of two code arrays predicts the other with few of a constant's errors (Goodman's lambda)."""
    shape = (int(codes.max()) + 1, int(other_codes.max()) + 1)
    if min(shape) < 2 or max(shape) > min(2 * min(shape), len(codes) / MIN_ROWS_PER_VALUE):
        return False
    counts = np.bincount(np.ravel_multi_index((codes, other_codes), shape), minlength=np.prod(shape)).reshape(shape)
    for table in (counts, counts.T):
        error_count = len(codes) - table.max(axis=1).sum()
        constant_error_count = len(codes) - table.sum(axis=0).max()
        if error_count > MAX_RELATIVE_ERROR * constant_error_count:
            return False
    return True
