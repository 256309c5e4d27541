"""The supervisor's worker processes, which change models together."""

import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from zoo.serving.access import TOKEN_VARIABLE
from zoo.serving.messages import DRAIN_TIMEOUT_SECONDS, Command, LoadResult, ModelSnapshot, WorkerSettings
from zoo_featurestore.errors import UserError

EXIT_TIMEOUT_SECONDS = DRAIN_TIMEOUT_SECONDS + 5


class _WorkerProcess:
    def __init__(self, settings: WorkerSettings, directory: Path) -> None:
        self._connection, child_connection = multiprocessing.Pipe()
        environment = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(directory), "TMPDIR": str(directory)}
        environment.pop(TOKEN_VARIABLE, None)
        with child_connection:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "zoo.serving.worker", str(child_connection.fileno())],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=(child_connection.fileno(), settings.listener_descriptor),
                process_group=0,  # Ctrl-C reaches only the supervisor, which then drains the workers
            )
        self.send_message(settings)

    def send_message(self, message: WorkerSettings | ModelSnapshot | Command) -> None:
        with suppress(ConnectionError):  # `restart_workers` replaces a worker that has exited
            self._connection.send(message)

    def receive_result(self) -> LoadResult:
        try:
            return self._connection.recv()
        except EOFError, ConnectionError:
            return LoadResult(f"A worker exited with code {self.process.wait()} while it loaded the model.")

    def kill_process(self) -> None:
        self.process.kill()
        self.process.wait()
        self._connection.close()


class WorkerPool:
    """`worker_count` processes with `settings`, whose files are in `directory`. Leaving its context drains them."""

    def __init__(
        self, settings: WorkerSettings, worker_count: int, directory: Path, log_message: Callable[[str], None]
    ) -> None:
        self._settings = settings
        self._directory = directory
        self._log_message = log_message
        self._workers = [_WorkerProcess(settings, directory) for _ in range(worker_count)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        deadline = time.monotonic() + EXIT_TIMEOUT_SECONDS
        try:
            for worker in self._workers:
                worker.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                for worker in self._workers:
                    worker.process.wait(deadline - time.monotonic())
        finally:
            for worker in self._workers:
                worker.kill_process()

    def load_snapshot(self, snapshot: ModelSnapshot) -> None:
        """Load `snapshot` in every worker, without serving it yet. Raise `UserError` if any of them fails."""
        for warning in _load_in_workers(self._workers, snapshot):
            self._log_message(f"Warning: {warning}")

    def activate_snapshot(self) -> None:
        """Serve the loaded snapshot, and wait until every worker does so or has exited."""
        _exchange_message(self._workers, Command.ACTIVATE)

    def discard_snapshot(self) -> None:
        """Free the loaded snapshot in every worker."""
        for worker in self._workers:
            worker.send_message(Command.DISCARD)

    def count_failure(self) -> None:
        """Add one to the metric of failed loads."""
        self._workers[0].send_message(Command.COUNT_FAILURE)

    def restart_workers(self, snapshot: ModelSnapshot) -> None:
        """Replace each worker that has exited by one that serves `snapshot`. Raise `UserError` if that fails."""
        for index, worker in enumerate(self._workers):
            if (exit_code := worker.process.poll()) is None:
                continue
            self._log_message(f"Worker {worker.process.pid} exited with code {exit_code}. Starting another.")
            worker.kill_process()
            replacement = _WorkerProcess(replace(self._settings, is_replacement=True), self._directory)
            self._workers[index] = replacement
            _load_in_workers([replacement], snapshot)
            _exchange_message([replacement], Command.ACTIVATE)


def _exchange_message(workers: Sequence[_WorkerProcess], message: ModelSnapshot | Command) -> list[LoadResult]:
    """Send `message` to all of `workers`, which then work in parallel, and return their answers."""
    for worker in workers:
        worker.send_message(message)
    return [worker.receive_result() for worker in workers]


def _load_in_workers(workers: Sequence[_WorkerProcess], snapshot: ModelSnapshot) -> tuple[str, ...]:
    """Load `snapshot` in `workers`, and return the warnings."""
    results = _exchange_message(workers, snapshot)
    for result in results:
        if result.error is not None:
            raise UserError(f"Cannot load {snapshot.source}: {result.error}")
    return results[0].warnings
