"""DuckDB connections and queries: in-memory databases, with no access to files or the network."""

import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
lazy import duckdb

from zoo_featurestore.errors import UserError
from zoo_featurestore.runtime.memory import MB

MIN_BYTES_PER_THREAD = 32 * MB  # with less, DuckDB runs out of memory instead of spilling
_RESULT_BATCH_ROWS = 1 << 18


class OutOfMemoryError(UserError):
    """A query exceeded its memory limit."""


class SpillLimits(NamedTuple):
    """The resources of a query that spills to `temporary_directory` beyond `memory_bytes`."""

    temporary_directory: Path
    memory_bytes: int
    max_thread_count: int


def quote_identifier(name: str) -> str:
    """Return `name` as a quoted SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def connect_database(temporary_directory: Path | None = None) -> Any:
    """Return a connection to a new database, which may spill below `temporary_directory`."""
    config: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "threads": 1,
        "python_enable_replacements": False,
        # All databases use the same spill file names, so each needs a separate directory.
        "temp_directory": str(temporary_directory / uuid.uuid4().hex) if temporary_directory else "",
    }
    database = duckdb.connect(config=config)
    database.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false").fetchall()
    database.execute("SET enable_external_access = false").fetchall()
    return database


@cache
def _get_shared_database() -> Any:
    """Return the database for small queries, each of which opens a cursor. Thread-local ones crash after a fork."""
    return connect_database()


def fetch_rows(statement: str, parameters: Sequence[object] = ()) -> list[tuple[Any, ...]]:
    """Return all rows of a small `statement` that reads no table, with `parameters` bound."""
    with _get_shared_database().cursor() as database:
        return database.execute(statement, parameters).fetchall()


class BatchStream:
    """A table that DuckDB can scan repeatedly without holding it in memory. Each scan calls `batches`."""

    def __init__(self, batches: Callable[[], Iterable[pa.RecordBatch]]) -> None:
        self._batches = batches
        self._schema = next(iter(batches())).schema

    def __arrow_c_schema__(self) -> object:
        return self._schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self._schema, self._batches()).__arrow_c_stream__()


def run_query(
    statement: str, tables: Mapping[str, BatchStream], error_location: str, spill: SpillLimits | None = None
) -> Iterator[pa.RecordBatch]:
    """Yield the rows of `statement` over `tables`, in at least one batch. With `spill`, their order is arbitrary.

    `error_location` is the prefix of error messages, such as a recipe key.
    """
    connection = connect_database(spill[0]) if spill else _get_shared_database().cursor()
    with connection as database:
        try:
            if spill:
                _apply_limits(database, *spill[1:])
            for name, table in tables.items():
                database.register(name, table)
            reader = database.sql(statement).to_arrow_reader(_RESULT_BATCH_ROWS)
            yield pa.RecordBatch.from_pylist([], reader.schema)
            yield from reader
        except (duckdb.Error, OSError) as error:  # while rows are streamed, Arrow reports DuckDB's errors as OSError
            raise _translate_error(error, error_location) from None


def _apply_limits(database: Any, memory_bytes: int, max_thread_count: int) -> None:
    thread_count = max(1, min(max_thread_count, memory_bytes // MIN_BYTES_PER_THREAD))
    database.execute(f"SET memory_limit = '{memory_bytes // MB}MiB'; SET threads = {thread_count}").fetchall()
    database.execute("SET preserve_insertion_order = false").fetchall()


def _translate_error(error: Exception, error_location: str) -> UserError:
    if "Out of Memory" in str(error):
        return OutOfMemoryError(f"{error_location}: the query does not fit the memory budget. Raise --memory.")
    problem = re.split(r"LINE \d+:|Candidate functions", str(error))[0].strip()
    table = "events.NAME" if error_location.startswith("events.") else "data"
    advice = f" Columns are text unless listed under {table}.numeric." if "VARCHAR" in problem else ""
    return UserError(f"{error_location}: {problem}{advice}")


def evaluate_expression(expression: str, columns: Mapping[str, pa.Array], error_location: str) -> pa.Array:
    """Return the value of `expression` for each row of `columns`, whose keys are the names in the expression."""
    batch = pa.record_batch(dict(columns))
    results = run_query(f"SELECT ({expression}\n) FROM rows", {"rows": BatchStream(lambda: [batch])}, error_location)
    values = pa.concat_arrays([result.column(0) for result in results])
    if len(values) != len(batch):
        raise UserError(
            f"{error_location}: {expression!r} aggregates several rows. Use a count, mean or likelihood feature."
        )
    return values
