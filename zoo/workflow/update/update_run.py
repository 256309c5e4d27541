"""Publishes an update as a run, whose held-out rows are the new rows as its parent scored them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Required, TypedDict

import numpy as np

from zoo.artifacts.fit_record import FitRecord
from zoo.artifacts.held_out_rows import HeldOutMetadata
from zoo.artifacts.profile import assign_profile_bins
from zoo.artifacts.run import Run
from zoo.artifacts.stored_model import StoredModel
from zoo.core.registry import get_registry
from zoo.workflow.publish import MAX_RUN_IMPORTANCES, RUN_ID_LENGTH, publish_run
from zoo.workflow.report_context import SECONDS_PER_HOUR
from zoo.workflow.update.input_drift import describe_input_drift
from zoo.workflow.update.model_update import ModelUpdate, UpdateInput
from zoo.workflow.validation_schemes import DEFAULT_FOLD_COUNT
from zoo.workspace.session import Workspace
from zoo_featurestore.columns.column import PARTITION_ROWS
from zoo_featurestore.dataset.maturity import format_time
from zoo_featurestore.storage.array_file import Pack, PackWriter
from zoo_featurestore.storage.cache import compute_code_version, compute_content_key


@dataclass(frozen=True)
class PublishedUpdate:
    """The `run` of an update, `notes` on the parts that kept their parameters, and `warnings` about drift."""

    run: Run
    notes: Sequence[str]
    warnings: Sequence[str]


class _OutputFields(TypedDict, total=False):
    """The fields of `Run` that depend on whether the model is an ensemble."""

    params: Required[dict[str, Any]]
    members: dict[str, str]
    weights: dict[str, float]
    importance: dict[str, float]


def compute_update_id(inputs: UpdateInput) -> str:
    """Return the run id of the update of `inputs`: a digest of the parent, the new rows and the code."""
    model = inputs.parent.model
    steps = [step for source in model.sources for step in source.pipeline.steps.values() if step.kind == "model"]
    plugins = {FitRecord.from_file(inputs.parent.files[step.state_file]).model_config.plugin for step in steps}
    modules = [__name__, Pack.__module__, *(get_registry().get_plugin("model", name).__module__ for name in plugins)]
    code_versions = sorted(set(map(compute_code_version, modules)))
    row_keys = [[rows.table.key, rows.start_time, rows.stop_time] for rows in inputs.rows]
    event_keys = [{name: state.path.name for name, state in states.items()} for states in inputs.event_states]
    key = compute_content_key("update", inputs.parent.compute_key(), row_keys, event_keys, inputs.seed, code_versions)
    return key[:RUN_ID_LENGTH]


def build_update_run(workspace: Workspace, inputs: UpdateInput) -> PublishedUpdate:
    """Train the update of `inputs`, and publish it atomically in `workspace`."""
    parent = inputs.parent
    summary = parent.model.run_summary
    run_id = compute_update_id(inputs)
    workspace.repository.find_completed_run(run_id)  # removes a corrupt copy; an intact one has the same bits
    workspace.hooks.zoo_run_started(name=summary.name)
    start_time = time.perf_counter()
    update = ModelUpdate(inputs, run_id, workspace.temporary_directory)
    rows = update.columns.write_file(partial(_write_held_out_rows, update))
    warnings = describe_input_drift(update)
    model = update.train_model()
    create_run = partial(
        Run,
        name=summary.name,
        run_id=run_id,
        plugin=summary.plugin,
        recipe=parent.run.recipe if parent.run else summary.recipe or "update",
        validation=_describe_validation(update),
        metric=parent.run.metric if parent.run else summary.metric,
        fingerprints={
            "data": compute_content_key(inputs.rows[0].table.digests),
            "recipe": parent.compute_key(),
            "rows": HeldOutMetadata.deserialize(rows.meta).fingerprint,
        },
        train_rows=inputs.rows[0].row_count,
        train_seconds=round(time.perf_counter() - start_time, 4),
        parent=summary.run_id,
        **_describe_output(model),
    )
    scores = (outputs[parent.model.output] for outputs in update.iter_parent_outputs())
    run = publish_run(workspace, create_run, rows, scores, (), model)
    return PublishedUpdate(run, update.notes, warnings)


def _describe_validation(update: ModelUpdate) -> str:
    rows = update.columns.new_rows
    description = f"{rows.row_count:,} new rows"
    if rows.table.spec.time:
        first_time = format_time(min(int(times.min()) for times in rows.times))
        last_time = format_time(max(int(times.max()) for times in rows.times))
        description += f" from {first_time} to {last_time}"
    return f"{description}, scored by the parent {update.parent.model.run_summary.run_id[:8]} before the update"


def _describe_output(model: StoredModel) -> _OutputFields:
    """Return the fields that describe the final fit or ensemble of `model`."""
    if model.ensembles:
        record = model.ensembles[-1]
        weights = Pack.open(model.file_paths[record.state_file]).get("weights")
        named_weights = {} if weights is None else dict(zip(record.members, weights.tolist(), strict=True))
        return {"params": dict(record.params), "members": dict(record.members), "weights": named_weights}
    source = model.sources[0]
    fit = FitRecord.from_file(
        Pack.open(model.file_paths[source.pipeline.steps[source.outputs[model.output]].state_file])
    )
    importance = dict(islice(fit.importance.items(), MAX_RUN_IMPORTANCES))
    return {"params": dict(fit.model_config.params), "importance": importance}


def _write_held_out_rows(update: ModelUpdate, writer: PackWriter) -> None:
    """Write the new rows in the arrays that `HeldOutMetadata` describes."""
    columns = update.columns
    rows = columns.new_rows
    spec = rows.table.spec
    profile = update.parent.model.open_profile(update.parent.model.sources[0])
    segment_columns = [name for name in profile.record.segment_columns if name in profile.columns]
    groups = rows.read_arrays(spec.group) if spec.group else None
    for index, (labels, weights) in enumerate(zip(rows.labels, update.read_corrected_weights(), strict=True)):
        positions = index * PARTITION_ROWS + np.arange(len(labels))
        writer.add("position", positions, narrow=True)
        writer.add("label", labels, narrow=True)
        writer.add("weight", weights, narrow=True)
        writer.add("cross", (groups[index] if groups else positions) % DEFAULT_FOLD_COUNT, narrow=True)
        for name in segment_columns:
            writer.add(f"segment/{name}", assign_profile_bins(columns.columns[name][index], profile.bin_lookups[name]))
        if spec.time:
            writer.add("hour", rows.times[index] // SECONDS_PER_HOUR, narrow=True)
        if groups:
            writer.add("group", groups[index], narrow=True)
    row_settings = spec.model_dump(mode="json", include={"label", "positive", "where", "weight", "trials", "origin"})
    writer.meta |= HeldOutMetadata(
        group=spec.group,
        segment_names={name: profile.columns[name].bin_names for name in segment_columns},
        split_indexes=[0] * len(rows.labels),
        fingerprint=compute_content_key("new rows", rows.table.digests, row_settings, rows.start_time, rows.row_count),
        prediction_header=spec.prediction_header,
        latest_count=len(rows.period_counts) if spec.time else 0,
        is_aggregated=rows.table.metadata.class_totals is not None,
    ).serialize()
