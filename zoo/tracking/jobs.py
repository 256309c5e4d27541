"""The jobs of the outbox, and their stored JSON form."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class ExperimentRef:
    """An MLflow experiment: `value` is its name, or its id if `is_id` is set."""

    value: str
    is_id: bool = False

    @classmethod
    def from_settings(cls, experiment_option: str | None, recipe_name: str) -> Self:
        """Use the first that is set of `--experiment`, `MLFLOW_EXPERIMENT_ID`, `MLFLOW_EXPERIMENT_NAME`, the recipe."""
        if experiment_option:
            return cls(experiment_option)
        if experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return cls(experiment_id, is_id=True)
        return cls(os.environ.get("MLFLOW_EXPERIMENT_NAME") or recipe_name)

    @classmethod
    def from_json(cls, stored: str | Mapping[str, str]) -> Self:
        """Invert `to_json`."""
        return cls(stored) if isinstance(stored, str) else cls(stored["id"], is_id=True)

    def to_json(self) -> str | dict[str, str]:
        """Return the form that job files hold and that sync marker names hash."""
        return {"id": self.value} if self.is_id else self.value


@dataclass(frozen=True)
class RunJob:
    """Log the workspace run `run_id`; with `upload_rows`, also its predictions and a model that contains rows."""

    experiment: ExperimentRef
    run_id: str
    upload_rows: bool = False


@dataclass(frozen=True)
class FileJob:
    """Add the outbox file `staged_name` to the artifacts of the run `run_id`, as `artifact_name`."""

    experiment: ExperimentRef
    run_id: str
    staged_name: str
    artifact_name: str


@dataclass(frozen=True)
class TrialJob:
    """Log a tuning trial as a child of the MLflow run named `study_name`."""

    experiment: ExperimentRef
    study_name: str
    trial_number: int
    params: Mapping[str, Any]
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class BacktestJob:
    """Log a backtest as one MLflow run. Each of `metrics` is a series of steps, and `page` is its HTML report."""

    experiment: ExperimentRef
    params: Mapping[str, Any]
    metrics: Mapping[str, Sequence[float]]
    page: str


type Job = RunJob | FileJob | TrialJob | BacktestJob

# The stored kind, the class, and the stored key of each field. Existing workspaces fix the stored names.
_STORED_FORMS: dict[str, tuple[type, dict[str, str]]] = {
    "run": (RunJob, {"run_id": "run_id", "upload_rows": "rows"}),
    "file": (FileJob, {"run_id": "run_id", "staged_name": "copy", "artifact_name": "name"}),
    "trial": (TrialJob, {"study_name": "study", "trial_number": "number", "params": "params", "metrics": "metrics"}),
    "backtest": (BacktestJob, {"params": "params", "metrics": "metrics", "page": "page"}),
}


def serialize_job(job: Job) -> dict[str, Any]:
    """Return the JSON document of `job`."""
    kind = next(kind for kind, (job_class, _) in _STORED_FORMS.items() if isinstance(job, job_class))
    _, stored_keys = _STORED_FORMS[kind]
    arguments = {key: getattr(job, field) for field, key in stored_keys.items()}
    return {"kind": kind, "arguments": {"experiment": job.experiment.to_json(), **arguments}}


def parse_job(document: Mapping[str, Any]) -> Job:
    """Invert `serialize_job`."""
    job_class, stored_keys = _STORED_FORMS[document["kind"]]
    arguments = document["arguments"]
    fields = {field: arguments[key] for field, key in stored_keys.items()}
    return job_class(ExperimentRef.from_json(arguments["experiment"]), **fields)
