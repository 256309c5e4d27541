"""The stored form of an `AggregationPlan`: its array names, and the checks that make a loaded one safe to execute."""

from collections.abc import Iterable, Mapping

import numpy as np

from zoo_featurestore.events import aggregation
from zoo_featurestore.events.aggregation import AggregationPlan
from zoo_featurestore.events.log_schema import EventLogSchema
from zoo_featurestore.events.records import ACTION
from zoo_featurestore.events.state_checks import check_action_slots
from zoo_featurestore.storage.array_checks import check_array, require_stored
from zoo_featurestore.storage.array_file import Pack, PackWriter


def serialize_plan(plan: AggregationPlan) -> dict[str, np.ndarray]:
    """Return the arrays of `plan` under their stored names."""
    return {
        "walks": plan.scans,
        "reads": plan.reads,
        "ratios": plan.ratios,
        "reaches": plan.window_seconds,
        "periods": plan.period_ends,
        "slots": plan.action_slots,
        "weights": plan.weights,
        "shape": plan.totals_shape,
    }


def deserialize_plan(state: Mapping[str, np.ndarray]) -> AggregationPlan:
    """Return the plan that `serialize_plan` stored in `state`."""
    return AggregationPlan(
        scans=state["walks"],
        reads=state["reads"],
        ratios=state["ratios"],
        window_seconds=state["reaches"],
        period_ends=state["periods"],
        action_slots=state["slots"],
        weights=state["weights"],
        totals_shape=state["shape"],
    )


def write_column_names(state: PackWriter, names: Iterable[str]) -> None:
    """Store in `state` the `names` of the output columns of a plan or a per-key table."""
    state.meta["names"] = list(names)


def read_column_names(state: Pack) -> list[str]:
    """Return the names that `write_column_names` stored in `state`."""
    return state.meta["names"]


def check_plan(state: Pack, schema: EventLogSchema) -> None:
    """Raise `CorruptFileError` unless every index of the plan in `state` is in range for a log with `schema`."""
    plan = deserialize_plan(state)
    slot_count = len(schema.actions)
    period_ends = check_array("periods", plan.period_ends, dtype=np.int64, shape=[None])
    require_stored(len(period_ends) and period_ends[-1] == aggregation.LAST_PERIOD_END, "periods", "lacks its sentinel")
    shape = check_array("shape", plan.totals_shape, dtype=np.int64, shape=[2])
    period_cell_count = aggregation.CELLS_PER_PERIOD * len(period_ends)
    cell_counts = (aggregation.FIRST_PERIOD_CELL, aggregation.FIRST_PERIOD_CELL + period_cell_count)
    require_stored(shape[0] == slot_count and shape[1] in cell_counts, "shape", "does not match the log")
    check_action_slots("slots", plan.action_slots, schema)
    check_array("reaches", plan.window_seconds, dtype=np.int64, shape=[None], minimum=0, maximum=1 << 40)
    check_array("reads", plan.reads, dtype=np.int64, shape=[None, 2], minimum=0)
    require_stored((plan.reads < shape).all(), "reads", "indexes past the totals")
    ratio_shape = [len(read_column_names(state)), 2]
    value_count = len(plan.window_seconds) * len(plan.reads)
    check_array("ratios", plan.ratios, dtype=np.int64, shape=ratio_shape, minimum=0, maximum=value_count)
    check_array("weights", plan.weights, dtype=np.float64, shape=[None, slot_count], minimum=0, maximum=1)
    check_array("walks", plan.scans, dtype=np.int64, shape=[None, aggregation.SCAN_COLUMN_COUNT], minimum=-1)
    require_stored(len(plan.scans) and value_count, "walks", "computes nothing")
    for scan in plan.scans.tolist():
        require_stored(_is_scan_valid(scan, plan, schema), "walks", f"contains {scan}, which is out of range")


def _is_scan_valid(scan: list[int], plan: AggregationPlan, schema: EventLogSchema) -> bool:
    field = scan[aggregation.SCAN_FIELD]
    if field != -1 and not ACTION <= field < len(schema.columns):
        return False
    is_categorical = field != -1 and schema.columns[field] not in schema.numeric_columns
    cardinality = schema.cardinalities[field] if is_categorical else 0
    weight_offset = scan[aggregation.SCAN_WEIGHT_OFFSET]
    return (
        scan[aggregation.SCAN_CARDINALITY] == cardinality
        and (weight_offset == -1 or (is_categorical and weight_offset + cardinality <= len(plan.weights)))
        and 0 <= scan[aggregation.SCAN_SLOT_MASK] < 1 << len(schema.actions)
        and 0 <= scan[aggregation.SCAN_READ_START] <= scan[aggregation.SCAN_READ_END] <= len(plan.reads)
    )
