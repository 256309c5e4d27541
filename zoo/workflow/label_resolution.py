"""Resolves a recipe's `[labels]` into an ordinary training source, an origin and, by default, rows to score."""

from pathlib import Path

from zoo.config.recipe import Recipe
from zoo.workspace.session import Workspace
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.errors import UserError
from zoo_featurestore.events.log import EventLog
from zoo_featurestore.labels.coverage import format_time
from zoo_featurestore.labels.joined import JoinedLabels, UnlabelledRows
from zoo_featurestore.labels.schema import EventLabelSpec, JoinedLabelSpec
from zoo_featurestore.labels.snapshots import Snapshots, get_log_end
from zoo_featurestore.readers.times import SECONDS_PER_DAY


def resolve_labels(recipe: Recipe, workspace: Workspace) -> DataSpec:
    """Return the `[data]` of `recipe`, with the rows of its `[labels]`, which are built in `workspace` if needed."""
    if isinstance(recipe.labels, EventLabelSpec):
        return _resolve_event_labels(recipe, recipe.labels, workspace)
    if isinstance(recipe.labels, JoinedLabelSpec):
        return _resolve_joined_labels(recipe, recipe.labels, workspace)
    return recipe.data


def open_label_log(recipe: Recipe, workspace: Workspace) -> EventLog:
    """Return the event log from which `recipe` derives its labels. The features share its parsed form."""
    assert isinstance(recipe.labels, EventLabelSpec)
    spec = recipe.events[recipe.labels.events]
    spec.check_leakage(recipe.data.time)
    log = EventLog(spec, recipe.data_directory, workspace.cache, workspace.runtime, recipe.data.time)
    log.require_columns(recipe.labels.entity_columns)
    return log


def _resolve_event_labels(recipe: Recipe, spec: EventLabelSpec, workspace: Workspace) -> DataSpec:
    data = recipe.data
    log = open_label_log(recipe, workspace)
    log_end = get_log_end(log)
    declared_origin = data.parse_origin()
    origin = log_end if declared_origin is None else declared_origin
    if origin > log_end + (log.load_schema().longest_gap or 0):
        raise UserError(
            f"data.origin is {format_time(origin)}, but the event log ends at {format_time(log_end)}, so the last "
            "labels would be incomplete. Set an earlier origin, or add the newer events."
        )
    snapshots = Snapshots(spec, log, origin, is_end_inferred=declared_origin is None)
    for note in snapshots.list_notes():
        workspace.log_message(note)
    test = None if data.test is False else data.test
    if data.test is None:
        # In production the log is `lag` old, so this is the prediction time at which all of it is visible.
        as_of = log_end + spec.lag_seconds if declared_origin is None else origin
        test = Snapshots(spec, log, as_of, as_of=as_of)
        if not test.load_summary().row_count:
            workspace.log_message(f"No entity is eligible at {format_time(as_of)}, so there are no rows to score.")
            test = None
    return data.model_copy(update={"train": snapshots, "test": test, "origin": format_time(origin)})


def open_joined_labels(
    spec: JoinedLabelSpec, data: DataSpec, directory: Path | str, workspace: Workspace
) -> JoinedLabels:
    """Return the rows of `data.train` with the labels of `spec`. Paths are relative to `directory`."""
    assert isinstance(data.label, str)
    rows = UnlabelledRows(data.train, data, data.id, data.label, data.horizon_seconds, has_origin=bool(data.origin))
    return JoinedLabels(spec, rows, directory, workspace.cache, workspace.runtime)


def _resolve_joined_labels(recipe: Recipe, spec: JoinedLabelSpec, workspace: Workspace) -> DataSpec:
    data = recipe.data
    assert data.time
    labels = open_joined_labels(spec, data, recipe.data_directory, workspace)
    for note in labels.list_notes():
        workspace.log_message(note)
    end_time = labels.load_summary().end_time
    end_text = str(end_time // SECONDS_PER_DAY) if data.time.format == "days" else format_time(end_time)
    return data.model_copy(update={"train": labels, "origin": data.origin or end_text})
