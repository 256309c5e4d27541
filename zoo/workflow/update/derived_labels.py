"""Derives the labels of an update's rows as the recipe's `[labels]` derived the parent's."""

from collections.abc import Sequence

import pyarrow as pa

from zoo.artifacts.coverage import compute_period_start, read_coverage, read_period_counts
from zoo.artifacts.model_records import SourceRecord
from zoo.workflow.label_resolution import open_joined_labels
from zoo.workflow.update.parent import ParentModel
from zoo.workspace.session import Workspace
from zoo_featurestore.dataset.maturity import format_time
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.durations import parse_duration
from zoo_featurestore.errors import UserError
from zoo_featurestore.events.log import ParsedLog
from zoo_featurestore.labels.schema import JoinedLabelSpec
from zoo_featurestore.labels.snapshots import get_log_end, list_eligible_rows
from zoo_featurestore.readers.times import SECONDS_PER_DAY


def take_new_snapshots(parent: ParentModel, source_index: int, spec: DataSpec, log: ParsedLog) -> DataSpec:
    """Return `spec` with the labelled snapshots of `log` that continue the schedule of source `source_index`."""
    labels = spec.labels
    last_time = read_coverage(parent.model, source_index).last_time
    assert labels and last_time is not None
    step = _find_snapshot_interval(parent, source_index, spec)
    declared_origin = spec.parse_origin()
    origin = get_log_end(log) if declared_origin is None else min(declared_origin, get_log_end(log))
    times = range(last_time + step, origin - labels.horizon_seconds + 1, step)
    if not times:
        raise UserError(
            f"No new label is complete: the next snapshot is at {format_time(times.start)}, and needs events up to "
            f"{format_time(times.start + labels.horizon_seconds)}, but they end at {format_time(origin)}. "
            "Until then, score with current events by `zoo predict MODEL --events FILE`."
        )
    rows = pa.concat_tables(list_eligible_rows(labels, log, time, with_labels=True) for time in times)
    return spec.model_copy(update={"train": rows, "origin": format_time(origin)})


def _find_snapshot_interval(parent: ParentModel, source_index: int, spec: DataSpec) -> int:
    """Return `labels.every`, or else the seconds between the parent's last two snapshots, or else the horizon."""
    assert spec.labels and spec.time
    if spec.labels.every:
        return parse_duration(spec.labels.every)
    periods = read_period_counts(parent.files[parent.model.sources[source_index].pipeline.table_file])
    if len(periods) < 2:
        return spec.labels.horizon_seconds
    return compute_period_start(periods[-1].period, spec.time) - compute_period_start(periods[-2].period, spec.time)


def join_new_labels(
    workspace: Workspace, source: SourceRecord, spec: DataSpec, outcome_files: Sequence[str]
) -> tuple[DataSpec, list[str]]:
    """Return `spec` with the labels that `outcome_files` give its rows under the join of `source`, and notes."""
    if source.label_join is None or spec.time is None:
        raise UserError("--label-from was given, but the model's labels do not come from a second table. Remove it.")
    join = JoinedLabelSpec.parse(source.label_join | {"file": list(outcome_files)}, "labels")
    labels = open_joined_labels(join, spec, ".", workspace)
    end_time = labels.load_summary().end_time
    end_text = str(end_time // SECONDS_PER_DAY) if spec.time.format == "days" else format_time(end_time)
    return spec.model_copy(update={"train": labels, "origin": spec.origin or end_text}), labels.list_notes()
