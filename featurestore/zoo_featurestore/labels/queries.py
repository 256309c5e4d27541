"""Runs the label queries in DuckDB, within the memory budget."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.sql.database import BatchStream, SpillLimits, run_query


@dataclass(frozen=True)
class QueryRunner:
    """Runs queries with the threads and half the memory of `runtime`. They spill to `temporary_directory`."""

    runtime: Runtime
    temporary_directory: Path

    def iter_batches(self, statement: str, tables: Mapping[str, BatchStream]) -> Iterator[pa.RecordBatch]:
        """Yield the rows of `statement` over `tables`, in at least one batch."""
        memory_bytes = self.runtime.memory.budget_bytes // 2
        limits = SpillLimits(self.temporary_directory, memory_bytes, self.runtime.executor.thread_count)
        return run_query(statement, tables, "labels", limits)
