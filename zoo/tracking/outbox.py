"""The workspace's record of what is pending for an MLflow store and what has been delivered.

tracking/<store>/<time>.<hash>.json      a pending job; jobs are idempotent
tracking/<run id>.<store>.<hash>.id      a sync marker, which contains the MLflow id of a delivered run
"""

import json
import time
from pathlib import Path

from zoo.tracking.jobs import ExperimentRef, Job, serialize_job
from zoo.tracking.row_data import HELD_OUT_ARTIFACT
from zoo.tracking.sqlite_tables import is_model_registered
from zoo.tracking.store import TrackingStore
from zoo.workspace.output import replace_atomically
from zoo_featurestore.storage.cache import compute_content_key


class Outbox:
    """The pending jobs and sync markers of `workspace_directory`, for the store that the environment selects."""

    def __init__(self, workspace_directory: Path) -> None:
        self.workspace_directory = workspace_directory
        self.store = TrackingStore.from_environment(workspace_directory)
        self.directory = workspace_directory / "tracking" / self.store.key

    def add_job(self, job: Job) -> None:
        """Write `job` to the outbox, unless an equal job is pending."""
        self.directory.mkdir(parents=True, exist_ok=True)
        document = serialize_job(job)
        job_key = compute_content_key(document)
        if not any(self.directory.glob(f"[!.]*.{job_key}.json")):
            with replace_atomically(self.directory / f"{time.time_ns()}.{job_key}.json") as temporary_path:
                temporary_path.write_text(json.dumps(document))

    def list_pending_jobs(self) -> list[Path]:
        """Return the job files, oldest first."""
        return sorted(self.directory.glob("[!.]*.json"))

    def get_sync_marker(self, run_id: str, experiment: ExperimentRef, upload_rows: bool) -> Path:
        """Return the path that exists once the run has been delivered to `experiment` with that `upload_rows`."""
        # Markers of format 1 hash True, and their runs lack the held-out predictions that `upload_rows` now sends.
        settings_key = compute_content_key(experiment.to_json(), HELD_OUT_ARTIFACT if upload_rows else False)[:12]
        return self.directory.parent / f"{run_id}.{self.store.key}.{settings_key}.id"

    def list_sync_markers(self, run_id: str = "*") -> list[Path]:
        """Return the existing sync markers of `run_id`, by default of every run, in any experiment."""
        return sorted(self.directory.parent.glob(f"{run_id}.{self.store.key}.*.id"))

    def list_removable_files(self, run_id: str) -> list[Path]:
        """Return the sync markers and model files of `run_id` in a SQLite store, except for a registered model."""
        database_path = self.store.sqlite_path
        if database_path is None or not database_path.exists():
            return []
        files = []
        for sync_marker in self.list_sync_markers(run_id):
            mlflow_run_id = sync_marker.read_text()
            if not is_model_registered(database_path, mlflow_run_id):
                model_paths = database_path.parent.glob(f"mlruns/*/{mlflow_run_id}/artifacts/model/**/*")
                files.append(sync_marker)
                files.extend(filter(Path.is_file, model_paths))
        return list(dict.fromkeys(files))
