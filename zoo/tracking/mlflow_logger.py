"""Executes outbox jobs with MLflow's client. Each is idempotent: a run is looked up by tag before it is created."""

import re
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Experiment, Metric, Param, RunInfo, RunTag

from zoo.artifacts.run import Run, link_or_copy_file
from zoo.artifacts.stored_model import StoredModel
from zoo.tracking.jobs import BacktestJob, ExperimentRef, FileJob, Job, RunJob, TrialJob
from zoo.tracking.mlflow_model import save_model
from zoo.tracking.outbox import Outbox
from zoo.tracking.row_data import HELD_OUT_ARTIFACT, HELD_OUT_FILE_NAMES, contains_rows
from zoo.workspace.output import replace_atomically, write_table
from zoo_featurestore.storage.cache import compute_content_key

_METRIC_NAMES = ("logloss", "auc", "calibration", "constant_logloss", "steps", "train_rows", "train_seconds")
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}  # the UI then opens on runs, not on traces
_MAX_KEY_LENGTH = 250
_MAX_VALUE_LENGTH = 6000


class MlflowLogger:
    """Logs the runs, files and trials of `outbox` through `client`."""

    def __init__(self, client: MlflowClient, outbox: Outbox) -> None:
        self.client = client
        self.outbox = outbox
        self.has_withheld_model = False  # whether a model with rows was kept from a remote store

    def execute_job(self, job: Job) -> None:
        """Log what `job` describes."""
        match job:
            case RunJob():
                self.log_run(job)
            case FileJob():
                self._log_file(job)
            case TrialJob():
                self._log_trial(job)
            case BacktestJob():
                self._log_backtest(job)

    def log_run(self, job: RunJob) -> str | None:
        """Log the run of `job`. Return the MLflow run id, or None if the run has been removed from the workspace."""
        sync_marker = self.outbox.get_sync_marker(job.run_id, job.experiment, job.upload_rows)
        if sync_marker.exists():
            return sync_marker.read_text()
        run_directory = self.outbox.workspace_directory / "runs" / job.run_id
        if not run_directory.exists():
            return None
        run = Run.open(run_directory)
        end_time_ms = int(datetime.fromisoformat(run.created).timestamp() * 1000)
        start_time_ms = end_time_ms - int(1000 * run.train_seconds)
        tags = {"zoo.recipe": run.recipe, "zoo.validation": run.validation}
        tags |= {"zoo.parent": run.parent} if run.parent else {}
        tags |= self._create_member_tags(run, job.experiment)
        tags |= {f"zoo.fingerprint.{name}": value for name, value in run.fingerprints.items()}
        mlflow_run_id = self._get_or_create_run(job.experiment, job.run_id, run.name, start_time_ms, end_time_ms)
        self._log_batch(mlflow_run_id, {**run.params, "plugin": run.plugin}, _create_metrics(run, end_time_ms), tags)
        with self._stage_artifacts(mlflow_run_id) as staging_directory:
            shutil.copyfile(run_directory / "run.json", staging_directory / "run.json")
            if job.upload_rows:
                (staging_directory / HELD_OUT_ARTIFACT).mkdir()
                for name in HELD_OUT_FILE_NAMES:
                    link_or_copy_file(run_directory / name, staging_directory / HELD_OUT_ARTIFACT / name)
            if job.upload_rows and "test" in run.scores():
                write_table(run.iter_test_predictions(), staging_directory / "predictions.parquet")
            if (
                job.upload_rows
                or self.outbox.store.sqlite_path
                or not contains_rows(StoredModel.from_directory(run.model))
            ):
                save_model(run.model, staging_directory / "model", mlflow_run_id)
            else:
                self.has_withheld_model = True
        with replace_atomically(sync_marker) as temporary_path:
            temporary_path.write_text(mlflow_run_id)
        return mlflow_run_id

    def log_export(self, experiment: ExperimentRef, directory: Path) -> str:
        """Log the stored model in `directory` as a run of `experiment`, and return the MLflow run id."""
        summary = StoredModel.from_directory(directory).run_summary
        now_ms = int(time.time() * 1000)
        key = compute_content_key("export", (directory / "model.json").read_text("utf-8"))
        mlflow_run_id = self._get_or_create_run(experiment, key, summary.name, now_ms, now_ms)
        metrics = [Metric("logloss", summary.logloss, 0, 0), Metric("auc", summary.auc, 0, 0)]
        self._log_batch(mlflow_run_id, {"plugin": summary.plugin}, metrics, {"zoo.export_of": summary.run_id})
        with self._stage_artifacts(mlflow_run_id) as staging_directory:
            save_model(directory, staging_directory / "model", mlflow_run_id)
        return mlflow_run_id

    def _log_file(self, job: FileJob) -> None:
        staged_path = self.outbox.directory / job.staged_name
        if staged_path.exists() and (run_info := self._find_or_log_run(job.run_id, job.experiment)):
            with self._stage_artifacts(run_info.run_id) as staging_directory:
                shutil.copyfile(staged_path, staging_directory / job.artifact_name)
        staged_path.unlink(missing_ok=True)

    def _log_trial(self, job: TrialJob) -> None:
        now_ms = int(time.time() * 1000)
        parent_id = self._get_or_create_run(
            job.experiment, compute_content_key(job.study_name), job.study_name, now_ms, now_ms
        )
        trial_key = compute_content_key(job.study_name, job.trial_number, job.params, job.metrics)
        trial_id = self._get_or_create_run(job.experiment, trial_key, f"trial {job.trial_number}", now_ms, now_ms)
        metrics = [Metric(_sanitize_key(name), value, 0, 0) for name, value in job.metrics.items()]
        self._log_batch(trial_id, job.params, metrics, {"mlflow.parentRunId": parent_id})

    def _log_backtest(self, job: BacktestJob) -> None:
        now_ms = int(time.time() * 1000)
        key = compute_content_key("backtest", job.params, job.metrics)
        mlflow_run_id = self._get_or_create_run(job.experiment, key, "backtest", now_ms, now_ms)
        metrics = [
            Metric(_sanitize_key(name), value, 0, step)
            for name, values in job.metrics.items()
            for step, value in enumerate(values, 1)
        ]
        self._log_batch(mlflow_run_id, job.params, metrics, {})
        with self._stage_artifacts(mlflow_run_id) as staging_directory:
            (staging_directory / "backtest.html").write_text(job.page, "utf-8", "replace")

    def _find_or_log_run(self, run_id: str, experiment: ExperimentRef) -> RunInfo | None:
        """Return the MLflow run of `run_id`, preferably in `experiment`, logging it if it was never delivered.

        Return None if it has been removed from the workspace before delivery, or from MLflow by `mlflow gc`.
        """
        sync_markers = [self.outbox.get_sync_marker(run_id, experiment, False), *self.outbox.list_sync_markers(run_id)]
        mlflow_run_ids = [path.read_text() for path in sync_markers if path.exists()]
        if not mlflow_run_ids and (new_run_id := self.log_run(RunJob(experiment, run_id))):
            mlflow_run_ids.append(new_run_id)
        for mlflow_run_id in mlflow_run_ids:
            try:
                return self.client.get_run(mlflow_run_id).info
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        return None

    def _create_member_tags(self, run: Run, experiment: ExperimentRef) -> dict[str, str]:
        """Return the tags that link an ensemble to those of its members that MLflow has."""
        tags = {}
        links = []
        for name, member_run_id in run.members.items():
            if member := self._find_or_log_run(member_run_id, experiment):
                tags[f"zoo.member.{name}"] = member.run_id
                links.append(f"[{_sanitize_key(name)}](#/experiments/{member.experiment_id}/runs/{member.run_id})")
        if links:
            tags["mlflow.note.content"] = f"Members: {', '.join(links)}"
        return tags

    def _get_or_create_experiment(self, reference: ExperimentRef) -> str:
        if reference.is_id:
            experiment = self._get_experiment_by_id(reference.value)
        else:
            experiment = self.client.get_experiment_by_name(reference.value)
        if experiment is None:
            artifact_location = self.outbox.store.get_artifact_location(reference.value)
            return self.client.create_experiment(reference.value, artifact_location, _EXPERIMENT_TAGS)
        if experiment.lifecycle_stage != "active":
            raise MlflowException.invalid_parameter_value(
                f"the experiment {experiment.name!r} is deleted. Restore it, or name another with --experiment."
            )
        return experiment.experiment_id

    def _get_experiment_by_id(self, experiment_id: str) -> Experiment:
        try:
            return self.client.get_experiment(experiment_id)
        except MlflowException as error:
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
            raise MlflowException.invalid_parameter_value(
                f"MLFLOW_EXPERIMENT_ID={experiment_id} is not an experiment of this store. "
                "Correct it or MLFLOW_TRACKING_URI, or name an experiment with --experiment."
            ) from None

    def _get_or_create_run(
        self, experiment: ExperimentRef, key: str, name: str, start_time_ms: int, end_time_ms: int
    ) -> str:
        """Return the id of the MLflow run tagged with `key`. It is marked as finished at once, as its work is."""
        experiment_id = self._get_or_create_experiment(experiment)
        matches = self.client.search_runs([experiment_id], f"tags.`zoo.id` = '{key}'", max_results=1)
        run = matches[0] if matches else self.client.create_run(experiment_id, start_time_ms, {"zoo.id": key}, name)
        if run.info.status != "FINISHED":
            self.client.set_terminated(run.info.run_id, end_time=end_time_ms)
        return run.info.run_id

    def _log_batch(
        self, mlflow_run_id: str, params: Mapping[str, Any], metrics: list[Metric], tags: Mapping[str, str]
    ) -> None:
        values = {_sanitize_key(name): str(value)[:_MAX_VALUE_LENGTH] for name, value in _flatten_params(params)}
        run_params = [Param(key, value) for key, value in values.items()]
        run_tags = [RunTag(_sanitize_key(name), value[:_MAX_VALUE_LENGTH]) for name, value in tags.items()]
        self.client.log_batch(mlflow_run_id, metrics, run_params, run_tags, synchronous=True)

    @contextmanager
    def _stage_artifacts(self, mlflow_run_id: str) -> Iterator[Path]:
        """Yield an empty directory, then add its contents to the run's artifacts."""
        staging_directory = self.outbox.directory / "staging"
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir()
        yield staging_directory
        if artifact_directory := self._find_local_artifact_directory(mlflow_run_id):
            artifact_directory.mkdir(parents=True, exist_ok=True)
            for path in staging_directory.iterdir():
                shutil.rmtree(artifact_directory / path.name, ignore_errors=True)
                shutil.move(path, artifact_directory / path.name)  # preserves hard links, which a copy would not
        else:
            self.client.log_artifacts(mlflow_run_id, str(staging_directory))
        shutil.rmtree(staging_directory)

    def _find_local_artifact_directory(self, mlflow_run_id: str) -> Path | None:
        if self.outbox.store.sqlite_path is None:
            return None
        uri = self.client.get_run(mlflow_run_id).info.artifact_uri
        if uri.startswith("file:///"):
            return Path.from_uri(uri)
        return Path(uri) if uri.startswith("/") else None


def _create_metrics(run: Run, timestamp_ms: int) -> list[Metric]:
    """Return the scores, ensemble weights and validation curves of `run`."""
    values = {name: getattr(run, name) for name in _METRIC_NAMES}
    values |= {f"weight.{member}": weight for member, weight in run.weights.items()}
    metrics = [Metric(_sanitize_key(name), value, timestamp_ms, 0) for name, value in values.items()]
    for split_number, curve in enumerate(run.curves, 1):
        suffix = f"_{split_number}" if len(run.curves) > 1 else ""
        name = f"validation_{run.metric}{suffix}"
        metrics.extend(Metric(name, value, timestamp_ms, step) for step, value in enumerate(curve, 1))
    return metrics


def _sanitize_key(name: str) -> str:
    """Restrict `name` to the characters and length that MLflow accepts."""
    return re.sub(r"[^\w. -]", "_", name)[:_MAX_KEY_LENGTH]


def _flatten_params(params: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in params.items():
        if isinstance(value, dict):
            yield from _flatten_params(value, f"{prefix}{name}.")
        elif value not in (None, []):
            yield prefix + name, value
