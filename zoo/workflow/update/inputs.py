"""Reads and checks everything that an update trains on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from zoo.artifacts.coverage import read_coverage
from zoo.workflow.update.derived_labels import join_new_labels, take_new_snapshots
from zoo.workflow.update.model_update import UpdateInput
from zoo.workflow.update.new_data import check_both_classes, check_no_future_rows, create_data_spec, select_unseen_rows
from zoo.workflow.update.overlapping_files import check_disjoint_files
from zoo.workflow.update.parent import ParentModel
from zoo.workspace.session import Workspace
from zoo_featurestore.dataset.new_rows import NewRows
from zoo_featurestore.dataset.table import Table
from zoo_featurestore.errors import UserError
from zoo_featurestore.graph.event_refresh import EventUpdate, RefreshedEvents, refresh_pipelines
from zoo_featurestore.storage.cache import Cache


@dataclass(frozen=True)
class UpdateRequest:
    """The arguments of `zoo.update` that describe the new data."""

    data: Any
    events: Any
    tables: Any
    outcome_files: Sequence[str]
    overrides: Mapping[str, Any]
    skip_seen: bool

    def get_events(self, parent: ParentModel) -> Any:
        """Return the newer event logs: `data` if the labels of `parent` derive from a log, and otherwise `events`."""
        labels = parent.model.sources[0].parse_data_spec().labels
        if labels is None:
            return self.events
        if self.events is not None:
            raise UserError(
                "The model derives its rows and labels from its event log, so NEW_DATA is the newer log. "
                "Remove --events."
            )
        return {labels.events: self.data}


def read_update_input(workspace: Workspace, parent: ParentModel, request: UpdateRequest) -> UpdateInput:
    """Return the rows and the event states that `request` gives for `parent`."""
    # The new data is read once, so it would only fill the workspace's cache night after night.
    cache = Cache(workspace.temporary_directory, workspace.temporary_directory, workspace.log_message)
    refreshed = _refresh_events(parent, request, cache)
    all_rows: list[NewRows] = []
    notes = [note for events in refreshed for note in events.notes]
    for index, events in enumerate(refreshed):
        table, label_notes = _open_table(workspace, parent, index, request, events, cache)
        coverage = read_coverage(parent.model, index)
        rows, row_notes = select_unseen_rows(table, coverage, request.skip_seen)
        check_both_classes(rows)
        check_no_future_rows(rows, coverage)
        if not index:
            check_disjoint_files(rows)
        notes += [*label_notes, *table.notes, *row_notes, *_describe_overlapping_labels(rows, coverage.last_time)]
        all_rows.append(rows)
        if not np.array_equal(np.concatenate(rows.labels), np.concatenate(all_rows[0].labels)):
            raise UserError(
                "The ensemble's members have different [data] tables, and select different new rows. "
                "Update each member's run, and combine the results with `zoo ensemble`."
            )
    event_states = [events.states for events in refreshed]
    return UpdateInput(parent, all_rows, event_states, workspace.seed, list(dict.fromkeys(notes)))


def _refresh_events(parent: ParentModel, request: UpdateRequest, cache: Cache) -> list[RefreshedEvents]:
    """Return the newer event states of each source of `parent`."""
    sources = parent.model.sources
    events = request.get_events(parent)
    if events is None and request.tables is None:
        return [RefreshedEvents() for _ in sources]
    pipelines = [parent.open_pipeline(index) for index in range(len(sources))]
    return refresh_pipelines(pipelines, EventUpdate(events, request.tables), cache, parent.runtime)


def _open_table(
    workspace: Workspace, parent: ParentModel, index: int, request: UpdateRequest, events: RefreshedEvents, cache: Cache
) -> tuple[Table, list[str]]:
    """Return the labelled table of `request` for source `index`, and notes on how its labels were derived."""
    source = parent.model.sources[index]
    spec = create_data_spec(source, request.data, request.overrides)
    notes: list[str] = []
    if request.outcome_files:
        spec, notes = join_new_labels(workspace, source, spec, request.outcome_files)
    elif spec.labels:
        if spec.labels.events not in events.logs:
            raise UserError(f"The model has no feature of the log {spec.labels.events!r}. Retrain it with `zoo run`.")
        spec = take_new_snapshots(parent, index, spec, events.logs[spec.labels.events])
    raw_columns = source.pipeline.raw_columns
    logs: list[Any] = [log for log in events.logs.values() if log.spec.row_time]
    try:
        table = Table(spec, Path(), raw_columns, cache, parent.runtime, logs)
    except UserError as error:
        if source.label_join and not request.outcome_files:
            raise UserError(
                f"{error} The model's labels come from a second table: give it with --label-from."
            ) from None
        raise
    for file in table.training_sources:
        file.get_column_indices(raw_columns)
    return table, notes


def _describe_overlapping_labels(rows: NewRows, last_time: int | None) -> list[str]:
    """Return a note on the `rows` whose label windows overlap that of a training row at `last_time`."""
    if last_time is None:
        return []
    overlap_count = NewRows(rows.table, rows.start_time, last_time + rows.table.spec.horizon_seconds).row_count
    if not overlap_count:
        return []
    return [
        f"The label windows of {overlap_count:,} new rows overlap those that the parent was trained on, so its "
        "metric on them may be optimistic. `zoo backtest` measures without that overlap."
    ]
