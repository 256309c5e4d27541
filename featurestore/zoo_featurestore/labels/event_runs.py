"""Run-length encodes the events of a log by time and entity, so that a label query reads one row for each order."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from zoo_featurestore.events.records import EPOCH, TIME
from zoo_featurestore.runtime.jit import kernel


@dataclass(frozen=True)
class EventRuns:
    """Runs of adjacent events that have the same time and entity."""

    times: np.ndarray  # int64 seconds since 1970
    codes: list[np.ndarray]  # int32, by entity column
    lengths: np.ndarray  # int32
    missing_entity_count: int  # the events that are in no run because an entity column is empty


def find_event_runs(records: np.ndarray, entity_fields: Sequence[int], end_time: int) -> EventRuns:
    """Return the runs of `entity_fields` among the `records` before `end_time`, in seconds since 1970."""
    runs = np.empty((len(entity_fields) + 2, len(records)), np.int32)
    run_count, missing_entity_count = _encode_runs(records, np.array([TIME, *entity_fields]), end_time - EPOCH, runs)
    times, *codes, lengths = runs[:, :run_count]
    return EventRuns(times.astype(np.int64) + EPOCH, codes, lengths, missing_entity_count)


@kernel(allocates=False)
def _encode_runs(records: np.ndarray, fields: np.ndarray, end_time: int, runs: np.ndarray) -> tuple[int, int]:
    """Fill the columns of `runs` with the `fields` and the length of each run. Return the run and missing counts.

    `fields` starts with `TIME`. Run lengths are unpredictable, so the loop has no branch on them.
    """
    run_count = 0
    run_length = 0
    missing_entity_count = 0
    previous = -1
    for record in range(len(records)):
        if records[record, TIME] >= end_time:
            continue
        has_entity = True
        for index in range(1, len(fields)):
            has_entity &= records[record, np.uint64(fields[index])] != 0
        if not has_entity:
            missing_entity_count += 1
            continue
        starts_run = previous < 0
        for field in fields:
            starts_run |= records[record, np.uint64(field)] != records[previous, np.uint64(field)]
        run_count += starts_run
        run_length = 1 if starts_run else run_length + 1
        for index in range(len(fields)):
            runs[index, np.uint64(run_count - 1)] = records[record, np.uint64(fields[index])]
        runs[len(fields), np.uint64(run_count - 1)] = run_length
        previous = record
    return run_count, missing_entity_count
