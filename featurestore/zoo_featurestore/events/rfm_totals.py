"""The kernel of the `rfm` kind: point-in-time totals of a key's order history.

An order day is a calendar day with an event, and an interval is the number of days between consecutive order days.
Queries for the same events share one pass, so any number of snapshots of an entity cost little more than one.
"""

import math
from typing import NamedTuple

import numpy as np

from zoo_featurestore.events.queries import EventQueries, find_group_end, matches_filter
from zoo_featurestore.events.records import TIME
from zoo_featurestore.readers.times import SECONDS_PER_DAY
from zoo_featurestore.runtime.jit import kernel

# The totals of a time span. Those of the whole history start at 0, and those of window w at `get_window_offset(w)`.
LINES = 0
DAYS = 1
ORDERS = 2
AMOUNT = 3
SPAN_SIZE = 4
# The other totals of the whole history:
FIRST_AGE = 4  # days from the first event to the query's end time
LAST_AGE = 5
LAST_AMOUNT = 6  # of the last order day
INTERVAL_SUM = 7
INTERVAL_SQUARE_SUM = 8
LAST_INTERVAL = 9
LONGEST_INTERVAL = 10
LAPSED_DAYS = 11  # Σ max(0, interval − horizon): the past days that no order followed within the horizon
FAST_DECAYED_DAYS = 12  # Σ 2^(−age / half-life) over the order days
SLOW_DECAYED_DAYS = 13
RECENT_LINES = 14  # in the last horizon
MAX_BREADTH_COLUMNS = 4
DISTINCT = 15  # + c: the distinct categories of breadth column c
RECENT_DISTINCT = DISTINCT + MAX_BREADTH_COLUMNS  # + c: those in the last horizon
HISTORY_SIZE = RECENT_DISTINCT + MAX_BREADTH_COLUMNS

FAST_HALF_LIFE = 0.5  # in horizons
SLOW_HALF_LIFE = 2.0


class RfmPlan(NamedTuple):
    """The record fields to read, where -1 stands for none, and the durations in seconds."""

    amount_field: int
    order_field: int
    breadth_fields: np.ndarray  # int64 (breadth columns,)
    horizon: int
    windows: np.ndarray  # int64 (windows,)

    @property
    def total_count(self) -> int:
        """The number of totals of a query."""
        return get_window_offset(len(self.windows))


class _Buffers(NamedTuple):
    """Scratch arrays for the n events that match one group of queries."""

    matches: np.ndarray  # int64 (n,): their indices among the records
    times: np.ndarray  # int64 (n,)
    previous: np.ndarray  # int32 (1 + breadth columns, n): see `_link_equal_codes`; the first row is for the orders
    hash_table: np.ndarray  # int32 (buckets, 2): a code, and the last event that has it
    cumulative: np.ndarray  # float64 (n + 1, SPAN_SIZE): the totals of the first i events
    running: np.ndarray  # float64 (HISTORY_SIZE,)
    window_starts: np.ndarray  # int64 (windows + 1,): the first event in each window, then in the last horizon


def get_window_offset(window: int) -> int:
    """Return the index of the first total of `window`."""
    return HISTORY_SIZE + SPAN_SIZE * window


def compute_totals(queries: EventQueries, plan: RfmPlan, row_indices: np.ndarray, totals: np.ndarray) -> None:
    """Write the totals of each of `queries` to its row, among `row_indices`, of the zeroed float64 `totals`."""
    event_count = int((queries.ends - queries.starts).max())
    buffers = _Buffers(
        matches=np.empty(event_count, np.int64),
        times=np.empty(event_count, np.int64),
        previous=np.empty((1 + len(plan.breadth_fields), event_count), np.int32),
        hash_table=np.empty((4 * event_count + 2, 2), np.int32),
        cumulative=np.zeros((event_count + 1, SPAN_SIZE)),
        running=np.empty(HISTORY_SIZE),
        window_starts=np.empty(len(plan.windows) + 1, np.int64),
    )
    _scan_groups(queries, queries.records.view(np.float32), plan, buffers, row_indices, totals)


@kernel(allocates=False)
def _scan_groups(
    queries: EventQueries,
    numbers: np.ndarray,
    plan: RfmPlan,
    buffers: _Buffers,
    row_indices: np.ndarray,
    totals: np.ndarray,
) -> None:
    group_start = 0
    while group_start < len(queries.starts):
        group_end = find_group_end(queries.starts, queries.ends, queries.filter_codes, group_start)
        event_count = _gather_events(queries, group_end - 1, buffers)
        if plan.order_field >= 0:
            _link_equal_codes(queries.records, plan.order_field, event_count, buffers, 0)
        for column in range(len(plan.breadth_fields)):
            _link_equal_codes(queries.records, plan.breadth_fields[column], event_count, buffers, 1 + column)
        for index in range(HISTORY_SIZE):
            buffers.running[index] = 0
        for window in range(len(buffers.window_starts)):
            buffers.window_starts[window] = 0
        visible_count = 0
        for query in range(group_start, group_end):
            end_time = queries.end_times[query]
            while visible_count < event_count and buffers.times[visible_count] < end_time:
                _add_event(visible_count, numbers, plan, buffers)
                visible_count += 1
            if visible_count:
                _write_totals(visible_count, end_time, plan, buffers, totals, row_indices[query])
        group_start = group_end


@kernel(allocates=False, forceinline=True)
def _gather_events(queries: EventQueries, query: int, buffers: _Buffers) -> int:
    """Fill `matches` and `times` with the events that `query` selects, and return their number."""
    event_count = 0
    for record in range(queries.starts[query], queries.ends[query]):
        time = queries.records[np.uint64(record), TIME]
        if time >= queries.end_times[query]:
            break
        if matches_filter(queries.records, record, queries.filter_codes, query, queries.filter_fields):
            buffers.matches[np.uint64(event_count)] = record
            buffers.times[np.uint64(event_count)] = time
            event_count += 1
    return event_count


@kernel(allocates=False, forceinline=True)
def _link_equal_codes(records: np.ndarray, field: int, event_count: int, buffers: _Buffers, row: int) -> None:
    """Set `previous[row, i]` to the last event before i with the same code in `field`; -1 if none, i if it is empty.

    The distinct codes among the events from s on are then those of the events with `previous[row, i] < s`.
    """
    hash_table = buffers.hash_table
    hash_bits = 1
    while 1 << hash_bits < 2 * event_count:
        hash_bits += 1
    for bucket in range(1 << hash_bits):
        hash_table[bucket, 0] = 0
        hash_table[bucket, 1] = -1
    for event in range(event_count):
        code = records[np.uint64(buffers.matches[event]), np.uint64(field)]
        if code == 0:
            buffers.previous[row, event] = event
            continue
        bucket = (code * 0x9E3779B1 & 0xFFFFFFFF) >> (32 - hash_bits)
        while (hash_table[np.uint64(bucket), 0] != code) & (hash_table[np.uint64(bucket), 0] != 0):
            bucket = (bucket + 1) & ((1 << hash_bits) - 1)
        buffers.previous[row, event] = hash_table[np.uint64(bucket), 1]
        hash_table[np.uint64(bucket), 0] = code
        hash_table[np.uint64(bucket), 1] = event


@kernel(allocates=False, forceinline=True)
def _add_event(event: int, numbers: np.ndarray, plan: RfmPlan, buffers: _Buffers) -> None:
    """Add `event` to `running`, in which the decayed totals are as of the start of the last order day."""
    running = buffers.running
    interval = buffers.times[event] // SECONDS_PER_DAY - buffers.times[max(event - 1, 0)] // SECONDS_PER_DAY
    if interval or not event:
        horizons = interval * SECONDS_PER_DAY / plan.horizon
        running[DAYS] += 1
        running[LAST_AMOUNT] = 0
        running[INTERVAL_SUM] += interval
        running[INTERVAL_SQUARE_SUM] += interval * interval
        running[LAST_INTERVAL] = interval
        running[LONGEST_INTERVAL] = max(running[LONGEST_INTERVAL], interval)
        running[LAPSED_DAYS] += max(0.0, interval - plan.horizon / SECONDS_PER_DAY)
        running[FAST_DECAYED_DAYS] = running[FAST_DECAYED_DAYS] * math.exp2(-horizons / FAST_HALF_LIFE) + 1
        running[SLOW_DECAYED_DAYS] = running[SLOW_DECAYED_DAYS] * math.exp2(-horizons / SLOW_HALF_LIFE) + 1
    running[LINES] += 1
    if plan.order_field >= 0:
        running[ORDERS] += buffers.previous[0, event] < 0
    if plan.amount_field >= 0:
        amount = numbers[np.uint64(buffers.matches[event]), np.uint64(plan.amount_field)]
        if not math.isnan(amount):
            running[AMOUNT] += amount
            running[LAST_AMOUNT] += amount
    for column in range(len(plan.breadth_fields)):
        running[DISTINCT + column] += buffers.previous[1 + column, event] < 0
    for index in range(SPAN_SIZE):
        buffers.cumulative[np.uint64(event + 1), index] = running[index]


@kernel(allocates=False, forceinline=True)
def _write_totals(
    event_count: int, end_time: int, plan: RfmPlan, buffers: _Buffers, totals: np.ndarray, row: int
) -> None:
    """Write to `totals[row]` those of the first `event_count` events, as of `end_time`."""
    for index in range(HISTORY_SIZE):
        totals[row, index] = buffers.running[index]
    last_time = buffers.times[event_count - 1]
    totals[row, FIRST_AGE] = (end_time - buffers.times[0]) / SECONDS_PER_DAY
    totals[row, LAST_AGE] = (end_time - last_time) / SECONDS_PER_DAY
    horizons = (end_time - last_time // SECONDS_PER_DAY * SECONDS_PER_DAY) / plan.horizon
    totals[row, FAST_DECAYED_DAYS] *= math.exp2(-horizons / FAST_HALF_LIFE)
    totals[row, SLOW_DECAYED_DAYS] *= math.exp2(-horizons / SLOW_HALF_LIFE)
    for window in range(len(plan.windows)):
        start = _advance_window(buffers, window, event_count, end_time - plan.windows[window])
        for index in range(SPAN_SIZE):
            total = buffers.running[index] - buffers.cumulative[start, index]
            totals[row, HISTORY_SIZE + SPAN_SIZE * window + index] = total
    start = _advance_window(buffers, len(plan.windows), event_count, end_time - plan.horizon)
    totals[row, RECENT_LINES] = event_count - start
    for column in range(len(plan.breadth_fields)):
        distinct_count = 0
        for event in range(start, event_count):
            distinct_count += buffers.previous[1 + column, np.uint64(event)] < start
        totals[row, RECENT_DISTINCT + column] = distinct_count


@kernel(allocates=False, forceinline=True)
def _advance_window(buffers: _Buffers, window: int, event_count: int, start_time: int) -> int:
    """Return the first event at or after `start_time`, searching on from the last result for `window`."""
    start = buffers.window_starts[window]
    while start < event_count and buffers.times[np.uint64(start)] < start_time:
        start += 1
    buffers.window_starts[window] = start
    return start
