"""A worker process: Uvicorn on the main thread, and a thread that loads the models that the supervisor names."""

import gc
import os
import socket
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from types import FrameType

import uvicorn

from zoo.config.options import create_runtime
from zoo.serving.access import LISTEN_BACKLOG
from zoo.serving.application import ScoringApplication
from zoo.serving.messages import DRAIN_TIMEOUT_SECONDS, Command, LoadResult, ModelSnapshot, WorkerSettings
from zoo.serving.served_model import ServedModel
from zoo_featurestore.errors import UserError

LAME_DUCK_SECONDS = 1  # after SIGTERM, responses close their connections, so none is closed under a client's request
KEEP_ALIVE_SECONDS = 75  # above the 60 seconds for which common load balancers reuse an idle connection
SWITCH_INTERVAL_SECONDS = 0.0005  # the event loop's wait for the GIL while a model loads or a large request is scored


class _Worker(uvicorn.Server):
    def __init__(self, connection: Connection, settings: WorkerSettings) -> None:
        self._connection = connection
        self._settings = settings
        self._application = ScoringApplication(settings.policy)
        self._loaded_model: ServedModel | None = None
        self._may_accept = threading.Event()
        config = uvicorn.Config(
            self._application,
            loop="uvloop",
            http="httptools",
            ws="none",
            lifespan="off",
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=LISTEN_BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_lame_duck=LAME_DUCK_SECONDS,
            timeout_graceful_shutdown=DRAIN_TIMEOUT_SECONDS,
        )
        super().__init__(config)

    def serve_requests(self) -> None:
        """Serve until SIGTERM, or until the supervisor exits."""
        threading.Thread(target=self._follow_supervisor, daemon=True).start()
        if self._settings.is_replacement:
            self._may_accept.wait()
        self.run([socket.socket(fileno=self._settings.listener_descriptor)])

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Start draining. A service manager and the supervisor may both send the signal `sig`."""
        self._application.is_draining = True
        self.should_exit = True

    def _follow_supervisor(self) -> None:
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    self._handle_message(self._connection.recv())
        finally:
            self.should_exit = True
            self._may_accept.set()

    def _handle_message(self, message: ModelSnapshot | Command) -> None:
        match message:
            case ModelSnapshot():
                self._connection.send(self._load_model(message))
            case Command.ACTIVATE:
                assert self._loaded_model
                self._application.metrics.register_model(self._loaded_model)
                self._application.model = self._loaded_model
                self._may_accept.set()
                self._connection.send(LoadResult())
                self._release_models()
            case Command.DISCARD:
                self._release_models()
            case Command.COUNT_FAILURE:
                self._application.metrics.record_load_failure()

    def _load_model(self, snapshot: ModelSnapshot) -> LoadResult:
        try:
            self._loaded_model = ServedModel(snapshot, create_runtime(self._settings.options))
        except UserError as error:
            return LoadResult(str(error))
        except Exception as error:  # no defect of a new model may stop the current one
            return LoadResult(f"{type(error).__name__}: {error}")
        return LoadResult(warnings=self._loaded_model.warnings)

    def _release_models(self) -> None:
        """Free every model that is neither served nor used by a request. A model has reference cycles."""
        self._loaded_model = None
        gc.collect()


def main() -> None:
    """Run a worker on the connection whose file descriptor is the first argument."""
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    gc.freeze()  # later collections skip the imported modules
    connection = Connection(int(sys.argv[1]))
    _Worker(connection, connection.recv()).serve_requests()
    os._exit(0)  # without waiting for a model that is still loading


if __name__ == "__main__":
    main()
