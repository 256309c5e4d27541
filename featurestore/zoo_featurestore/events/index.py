"""Builds the event index: a log's records sorted by key, then time, then file order, out of core.

The key codes are partitioned into blocks that fit a processor's cache. One pass distributes the events to their blocks,
on disk if necessary; each block is then sorted separately. A state file stores the index as:

    starts            int64 (keys + 1,): key k has the events `starts[k]` up to `starts[k + 1]`
    bounds            int64 (blocks + 1,): block b has the keys `bounds[b]` up to `bounds[b + 1]`
    blocks            one chunk for each block: its int32 (events, fields) records, or one row of values for each key
    meta["mapped"]    the bytes of `blocks`, which are memory-mapped and never all resident
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from zoo_featurestore.events.log import ParsedLog
from zoo_featurestore.events.records import LOW_32_BITS, TIME
from zoo_featurestore.runtime.jit import kernel
from zoo_featurestore.runtime.memory import MB
from zoo_featurestore.storage.array_file import Pack, PackWriter

EVENTS_PER_BLOCK = 1 << 17
KEY_OVERHEAD_EVENTS = 16  # each key counts as this many events, which bounds the number of keys in a block
SPILL_RUN_WORDS = 1 << 22

type BlockTransform = Callable[[np.ndarray, np.ndarray], np.ndarray]


class EventIndexBuilder:
    """Sorts the events of `log` by the categorical `key_column`. Events with an empty key are excluded."""

    def __init__(self, log: ParsedLog, key_column: str) -> None:
        self._log = log
        self._key_column = key_column
        event_counts = log.read_event_counts(key_column).copy()
        field_count = len(log.load_schema().columns)
        self._log_bytes = 4 * field_count * int(event_counts.sum())
        event_counts[0] = 0
        self._key_starts = np.r_[0, np.cumsum(event_counts)]
        key_offsets = self._key_starts[:-1] + KEY_OVERHEAD_EVENTS * np.arange(len(event_counts))
        first_keys = 1 + np.flatnonzero(np.diff(key_offsets // EVENTS_PER_BLOCK))
        self._block_bounds = np.r_[0, first_keys, len(event_counts)]
        max_block_events = int(np.diff(self._key_starts[self._block_bounds]).max())
        self._block_bytes = max_block_events * (12 * field_count + 64) + 32 * MB
        self._min_bytes = 12 * SPILL_RUN_WORDS + 40 * len(self._key_starts) + self._block_bytes
        self._spills = 4 * (self._min_bytes + self._log_bytes) > log.runtime.memory.budget_bytes

    def estimate_memory(self) -> int:
        """Return the bytes that sorting uses on all threads."""
        resident_bytes = 0 if self._spills else self._log_bytes
        return self._min_bytes + self._log.runtime.executor.thread_count * self._block_bytes + resident_bytes

    def write_index(self, state: PackWriter, reserved_bytes: int) -> None:
        """Write the sorted records and the log's codebook to `state`, using about `reserved_bytes` of memory."""
        self._write_blocks(state, reserved_bytes, lambda records, _: records, None)
        codebook = self._log.load_codebook()
        codebook.copy_to(state, codebook.schema.categorical_columns)

    def write_key_table(
        self, state: PackWriter, reserved_bytes: int, transform: BlockTransform, index_state: Pack | None = None
    ) -> None:
        """Write `transform(records, key_starts)` of each block, which has one row per key, to `state`.

        `index_state`, a result of `write_index` for the same log and key, saves sorting the events again.
        """
        self._write_blocks(state, reserved_bytes, transform, index_state)
        self._log.load_codebook().copy_to(state, [self._key_column])

    def _write_blocks(
        self, state: PackWriter, reserved_bytes: int, transform: BlockTransform, index_state: Pack | None
    ) -> None:
        runtime = self._log.runtime
        blocks = range(len(self._block_bounds) - 1)
        runtime.memory.check_fits(self._min_bytes, f"Sorting the events of the most frequent {self._key_column}")
        with PackWriter(self._log.cache.temporary_directory) as spill_file:
            read_block = partial(index_state.map_chunk, "blocks") if index_state else self._partition_runs(spill_file)
            results = runtime.executor.map_partitions(
                lambda block: transform(read_block(block), self._get_key_starts(block)),
                blocks,
                max_workers=max(1, (reserved_bytes - self._min_bytes) // self._block_bytes),
            )
            mapped_bytes = 0
            for array in runtime.progress.track_items(f"sorting events by {self._key_column}", results, len(blocks)):
                state.add("blocks", array)
                mapped_bytes += array.nbytes
        state.meta["mapped"] = mapped_bytes
        state.update({"starts": self._key_starts, "bounds": self._block_bounds})

    def _get_key_starts(self, block: int) -> np.ndarray:
        first_key, end_key = self._block_bounds[block : block + 2]
        return self._key_starts[first_key : end_key + 1] - self._key_starts[first_key]

    def _partition_runs(self, spill_file: PackWriter) -> Callable[[int], np.ndarray]:
        """Group each run of records by block, and return a function that merges and sorts one block's records."""
        key_field = self._log.load_schema().get_field(self._key_column)
        block_count = len(self._block_bounds) - 1
        blocks_by_key = np.repeat(np.arange(block_count, dtype=np.int32), np.diff(self._block_bounds))
        blocks_by_key[0] = block_count  # the events with an empty key follow the last block
        run_offsets = []
        resident_runs = []
        for records in self._iter_spill_runs() if self._spills else self._log.iter_records():
            record_blocks = blocks_by_key.take(records[:, key_field])
            block_offsets = np.r_[0, np.cumsum(np.bincount(record_blocks, minlength=block_count))]
            run_offsets.append(block_offsets)
            grouped = np.empty_like(records)
            _scatter_records(records, np.arange(len(records)), record_blocks, block_offsets.copy(), grouped)
            if self._spills:
                spill_file.add("records", grouped)
            else:
                resident_runs.append(grouped)
        spilled_runs = spill_file.open_unpublished()

        def read_run(run: int, block: int) -> np.ndarray:
            rows = slice(*run_offsets[run][block : block + 2].tolist())
            return spilled_runs.read_chunk("records", run, rows) if self._spills else resident_runs[run][rows]

        def sort_block(block: int) -> np.ndarray:
            records = np.concatenate([read_run(run, block) for run in range(len(run_offsets))])
            time_order = np.sort(records[:, TIME].astype(np.int64) << 32 | np.arange(len(records))) & LOW_32_BITS
            keys = records[:, key_field] - np.int32(self._block_bounds[block])
            sorted_records = np.empty_like(records)
            _scatter_records(records, time_order, keys, self._get_key_starts(block), sorted_records)
            sorted_records.setflags(write=False)
            return sorted_records

        return sort_block

    def _iter_spill_runs(self) -> Iterator[np.ndarray]:
        """Yield the records in runs larger than the log's chunks, since each block takes one read from each run."""
        pending: list[np.ndarray] = []
        for records in self._log.iter_records():
            pending.append(records)
            if sum(chunk.size for chunk in pending) >= SPILL_RUN_WORDS:
                yield np.concatenate(pending)
                pending = []
        if pending:
            yield np.concatenate(pending)


@kernel(allocates=False)
def _scatter_records(
    records: np.ndarray, order: np.ndarray, buckets: np.ndarray, next_indices: np.ndarray, output: np.ndarray
) -> None:
    """The last step of a counting sort: copy each record, taken in `order`, to `output[next_indices[its bucket]]`."""
    for index in range(len(order)):
        record = np.uint64(order[index])
        bucket = np.uint64(buckets[record])
        destination = np.uint64(next_indices[bucket])
        next_indices[bucket] += 1
        for field in range(records.shape[1]):
            output[destination, field] = records[record, field]
