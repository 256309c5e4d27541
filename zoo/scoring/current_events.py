"""Gives a loaded model current events and side tables, and lists the entities that it scores at a time."""

import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from zoo.artifacts.loading import MappedArrayFile
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.errors import UserError
from zoo_featurestore.events.log import ParsedLog
from zoo_featurestore.events.records import EPOCH, format_time
from zoo_featurestore.graph.event_refresh import EventUpdate, find_stored_log, refresh_pipelines
from zoo_featurestore.graph.pipeline import Pipeline
from zoo_featurestore.labels.snapshots import list_eligible_rows
from zoo_featurestore.readers.cells import CellError
from zoo_featurestore.readers.schema import TimeSpec
from zoo_featurestore.readers.times import read_seconds
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.settings import normalize_name
from zoo_featurestore.storage.array_file import Pack
from zoo_featurestore.storage.cache import Cache


@dataclass(frozen=True)
class CurrentEvents:
    """A model's `pipelines` with newer data, its newer `logs` by name, and the warnings about them."""

    pipelines: list[Pipeline]
    logs: Mapping[str, ParsedLog]
    warnings: list[str]


class _StateDirectory:
    """A temporary directory that is deleted with the last reference to this object."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="zoo-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


def load_current_events(
    pipelines: Sequence[Pipeline], update: EventUpdate, runtime: Runtime, directory: Path | None = None
) -> CurrentEvents:
    """Return `pipelines` with the data in `update`, built within `runtime`.

    The new states are files in `directory`, or else in a temporary one that lasts as long as they are in use.
    """
    owner = None
    if directory is None:
        owner = _StateDirectory()
        directory = owner.path
    results = refresh_pipelines(pipelines, update, Cache(directory, directory, runtime.progress.log_message), runtime)
    mapped_bytes = sum(state.meta.get("mapped", 0) for result in results for state in result.states.values())
    state_class = MappedArrayFile if 2 * mapped_bytes <= runtime.memory.budget_bytes else Pack
    refreshed = []
    for pipeline, result in zip(pipelines, results, strict=True):
        states = {name: state_class.from_pack(state) for name, state in result.states.items()}
        for state in states.values():
            weakref.finalize(state, id, owner)  # holds a reference to `owner` while `state` lives
        refreshed.append(pipeline.with_states(states) if states else pipeline)
    logs = {name: log for result in results for name, log in result.logs.items()}
    return CurrentEvents(refreshed, logs, list(dict.fromkeys(note for result in results for note in result.notes)))


def list_rows_to_score(
    spec: DataSpec, events: CurrentEvents, as_of: str | None, cache: Cache, runtime: Runtime
) -> pa.Table:
    """Return the entities that the labels of `spec` make eligible at `as_of`, by default at the end of the log."""
    labels = spec.labels
    if labels is None or spec.time is None:
        raise UserError(
            "Give the rows to score. Only a model whose labels derive from its event log (zoo init --predict) can "
            "list them itself."
        )
    stored_logs = (find_stored_log(pipeline, labels.events, cache, runtime) for pipeline in events.pipelines)
    log = events.logs.get(labels.events) or next(filter(None, stored_logs), None)
    if log is None:
        raise UserError(f"The model has no feature of the log {labels.events!r}, so give the rows to score.")
    schema = log.load_schema()
    time = schema.end_time + EPOCH if as_of is None else parse_as_of(as_of, [spec.time, log.spec.time])
    rows = list_eligible_rows(labels, log, time)
    time_text = format_time(time - EPOCH)
    if not len(rows):
        raise UserError(
            f"No entity is eligible at {time_text} ({labels.describe()}). The events run from "
            f"{format_time(schema.first_time)} to {format_time(schema.last_time)}. Change --as-of or --events."
        )
    runtime.progress.log_message(f"Scoring {len(rows):,} rows as of {time_text}; {labels.describe()}.")
    return _restore_integer_keys(rows, log)


def _restore_integer_keys(rows: pa.Table, log: ParsedLog) -> pa.Table:
    """Return `rows` with integers in each key column that has them in the files of `log`, as a join back needs."""
    for source in log.sources[:1]:
        for index, name in enumerate(map(normalize_name, rows.column_names[:-1])):  # the last column is the time
            if name in source.columns and pa.types.is_integer(source.get_column_type(name)):
                with suppress(pa.ArrowInvalid):  # the stored events may have other keys
                    rows = rows.set_column(index, rows.column_names[index], rows.column(index).cast(pa.int64()))
    return rows


def parse_as_of(text: str, time_specs: Sequence[TimeSpec]) -> int:
    """Return `text` in seconds since 1970, under the first of `time_specs` that reads it."""
    problem = ""
    for time_spec in time_specs:
        try:
            return int(read_seconds(pa.array([text]), time_spec)[0])
        except CellError:
            problem = f"--as-of must be a date or a time such as 2025-10-06 or 2025-10-06T09:00, got {text!r}."
    raise UserError(problem)
