"""The `serve` command."""

import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Unpack

from zoo.api.arguments import PathLike
from zoo.api.model_lookup import find_model
from zoo.artifacts.run import Run
from zoo.config.options import Options, get_workspace_directory
from zoo.serving.access import AccessPolicy, format_url, open_listener, parse_address
from zoo.serving.messages import WorkerSettings
from zoo.serving.revisions import ModelOrigin
from zoo.serving.supervisor import Supervisor, WatchSettings
from zoo.serving.worker_pool import WorkerPool
from zoo.tracking.model_uri import AliasUri, is_model_uri, parse_model_uri
from zoo.tracking.registry_client import RegistryClient
from zoo.workspace.session import open_workspace
from zoo_featurestore.errors import UserError
from zoo_featurestore.graph.event_inputs import list_inputs

MAX_WORKER_COUNT = 256
MIN_POLL_SECONDS = 0.01
MAX_POLL_SECONDS = 3600


def serve(
    model: PathLike | Run,
    *,
    port: int = 8000,
    host: str = "127.0.0.1",
    workers: int = 1,
    watch: bool = False,
    poll_interval: float = 1.0,
    events: PathLike | Sequence[PathLike] | None = None,
    token_file: PathLike | None = None,
    **options: Unpack[Options],
) -> None:
    """Serve `model` over HTTP on `host` and `port`, in `workers` processes, until SIGTERM or Ctrl-C.

    `events` are the paths of newer event logs. `watch` checks them and `model` every `poll_interval` seconds, and
    swaps in what has changed. A `host` other than loopback requires a token, in `token_file` or ZOO_SERVE_TOKEN.
    """
    if not 1 <= workers <= MAX_WORKER_COUNT:
        raise UserError(f"--workers must be from 1 to {MAX_WORKER_COUNT}, got {workers}.")
    if not MIN_POLL_SECONDS <= poll_interval <= MAX_POLL_SECONDS:
        raise UserError(f"--poll-interval must be from {MIN_POLL_SECONDS} to {MAX_POLL_SECONDS}, got {poll_interval}.")
    address = parse_address(host)
    policy = AccessPolicy.from_address(address, None if token_file is None else Path(token_file).expanduser())
    event_paths = tuple(map(os.fsdecode, list_inputs(events)))
    log_message = partial(_print_message, options.get("quiet", False))
    with suppress(KeyboardInterrupt), _interrupt_on_sigterm(), ExitStack() as stack:
        stack.enter_context(open_workspace({**options, "quiet": True}))  # validates `options`, and reports file errors
        listener = stack.enter_context(open_listener(address, port))
        locator = stack.enter_context(closing(_ModelLocator(model, options)))
        locator.locate_model()  # an unknown model is refused before any worker starts
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="zoo-serve-")))
        worker_options: Options = {"threads": options.get("threads") or 1, "memory": options.get("memory")}
        settings = WorkerSettings(policy, worker_options, listener.fileno())
        pool = stack.enter_context(WorkerPool(settings, workers, directory, log_message))
        stack.callback(listener.close)  # before the drain, so that new connections are refused and not left queued
        watch_settings = WatchSettings(locator.locate_model, event_paths, watch, poll_interval)
        supervisor = Supervisor(pool, watch_settings, directory, log_message)
        if not watch:
            locator.close()
        log_message(f"Serving {supervisor.snapshot.source} at {format_url(listener)}")
        supervisor.supervise_workers()


class _ModelLocator:
    """Resolves `reference` repeatedly in the workspace of `options`, and downloads a version only when it is new."""

    def __init__(self, reference: PathLike | Run, options: Options) -> None:
        self._reference = reference
        self._options: Options = {**options, "quiet": True}
        self._client: RegistryClient | None = None
        self._origin: ModelOrigin | None = None

    def locate_model(self) -> ModelOrigin:
        """Return the model that the reference names now."""
        if is_model_uri(self._reference):
            return self._locate_registered_model()
        with open_workspace(self._options) as workspace:
            location = find_model(workspace, self._reference)
        if location.run is None:
            self._reference = location.directory  # while the export is absent, its name must not match a run
        directory = location.directory.resolve()
        return ModelOrigin(directory, str(directory))

    def _locate_registered_model(self) -> ModelOrigin:
        source = str(self._reference)
        uri = parse_model_uri(source)
        if isinstance(uri, AliasUri):
            self._client = self._client or RegistryClient(get_workspace_directory(self._options))
            source = str(self._client.resolve_alias(uri))
        if self._origin is None or self._origin.source != source or not self._origin.directory.exists():
            with open_workspace(self._options) as workspace:
                self._origin = ModelOrigin(find_model(workspace, source).directory, source)
        return self._origin

    def close(self) -> None:
        """Stop the registry's child process."""
        if self._client:
            self._client.close()


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise `KeyboardInterrupt`, as Ctrl-C does. Only the main thread receives signals."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        yield


def _print_message(quiet: bool, text: str) -> None:
    if not quiet:
        with suppress(OSError):  # a full disk or a closed pipe under the log must not stop the server
            print(text, file=sys.stderr, flush=True)
