"""Rebuilds the states of a fitted pipeline's event features and side tables from newer data, without a refit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from zoo_featurestore.columns.column import read_column_metadata
from zoo_featurestore.errors import UserError
from zoo_featurestore.events.appended_log import AppendedLog, IndexedLog
from zoo_featurestore.events.log import ParsedLog
from zoo_featurestore.events.log_schema import EventCodebook
from zoo_featurestore.events.newer_log import NewerLog
from zoo_featurestore.events.records import format_time
from zoo_featurestore.events.schema import EventsSpec, TableSpec
from zoo_featurestore.events.side_table import materialize_side_table, write_side_table
from zoo_featurestore.features.events.timeline import EventFeature, Timeline
from zoo_featurestore.features.joins import SideTable
from zoo_featurestore.graph.evaluator import Step
from zoo_featurestore.graph.event_inputs import EventUpdate, assign_event_inputs, assign_table_inputs, get_log_name
from zoo_featurestore.graph.pipeline import Pipeline
from zoo_featurestore.readers.source import Source
from zoo_featurestore.readers.times import SECONDS_PER_DAY
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.storage.array_file import Pack, PackWriter
from zoo_featurestore.storage.cache import Cache, compute_code_version, compute_content_key

__all__ = ["EventUpdate", "RefreshedEvents", "find_stored_log", "refresh_event_states", "refresh_pipelines"]

LONG_GAP_FACTOR = 3

type _EventStep = tuple[Step, EventFeature]


@dataclass
class RefreshedEvents:
    """The new `states` of one pipeline by step name, for `Pipeline.with_states`, and what the caller should report."""

    states: dict[str, Pack] = field(default_factory=dict)
    logs: dict[str, ParsedLog] = field(default_factory=dict)  # by the name of the log
    notes: list[str] = field(default_factory=list)


def refresh_event_states(pipeline: Pipeline, update: EventUpdate, cache: Cache, runtime: Runtime) -> RefreshedEvents:
    """Return the states of `pipeline` for the newer data in `update`, built in `cache` within `runtime`.

    A log with the whole history replaces the stored one, and any other is appended to it. Each state keeps the fitted
    one's output columns and dictionaries, so it can be stored in its place.
    """
    return refresh_pipelines([pipeline], update, cache, runtime)[0]


def refresh_pipelines(
    pipelines: Sequence[Pipeline], update: EventUpdate, cache: Cache, runtime: Runtime
) -> list[RefreshedEvents]:
    """Return `refresh_event_states` for each of `pipelines`. An input needs to apply to only one of them."""
    specs = [feature.events for pipeline in pipelines for _, feature in _list_event_steps(pipeline)]
    log_inputs = assign_event_inputs(update.events, set(map(get_log_name, specs)))
    steps = [step for pipeline in pipelines for step in pipeline.steps]
    table_specs = [step.feature.table for step in steps if isinstance(step.feature, SideTable)]
    table_specs += [table for spec in specs for table in spec.tables.values()]
    table_sources = assign_table_inputs(update.tables, table_specs)
    for spec in specs:
        replaced_names = [name for name, table in spec.tables.items() if table.digest in table_sources]
        if replaced_names and get_log_name(spec) not in log_inputs:
            raise UserError(f"The table {replaced_names[0]!r} is joined to events, so --table requires --events.")
    refresher = _StateRefresher(log_inputs, table_sources, update.as_of, cache, runtime)
    return [refresher.refresh_pipeline(pipeline) for pipeline in pipelines]


def find_stored_log(pipeline: Pipeline, name: str, cache: Cache, runtime: Runtime) -> ParsedLog | None:
    """Return the events of the log `name` that `pipeline` holds, or None if it holds none."""
    for step, feature in _list_event_steps(pipeline):
        if isinstance(feature, Timeline) and get_log_name(feature.events) == name and not feature.events.later_time:
            return IndexedLog(feature.events, step.state, cache, runtime)
    return None


def _list_event_steps(pipeline: Pipeline) -> list[_EventStep]:
    return [(step, step.feature) for step in pipeline.steps if isinstance(step.feature, EventFeature)]


@dataclass(frozen=True)
class _StateRefresher:
    log_inputs: Mapping[str, Sequence[Any]]  # by log name
    table_sources: Mapping[str, Sequence[Source]]  # by the digest of the table's settings
    as_of: str | None
    cache: Cache
    runtime: Runtime

    def refresh_pipeline(self, pipeline: Pipeline) -> RefreshedEvents:
        result = RefreshedEvents()
        steps_by_log: dict[str, list[_EventStep]] = {}
        for step, feature in _list_event_steps(pipeline):
            if get_log_name(feature.events) in self.log_inputs:
                steps_by_log.setdefault(feature.events.digest, []).append((step, feature))
        for steps in steps_by_log.values():
            self._refresh_log(steps, result)
        for step in pipeline.steps:
            if isinstance(step.feature, SideTable) and step.feature.table.digest in self.table_sources:
                result.states[step.name] = self._build_table_state(step, step.feature.table)
        return result

    def _refresh_log(self, steps: Sequence[_EventStep], result: RefreshedEvents) -> None:
        """Add to `result` the states of `steps`, which read one log and are in topological order."""
        newer = self._open_newer_log(steps)
        timelines = [(step, feature) for step, feature in steps if isinstance(feature, Timeline)]
        logs: dict[str, ParsedLog] = {}  # by timeline, if the newer log is appended
        if _requires_stored_events(newer, [step.state for step, _ in timelines]):
            keys = [feature.by[0] for _, feature in timelines]
            entity_column = max(keys, key=newer.load_schema().get_cardinality)
            for step, _ in timelines:
                stored = IndexedLog(newer.spec, step.state, self.cache, self.runtime)
                logs[step.name] = AppendedLog(stored, newer, entity_column)
        for step, feature in steps:
            log = next((logs[name] for name in (step.name, *step.dependency_states) if name in logs), newer)
            dependency_states = {name: result.states.get(name, state) for name, state in step.dependency_states.items()}
            result.states[step.name] = self._build_event_state(step, feature, log, dependency_states)
        if not newer.spec.later_time:
            log = next(iter(logs.values()), newer)
            result.logs[get_log_name(newer.spec)] = log
            result.notes += _describe_long_gap(log)
            result.notes += newer.load_counts().describe_unmatched_events()

    def _open_newer_log(self, steps: Sequence[_EventStep]) -> NewerLog:
        spec: EventsSpec = steps[0][1].events
        if self.as_of and spec.cutoff:
            spec = spec.model_copy(update={"cutoff": self.as_of})
        # A timeline has the dictionaries of all columns. Without one, no code of the log reaches a model.
        timeline_states = [step.state for step, feature in steps if isinstance(feature, Timeline)]
        stored = EventCodebook((timeline_states or [steps[0][0].state])[0])
        tables = {
            name: materialize_side_table(table, self.table_sources[table.digest], self.cache, self.runtime)
            for name, table in spec.tables.items()
            if table.digest in self.table_sources
        }
        log = NewerLog(spec, self.log_inputs[get_log_name(spec)], stored, tables, self.cache, self.runtime)
        log.files.require_columns([key.event_column for _, feature in steps for key in feature.keys])
        if not self.as_of and (hidden_count := log.load_counts().after_cutoff_count):
            raise UserError(
                f"The model was trained with events.cutoff = {spec.cutoff!r}, which hides {hidden_count:,} of the "
                f"events given. Set --as-of to the time up to which they count; {spec.cutoff!r} keeps that cutoff."
            )
        return log

    def _build_event_state(
        self, step: Step, feature: EventFeature, log: ParsedLog, dependency_states: Mapping[str, Pack]
    ) -> Pack:
        def write_state(state: PackWriter) -> None:
            _copy_output_columns(step.state, state)
            with self.runtime.memory.reserve(feature.estimate_build_memory(log, dependency_states)) as reserved_bytes:
                feature.build_state(log, dependency_states, state, reserved_bytes, step.state)

        log.load_schema()  # the log is parsed before memory is reserved
        key = compute_content_key("refreshed state", step.name, step.state.path.name, log.cache_key)
        return self.cache.get_or_build(key, write_state, "state")[0]

    def _build_table_state(self, step: Step, table: TableSpec) -> Pack:
        sources = self.table_sources[table.digest]

        def write_state(state: PackWriter) -> None:
            _copy_output_columns(step.state, state)
            write_side_table(table, sources, self.runtime, state)

        digests = [source.compute_digest() for source in sources]
        key = compute_content_key("refreshed table", compute_code_version(__name__), step.state.path.name, digests)
        return self.cache.get_or_build(key, write_state, "state")[0]


def _requires_stored_events(log: NewerLog, timeline_states: Sequence[Pack]) -> bool:
    """Return whether to append `log` to `timeline_states`. Raise `UserError` if that cannot supply what it lacks."""
    stored = log.stored_schema
    assert stored
    if not log.spec.row_time:
        if log.has_full_history():
            return False
        raise UserError(
            "--events lacks the history that the features need. The model holds only aggregates up to its cutoff, so "
            f"give the whole log, which started at {format_time(stored.first_time)} in training."
        )
    if all(map(log.repeats_index, timeline_states)):
        return False
    if stored.pending_since is not None and log.load_counts().first_time > stored.pending_since:
        raise UserError(
            f"--events lacks the history that the features need. Events since {format_time(stored.pending_since)} had "
            f"no {log.spec.later_time!r} in the model's log, and may have gained one. Give all events since then."
        )
    return True


def _describe_long_gap(log: ParsedLog) -> list[str]:
    """Return a warning if `log` has a much longer gap than the stored one. It may be a closure, so it is no error."""
    assert log.stored_schema
    stored_gap = log.stored_schema.longest_gap
    schema = log.load_schema()
    if stored_gap is None or (schema.longest_gap or 0) <= LONG_GAP_FACTOR * max(stored_gap, SECONDS_PER_DAY):
        return []
    return [
        f"The events, which end at {format_time(schema.last_time)}, have a gap of "
        f"{(schema.longest_gap or 0) / SECONDS_PER_DAY:,.1f} days, against {stored_gap / SECONDS_PER_DAY:,.1f} in the "
        "model's log. A file may be missing, or an event misdated."
    ]


def _copy_output_columns(fitted: Pack, state: PackWriter) -> None:
    """Copy what training added to the `fitted` state: its metadata, and the dictionaries of its output columns."""
    state.meta.update(fitted.meta)
    for suffix in read_column_metadata(fitted):
        prefix = f"{suffix}/dictionary/"
        state.update(fitted.read_prefixed(prefix), prefix)
