"""Connects the worker process to an MLflow store. It changes the process's working directory and environment."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import sqlalchemy
from filelock import FileLock
from mlflow import MlflowClient

from zoo.tracking.store import TrackingStore

HEALTH_CHECK_TIMEOUT_SECONDS = 10
_TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"


def connect_to_store(store: TrackingStore) -> MlflowClient:
    """Return a client for `store`. Raise within seconds if it is down, where MLflow would retry for minutes."""
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    if store.directory:
        store.directory.mkdir(parents=True, exist_ok=True)
        os.chdir(store.directory)  # MLflow resolves the Default experiment's `mlruns` against it
    if store.sqlite_path and not store.sqlite_path.exists():
        _create_sqlite_store(store.sqlite_path)
    check_store_health(store)
    return MlflowClient(store.uri)


def check_store_health(store: TrackingStore) -> None:
    """Raise if `store` does not respond. The user's `MLFLOW_HTTP_REQUEST_TIMEOUT` replaces the default timeout."""

    def query_database() -> None:
        engine = sqlalchemy.create_engine(store.uri, poolclass=sqlalchemy.NullPool)
        sqlalchemy.inspect(engine).get_table_names()

    def query_server() -> None:
        MlflowClient(store.uri).search_experiments(max_results=1)

    if store.sqlite_path:
        query_database()
    elif store.directory:
        _call_with_timeout(query_database, "Check MLFLOW_TRACKING_URI.")
    elif _TIMEOUT_VARIABLE in os.environ:
        query_server()
    else:
        _call_with_timeout(query_server, f"For a slow server, set {_TIMEOUT_VARIABLE} to a number of seconds.")


def _call_with_timeout(function: Callable[[], object], advice: str) -> None:
    """Call `function` in a daemon thread, because an executor's thread would block the process's exit."""
    future: Future[object] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    if wait([future], HEALTH_CHECK_TIMEOUT_SECONDS).not_done:
        raise TimeoutError(f"No response within {HEALTH_CHECK_TIMEOUT_SECONDS} s. {advice}")
    future.result()


def _create_sqlite_store(path: Path) -> None:
    """Create the database under a temporary name, because an interrupted or concurrent creation corrupts it."""

    def disable_flushing(connection: Any, _: object) -> None:
        """One flush at the end replaces a flush for each table."""
        connection.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")

    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists():
            return
        temporary_path = path.with_name(f".{path.name}.tmp")
        temporary_path.unlink(missing_ok=True)
        temporary_url = sqlalchemy.URL.create("sqlite", database=temporary_path.name)
        sqlalchemy.event.listen(sqlalchemy.Engine, "connect", disable_flushing)
        MlflowClient(temporary_url.render_as_string()).search_experiments()
        sqlalchemy.event.remove(sqlalchemy.Engine, "connect", disable_flushing)
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        temporary_path.rename(path)
