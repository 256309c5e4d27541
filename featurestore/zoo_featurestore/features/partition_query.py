"""Runs a per-key SQL aggregation over partitions, within a memory limit."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.sql import database

MAX_IN_MEMORY_PARTITIONS = 4  # up to this, opening a database that can spill takes longer than the query
MAX_KEY_SLICES = 16
SLICE_FACTOR = 4


def query_partitions(
    statement: str,
    read_batch: Callable[[int], Mapping[str, Any]],
    partitions: Sequence[int],
    runtime: Runtime,
    memory_bytes: int,
    temporary_directory: Path,
) -> Iterator[pa.RecordBatch]:
    """Run `statement` over the table `rows`, which is `read_batch(index)` for each of `partitions`.

    DuckDB spills to `temporary_directory` above `memory_bytes`. It sometimes fails to spill a growing hash table in
    time; the statement is then retried on slices of the keys, so it must treat each `key` independently.
    """
    spill = None
    if len(partitions) > MAX_IN_MEMORY_PARTITIONS:
        spill = database.SpillLimits(temporary_directory, memory_bytes, runtime.executor.threads_per_task)

    def read_slice(slice_index: int, slice_count: int) -> Iterator[pa.RecordBatch]:
        for partition in partitions:
            runtime.progress.check_cancelled()
            batch = pa.record_batch(dict(read_batch(partition)))
            yield batch if slice_count == 1 else batch.filter(batch["key"].to_numpy() % slice_count == slice_index)

    def query_slice(slice_index: int, slice_count: int) -> Iterator[pa.RecordBatch]:
        tables = {"rows": database.BatchStream(partial(read_slice, slice_index, slice_count))}
        try:
            results = deque(database.run_query(statement, tables, "SQL", spill))
        except database.OutOfMemoryError:
            if slice_count >= MAX_KEY_SLICES:
                raise
            for offset in range(SLICE_FACTOR):
                yield from query_slice(slice_index + offset * slice_count, SLICE_FACTOR * slice_count)
            return
        while results:
            yield results.popleft()

    return query_slice(0, 1)
