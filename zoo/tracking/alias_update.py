"""Registers a model version and moves an alias to it, if the alias still points to the expected version.

MLflow has no compare-and-swap on aliases, but it numbers versions atomically, so a version can serve as a lock. A job
creates its version with `PENDING_TAG`, and holds the lock if no version with a lower number has that tag for the same
alias. It removes the tag after it has moved the alias. The tag of a job that has failed expires after `LEASE_SECONDS`.
"""

import time
from contextlib import suppress

from mlflow import MlflowClient, MlflowException
from mlflow.entities.model_registry import ModelVersion

from zoo.tracking.model_uri import AliasUri
from zoo_featurestore.errors import UserError

PENDING_TAG = "zoo.pending_alias"
LEASE_SECONDS = 60.0
POLL_INTERVAL_SECONDS = 0.5
MAX_ATTEMPTS = 5


class AliasUpdate:
    """Moves `target` through `client`, from `expected_version` to a new version of the model of `mlflow_run_id`."""

    def __init__(
        self, client: MlflowClient, target: AliasUri, expected_version: int | None, mlflow_run_id: str
    ) -> None:
        self._client = client
        self._target = target
        self._expected_version = expected_version
        self._mlflow_run_id = mlflow_run_id

    def execute(self) -> int:
        """Return the version that the alias now points to. Raise `UserError` if another job has moved it."""
        name = self._target.name
        self._ensure_registered_model()
        source = f"{self._client.get_run(self._mlflow_run_id).info.artifact_uri}/model"
        for _ in range(MAX_ATTEMPTS):
            self._wait_for_pending_versions()
            if promoted_version := self._check_alias():
                return promoted_version
            deadline = time.monotonic() + LEASE_SECONDS / 2  # the other half is for the request that moves the alias
            tags = {PENDING_TAG: self._target.alias}
            version = int(self._client.create_model_version(name, source, self._mlflow_run_id, tags).version)
            has_lock = min(self._list_pending_versions(), default=None) == version
            if has_lock and self._read_alias() == self._expected_version and time.monotonic() < deadline:
                self._client.set_registered_model_alias(name, self._target.alias, str(version))
                with suppress(MlflowException):  # the alias has moved, and the tag expires
                    self._client.delete_model_version_tag(name, str(version), PENDING_TAG)
                return version
            self._client.delete_model_version(name, str(version))
        raise UserError(f"{self._target} was not moved: its lock was not acquired in {MAX_ATTEMPTS} attempts.")

    def _ensure_registered_model(self) -> None:
        try:
            self._client.create_registered_model(self._target.name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise

    def _read_alias(self) -> int | None:
        version = self._client.get_registered_model(self._target.name).aliases.get(self._target.alias)
        return None if version is None else int(version)

    def _check_alias(self) -> int | None:
        """Return the alias's version if it already is this model. Otherwise, raise unless it is the expected one."""
        version = self._read_alias()
        if version and self._client.get_model_version(self._target.name, str(version)).run_id == self._mlflow_run_id:
            return version
        if version != self._expected_version:
            raise UserError(
                f"{self._target} changed while this command ran, from version {self._expected_version or 'none'} to "
                f"{version or 'none'}, so nothing was promoted. Repeat the command to compare with the current version."
            )
        return None

    def _list_pending_versions(self) -> dict[int, ModelVersion]:
        versions = self._client.search_model_versions(f"tags.`{PENDING_TAG}` = '{self._target.alias}'")
        return {int(version.version): version for version in versions if version.name == self._target.name}

    def _wait_for_pending_versions(self) -> None:
        """Wait for the versions that are pending now. Measuring their lease from now needs no shared clock."""
        pending = self._list_pending_versions()
        deadline = time.monotonic() + LEASE_SECONDS
        while pending and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL_SECONDS)
            pending = {number: entry for number, entry in self._list_pending_versions().items() if number in pending}
        for version in pending.values():
            self._release_expired_version(version)

    def _release_expired_version(self, version: ModelVersion) -> None:
        """Delete `version` if it is an earlier attempt to promote this model. Otherwise, remove only its tag."""
        try:
            aliases = self._client.get_model_version(version.name, version.version).aliases
            if version.run_id == self._mlflow_run_id and not aliases:
                self._client.delete_model_version(version.name, version.version)
            else:
                self._client.delete_model_version_tag(version.name, version.version, PENDING_TAG)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":  # another job has released it
                raise
