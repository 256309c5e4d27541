"""Point-in-time queries against a stored event index."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from zoo_featurestore.events.records import LOW_32_BITS, TIME
from zoo_featurestore.runtime.jit import kernel
from zoo_featurestore.storage.array_file import Pack

MATCHES_PER_BATCH = 1 << 17
_MIN_PACKED_SORT_ROWS = 256  # rows in time order need one vectorized sort, which has a higher fixed cost


class EventQueries(NamedTuple):
    """Query q selects those of `records[starts[q]:ends[q]]` that precede `end_times[q]` and hold `filter_codes[q]`.

    Queries with the same range and filter are adjacent, in ascending order of end time.
    """

    records: np.ndarray  # int32 (events, fields)
    starts: np.ndarray  # int64 (queries,)
    ends: np.ndarray  # int64 (queries,)
    end_times: np.ndarray  # int64 (queries,)
    filter_codes: np.ndarray  # int32 (queries, filters)
    filter_fields: np.ndarray  # int64 (filters,): the record field that each filter compares

    def iter_matches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the query index and the record of each match, in time order. A batch is bounded and splits no query."""
        sizes = self.ends - self.starts
        capacity = min(int(sizes.sum()), MATCHES_PER_BATCH + int(sizes.max()))
        matches = np.empty((2, capacity), np.int64)
        next_query = 0
        while next_query < len(sizes):
            next_query, match_count = _collect_matches(*self, next_query, matches)
            yield matches[0, :match_count], self.records.take(matches[1, :match_count], axis=0)


class EventIndex:
    """Reads the index or the per-key table in `state`. A block is memory-mapped only while its rows are processed."""

    def __init__(self, state: Pack) -> None:
        self._state = state
        self.key_starts = state["starts"]
        self.block_bounds = state["bounds"]

    def iter_blocks(self) -> Iterator[np.ndarray]:
        """Yield the array of every block."""
        return (self._state.map_chunk("blocks", block) for block in range(len(self.block_bounds) - 1))

    def iter_row_blocks(self, keys: np.ndarray, order: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield the first key, the row indices and the array of each block that contains one of the rows' `keys`.

        `order` lists the row indices in ascending order of key. A row with key -1 is in no block.
        """
        offsets = keys[order].searchsorted(self.block_bounds)
        for block in (offsets[1:] > offsets[:-1]).nonzero()[0].tolist():
            row_indices = order[offsets[block] : offsets[block + 1]]
            yield self.block_bounds[block], row_indices, self._state.map_chunk("blocks", block)

    def iter_queries(
        self, key_codes: np.ndarray, end_times: np.ndarray, filter_fields: np.ndarray
    ) -> Iterator[tuple[np.ndarray, EventQueries]]:
        """Yield row indices and their queries, block by block.

        `key_codes` is int32 (keys, rows): the index key, then the codes that `filter_fields` must hold.
        """
        order = _sort_queries(key_codes, end_times)
        for first_key, row_indices, records in self.iter_row_blocks(key_codes[0], order):
            keys = key_codes[0, row_indices]
            block_start = self.key_starts[first_key]
            starts = self.key_starts[keys] - block_start
            ends = self.key_starts[keys + 1] - block_start
            filter_codes = key_codes[1:, row_indices].T.copy()
            yield row_indices, EventQueries(records, starts, ends, end_times[row_indices], filter_codes, filter_fields)


def _sort_queries(key_codes: np.ndarray, end_times: np.ndarray) -> np.ndarray:
    """Return the row indices in order of `key_codes`, then of `end_times`."""
    if len(key_codes) > 1 or len(end_times) < _MIN_PACKED_SORT_ROWS or (end_times[1:] < end_times[:-1]).any():
        return np.lexsort((end_times, *key_codes[::-1]))
    return np.sort(key_codes[0].astype(np.int64) << 32 | np.arange(len(end_times))) & LOW_32_BITS


@kernel(allocates=False, forceinline=True)
def matches_filter(
    records: np.ndarray, record: int, filter_codes: np.ndarray, query: int, filter_fields: np.ndarray
) -> bool:
    """Return True if `records[record]` holds `filter_codes[query]` in `filter_fields`."""
    is_equal = True
    for index in range(len(filter_fields)):
        is_equal &= records[np.uint64(record), np.uint64(filter_fields[index])] == filter_codes[np.uint64(query), index]
    return is_equal


@kernel(allocates=False, forceinline=True)
def find_group_end(starts: np.ndarray, ends: np.ndarray, filter_codes: np.ndarray, group_start: int) -> int:
    """Return the first query after `group_start` that has another range or filter."""
    for query in range(group_start + 1, len(starts)):
        is_same = (starts[query] == starts[group_start]) & (ends[query] == ends[group_start])
        for index in range(filter_codes.shape[1]):
            is_same &= filter_codes[query, index] == filter_codes[group_start, index]
        if not is_same:
            return query
    return len(starts)


@kernel(allocates=False)
def _collect_matches(
    records: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    end_times: np.ndarray,
    filter_codes: np.ndarray,
    filter_fields: np.ndarray,
    first_query: int,
    matches: np.ndarray,
) -> tuple[int, int]:
    """Fill `matches` with (query, record) columns from `first_query` on. Return the next query and the match count."""
    match_count = 0
    for query in range(first_query, len(starts)):
        if match_count + ends[query] - starts[query] > matches.shape[1]:
            return query, match_count
        for record in range(starts[query], ends[query]):
            is_visible = records[record, TIME] < end_times[query]
            if is_visible and matches_filter(records, record, filter_codes, query, filter_fields):
                matches[0, match_count] = query
                matches[1, match_count] = record
                match_count += 1
    return len(starts), match_count
