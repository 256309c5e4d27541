"""The records in `model.json`. Stored key spellings appear only in their serializers and in `manifest_schema`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from zoo.artifacts.run import Run
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.graph.stored_pipeline import StoredPipeline


@dataclass(frozen=True)
class TrainingCoverage:
    """The rows that a model has been trained on, by its original fit and by all its updates."""

    row_count: int
    first_time: int | None  # of the earliest row, in seconds since 1970; None without a time column
    last_time: int | None
    file_digests: list[str]  # of the files' bytes
    batch_digests: list[str]  # of each update's rows, whatever their order and file format

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> Self:
        """Return the record that `serialize` gave as `stored`."""
        return cls(stored["rows"], stored["first_time"], stored["last_time"], stored["files"], stored["batches"])

    def serialize(self) -> dict[str, Any]:
        """Return the record under the stored keys."""
        return {
            "rows": self.row_count,
            "first_time": self.first_time,
            "last_time": self.last_time,
            "files": self.file_digests,
            "batches": self.batch_digests,
        }


@dataclass(frozen=True)
class SourceRecord:
    """One way of reading rows, and the pipeline that computes named outputs from them."""

    data: dict[str, Any]  # the recipe's `[data]` table, without its files
    pipeline: StoredPipeline
    outputs: dict[str, str]  # the pipeline column of each output
    profile_file: str
    typical_values: dict[str, list[float | None]]  # for each feature that an explanation varies
    coverage: TrainingCoverage | None = None  # absent from format 1; see `read_coverage`
    label_join: dict[str, Any] | None = None  # a `[labels]` table that names a second table, without its files

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> Self:
        """Return the record that `serialize` gave as `stored`."""
        return cls(
            data=stored["data"],
            pipeline=StoredPipeline.deserialize(stored["pipeline"]),
            outputs=stored["outputs"],
            profile_file=stored["profile"],
            typical_values=stored["typical"],
            coverage=TrainingCoverage.deserialize(stored["coverage"]) if stored.get("coverage") else None,
            label_join=stored.get("label_join"),
        )

    def serialize(self) -> dict[str, Any]:
        """Return the record under the stored keys."""
        return {
            "data": self.data,
            "pipeline": self.pipeline.serialize(),
            "outputs": self.outputs,
            "profile": self.profile_file,
            "typical": self.typical_values,
            "coverage": self.coverage.serialize() if self.coverage else None,
            "label_join": self.label_join,
        }

    def parse_data_spec(self) -> DataSpec:
        """Return `data` as a validated spec."""
        return DataSpec.parse({"train": None, **self.data}, "data")

    def can_merge(self, other: SourceRecord) -> bool:
        """Return whether `other` reads the same table and split, and agrees on every step that both have."""
        return self.data == other.data and self.pipeline.is_compatible(other.pipeline)

    def merge(self, other: SourceRecord) -> Self:
        """Return a source with the steps and outputs of this one and of `other`, for which `can_merge` is true."""
        return replace(
            self,
            pipeline=self.pipeline.merge(other.pipeline),
            outputs=self.outputs | other.outputs,
            typical_values=self.typical_values | other.typical_values,
        )


@dataclass(frozen=True)
class EnsembleRecord:
    """An ensemble step, which combines earlier outputs into `output`."""

    output: str
    plugin: str
    params: dict[str, Any]
    members: dict[str, str]  # the output of each member, by member name
    factor: str | None  # the output that multiplies the probability, for `ensemble.adjust`
    state_file: str

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> Self:
        """Return the record that `serialize` gave as `stored`."""
        return cls(
            output=stored["output"],
            plugin=stored["plugin"],
            params=stored["params"],
            members=stored["members"],
            factor=stored["factor"],
            state_file=stored["state"],
        )

    def serialize(self) -> dict[str, Any]:
        """Return the record under the stored keys."""
        return {
            "output": self.output,
            "plugin": self.plugin,
            "params": self.params,
            "members": self.members,
            "factor": self.factor,
            "state": self.state_file,
        }


@dataclass(frozen=True)
class RunSummary:
    """The identity and the validation metrics of the run that a model belongs to."""

    name: str = ""
    run_id: str = ""
    plugin: str = ""
    logloss: float = 0.0
    auc: float = 0.0
    mean: float = 0.0  # the mean prediction
    recipe: str = ""  # the recipe's name; absent from format 1
    metric: str = "logloss"

    @classmethod
    def from_run(cls, run: Run) -> Self:
        """Return the summary of `run`."""
        return cls(run.name, run.run_id, run.plugin, run.logloss, run.auc, run.mean, run.recipe, run.metric)

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> Self:
        """Return the record that `serialize` gave as `stored`."""
        return cls(
            name=stored["name"],
            run_id=stored["run_id"],
            plugin=stored["plugin"],
            logloss=stored["logloss"],
            auc=stored["auc"],
            mean=stored["mean"],
            recipe=stored.get("recipe", ""),
            metric=stored.get("metric", "logloss"),
        )

    def serialize(self) -> dict[str, Any]:
        """Return the record under the stored keys."""
        return {
            "name": self.name,
            "run_id": self.run_id,
            "plugin": self.plugin,
            "logloss": self.logloss,
            "auc": self.auc,
            "mean": self.mean,
            "recipe": self.recipe,
            "metric": self.metric,
        }
