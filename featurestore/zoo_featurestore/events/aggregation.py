"""The point-in-time aggregation kernel, and the layout of its arrays.

A scan reads one key's events in time order for one column, and maintains running `totals[slot, cell]`. Slot 0 counts
every action, and each other slot one action. With no column, or a numeric one, all events have the same category.
Queries for the same events share a scan, so the events are read once per column for any number of rows. The value in
a recent window is the total at the query's end time minus the total at the window's start.

Stored plans contain the cell numbers and the scan columns below, so their values are part of the stored format.
"""

import math
from typing import NamedTuple

import numpy as np

from zoo_featurestore.events.queries import EventQueries, find_group_end, matches_filter
from zoo_featurestore.events.records import ACTION, TIME
from zoo_featurestore.readers.times import SECONDS_PER_DAY
from zoo_featurestore.runtime.jit import kernel

# Cells of `totals`. With n(c) the number of events of category c:
EVENT_COUNT = 0  # Σ n(c)
DISTINCT_COUNT = 1  # categories with n(c) > 0
DAY_COUNT = 2  # distinct (category, day) pairs
VALUE_SUM = 3
VALUE_MAX = 4
CELLS_PER_PERIOD = 5  # the cells above are also maintained for each calendar period
PERIOD_COUNT = 5  # distinct (category, period) pairs
SQUARED_COUNT_SUM = 6  # Σ n(c)²
WEIGHTED_SQUARE_SUM = 7  # Σ n(c)² weight(c)
TIME_SUM = 8
MIN_TIME = 9
MAX_TIME = 10
# Derived from the cells above at each query's end time:
DAYS_SINCE_FIRST = 11
DAYS_SINCE_LAST = 12
SPAN_DAYS = 13
MEAN_AGE_DAYS = 14
COUNT_DEVIATION = 15  # the standard deviation of n(c)
MEAN_SHARE = 16  # WEIGHTED_SQUARE_SUM / EVENT_COUNT
# Two histograms, each with cells for the thresholds 0 to MAX_THRESHOLD and one overflow cell:
MAX_THRESHOLD = 30
DAYS_OVER = 17  # + k: categories that occur on more than k days
PERIODS_OVER = DAYS_OVER + MAX_THRESHOLD + 2  # + k: categories that occur in more than k periods
FIRST_PERIOD_CELL = PERIODS_OVER + MAX_THRESHOLD + 2  # + period * CELLS_PER_PERIOD + cell

# Columns of `AggregationPlan.scans`:
SCAN_FIELD = 0  # the record field; -1 for no column
SCAN_CARDINALITY = 1  # 0 for a numeric column, or for none
SCAN_WEIGHT_OFFSET = 2  # the row of `weights` for code 0; -1 for no weights
SCAN_SLOT_MASK = 3  # bit s is set if slot s is maintained
SCAN_READ_START = 4  # the scan provides `reads[start:end]`
SCAN_READ_END = 5
SCAN_COLUMN_COUNT = 6

# The last axis of `category_states[row, slot]`, which is not stored:
_EVENTS = 0
_DAYS = 1
_PERIODS = 2
_LAST_DAY = 3
_LAST_PERIOD = 4
_CATEGORY_STATE_SIZE = 5

LAST_PERIOD_END = 1 << 62  # later than any event


class AggregationPlan(NamedTuple):
    """Output column c is `values[ratios[c, 0]] / values[ratios[c, 1]]`, or 0 if the denominator is 0.

    Value 0 is the constant 1, and value `1 + window * len(reads) + r` is read r in that window.
    """

    scans: np.ndarray  # int64 (scans, SCAN_COLUMN_COUNT)
    reads: np.ndarray  # int64 (reads, 2): the slot and the cell of `totals`
    ratios: np.ndarray  # int64 (columns, 2): the value indices of the numerator and the denominator
    window_seconds: np.ndarray  # int64 (windows,); window 0, of 0 seconds, stands for the whole log
    period_ends: np.ndarray  # int64 (periods,): exclusive end times; the last is LAST_PERIOD_END
    action_slots: np.ndarray  # int32 (action codes,)
    weights: np.ndarray  # float64 (categories, slots): 1 / the category's event count in the whole log
    totals_shape: np.ndarray  # int64 (2,): slots and cells


def aggregate_events(queries: EventQueries, plan: AggregationPlan) -> np.ndarray:
    """Return the columns of `plan` for each of `queries`, as float32 (queries, columns)."""
    query_count = len(queries.starts)
    max_event_count = int((queries.ends - queries.starts).max())
    max_category_count = min(max_event_count, int(plan.scans[:, SCAN_CARDINALITY].max())) + 1
    hash_table = np.empty((4 * max_category_count, 2), np.int32)
    category_states = np.empty((max_category_count, plan.totals_shape[0], _CATEGORY_STATE_SIZE), np.int32)
    totals = np.empty(plan.totals_shape)
    cursors = np.empty(len(plan.window_seconds), np.int64)
    values = np.empty((query_count, 1 + len(plan.window_seconds) * len(plan.reads)))
    numbers = queries.records.view(np.float32)
    _scan_events(*queries, numbers, plan, hash_table, category_states, totals, cursors, values)
    output = np.empty((query_count, len(plan.ratios)), np.float32)
    _compute_ratios(values, len(plan.reads), plan.ratios, output)
    return output


@kernel(allocates=False)
def _scan_events(
    records: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    end_times: np.ndarray,
    filter_codes: np.ndarray,
    filter_fields: np.ndarray,
    numbers: np.ndarray,
    plan: AggregationPlan,
    hash_table: np.ndarray,
    category_states: np.ndarray,
    totals: np.ndarray,
    cursors: np.ndarray,
    values: np.ndarray,
) -> None:
    """Fill `values` with each query's reads at its end time minus each window's length.

    `hash_table` maps a code to its row of `category_states`, which keeps a key's state in the processor's cache at any
    cardinality. `cursors[window]` is the next query whose totals are to be read for that window.
    """
    group_start = 0
    while group_start < len(starts):
        group_end = find_group_end(starts, ends, filter_codes, group_start)
        for scan in range(len(plan.scans)):
            field = plan.scans[scan, SCAN_FIELD]
            cardinality = plan.scans[scan, SCAN_CARDINALITY]
            weight_offset = plan.scans[scan, SCAN_WEIGHT_OFFSET]
            slot_mask = plan.scans[scan, SCAN_SLOT_MASK]
            hash_bits = 1
            while 1 << hash_bits < 2 * min(cardinality, ends[group_start] - starts[group_start]):
                hash_bits += 1
            for bucket in range(1 << hash_bits):
                hash_table[bucket, 0] = -1
            for slot in range(totals.shape[0]):
                for cell in range(totals.shape[1]):
                    totals[slot, cell] = 0
            for window in range(len(cursors)):
                cursors[window] = group_start
            record = starts[group_start]
            category_count = 0
            period = 0
            for _ in range((group_end - group_start) * len(cursors)):
                window = 0
                read_time = 1 << 62
                for candidate in range(len(cursors)):  # the earliest pending read
                    if cursors[candidate] < group_end:
                        candidate_time = end_times[cursors[candidate]] - plan.window_seconds[candidate]
                        if candidate_time < read_time:
                            window = candidate
                            read_time = candidate_time
                while record < ends[group_start] and records[record, TIME] < read_time:
                    index = np.uint64(record)
                    time = records[index, TIME]
                    action_slot = plan.action_slots[np.uint64(records[index, ACTION])]
                    code = records[index, np.uint64(field)] if cardinality else 1
                    number = numbers[index, np.uint64(field)] if field >= 0 and not cardinality else np.float32(0)
                    # Empty categories and NaN are skipped. `&` avoids a branch for each condition.
                    is_counted = (slot_mask & (1 | 1 << action_slot) != 0) & (code != 0) & (number == number)
                    if is_counted and matches_filter(records, record, filter_codes, group_start, filter_fields):
                        period = _advance_period(plan.period_ends, period, time)
                        row, category_count = _find_or_insert(
                            code, hash_table, hash_bits, category_states, category_count
                        )
                        # Step 0 updates slot 0, and step 1 the action's slot, each only if it is in the mask.
                        first_step = 1 - (slot_mask & 1)
                        end_step = 1 + ((slot_mask & ~1) >> action_slot & 1)
                        for step in range(first_step, end_step):
                            slot = action_slot * step
                            weight = plan.weights[weight_offset + code, slot] if weight_offset >= 0 else 0.0
                            _add_event(
                                totals, category_states, np.uint64(slot), np.uint64(row), time, period, number, weight
                            )
                    record += 1
                query = cursors[window]
                cursors[window] += 1
                _derive_cells(totals, end_times[query])
                first_value = 1 + window * len(plan.reads)
                for read in range(plan.scans[scan, SCAN_READ_START], plan.scans[scan, SCAN_READ_END]):
                    values[query, first_value + read] = totals[plan.reads[read, 0], plan.reads[read, 1]]
        group_start = group_end


@kernel(allocates=False, forceinline=True)
def _advance_period(period_ends: np.ndarray, period: int, time: int) -> int:
    """Return the period that contains `time`, searching forward from `period` in steps of 64, then of 1."""
    while period_ends[np.uint64(period)] <= time:
        period += 64 if period_ends[min(period + 63, len(period_ends) - 1)] <= time else 1
    return period


@kernel(allocates=False, forceinline=True)
def _find_or_insert(
    code: int, hash_table: np.ndarray, hash_bits: int, category_states: np.ndarray, category_count: int
) -> tuple[int, int]:
    """Return the row of `category_states` for `code`, and the new category count. Collisions probe linearly."""
    bucket = (code * 0x9E3779B1 & 0xFFFFFFFF) >> (32 - hash_bits)
    while hash_table[np.uint64(bucket), 0] != code:
        if hash_table[np.uint64(bucket), 0] < 0:
            hash_table[bucket, 0] = code
            hash_table[bucket, 1] = category_count
            for slot in range(category_states.shape[1]):
                category_states[category_count, slot, _EVENTS] = 0
                category_states[category_count, slot, _DAYS] = 0
                category_states[category_count, slot, _PERIODS] = 0
            return category_count, category_count + 1
        bucket = (bucket + 1) & ((1 << hash_bits) - 1)
    return int(hash_table[np.uint64(bucket), 1]), category_count


@kernel(allocates=False, forceinline=True)
def _add_event(
    totals: np.ndarray,
    category_states: np.ndarray,
    slot: int,
    row: int,
    time: int,
    period: int,
    number: float,
    weight: float,
) -> None:
    event_count = category_states[row, slot, _EVENTS]
    day_count = category_states[row, slot, _DAYS]
    period_count = category_states[row, slot, _PERIODS]
    day = time // SECONDS_PER_DAY
    is_new_day = (event_count == 0) | (category_states[row, slot, _LAST_DAY] != day)
    is_new_period = (event_count == 0) | (category_states[row, slot, _LAST_PERIOD] != period)
    category_states[row, slot, _EVENTS] = event_count + 1
    category_states[row, slot, _DAYS] = day_count + is_new_day
    category_states[row, slot, _PERIODS] = period_count + is_new_period
    category_states[row, slot, _LAST_DAY] = day
    category_states[row, slot, _LAST_PERIOD] = period
    if totals[slot, EVENT_COUNT] == 0:
        totals[slot, MIN_TIME] = time
    totals[slot, MAX_TIME] = time
    totals[slot, TIME_SUM] += time
    totals[slot, PERIOD_COUNT] += is_new_period
    totals[slot, SQUARED_COUNT_SUM] += 2 * event_count + 1  # (n + 1)² − n²
    totals[slot, WEIGHTED_SQUARE_SUM] += (2 * event_count + 1) * weight
    totals[slot, np.uint64(DAYS_OVER + min(day_count, MAX_THRESHOLD + 1))] += is_new_day
    totals[slot, np.uint64(PERIODS_OVER + min(period_count, MAX_THRESHOLD + 1))] += is_new_period
    _update_period_cells(totals, slot, 0, event_count == 0, is_new_day, number)
    if totals.shape[1] > FIRST_PERIOD_CELL:
        offset = FIRST_PERIOD_CELL + period * CELLS_PER_PERIOD
        _update_period_cells(totals, slot, offset, is_new_period, is_new_day, number)


@kernel(allocates=False, forceinline=True)
def _update_period_cells(
    totals: np.ndarray, slot: int, offset: int, is_new_category: bool, is_new_day: bool, number: float
) -> None:
    """Add one event to the `CELLS_PER_PERIOD` cells at `offset`: those of one period, or at 0 of the whole log."""
    maximum = totals[slot, np.uint64(offset + VALUE_MAX)]
    has_events = totals[slot, np.uint64(offset + EVENT_COUNT)] != 0
    totals[slot, np.uint64(offset + VALUE_MAX)] = max(maximum, number) if has_events else number
    totals[slot, np.uint64(offset + EVENT_COUNT)] += 1
    totals[slot, np.uint64(offset + DISTINCT_COUNT)] += is_new_category
    totals[slot, np.uint64(offset + DAY_COUNT)] += is_new_day
    totals[slot, np.uint64(offset + VALUE_SUM)] += number


@kernel(allocates=False, forceinline=True)
def _derive_cells(totals: np.ndarray, end_time: int) -> None:
    """Compute the derived cells. Times become days before `end_time`."""
    for slot in range(totals.shape[0]):
        event_count = totals[slot, EVENT_COUNT]
        if event_count > 0:
            totals[slot, DAYS_SINCE_FIRST] = (end_time - totals[slot, MIN_TIME]) / SECONDS_PER_DAY
            totals[slot, DAYS_SINCE_LAST] = (end_time - totals[slot, MAX_TIME]) / SECONDS_PER_DAY
            totals[slot, SPAN_DAYS] = (totals[slot, MAX_TIME] - totals[slot, MIN_TIME]) / SECONDS_PER_DAY + 1
            age_sum = end_time * event_count - totals[slot, TIME_SUM]
            totals[slot, MEAN_AGE_DAYS] = age_sum / (event_count * SECONDS_PER_DAY)
            distinct_count = totals[slot, DISTINCT_COUNT]
            scaled_variance = totals[slot, SQUARED_COUNT_SUM] * distinct_count - event_count * event_count
            totals[slot, COUNT_DEVIATION] = math.sqrt(max(scaled_variance, 0.0)) / distinct_count
            totals[slot, MEAN_SHARE] = totals[slot, WEIGHTED_SQUARE_SUM] / event_count


@kernel(allocates=False)
def _compute_ratios(values: np.ndarray, read_count: int, ratios: np.ndarray, output: np.ndarray) -> None:
    """Turn the totals at each window's start into totals within it, and write the ratios, clipped to float32."""
    for query in range(len(values)):
        values[query, 0] = 1
        for value in range(1 + read_count, values.shape[1]):
            values[query, value] = values[query, 1 + (value - 1) % read_count] - values[query, value]
        for column in range(len(ratios)):
            denominator = values[query, np.uint64(ratios[column, 1])]
            ratio = values[query, np.uint64(ratios[column, 0])] / denominator if denominator else 0.0
            output[query, column] = min(max(ratio, -3e38), 3e38)
