"""Resolves model URIs for one command, and caches the models that it downloads.

tracking/downloads/<store>.<MLflow run id>.model/model      a model
tracking/downloads/<store>.<MLflow run id>.run/             a run, with its held-out predictions

A download is data: it is validated like any stored model, and the wheels beside it in MLflow are never fetched.
"""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from zoo.artifacts.run import Run
from zoo.artifacts.stored_model import StoredModel
from zoo.tracking.listener import reserve_worker_memory
from zoo.tracking.model_uri import AliasUri, ModelUri, RunUri, VersionUri
from zoo.tracking.outbox import Outbox
from zoo.tracking.registry_client import RegistryClient
from zoo.workspace.session import Workspace
from zoo_featurestore.errors import UserError
from zoo_featurestore.storage.array_checks import refuse_malformed, require_stored
from zoo_featurestore.storage.array_file import CorruptFileError, Pack

DOWNLOADS_DIRECTORY = Path("tracking", "downloads")
_RUN_ID = re.compile(r"[0-9a-f]+")  # run ids become parts of file names


@dataclass(frozen=True)
class ModelLocation:
    """The `directory` of a stored model, and its `run`, which is None for an export and for a downloaded model."""

    directory: Path
    run: Run | None
    mlflow_run_id: str | None = None  # set if a URI named the model


class ModelRegistry:
    """The MLflow store as one command of `workspace` sees it: an alias is resolved once, and keeps that version."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._client = workspace.exit_stack.enter_context(RegistryClient(workspace.directory))
        self._keeps_connection: bool | None = None
        self._connection_depth = 0
        self._versions: dict[AliasUri, VersionUri] = {}
        self.store = self._client.store

    @contextmanager
    def connect(self) -> Iterator[RegistryClient]:
        """Yield the client. Under a small memory budget, its process ends with the outermost block."""
        if self._keeps_connection is None:
            self._keeps_connection = reserve_worker_memory(self._workspace.runtime)
        self._connection_depth += 1
        try:
            yield self._client
        finally:
            self._connection_depth -= 1
            if not self._connection_depth and not self._keeps_connection:
                self._client.close()

    def resolve_alias(self, uri: AliasUri) -> VersionUri:
        """Return the version that `uri` had when this command first asked."""
        if uri not in self._versions:
            with self.connect() as client:
                self._versions[uri] = client.resolve_alias(uri)
            self._workspace.log_message(f"{uri} is version {self._versions[uri].version}.")
        return self._versions[uri]

    def fetch_model(self, uri: ModelUri, include_held_out: bool = False) -> ModelLocation:
        """Return the workspace's own run for `uri`, or else its download: a complete run if `include_held_out`."""
        with self.connect() as client:
            if isinstance(uri, AliasUri):
                uri = self.resolve_alias(uri)
            mlflow_run_id = uri.mlflow_run_id if isinstance(uri, RunUri) else client.get_run_id(uri)
            if run := self._find_local_run(mlflow_run_id):
                return ModelLocation(run.model, run, mlflow_run_id)
            directory = self._fetch_download(client, mlflow_run_id, include_held_out)
        return ModelLocation(directory / "model", Run.open(directory) if include_held_out else None, mlflow_run_id)

    def _find_local_run(self, mlflow_run_id: str) -> Run | None:
        for sync_marker in Outbox(self._workspace.directory).list_sync_markers():
            directory = self._workspace.directory / "runs" / sync_marker.name.partition(".")[0]
            if sync_marker.read_text() == mlflow_run_id and directory.is_dir():
                return Run.open(directory)
        return None

    def _fetch_download(self, client: RegistryClient, mlflow_run_id: str, include_held_out: bool) -> Path:
        if not mlflow_run_id.isalnum():
            raise UserError(f"MLflow returned the invalid run id {mlflow_run_id!r}.")
        name = f"{self.store.key}.{mlflow_run_id}.{'run' if include_held_out else 'model'}"
        directory = self._workspace.ensure_subdirectory(str(DOWNLOADS_DIRECTORY)) / name
        with FileLock(self._workspace.ensure_subdirectory("locks") / name):
            with suppress(CorruptFileError):  # absent, or corrupted since its download
                _verify_download(directory, include_held_out)
                return directory
            with tempfile.TemporaryDirectory(dir=self._workspace.temporary_directory) as temporary_directory:
                download = client.download_run(mlflow_run_id, Path(temporary_directory), include_held_out)
                try:
                    _verify_download(download, include_held_out)
                except CorruptFileError as error:
                    cause = str(error).replace(f"{download}/", "")
                    raise CorruptFileError(f"The copy of runs:/{mlflow_run_id} in MLflow is invalid: {cause}") from None
                shutil.rmtree(directory, ignore_errors=True)
                download.rename(directory)
        return directory


def _verify_download(directory: Path, include_held_out: bool) -> None:
    """Raise `CorruptFileError` unless the manifests in `directory` are valid and each array file has its checksum."""
    with refuse_malformed(directory / "model"):
        model = StoredModel.from_directory(directory / "model")
        require_stored(_RUN_ID.fullmatch(model.run_summary.run_id), "run_id", "must be hexadecimal")
        for path in model.file_paths.values():
            Pack.open(path)
        if include_held_out:
            run = Run.open(directory)
            run_ids = [run.run_id, *run.members.values()]
            require_stored(all(map(_RUN_ID.fullmatch, run_ids)), "run.json", "must have hexadecimal run ids")
            run.rows()
            run.scores()


_registries: dict[Workspace, ModelRegistry] = {}


def get_model_registry(workspace: Workspace) -> ModelRegistry:
    """Return the one `ModelRegistry` of the open `workspace`."""
    if workspace not in _registries:
        _registries[workspace] = ModelRegistry(workspace)
        workspace.exit_stack.callback(_registries.pop, workspace)
    return _registries[workspace]
