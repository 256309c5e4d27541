"""Selects the newest rows for a gate, and trains an update's candidate without them."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from zoo.workflow.update.input_drift import describe_input_drift
from zoo.workflow.update.model_update import ModelUpdate, UpdateInput
from zoo.workflow.update.update_run import compute_update_id
from zoo.workspace.session import Workspace
from zoo_featurestore.dataset.metadata import PeriodCounts
from zoo_featurestore.dataset.new_rows import NewRows

HELD_OUT_FRACTION = 0.25  # of the new rows, if they are nearly all in one period
MIN_PERIOD_FRACTION = 0.25  # of a typical period's rows; a smaller newest period is only the start of one


@dataclass(frozen=True)
class Candidate:
    """An export in `directory`, which lasts until the command ends, and the parent's `warnings` on its new rows."""

    directory: Path
    warnings: Sequence[str]


def find_first_held_out_period(periods: Sequence[PeriodCounts]) -> int:
    """Return the newest of the ascending `periods`, or an earlier one until MIN_PERIOD_FRACTION is reached."""
    row_counts = np.array([counts.row_count for counts in periods])
    typical_count = np.average(row_counts, weights=row_counts)
    remaining_counts = row_counts[::-1].cumsum()[::-1]
    return periods[np.flatnonzero(remaining_counts >= MIN_PERIOD_FRACTION * typical_count)[-1]].period


def choose_start_time(rows: NewRows) -> int:
    """Return the start of the newest period of `rows`, or of their last HELD_OUT_FRACTION if few rows precede it."""
    times = np.concatenate(rows.times)
    is_held_out = np.concatenate(rows.periods) >= find_first_held_out_period(rows.period_counts)
    if is_held_out.mean() <= 1 - HELD_OUT_FRACTION:
        return int(times[is_held_out].min())
    return int(np.quantile(times, 1 - HELD_OUT_FRACTION, method="higher"))


def train_candidate(workspace: Workspace, inputs: UpdateInput) -> Candidate:
    """Return the update of `inputs`, written to the temporary directory of `workspace`."""
    run_id = compute_update_id(inputs)
    update = ModelUpdate(inputs, run_id, workspace.temporary_directory)
    warnings = describe_input_drift(update)
    directory = workspace.temporary_directory / uuid.uuid4().hex
    summary = replace(inputs.parent.model.run_summary, run_id=run_id)
    replace(update.train_model(), run_summary=summary).write_to_directory(directory)
    return Candidate(directory, warnings)
