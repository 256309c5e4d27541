"""Corrections that depend on the whole log, and so are applied whenever the parsed records are read.

They are the delay of events that have only a date, and `events.smallest`, which replaces a column by its smallest value
among the events with the same key.
"""

from collections.abc import Iterator

import numpy as np

from zoo_featurestore.events.dated_events import delay_dated_events
from zoo_featurestore.events.log_schema import EventCodebook, EventLogSchema
from zoo_featurestore.events.records import compute_ranks
from zoo_featurestore.events.schema import EventsSpec
from zoo_featurestore.storage.array_file import Pack, PackWriter

RECORDS_ARRAY = "records"
DATED_ACTIONS_ARRAY = "dated_actions"


def iter_delayed_records(
    record_file: Pack, dated_actions: np.ndarray, resolution: int, cutoff: int | None
) -> Iterator[np.ndarray]:
    """Yield the non-empty chunks of `record_file`, after `delay_dated_events` with the other arguments."""
    for records in record_file.iter_chunks(RECORDS_ARRAY):
        if dated_actions.any():
            records = delay_dated_events(records, dated_actions, resolution, cutoff)
        if len(records):
            yield records


def write_smallest_codes(spec: EventsSpec, record_file: Pack, state: PackWriter) -> None:
    """Add to `state`, for each entry of `spec.smallest`, the code of the smallest value for each key code."""
    codebook = EventCodebook(state.open_unpublished())
    schema = codebook.schema
    for column, key_column in _select_smallest_columns(spec).items():
        value_field = schema.get_field(column)
        key_field = schema.get_field(key_column)
        ranks = compute_ranks(codebook.load_dictionary(column).get_texts())
        codes_by_rank = np.append(ranks.argsort(), 0).astype(np.int32)
        ranks[0] = len(ranks)  # the empty category is the smallest only if the key has no other
        min_ranks = np.full(schema.get_cardinality(key_column), len(ranks), np.int32)
        for records in _iter_stored_records(spec, codebook.state, record_file):
            np.minimum.at(min_ranks, records[:, key_field], ranks.take(records[:, value_field]))
        state.add(f"smallest/{column}", codes_by_rank[min_ranks])


def iter_clean_records(spec: EventsSpec, state: Pack, record_file: Pack) -> Iterator[np.ndarray]:
    """Yield the chunks of `record_file` with the mappings in `state` applied. An empty key keeps its value."""
    schema = EventLogSchema.from_state(state)
    mappings = [
        (schema.get_field(column), schema.get_field(key_column), state[f"smallest/{column}"])
        for column, key_column in _select_smallest_columns(spec).items()
    ]
    for records in _iter_stored_records(spec, state, record_file):
        for value_field, key_field, smallest_codes in mappings:
            keys = records[:, key_field]
            records[:, value_field] = np.where(keys, smallest_codes.take(keys), records[:, value_field])
        yield records


def _iter_stored_records(spec: EventsSpec, state: Pack, record_file: Pack) -> Iterator[np.ndarray]:
    schema = EventLogSchema.from_state(state)
    cutoff = schema.end_time if spec.cutoff_time else None
    return iter_delayed_records(record_file, state[DATED_ACTIONS_ARRAY], schema.time_resolution, cutoff)


def _select_smallest_columns(spec: EventsSpec) -> dict[str, str]:
    return {column: key_column for column, key_column in spec.smallest.items() if column not in spec.ignore}
