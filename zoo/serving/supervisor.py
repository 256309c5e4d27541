"""The main process of the server, which gives the workers their models and replaces those that exit."""

import math
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from zoo.serving.messages import ModelSnapshot
from zoo.serving.revisions import ModelOrigin, Revision, copy_model
from zoo.serving.worker_pool import WorkerPool
from zoo_featurestore.errors import UserError

RETRY_INTERVAL_SECONDS = 60  # for a revision that failed to load, in case the cause was temporary


@dataclass(frozen=True)
class WatchSettings:
    """`locate_model` is called once, or every `interval_seconds` if `is_enabled`. `events` are newer event logs."""

    locate_model: Callable[[], ModelOrigin]
    events: tuple[str, ...]
    is_enabled: bool
    interval_seconds: float


class Supervisor:
    """Keeps `pool` serving the model of `watch`, whose copies go to `directory`. It reports to `log_message`."""

    def __init__(
        self, pool: WorkerPool, watch: WatchSettings, directory: Path, log_message: Callable[[str], None]
    ) -> None:
        self._pool = pool
        self._watch = watch
        self._directory = directory
        self._log_message = log_message
        self._polled_revision: Revision | None = None
        self._retry_time = -math.inf
        self._last_error = ""
        self._served_revision = self._read_revision()
        self.snapshot = self._activate_revision(self._served_revision)

    def supervise_workers(self) -> None:
        """Poll the workers and the model until an exception, such as `KeyboardInterrupt`, is raised."""
        while True:
            time.sleep(self._watch.interval_seconds)
            self._pool.restart_workers(self.snapshot)
            if not self._watch.is_enabled:
                continue
            try:
                self._poll_model()
            except (UserError, OSError) as error:
                self._report_failure(str(error))

    def _read_revision(self) -> Revision:
        return Revision.from_origin(self._watch.locate_model(), self._watch.events)

    def _poll_model(self) -> None:
        revision = self._read_revision()
        if revision != self._polled_revision:  # a writer may still be active: wait for two equal polls
            self._polled_revision = revision
            self._retry_time = -math.inf
        elif revision == self._served_revision:
            self._last_error = ""
        elif time.monotonic() >= self._retry_time:
            self._retry_time = time.monotonic() + RETRY_INTERVAL_SECONDS
            previous_snapshot = self.snapshot
            self.snapshot = self._activate_revision(revision)
            self._served_revision = revision
            shutil.rmtree(previous_snapshot.directory)
            self._log_message(f"Now serving {self.snapshot.source}.")

    def _activate_revision(self, revision: Revision) -> ModelSnapshot:
        """Serve `revision` in every worker and return its snapshot, or raise and leave every worker unchanged."""
        origin = revision.origin
        snapshot = ModelSnapshot(Path(tempfile.mkdtemp(dir=self._directory)), origin.source, self._watch.events)
        try:
            copy_model(origin.directory, snapshot.directory)
            self._pool.load_snapshot(snapshot)
            is_swap = self._polled_revision is not None
            if is_swap and Revision.from_origin(origin, self._watch.events) != revision:
                raise UserError(f"{origin.source} or its events changed during loading.")
        except UserError, OSError:
            self._pool.discard_snapshot()
            shutil.rmtree(snapshot.directory)
            raise
        self._pool.activate_snapshot()
        return snapshot

    def _report_failure(self, error: str) -> None:
        self._pool.count_failure()
        if error != self._last_error:
            self._log_message(f"Warning: still serving the previous model. {error}")
        self._last_error = error
