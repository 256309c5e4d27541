"""The `activity` kind: counts, ratios, recencies and sums over the events that match a row."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import AfterValidator, Field

from zoo_featurestore.columns.column import PARTITION_ROWS
from zoo_featurestore.dataset.split import Split
from zoo_featurestore.events.aggregation import AggregationPlan, aggregate_events
from zoo_featurestore.events.index import EventIndexBuilder
from zoo_featurestore.events.log import ParsedLog
from zoo_featurestore.events.log_schema import EventLogSchema
from zoo_featurestore.events.plan_storage import (
    check_plan,
    deserialize_plan,
    read_column_names,
    serialize_plan,
    write_column_names,
)
from zoo_featurestore.events.planning import AggregationPlanner, AggregationRequest
from zoo_featurestore.events.queries import EventQueries
from zoo_featurestore.events.state_checks import check_key_table
from zoo_featurestore.events.statistic_descriptions import describe_statistic_columns
from zoo_featurestore.events.statistics import Scope, Statistic, create_default_statistics, parse_window_seconds
from zoo_featurestore.features.base import Feature, Lookup, Part, Rows
from zoo_featurestore.features.context import DataContext
from zoo_featurestore.features.events.reader import EventReader, transpose_values
from zoo_featurestore.features.events.timeline import EventFeature
from zoo_featurestore.settings import Names, OneOrMany
from zoo_featurestore.storage.array_file import Pack, PackWriter


def _create_statistic_validator(scope: Scope) -> AfterValidator:
    def validate_statistic(text: str) -> str:
        Statistic.from_text(text, scope)
        return text

    return AfterValidator(validate_statistic)


def _validate_window(text: str) -> str:
    parse_window_seconds(text)
    return text


class Activity(EventFeature):
    """A column for each statistic and action. A value that is undefined without events is 0.

    The state is an aggregation plan over the timeline or, if `is_precomputed`, a table of every key's values.
    """

    multi_output: ClassVar[bool] = True
    overall: OneOrMany[Annotated[str, _create_statistic_validator("overall")]] = ()
    each_period: OneOrMany[Annotated[str, _create_statistic_validator("each_period")]] = Field(
        (), description="For each calendar period."
    )
    recent: OneOrMany[Annotated[str, _create_statistic_validator("recent")]] = Field(
        (), description="For each of the windows."
    )
    windows: OneOrMany[Annotated[str, AfterValidator(_validate_window)]] = Field(
        ("1h", "1d", "7d", "30d"), max_length=8
    )
    actions: Names = Field((), description="By default 'any' and every action.")

    @property
    def is_precomputed(self) -> bool:
        """Whether the values depend on one key only: there is no second key, and all rows share one end time."""
        return len(self.by) == 1 and not self.events.row_time

    @property
    def _texts_by_scope(self) -> dict[Scope, tuple[str, ...]]:
        return {"overall": self.overall, "each_period": self.each_period, "recent": self.recent}

    def get_dependencies(self) -> Mapping[str, Feature]:
        """Return the timeline, unless the values are precomputed."""
        return {} if self.is_precomputed else super().get_dependencies()

    def resolve_inputs(self, data: DataContext, split: Split) -> Sequence[str]:
        """Return the inputs. A precomputed table also reads the timeline if another feature of `data` builds it."""
        if self.is_precomputed and data.has_feature(self.timeline_name):
            return [*self.inputs(), self.timeline_name]
        return self.inputs()

    def estimate_build_memory(self, log: ParsedLog, dependency_states: Mapping[str, Pack]) -> int:
        """Return the bytes for sorting `log`, if the values are precomputed."""
        if not self.is_precomputed:
            return 0
        return EventIndexBuilder(log, self.keys[0].event_column).estimate_memory()

    def estimate_memory(self, rows: Rows) -> int:
        """Return the bytes for the state and for the output of one partition of `rows`."""
        assert rows.data
        column_count = len(self._create_planner(self.open_log(rows.data)).column_names)
        row_count = min(PARTITION_ROWS, len(rows.columns[self.keys[0].row_column][0]))
        return 8 * row_count * column_count + super().estimate_memory(rows)

    def build_state(
        self,
        log: ParsedLog,
        dependency_states: Mapping[str, Pack],
        state: PackWriter,
        reserved_bytes: int,
        fitted: Pack | None = None,
    ) -> None:
        """Write the plan, or the per-key table, for `log` to `state`, within `reserved_bytes`."""
        planner = self._create_planner(log, read_column_names(fitted) if fitted is not None else None)
        write_column_names(state, planner.column_names)
        plan = planner.create_plan()
        if not self.is_precomputed:
            state.update(serialize_plan(plan))
            return
        aggregate_block = partial(_aggregate_every_key, plan, log.load_schema().end_time)
        builder = EventIndexBuilder(log, self.keys[0].event_column)
        builder.write_key_table(state, reserved_bytes, aggregate_block, dependency_states.get(self.timeline_name))

    def describe_columns(self, state: Pack, dependency_states: Mapping[str, Pack]) -> dict[str, str]:
        """Return the meaning of each output of `state`, by suffix."""
        schema = EventLogSchema.from_state(state if self.is_precomputed else self.find_timeline(dependency_states))
        statistics = [item for items in self._list_statistics(schema, every_column=True).values() for item in items]
        return describe_statistic_columns(read_column_names(state), statistics, schema.actions)

    def _create_planner(self, log: ParsedLog, column_names: Sequence[str] | None = None) -> AggregationPlanner:
        statistics = self._list_statistics(log.load_schema(), every_column=column_names is not None)
        windows = self.windows if statistics["recent"] else ()
        return AggregationPlanner(AggregationRequest(statistics, self.actions, windows), log, column_names)

    def _list_statistics(self, schema: EventLogSchema, every_column: bool) -> dict[Scope, list[Statistic]]:
        statistics = {
            scope: [Statistic.from_text(text, scope) for text in texts] for scope, texts in self._texts_by_scope.items()
        }
        if any(statistics.values()):
            return statistics
        return create_default_statistics(schema, [key.event_column for key in self.keys], every_column)

    def drop_ignored_columns(self) -> Self | None:
        """Return this feature without the statistics that read `events.ignore`, or None if nothing remains."""
        remaining: dict[str, tuple[str, ...]] = {
            scope: tuple(text for text in texts if not self._reads_ignored_column(text, scope))
            for scope, texts in self._texts_by_scope.items()
        }
        all_removed = any(self._texts_by_scope.values()) and not any(remaining.values())
        if all_removed or super().drop_ignored_columns() is None:
            return None
        return self.model_copy(update=remaining)

    def _reads_ignored_column(self, text: str, scope: Scope) -> bool:
        return any(measure.column in self.events.ignore for measure in Statistic.from_text(text, scope).measures)

    def open_reader(self, state: Pack, dependency_states: Mapping[str, Pack]) -> EventReader:
        """Return the reader of the per-key table in `state`, or of the timeline in `dependency_states`."""
        if self.is_precomputed:
            return EventReader(self.events, self.keys, state)
        return super().open_reader(state, dependency_states)

    def check_state(self, state: Pack, implied: Mapping[str, Pack]) -> None:
        """Validate the per-key table in `state`, or its plan against the timeline in `implied`."""
        if self.is_precomputed:
            check_key_table(state, self.keys[0].event_column, len(read_column_names(state)))
        else:
            check_plan(state, EventLogSchema.from_state(self.find_timeline(implied)))

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> Lookup:
        """Return the function that gives a batch's columns, from `state` and the timeline in `implied`."""
        column_names = read_column_names(state)
        reader = self.open_reader(state, implied)
        plan = None if self.is_precomputed else deserialize_plan(state)

        def compute_columns(part: Part) -> dict[str, np.ndarray]:
            key_codes = reader.encode_keys(part)
            if plan is None:
                values = _read_key_table(reader, key_codes[0], len(column_names))
            else:
                values = reader.aggregate_rows(plan, key_codes, reader.compute_end_times(part, key_codes.shape[1]))
            return dict(zip(column_names, transpose_values(values), strict=True))

        return compute_columns


def _aggregate_every_key(plan: AggregationPlan, end_time: int, records: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return `plan` at `end_time` for each key of a block, whose `records` are delimited by `starts`."""
    key_count = len(starts) - 1
    queries = EventQueries(
        records=records,
        starts=starts[:-1],
        ends=starts[1:],
        end_times=np.full(key_count, end_time),
        filter_codes=np.empty((key_count, 0), np.int32),
        filter_fields=np.empty(0, np.int64),
    )
    return aggregate_events(queries, plan)


def _read_key_table(reader: EventReader, keys: np.ndarray, column_count: int) -> np.ndarray:
    values = np.zeros((len(keys), column_count), np.float32)
    for first_key, row_indices, block_values in reader.index.iter_row_blocks(keys, keys.argsort()):
        values[row_indices] = block_values[keys[row_indices] - first_key]
    return values
