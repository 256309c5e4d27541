"""The gate of `zoo update`: a candidate is trained without some of the new rows, and is evaluated on those."""

from dataclasses import replace
from typing import Any

import numpy as np

from zoo.api.model_lookup import ModelLocation
from zoo.api.promotion import PromotionGate
from zoo.evaluation.backtest.period_rows import PeriodRows, RowSample
from zoo.evaluation.backtest.schedule import EvaluationPeriod, format_origin
from zoo.evaluation.judgement import Judgement
from zoo.workflow.update.hold_out import HELD_OUT_FRACTION, choose_start_time, train_candidate
from zoo.workflow.update.model_update import UpdateInput
from zoo.workspace.session import Workspace
from zoo_featurestore.dataset.new_rows import NewRows
from zoo_featurestore.dataset.table import Table
from zoo_featurestore.errors import UserError


def evaluate_update(workspace: Workspace, inputs: UpdateInput, gate: PromotionGate, events: Any) -> Judgement:
    """Test `gate` on held-out rows of `inputs`, scored with `events`, for a candidate updated with the other rows.

    The newest rows are held out. If too few rows precede them, or only one class, a seeded sample is held out instead.
    """
    table = inputs.rows[0].table
    if not table.spec.time:
        raise UserError("Holding out the newest rows needs a time column, and the model has none. Use `zoo evaluate`.")
    times = np.concatenate(inputs.rows[0].times)
    stop_time = int(times.max()) + 1
    start_time = choose_start_time(inputs.rows[0])
    training_rows = [replace(rows, stop_time=start_time) for rows in inputs.rows]
    held_out_rows = PeriodRows(table, EvaluationPeriod(start_time, stop_time))
    has_few_rows = training_rows[0].row_count < HELD_OUT_FRACTION * len(times)
    if has_few_rows or not training_rows[0].compute_class_weights().all():
        period = EvaluationPeriod(int(times.min()), stop_time)
        key_columns = table.spec.entity or tuple(filter(None, [table.spec.group]))
        sample = RowSample(HELD_OUT_FRACTION, inputs.seed, key_columns)
        workspace.log_message(
            f"The new rows cannot be split by time, so the gate holds out a seeded {HELD_OUT_FRACTION:.0%} of them"
            + (f", grouped by {', '.join(key_columns)}." if key_columns else ".")
        )
        complement = replace(sample, is_complement=True)
        training_rows = [_read_rows(PeriodRows(rows.table, period, complement)) for rows in inputs.rows]
        held_out_rows = PeriodRows(table, period, sample)
    gate.check_hold_out(held_out_rows)
    candidate = train_candidate(workspace, replace(inputs, rows=training_rows))
    return gate.evaluate_hold_out(ModelLocation(candidate.directory, None), held_out_rows, events, candidate.warnings)


def _read_rows(rows: PeriodRows) -> NewRows:
    """Return `rows`, which are all mature, in a table with the columns of `rows.table`."""
    table = rows.table
    assert table.spec.time
    origin = format_origin(rows.period.stop + table.spec.horizon_seconds, table.spec.time)
    spec = table.spec.model_copy(update={"train": rows, "origin": origin})
    return NewRows(Table(spec, table.data_directory, table.column_names, table.cache, table.runtime))
