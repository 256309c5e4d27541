"""The base class of event features, and the timeline: the event index that they share."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self
from weakref import WeakKeyDictionary

from pydantic import Field, model_validator

from zoo_featurestore.events.index import EventIndexBuilder
from zoo_featurestore.events.log import EventLog, ParsedLog
from zoo_featurestore.events.schema import EventsSpec, is_unset
from zoo_featurestore.events.state_checks import check_event_index
from zoo_featurestore.features.base import Feature, LookupResult, Rows
from zoo_featurestore.features.context import DataContext
from zoo_featurestore.features.events.coverage import check_test_coverage, check_training_coverage
from zoo_featurestore.features.events.reader import EventReader, JoinKey
from zoo_featurestore.features.external_state import ExternalStateFeature
from zoo_featurestore.settings import Name, Names, normalize_name
from zoo_featurestore.storage.array_file import Pack, PackWriter

TIMELINE_PREFIX = "events by "  # part of the stored format

# By context and spec digest, so that a log's files are hashed once for all the features that read them.
_open_logs: WeakKeyDictionary[DataContext, dict[str, EventLog]] = WeakKeyDictionary()


def parse_join_key(key: str) -> JoinKey:
    """Parse `user`, or `user=visitor` where the events' column has another name."""
    if "=" not in key:
        return JoinKey(key, key)
    row_column, _, event_column = key.partition("=")
    return JoinKey(row_column.strip("_"), normalize_name(event_column or row_column).strip("_"))


class EventFeature(ExternalStateFeature):
    """A feature of those of `events` that match a row in every column of `by`. The first column is the index key."""

    events: EventsSpec
    by: Names = Field(min_length=1)
    time: Name | None = Field(
        None, description="A key of the log's later_times: each event counts from then.", exclude_if=is_unset
    )

    @model_validator(mode="before")
    @classmethod
    def _select_later_time(cls, value: Any) -> Any:
        """With `time`, the feature reads another log: the events that have that later time, ordered by it."""
        if not isinstance(value, Mapping) or not value.get("time") or not isinstance(value.get("events"), Mapping):
            return value
        return {**value, "events": {**value["events"], "later_time": value["time"]}}

    @cached_property
    def keys(self) -> list[JoinKey]:
        """The parsed entries of `by`."""
        return [parse_join_key(key) for key in self.by]

    @cached_property
    def timeline_name(self) -> str:
        """The name of the internal `Timeline` in the feature store. A stored step may record another."""
        return f"{TIMELINE_PREFIX}{self.keys[0].event_column} ({self.events.digest})"

    def find_timeline(self, dependency_states: Mapping[str, Pack]) -> Pack:
        """Return the timeline's state among `dependency_states`, which include exactly one.

        The digest in its name depends on the release that fitted the step, so it is never recomputed.
        """
        (name,) = (name for name in dependency_states if name.startswith(TIMELINE_PREFIX))
        return dependency_states[name]

    def get_dependencies(self) -> Mapping[str, Feature]:
        """Return the timeline of the first key."""
        return {self.timeline_name: Timeline(events=self.events, by=(self.keys[0].event_column,))}

    def inputs(self) -> Sequence[str]:
        """Return the rows' key columns, their time column if `events.row_time` is set, and the dependencies."""
        time_columns = [self.events.row_time] if self.events.row_time else []
        return [*(key.row_column for key in self.keys), *time_columns, *self.get_dependencies()]

    def describe_external_inputs(self, data: DataContext) -> object:
        """Return the content key of the log under `data`."""
        log = self.open_log(data)
        log.require_columns([key.event_column for key in self.keys])
        return log.cache_key

    def open_log(self, data: DataContext) -> EventLog:
        """Return the log under `data`. Raise `UserError` if its settings could leak later events into the rows."""
        logs = _open_logs.setdefault(data, {})
        digest = self.events.digest
        if digest not in logs:
            self.events.check_leakage(data.time)
            logs.setdefault(digest, EventLog(self.events, data.data_directory, data.cache, data.runtime, data.time))
        return logs[digest]

    def estimate_state_memory(self, data: DataContext, dependency_states: Mapping[str, Pack]) -> int:
        """Return `estimate_build_memory` for the log under `data`."""
        return self.estimate_build_memory(self.open_log(data), dependency_states)

    def write_state(
        self, data: DataContext, dependency_states: Mapping[str, Pack], state: PackWriter, reserved_bytes: int
    ) -> None:
        """Call `build_state` with the log under `data`."""
        self.build_state(self.open_log(data), dependency_states, state, reserved_bytes)

    def estimate_build_memory(self, log: ParsedLog, dependency_states: Mapping[str, Pack]) -> int:
        """Return the bytes that `build_state` needs for `log` and `dependency_states`."""
        return 0

    @abstractmethod
    def build_state(
        self,
        log: ParsedLog,
        dependency_states: Mapping[str, Pack],
        state: PackWriter,
        reserved_bytes: int,
        fitted: Pack | None = None,
    ) -> None:
        """Write `state` from `log` and `dependency_states`, within `reserved_bytes`.

        `fitted` is the state of a trained model that this one replaces. The output columns must stay the same.
        """

    def describe_columns(self, state: Pack, dependency_states: Mapping[str, Pack]) -> dict[str, str]:
        """Return the meaning of the outputs of the fitted `state` by suffix, such as "days since last order"."""
        return {}

    def drop_ignored_columns(self) -> Self | None:
        """Return this feature without what it derives from `events.ignore`, or None if nothing of it remains."""
        return None if any(key.event_column in self.events.ignore for key in self.keys) else self

    def open_reader(self, state: Pack, dependency_states: Mapping[str, Pack]) -> EventReader:
        """Return the reader of the events that this feature looks up, from `state` and `dependency_states`."""
        return EventReader(self.events, self.keys, self.find_timeline(dependency_states))

    def compute_partitions(self, rows: Rows) -> Iterator[LookupResult]:
        """Check that the log covers the training `rows`, then yield their values."""
        check_training_coverage(self.open_reader(rows.state.open_unpublished(), rows.dependency_states), rows)
        return super().compute_partitions(rows)

    def check_test_rows(self, rows: Rows, state: Pack) -> None:
        """Raise `UserError` if the log behind `state` leaks into the test `rows`, or matches none of them."""
        check_test_coverage(self.open_reader(state, rows.dependency_states), rows, state)


class Timeline(EventFeature):
    """An internal feature without columns. Its state is the index of `events` by the only column of `by`."""

    def get_dependencies(self) -> Mapping[str, Feature]:
        """Return no dependency."""
        return {}

    def inputs(self) -> Sequence[str]:
        """Return no input: the index does not depend on the rows."""
        return []

    def estimate_build_memory(self, log: ParsedLog, dependency_states: Mapping[str, Pack]) -> int:
        """Return the bytes for sorting `log`."""
        return EventIndexBuilder(log, self.by[0]).estimate_memory()

    def build_state(
        self,
        log: ParsedLog,
        dependency_states: Mapping[str, Pack],
        state: PackWriter,
        reserved_bytes: int,
        fitted: Pack | None = None,
    ) -> None:
        """Write the index of `log` to `state`, within `reserved_bytes`."""
        EventIndexBuilder(log, self.by[0]).write_index(state, reserved_bytes)

    def compute_partitions(self, rows: Rows) -> Iterator[LookupResult]:
        """Yield nothing."""
        return iter(())

    def check_test_rows(self, rows: Rows, state: Pack) -> None:
        """Do nothing: the features that read the index check the rows."""

    def check_state(self, state: Pack, implied: Mapping[str, Pack]) -> None:
        """Validate the index in `state`."""
        check_event_index(state, self.by[0])

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> None:
        """Return None: a timeline has no output columns."""
