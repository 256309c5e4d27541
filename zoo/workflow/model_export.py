"""Builds the stored model of a fit, or of a feature column."""

from collections.abc import Iterable
from dataclasses import replace

from zoo.artifacts.coverage import measure_coverage
from zoo.artifacts.model_records import SourceRecord
from zoo.artifacts.stored_model import ENCODER_KINDS, StoredModel, get_optimizer_file_name
from zoo.core.registry import get_registry
from zoo.training.spec import FitSpec
from zoo.workflow.model_feature import ModelOutput
from zoo.workflow.profiling import compute_typical_values, fetch_profile
from zoo.workflow.project import Project
from zoo_featurestore.graph.export import describe_pipeline, describe_step
from zoo_featurestore.graph.stored_pipeline import StoredPipeline
from zoo_featurestore.labels.schema import JoinedLabelSpec

MAX_EXPLAINED_FEATURES = 64  # for each model, by importance; a model without importances explains all its features


def export_column(project: Project, column: str, output: str) -> StoredModel:
    """Return a model whose `output` is the feature `column` of `project`, fitted on every labelled row."""
    return _create_stored_model(project, _describe_pipeline(project, [column]), output, column, {})


def export_fit(project: Project, spec: FitSpec, run_id: str) -> StoredModel:
    """Return the model of the run `run_id`: the features that the refit `spec` reads, then the refit itself."""
    stored_fit = project.fits.fetch_fit(spec)
    inputs = project.fits.list_scoring_inputs(spec)
    feature = ModelOutput(model=spec.model_name, sorted=bool(stored_fit.record.model_config.sort_by))
    column = f"run {run_id}"
    pipeline = _describe_pipeline(project, inputs)
    fit_step = describe_step(project.store, project.final_split, "model", feature, stored_fit.file, inputs)
    typical_values = _compute_explained_values(project, spec)
    model = _create_stored_model(project, pipeline.with_step(column, fit_step), run_id, column, typical_values)
    if not stored_fit.optimizer_file:
        return model
    optimizer_paths = {get_optimizer_file_name(fit_step.state_file): stored_fit.optimizer_file.path}
    return replace(model, update_file_paths=optimizer_paths)


def _describe_pipeline(project: Project, columns: Iterable[str]) -> StoredPipeline:
    registrations = get_registry().get_registrations("feature kind")
    kinds = {name: registration.value for name, registration in registrations.items()}
    return describe_pipeline(project.store, columns, project.final_split, kinds | ENCODER_KINDS)


def _create_stored_model(
    project: Project, pipeline: StoredPipeline, output: str, column: str, typical_values: dict[str, list[float | None]]
) -> StoredModel:
    table = project.table
    labels = project.recipe.labels
    profile_file = fetch_profile(table, project.validation.splits[0]).path.name
    source = SourceRecord(
        data=table.spec.model_dump(mode="json", exclude={"train", "test"}),
        pipeline=pipeline,
        outputs={output: column},
        profile_file=profile_file,
        typical_values=typical_values,
        coverage=measure_coverage(table),
        label_join=labels.model_dump(mode="json", exclude={"file"}) if isinstance(labels, JoinedLabelSpec) else None,
    )
    file_names = [pipeline.table_file, *pipeline.list_state_files(), profile_file, *pipeline.list_history_files()]
    return StoredModel(output, [source], file_paths={name: table.cache.directory / name for name in file_names})


def _compute_explained_values(project: Project, spec: FitSpec) -> dict[str, list[float | None]]:
    """Return the typical values of the columns that an explanation of `spec` varies.

    A number that the encoder derives from a column, such as its target encoding, counts as that column.
    """
    store = project.store
    split = project.final_split
    record = project.fits.fetch_fit(spec).record
    names: list[str] = []
    for name, column in store.load_columns(record.model_config.encoder_params["of"], split).items():
        reference = store.resolve_column(name)
        if not reference.is_internal or column.type == "number":
            names += reference.source_columns
    columns = store.load_columns(names, split)
    importance = record.column_importance
    ranked_names = sorted(columns, key=lambda name: -importance[name])
    if importance:
        ranked_names = ranked_names[:MAX_EXPLAINED_FEATURES]
    return {name: compute_typical_values(columns[name], store.table.training_partition_count) for name in ranked_names}
