"""Validates a stored event index against everything that the kernels assume."""

import numpy as np

from zoo_featurestore.events.log_schema import ACTION_SLOTS_ARRAY, EventLogSchema, get_dictionary_prefix
from zoo_featurestore.events.queries import EventIndex
from zoo_featurestore.events.records import ACTION, TIME
from zoo_featurestore.events.schema import MAX_ACTIONS
from zoo_featurestore.runtime.jit import kernel
from zoo_featurestore.storage.array_checks import check_array, check_offsets, require_stored
from zoo_featurestore.storage.array_file import Pack

_INT32 = np.iinfo(np.int32)


def check_event_index(state: Pack, key_column: str) -> None:
    """Validate the index by `key_column` in `state`: its schema, offsets and dictionaries, and every record."""
    schema = _check_layout(state, key_column)
    for column in schema.categorical_columns:
        _check_dictionary_size(state, schema, column)
    is_numeric = np.array([column in schema.numeric_columns for column in schema.columns])
    minimums = np.where(is_numeric, _INT32.min, 0)
    maximums = np.where(is_numeric, _INT32.max, np.array(schema.cardinalities) - 1)
    minimums[TIME] = schema.first_time
    maximums[TIME] = schema.last_time
    index = EventIndex(state)
    for block, records in enumerate(index.iter_blocks()):
        first_key, end_key = index.block_bounds[block : block + 2]
        key_starts = index.key_starts[first_key : end_key + 1] - index.key_starts[first_key]
        check_array("blocks", records, dtype=np.int32, shape=[int(key_starts[-1]), len(schema.columns)])
        is_valid = _are_records_valid(records, key_starts, minimums, maximums)
        require_stored(is_valid, "blocks", "contains an event that is out of range or out of time order")


def check_key_table(state: Pack, key_column: str, column_count: int) -> None:
    """Validate the table in `state`, which has `column_count` values for each code of `key_column`."""
    _check_layout(state, key_column)
    index = EventIndex(state)
    for values, key_count in zip(index.iter_blocks(), np.diff(index.block_bounds).tolist(), strict=True):
        check_array("blocks", values, dtype=np.float32, shape=[key_count, column_count])


def check_action_slots(name: str, slots: np.ndarray, schema: EventLogSchema) -> None:
    """Validate `slots`, the stored array `name`, which maps each action code of `schema` to an action slot."""
    action_count = schema.cardinalities[ACTION]
    check_array(name, slots, dtype=np.int32, shape=[action_count], minimum=0, maximum=len(schema.actions) - 1)


def _check_layout(state: Pack, key_column: str) -> EventLogSchema:
    """Validate the schema and the offsets in `state`, and return the schema."""
    schema = EventLogSchema.from_state(state)
    check_array("log levels", np.array(schema.cardinalities), dtype=np.int64, shape=[len(schema.columns)])
    event_times = np.array([schema.first_time, schema.last_time])
    check_array("log times", event_times, dtype=np.int64, minimum=_INT32.min, maximum=_INT32.max)
    check_array("log end", np.array(schema.end_time), dtype=np.int64, minimum=schema.last_time, maximum=1 << 40)
    durations = np.array([schema.time_resolution, schema.longest_gap or 1])
    check_array("log tick and longest_gap", durations, dtype=np.int64, shape=[2], minimum=1, maximum=1 << 32)
    require_stored(len(schema.actions) <= MAX_ACTIONS + 1, "log actions", f"has over {MAX_ACTIONS} entries")
    require_stored(schema.columns[ACTION] not in schema.numeric_columns, "log numeric", "lists the action column")
    check_action_slots(ACTION_SLOTS_ARRAY, state[ACTION_SLOTS_ARRAY], schema)
    _check_dictionary_size(state, schema, key_column)
    key_count = schema.get_cardinality(key_column)
    starts = check_array("starts", state["starts"], dtype=np.int64, shape=[key_count + 1])
    check_offsets("starts", starts, starts[-1])
    bounds = check_array("bounds", state["bounds"], dtype=np.int64, shape=[state.get_chunk_count("blocks") + 1])
    check_offsets("bounds", bounds, key_count)
    return schema


def _check_dictionary_size(state: Pack, schema: EventLogSchema, column: str) -> None:
    name = f"{get_dictionary_prefix(column)}starts"
    check_array(name, state[name], shape=[schema.get_cardinality(column) + 1])


@kernel(allocates=False)
def _are_records_valid(records: np.ndarray, key_starts: np.ndarray, minimums: np.ndarray, maximums: np.ndarray) -> bool:
    is_valid = True
    for key in range(len(key_starts) - 1):
        previous_time = minimums[TIME]
        for record in range(key_starts[key], key_starts[key + 1]):
            is_valid &= records[np.uint64(record), TIME] >= previous_time
            previous_time = records[np.uint64(record), TIME]
            for field in range(records.shape[1]):
                value = records[np.uint64(record), field]
                is_valid &= (minimums[field] <= value) & (value <= maximums[field])
    return is_valid
