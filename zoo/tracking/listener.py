"""The command's side of tracking: it adds jobs to the outbox, and starts the worker when there are any."""

import os
import shutil
import sqlite3
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from zoo.artifacts.run import Run
from zoo.config.options import Options, get_workspace_directory, is_tracking_enabled
from zoo.core.hooks import hook
from zoo.tracking import child_process
from zoo.tracking.jobs import BacktestJob, ExperimentRef, FileJob, RunJob, TrialJob
from zoo.tracking.outbox import Outbox
from zoo.tracking.sqlite_tables import relocate_artifacts
from zoo.workspace.output import replace_atomically
from zoo.workspace.session import Workspace, open_workspace
from zoo_featurestore.errors import UserError
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.storage.array_file import compute_file_digest

WORKER_MEMORY_BYTES = 400_000_000
MIN_CONCURRENT_MEMORY_BYTES = 3_000_000_000  # with a smaller data budget, the worker starts after the work


@contextmanager
def open_tracked_workspace(options: Options, *, require_delivery: bool = False) -> Iterator[Workspace]:
    """Open the workspace of `options` like `open_workspace`, and deliver its pending jobs to MLflow at the end.

    An undelivered job causes a warning, or a UserError if `require_delivery` is set.
    """
    if not is_tracking_enabled(options):
        with open_workspace(options) as workspace:
            yield workspace
        return
    listener = TrackingListener(options)
    with open_workspace(options, listener) as workspace:
        workspace.exit_stack.callback(listener.stop_worker)
        listener.prepare_workspace(workspace)
        try:
            yield workspace
        except Exception:
            if listener.has_new_runs:  # those that finished before the failure
                listener.flush_outbox(workspace)
            raise
        listener.flush_outbox(workspace, require_delivery)


def reserve_worker_memory(runtime: Runtime) -> bool:
    """Take the memory of one MLflow process from the budget of `runtime`. Return False if the budget is too small."""
    if runtime.memory.budget_bytes < MIN_CONCURRENT_MEMORY_BYTES:
        return False
    runtime.memory.budget_bytes -= WORKER_MEMORY_BYTES
    runtime.memory.overhead_bytes += WORKER_MEMORY_BYTES
    return True


def log_file(workspace: Workspace, run: Run, path: Path) -> None:
    """Add the file at `path` to the artifacts of `run`. It may be sent to a server, so it must contain no rows."""
    if not is_tracking_enabled(workspace.options):
        return
    outbox = Outbox(workspace.directory)
    outbox.directory.mkdir(parents=True, exist_ok=True)
    staged_name = f"{run.run_id}.{compute_file_digest(path).hex()}.file"
    with replace_atomically(outbox.directory / staged_name) as temporary_path:
        shutil.copyfile(path, temporary_path)
    experiment = ExperimentRef.from_settings(workspace.options.get("experiment"), run.recipe)
    outbox.add_job(FileJob(experiment, run.run_id, staged_name, path.name))


def log_trial(
    workspace: Workspace,
    recipe_name: str,
    study_name: str,
    trial_number: int,
    params: Mapping[str, Any],
    metrics: Mapping[str, float],
) -> None:
    """Log a tuning trial as a child of the MLflow run named `study_name`. A repeated call logs nothing new."""
    if is_tracking_enabled(workspace.options):
        experiment = ExperimentRef.from_settings(workspace.options.get("experiment"), recipe_name)
        Outbox(workspace.directory).add_job(TrialJob(experiment, study_name, trial_number, dict(params), dict(metrics)))


def log_backtest(
    workspace: Workspace, recipe_name: str, params: Mapping[str, Any], metrics: Mapping[str, Sequence[float]], page: str
) -> None:
    """Log a backtest of `recipe_name` as one MLflow run, with `params`, series of `metrics` and the HTML `page`."""
    if is_tracking_enabled(workspace.options):
        experiment = ExperimentRef.from_settings(workspace.options.get("experiment"), recipe_name)
        Outbox(workspace.directory).add_job(BacktestJob(experiment, dict(params), dict(metrics), page))


class TrackingListener:
    """Receives the run hooks of one command, and controls its worker process."""

    def __init__(self, options: Options) -> None:
        self.has_new_runs = False
        self._options = options
        self._outbox = Outbox(get_workspace_directory(options))
        self._worker: subprocess.Popen[str] | None = None
        self._is_concurrent = False

    def prepare_workspace(self, workspace: Workspace) -> None:
        """Reserve the worker's memory, and handle a deleted SQLite store or a moved workspace."""
        self._is_concurrent = reserve_worker_memory(workspace.runtime)
        database_path = self._outbox.store.sqlite_path
        if database_path is None:
            return
        if not database_path.exists():
            for sync_marker in self._outbox.list_sync_markers():
                sync_marker.unlink(missing_ok=True)
        elif self._outbox.store.is_in_workspace:
            try:
                relocate_artifacts(database_path)
            except sqlite3.Error as error:
                advice = "If it is corrupt, delete it; `zoo ui` then rebuilds it."
                workspace.log_message(f"Warning: {database_path}: {error}. {advice}")

    @hook
    def zoo_run_started(self, name: str) -> None:
        """Start the worker early, so that it imports MLflow during training."""
        if self._is_concurrent:
            self._start_worker()

    @hook
    def zoo_run_finished(self, run: Run) -> None:
        """Add a job for `run`, unless it has been delivered."""
        experiment = ExperimentRef.from_settings(self._options.get("experiment"), run.recipe)
        upload_rows = self._options.get("upload_rows", False)
        sync_markers = [self._outbox.get_sync_marker(run.run_id, experiment, rows) for rows in (upload_rows, True)]
        if not any(map(Path.exists, sync_markers)):
            self._outbox.add_job(RunJob(experiment, run.run_id, upload_rows))
            self.has_new_runs = True

    def flush_outbox(self, workspace: Workspace, require_delivery: bool = False) -> None:
        """Wait for the worker and display its messages. With `require_delivery`, raise UserError if a job failed."""
        if self._outbox.list_pending_jobs():
            worker = self._start_worker()
        elif self._worker and self.has_new_runs:  # it has finished the jobs, but may have errors to report
            worker = self._worker
        else:
            return
        assert worker.stdin and worker.stdout
        with suppress(BrokenPipeError):  # the worker has already exited
            os.write(worker.stdin.fileno(), b".")
        messages = worker.stdout.read().splitlines()
        exit_code = worker.wait()
        if exit_code and not messages:
            messages.append(f"Warning: the MLflow process exited with code {exit_code}. The next command tries again.")
        if exit_code and require_delivery:
            reasons = " ".join(message.removeprefix("Warning: ") for message in messages)
            raise UserError(f"Synchronization failed: {reasons}")
        for message in messages:
            workspace.log_message(message)

    def stop_worker(self) -> None:
        """Kill the worker, if there is one, and wait for it to exit."""
        if self._worker:
            with self._worker:
                self._worker.kill()

    def _start_worker(self) -> subprocess.Popen[str]:
        if self._worker is None:
            workspace_path = str(self._outbox.workspace_directory)
            self._worker = child_process.start_module(
                "zoo.tracking.worker", workspace_path, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
        return self._worker
