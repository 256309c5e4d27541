"""The command's side of the model registry. MLflow is imported only by a child process, on the first request."""

import json
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

from zoo.tracking import child_process
from zoo.tracking.jobs import ExperimentRef
from zoo.tracking.model_uri import AliasUri, VersionUri
from zoo.tracking.store import TrackingStore
from zoo_featurestore.errors import UserError, format_suggestion

MIN_MISSPELLING_SIMILARITY = 0.8


class AliasNotFoundError(UserError):
    """The registry has answered that an alias does not exist. `is_near_match` is set if a similar name does."""

    def __init__(self, uri: AliasUri, problem: str, unknown_name: str, known_names: Sequence[str]) -> None:
        super().__init__(f"{uri}: {problem}. {format_suggestion(unknown_name, known_names)}")
        folded_names = [name.casefold() for name in known_names]
        self.is_near_match = bool(
            get_close_matches(unknown_name.casefold(), folded_names, 1, MIN_MISSPELLING_SIMILARITY)
        )


class RegistryClient:
    """A connection to the MLflow store of `workspace_directory`, for one thread. Every failure is a `UserError`."""

    def __init__(self, workspace_directory: Path) -> None:
        self.store = TrackingStore.from_environment(workspace_directory)
        self._workspace_directory = workspace_directory.absolute()
        self._worker: subprocess.Popen[str] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the child process. A later request starts another."""
        if self._worker:
            with suppress(BrokenPipeError), self._worker:
                self._worker.kill()
            self._worker = None

    def resolve_alias(self, uri: AliasUri) -> VersionUri:
        """Return the version that `uri` points to now. Raise `AliasNotFoundError` if the registry has none."""
        if problem := self._describe_missing_store():
            raise AliasNotFoundError(uri, problem, uri.name, [])
        result = self._request(f"Resolving {uri}", "find_alias", name=uri.name, alias=uri.alias)
        if "names" in result:
            raise AliasNotFoundError(uri, f"there is no registered model {uri.name!r}", uri.name, result["names"])
        if "aliases" in result:
            raise AliasNotFoundError(uri, f"the model has no alias {uri.alias!r}", uri.alias, result["aliases"])
        return VersionUri(uri.name, result["version"])

    def get_run_id(self, uri: VersionUri) -> str:
        """Return the id of the MLflow run whose model is registered as `uri`."""
        if problem := self._describe_missing_store():
            raise UserError(f"{uri}: {problem}.")
        return self._request(f"Resolving {uri}", "get_version_run_id", name=uri.name, version=uri.version)

    def download_run(self, mlflow_run_id: str, output_directory: Path, include_held_out: bool) -> Path:
        """Download the model of `mlflow_run_id` below `output_directory`, and return the directory above it.

        With `include_held_out`, that directory is a complete run.
        """
        if problem := self._describe_missing_store():
            raise UserError(f"runs:/{mlflow_run_id}: {problem}.")
        self._request(
            f"Downloading runs:/{mlflow_run_id}",
            "download_run",
            mlflow_run_id=mlflow_run_id,
            output_directory=str(output_directory),
            include_held_out=include_held_out,
        )
        return output_directory / "run"

    def log_run(self, experiment: ExperimentRef, run_id: str, upload_rows: bool) -> str:
        """Log the workspace's run `run_id` to `experiment` with `upload_rows`, and return its MLflow run id."""
        arguments = {"experiment": experiment.to_json(), "run_id": run_id, "upload_rows": upload_rows}
        return self._request("Uploading the model", "log_run", **arguments)

    def log_export(self, experiment: ExperimentRef, directory: Path) -> str:
        """Log the stored model in `directory` to `experiment`, and return its MLflow run id."""
        arguments = {"experiment": experiment.to_json(), "directory": str(directory)}
        return self._request("Uploading the model", "log_export", **arguments)

    def move_alias(self, target: AliasUri, expected: VersionUri | None, mlflow_run_id: str) -> VersionUri:
        """Register the model of `mlflow_run_id` and move `target` to it, unless `target` has left `expected`."""
        version = self._request(
            f"Moving {target}, which now points to the earlier model or to this one,",
            "move_alias",
            name=target.name,
            alias=target.alias,
            expected_version=expected.version if expected else None,
            mlflow_run_id=mlflow_run_id,
        )
        return VersionUri(target.name, version)

    def _describe_missing_store(self) -> str:
        """A lookup must not create the SQLite store that it is about to find empty."""
        path = self.store.sqlite_path
        if path and not path.exists():
            return f"there is no MLflow store at {path}. MLFLOW_TRACKING_URI selects another"
        return ""

    def _request(self, action: str, operation: str, **arguments: Any) -> Any:
        response = self._exchange({"operation": operation, "arguments": arguments})
        if "error" in response:
            raise UserError(response["error"])
        if "failure" in response:
            raise UserError(f"{action} failed in MLflow (see MLFLOW_TRACKING_URI): {response['failure']}")
        return response["result"]

    def _exchange(self, request: dict[str, Any]) -> dict[str, Any]:
        if self._worker is None:
            self._worker = child_process.start_module(
                "zoo.tracking.registry_worker",
                str(self._workspace_directory),
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        assert self._worker.stdin and self._worker.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self._worker.stdin, flush=True)
        if line := self._worker.stdout.readline():
            return json.loads(line)
        exit_code = self._worker.wait()
        self.close()
        return {"failure": f"its process exited with code {exit_code}."}
