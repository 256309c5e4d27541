"""The structure of `model.json`. Keys are string literals because they are the stored format, not Python names."""
# ruff: noqa: UP013

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, NotRequired, TypedDict

from pydantic import Field, TypeAdapter, ValidationError

from zoo_featurestore.storage.array_checks import require_stored

FileName = Annotated[str, Field(pattern=r"^[0-9A-Za-z][\w.-]*$", max_length=200)]  # a file beside the manifest

StepSchema = TypedDict(
    "StepSchema",
    {
        "kind": str,
        "params": dict[str, Any],
        "state": FileName,
        "reads": dict[str, str | None],  # each input column, and the step that produces it
        "makers": list[str],
        "recounts": bool,
        "per_split": bool,
    },
)
PipelineSchema = TypedDict(
    "PipelineSchema", {"table": FileName, "split": FileName, "raw": list[str], "steps": dict[str, StepSchema]}
)
CoverageSchema = TypedDict(
    "CoverageSchema",
    {"rows": int, "first_time": int | None, "last_time": int | None, "files": list[str], "batches": list[str]},
)
SourceSchema = TypedDict(
    "SourceSchema",
    {
        "data": dict[str, Any],
        "pipeline": PipelineSchema,
        "outputs": dict[str, str],
        "profile": FileName,
        "typical": dict[str, list[float | None]],
        "coverage": NotRequired[CoverageSchema | None],
        "label_join": NotRequired[dict[str, Any] | None],
    },
)
EnsembleSchema = TypedDict(
    "EnsembleSchema",
    {
        "output": str,
        "plugin": str,
        "params": dict[str, Any],
        "members": dict[str, str],
        "factor": str | None,
        "state": FileName,
    },
)
RunSchema = TypedDict(
    "RunSchema",
    {
        "name": str,
        "run_id": str,
        "plugin": str,
        "logloss": float,
        "auc": float,
        "mean": float,
        "recipe": NotRequired[str],
        "metric": NotRequired[str],
    },
)
ModelSchema = TypedDict(
    "ModelSchema",
    {
        "output": str,
        "sources": Annotated[list[SourceSchema], Field(min_length=1)],
        "ensembles": list[EnsembleSchema],
        "packs": list[FileName],
        "update_files": NotRequired[list[FileName]],
        "about": RunSchema,
    },
)


@cache
def _get_validator() -> TypeAdapter[ModelSchema]:
    return TypeAdapter(ModelSchema)


def check_model_manifest(content: Mapping[str, Any]) -> None:
    """Raise `CorruptFileError` unless `content` matches `ModelSchema` and each reference in it resolves."""
    try:
        _get_validator().validate_python(content, strict=True)
    except ValidationError as error:
        first_error = error.errors()[0]
        require_stored(False, ".".join(map(str, first_error["loc"])), f"is invalid ({first_error['msg']})")
    outputs: set[str] = set()
    for source in content["sources"]:
        _check_source_references(source)
        outputs.update(source["outputs"])
    for ensemble in content["ensembles"]:
        members = set(ensemble["members"].values())
        require_stored(members and members <= outputs, "members", "must name earlier outputs")
        require_stored(not ensemble["factor"] or ensemble["factor"] in outputs, "factor", "must name an earlier output")
        outputs.add(ensemble["output"])
    require_stored(content["output"] in outputs, "output", "names no source's or ensemble's output")


def _check_source_references(source: SourceSchema) -> None:
    pipeline = source["pipeline"]
    earlier_steps: set[str] = set()
    for name, step in pipeline["steps"].items():
        require_stored(earlier_steps.issuperset(step["makers"]), name, "depends on a step that does not precede it")
        for column, producer in step["reads"].items():
            is_available = producer in earlier_steps if producer else column in pipeline["raw"]
            require_stored(is_available, name, f"reads {column!r}, which nothing produces before it")
        earlier_steps.add(name)
    require_stored(earlier_steps.issuperset(source["outputs"].values()), "outputs", "names an absent step")
