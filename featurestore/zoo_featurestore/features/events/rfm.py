"""The `rfm` kind: recency, frequency, monetary value, inter-purchase intervals and trends of an order log."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from zoo_featurestore.columns.column import PARTITION_ROWS
from zoo_featurestore.durations import Duration, format_duration, parse_duration
from zoo_featurestore.errors import format_suggestion
from zoo_featurestore.events.log import ParsedLog
from zoo_featurestore.events.log_schema import EventLogSchema
from zoo_featurestore.events.rfm_statistics import STATISTIC_NAMES, RfmColumn, Totals, list_rfm_columns
from zoo_featurestore.events.rfm_totals import MAX_BREADTH_COLUMNS, RfmPlan, compute_totals, get_window_offset
from zoo_featurestore.features.base import Lookup, Part, Rows
from zoo_featurestore.features.events.reader import EventReader, transpose_values
from zoo_featurestore.features.events.timeline import EventFeature
from zoo_featurestore.settings import Name, Names, OneOrMany
from zoo_featurestore.storage.array_file import Pack, PackWriter

WINDOW_HORIZONS = (0.25, 0.5, 1, 2)  # the default windows, in horizons
MAX_CACHED_QUERIES = 1 << 14
MIN_CACHED_KEY_EVENTS = 1024  # a key with fewer events is scanned faster than its totals are cached


def _normalize_duration(text: str) -> str:
    if not (seconds := parse_duration(text)):
        raise ValueError(f"the duration must be positive, got {text!r}")
    return format_duration(seconds)


def _validate_statistic(name: str) -> str:
    if name not in STATISTIC_NAMES:
        raise ValueError(f"unknown statistic {name!r}. {format_suggestion(name, STATISTIC_NAMES)}")
    return name


PositiveDuration = Annotated[Duration, AfterValidator(_normalize_duration)]


class Rfm(EventFeature):
    """A column for each statistic of the events that match a row. A value that is undefined is missing."""

    multi_output: ClassVar[bool] = True
    horizon: PositiveDuration = Field(description="The time scale of the rates and the default windows.")
    windows: OneOrMany[PositiveDuration] | None = Field(None, description="By default 1/4, 1/2, 1 and 2 horizons.")
    amount: Name | None = Field(None, description="The numeric column with each event's monetary value.")
    order: Name | None = Field(None, description="The column with the id of each event's order.")
    breadth: Names = Field((), max_length=MAX_BREADTH_COLUMNS, description="Columns whose distinct values to count.")
    statistics: OneOrMany[Annotated[str, AfterValidator(_validate_statistic)]] = Field(
        (), description="By default all."
    )

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if len(self.windows or ()) > 8:
            raise ValueError(f"windows may have at most 8 entries, but has {len(self.windows or ())}")
        if not self._list_columns():
            raise ValueError("its statistics give no column. Set amount, order, breadth or windows for them")
        return self

    @cached_property
    def resolved_windows(self) -> list[str]:
        """The `windows`, or the default ones, which are whole days if the horizon is at least a day."""
        if self.windows is not None:
            return list(dict.fromkeys(self.windows))
        horizon = parse_duration(self.horizon)
        unit = 86_400 if horizon >= 86_400 else 1
        return list(dict.fromkeys(format_duration(unit * max(1, round(horizon * n / unit))) for n in WINDOW_HORIZONS))

    def _list_columns(self) -> list[RfmColumn]:
        columns = list_rfm_columns(self.horizon, self.resolved_windows, self.amount, bool(self.order), self.breadth)
        return [column for column in columns if not self.statistics or column.statistic in self.statistics]

    def describe_columns(self, state: Pack, dependency_states: Mapping[str, Pack]) -> dict[str, str]:
        """Return the meaning of each output, by suffix."""
        return {column.name: column.description for column in self._list_columns()}

    def drop_ignored_columns(self) -> Self | None:
        """Return this feature without the columns in `events.ignore`, or None if nothing remains."""
        ignored = self.events.ignore
        remaining = self.model_copy(
            update={
                "amount": None if self.amount in ignored else self.amount,
                "order": None if self.order in ignored else self.order,
                "breadth": tuple(column for column in self.breadth if column not in ignored),
            }
        )
        return remaining if super().drop_ignored_columns() and remaining._list_columns() else None

    def estimate_memory(self, rows: Rows) -> int:
        """Return the bytes for the totals, their transpose and the output of one partition of `rows`."""
        row_count = min(PARTITION_ROWS, len(rows.columns[self.keys[0].row_column][0]))
        return row_count * (16 * get_window_offset(len(self.resolved_windows)) + 8 * len(self._list_columns()))

    def build_state(
        self,
        log: ParsedLog,
        dependency_states: Mapping[str, Pack],
        state: PackWriter,
        reserved_bytes: int,
        fitted: Pack | None = None,
    ) -> None:
        """Check the columns against the timeline in `dependency_states`. The state stays empty."""
        self._create_plan(EventLogSchema.from_state(self.find_timeline(dependency_states)))

    def _create_plan(self, schema: EventLogSchema) -> RfmPlan:
        return RfmPlan(
            amount_field=schema.get_field(self.amount, numeric=True) if self.amount else -1,
            order_field=schema.get_field(self.order) if self.order else -1,
            breadth_fields=np.array([schema.get_field(column) for column in self.breadth], np.int64),
            horizon=parse_duration(self.horizon),
            windows=np.array([parse_duration(window) for window in self.resolved_windows], np.int64),
        )

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> Lookup:
        """Return the function that gives a batch's columns, from the timeline in `implied`."""
        reader = self.open_reader(state, implied)
        plan = self._create_plan(reader.schema)
        scanner = _TotalsScanner(reader, plan)
        columns = self._list_columns()
        lag = self.events.lag_seconds

        def compute_columns(part: Part) -> dict[str, np.ndarray]:
            key_codes = reader.encode_keys(part)
            values = scanner.read_totals(key_codes, reader.compute_end_times(part, key_codes.shape[1]))
            outputs = np.empty((len(columns), len(values)), np.float32)
            with np.errstate(all="ignore"):
                totals = Totals(transpose_values(values), plan.horizon, lag)
                for output, column in zip(outputs, columns, strict=True):
                    output[:] = column.compute(totals)
                    output[np.isinf(output)] = np.nan
            return {column.name: output for column, output in zip(columns, outputs, strict=True)}

        return compute_columns


class _TotalsScanner:
    """Computes the totals of `plan` from `reader`. Those of a key with many events, such as a category, are cached."""

    def __init__(self, reader: EventReader, plan: RfmPlan) -> None:
        self._reader = reader
        self._plan = plan
        key_starts = reader.index.key_starts
        self._uses_cache = len(reader.keys) == 1 and key_starts[-1] > MIN_CACHED_KEY_EVENTS * len(key_starts)
        self._cache: dict[int, np.ndarray] = {}  # by `code << 34 | end time + 2³³`

    def read_totals(self, key_codes: np.ndarray, end_times: np.ndarray) -> np.ndarray:
        """Return float64 (rows, totals) for the events of `key_codes` that precede `end_times`."""
        if not self._uses_cache or not len(end_times) or np.abs(end_times).max() >= 1 << 33:
            return self._scan_totals(key_codes, end_times)
        query_keys = (key_codes[0].astype(np.int64) << 34) + (end_times + (1 << 33))
        distinct_keys, first_rows, inverse = np.unique(query_keys, return_index=True, return_inverse=True)
        if len(distinct_keys) > MAX_CACHED_QUERIES:
            return self._scan_totals(key_codes, end_times)
        if len(self._cache) > MAX_CACHED_QUERIES:
            self._cache = {}  # replaced and not cleared, since another thread may be reading it
        cache = self._cache
        is_absent = np.array([key not in cache for key in distinct_keys.tolist()])
        absent_rows = first_rows[is_absent]
        absent_totals = self._scan_totals(key_codes[:, absent_rows], end_times[absent_rows])
        cache.update(zip(distinct_keys[is_absent].tolist(), absent_totals, strict=True))
        return np.array([cache[key] for key in distinct_keys.tolist()])[inverse]

    def _scan_totals(self, key_codes: np.ndarray, end_times: np.ndarray) -> np.ndarray:
        totals = np.zeros((len(end_times), self._plan.total_count))
        for row_indices, queries in self._reader.iter_queries(key_codes, end_times):
            compute_totals(queries, self._plan, row_indices, totals)
        return totals
