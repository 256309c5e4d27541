"""The requests that a command makes of MLflow's registry and artifact store. Arguments and results are JSON values."""

from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient, MlflowException

from zoo.tracking.alias_update import AliasUpdate
from zoo.tracking.jobs import ExperimentRef, RunJob
from zoo.tracking.mlflow_logger import MlflowLogger
from zoo.tracking.model_uri import AliasUri
from zoo.tracking.outbox import Outbox
from zoo.tracking.row_data import HELD_OUT_ARTIFACT, HELD_OUT_FILE_NAMES
from zoo_featurestore.errors import UserError

_MODEL_FILES_ARTIFACT = "model/data/model"  # without the wheels and the loader's name, which are never downloaded
_MAX_LISTED_MODELS = 1000


class RegistryOperations:
    """Executes the requests of a `RegistryClient` through `client`, for the workspace of `outbox`."""

    def __init__(self, client: MlflowClient, outbox: Outbox) -> None:
        self._client = client
        self._outbox = outbox

    def find_alias(self, name: str, alias: str) -> dict[str, Any]:
        """Return the `version` of `alias` in the model `name`, or else the known `aliases` or model `names`."""
        try:
            aliases = self._client.get_registered_model(name).aliases
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            models = self._client.search_registered_models(max_results=_MAX_LISTED_MODELS)
            return {"names": [model.name for model in models]}
        return {"version": int(aliases[alias])} if alias in aliases else {"aliases": list(aliases)}

    def get_version_run_id(self, name: str, version: int) -> str:
        """Return the id of the MLflow run whose `model` artifact is `version` of the model `name`."""
        mlflow_run_id = self._client.get_model_version(name, str(version)).run_id
        location = self._client.get_model_version_download_uri(name, str(version)).rstrip("/")
        model_paths = (f"/{mlflow_run_id}/model", f"/{mlflow_run_id}/artifacts/model")
        if not mlflow_run_id or not location.endswith(model_paths):
            raise UserError(
                f"models:/{name}/{version} is not the `model` artifact of a clickzoo run. "
                "Register a model with --promote, or from runs:/ID/model."
            )
        return mlflow_run_id

    def download_run(self, mlflow_run_id: str, output_directory: str, include_held_out: bool) -> None:
        """Write the stored model of `mlflow_run_id` to `output_directory`/run/model.

        With `include_held_out`, add `run.json`, `rows` and `scores`, which completes the layout of a run.
        """
        artifact_names = self._list_artifacts(mlflow_run_id)
        is_zoo_run = "zoo.id" in self._client.get_run(mlflow_run_id).data.tags
        if not is_zoo_run:
            raise UserError(f"runs:/{mlflow_run_id} was not logged by clickzoo.")
        required_names = {"model": "model"}
        if include_held_out:
            required_names[HELD_OUT_ARTIFACT] = "held-out predictions"
        for name, description in required_names.items():
            if name not in artifact_names:
                raise UserError(
                    f"runs:/{mlflow_run_id} has no {description} in MLflow: row-level data is sent only with "
                    "--upload-rows. In the workspace that trained it, run `zoo ui --sync-only --upload-rows`."
                )
        artifact_paths = [_MODEL_FILES_ARTIFACT]
        if include_held_out:
            artifact_paths += ["run.json", *(f"{HELD_OUT_ARTIFACT}/{name}" for name in HELD_OUT_FILE_NAMES)]
        run_directory = Path(output_directory, "run")
        run_directory.mkdir()
        for artifact_path in artifact_paths:
            local_path = Path(self._client.download_artifacts(mlflow_run_id, artifact_path, output_directory))
            local_path.rename(run_directory / local_path.name)

    def log_run(self, experiment: Any, run_id: str, upload_rows: bool) -> str:
        """Log the workspace's run `run_id` with its model unless MLflow has both, and return the MLflow run id."""
        job = RunJob(ExperimentRef.from_json(experiment), run_id, upload_rows)
        logger = MlflowLogger(self._client, self._outbox)
        with self._lock_outbox():
            sync_marker = self._outbox.get_sync_marker(run_id, job.experiment, upload_rows)
            if sync_marker.exists() and not self._has_model(sync_marker.read_text()):
                sync_marker.unlink()
            mlflow_run_id = logger.log_run(job)
        if mlflow_run_id is None:
            raise UserError(f"The run {run_id} was removed from the workspace before it could be registered.")
        return mlflow_run_id

    def log_export(self, experiment: Any, directory: str) -> str:
        """Log the stored model in `directory` unless MLflow has it, and return the MLflow run id."""
        with self._lock_outbox():
            logger = MlflowLogger(self._client, self._outbox)
            return logger.log_export(ExperimentRef.from_json(experiment), Path(directory))

    def move_alias(self, name: str, alias: str, expected_version: int | None, mlflow_run_id: str) -> int:
        """Register the model of `mlflow_run_id`, move `alias` to it from `expected_version`, and return the version."""
        return AliasUpdate(self._client, AliasUri(name, alias), expected_version, mlflow_run_id).execute()

    def _lock_outbox(self) -> FileLock:
        """Return the lock that the tracking worker holds while it delivers jobs."""
        self._outbox.directory.mkdir(parents=True, exist_ok=True)
        return FileLock(self._outbox.directory / "lock")

    def _list_artifacts(self, mlflow_run_id: str) -> set[str]:
        return {artifact.path for artifact in self._client.list_artifacts(mlflow_run_id)}

    def _has_model(self, mlflow_run_id: str) -> bool:
        try:
            is_active = self._client.get_run(mlflow_run_id).info.lifecycle_stage == "active"
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False
        return is_active and bool(self._client.list_artifacts(mlflow_run_id, _MODEL_FILES_ARTIFACT))
