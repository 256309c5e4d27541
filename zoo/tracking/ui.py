"""The `ui` command. Run as a module, this is the process that serves MLflow's UI."""

import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Unpack

lazy from mlflow.cli import cli as mlflow_cli

from zoo.config.options import Options
from zoo.tracking import child_process
from zoo.tracking.listener import open_tracked_workspace
from zoo.tracking.outbox import Outbox
from zoo.tracking.store import TrackingStore
from zoo_featurestore.errors import UserError

HOST = "127.0.0.1"
POLL_INTERVAL_SECONDS = 0.2


def ui(port: int = 5000, *, sync_only: bool = False, **options: Unpack[Options]) -> None:
    """Log the runs that MLflow lacks, then serve its UI on loopback until Ctrl-C. A tracking server has its own.

    With `sync_only`, serve nothing, and fail if any run was not delivered.
    """
    with open_tracked_workspace({**options, "tracking": True}, require_delivery=sync_only) as workspace:
        outbox = Outbox(workspace.directory)
        store = outbox.store
        should_serve = not sync_only and not store.uri.startswith(("http", "databricks"))
        if should_serve:
            _check_port_available(port)
        runs = workspace.repository.list_runs()
        if not runs and store.sqlite_path and not store.sqlite_path.exists():
            raise UserError(
                f"{workspace.directory} holds no run. Make one with `zoo run`, or give another --workspace."
            )
        for run in runs:
            if options.get("experiment") or options.get("upload_rows") or not outbox.list_sync_markers(run.run_id):
                workspace.hooks.zoo_run_finished(run=run)
    if should_serve:
        _serve_ui(store, port, workspace.log_message)
    elif not sync_only:
        workspace.log_message("The server at MLFLOW_TRACKING_URI has its own UI: open that address.")


def _check_port_available(port: int) -> None:
    if not 1 <= port <= 65535:
        raise UserError(f"--port must be between 1 and 65535, got {port}.")
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise UserError(f"--port {port}: {os.strerror(error.errno or 0)}. Name another port.") from None


def _serve_ui(store: TrackingStore, port: int, log_message: Callable[[str], None]) -> None:
    with (
        suppress(KeyboardInterrupt),
        tempfile.TemporaryFile("w+", errors="replace") as server_log,
        child_process.start_module(
            __name__,
            str(port),
            extra_environment={"MLFLOW_BACKEND_STORE_URI": store.uri},  # a command line would expose a password
            cwd=store.directory,
            start_new_session=True,  # so that the server's processes can be killed as a group
            stdout=server_log,
            stderr=server_log,
        ) as server,
    ):
        while server.poll() is None and not _is_listening(port):
            time.sleep(POLL_INTERVAL_SECONDS)
        if server.poll() is None:
            log_message(f"The MLflow UI is at http://{HOST}:{port}. Ctrl-C ends it.")
        server.wait()
        server_log.seek(0)
        raise UserError(f"The MLflow UI has stopped: {server_log.read()[-500:].strip()}")


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


if __name__ == "__main__":
    child_process.watch_parent(lambda: os.killpg(0, signal.SIGKILL))
    mlflow_cli(["server", "--host", HOST, "--port", sys.argv[1], "--workers", "1", "--no-serve-artifacts"])
