"""Selects the row time among the date columns, and writes a `time` table: column, format and period."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from zoo.autoconfig.column_types import ColumnProfile
from zoo.autoconfig.recipe_writer import KeyPath, RecipeBuilder
from zoo.autoconfig.time_formats import infer_times
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers import times
from zoo_featurestore.readers.schema import Period, TimeSpec

MAX_MISSING_FRACTION = 0.5  # a date that more rows lack is an optional attribute
MAX_LATER_FRACTION = 0.02
_MIN_PERIOD_COUNTS: dict[Period, int] = {"month": 12, "week": 12, "day": 4}
_CUTOFF_ADVICE = (
    "Name the column that holds each row's prediction time with --time COL, or give one time for all rows with "
    "--cutoff TIME. If the log ends before every label's period begins, give --cutoff end."
)


@dataclass(frozen=True)
class TimeColumn:
    """A `column` that is read as times under `spec`, with its sampled `seconds` since 1970."""

    column: ColumnProfile
    spec: TimeSpec
    seconds: np.ndarray  # float64, NaN where missing or invalid

    @property
    def has_utc_offset(self) -> bool:
        """Whether the times are absolute instants instead of local clock readings."""
        return times.has_utc_offset(self.column.cells, self.spec)


def may_hold_times(column: ColumnProfile) -> bool:
    """Return whether `column` is named like the time of a row, and holds many values that no format reads."""
    if column.column_type not in ("number", "level") or column.is_declared or not column.naming.is_timestamp:
        return False
    return column.cardinality > 31 and (column.numbers is not None or not _holds_clock_times(column))


def _holds_clock_times(column: ColumnProfile) -> bool:
    return all(re.match(r"\d\d?:\d\d", text) for text in column.probe.to_pylist())


def select_point_in_time_column(dates: Sequence[ColumnProfile]) -> ColumnProfile:
    """Return the only one of `dates`, which then limits the events that each row sees. Refuse any other case."""
    problem = "Events after a row's prediction time would leak its label"
    if not dates:
        raise UserError(f"{problem}, and the rows have no time column. {_CUTOFF_ADVICE}")
    if len(dates) > 1:
        raise UserError(f"{problem}, and that time could be {_join_headers(dates)}. {_CUTOFF_ADVICE}")
    if dates[0].naming.is_attribute_date or dates[0].column_type != "time":
        raise UserError(f"{problem}, and {dates[0].header!r} may not be that time. {_CUTOFF_ADVICE}")
    return dates[0]


def select_validation_time(
    dates: Sequence[ColumnProfile], test_columns: Mapping[str, ColumnProfile], has_one_row_per_entity: bool
) -> ColumnProfile | None:
    """Return the one of `dates` that says when each row happened, or None if all are attributes such as a join date.

    Refuses several candidates that order the rows differently, unless `test_columns` are later by one alone.
    """
    filled = [column for column in dates if column.is_missing.mean() < MAX_MISSING_FRACTION]
    candidates = [column for column in filled if not _is_attribute(column, has_one_row_per_entity)]
    varying = [column for column in candidates if np.nanmax(_get_seconds(column)) > np.nanmin(_get_seconds(column))]
    if not varying and candidates:
        # A constant as-of date matters only as the origin from which the other dates are measured.
        return candidates[0] if len(dates) > len(candidates) else None
    later = [column for column in varying or filled if _is_later_in_test(column, test_columns.get(column.name))]
    if not (candidates := later or varying):
        return None
    finest = max(candidates, key=lambda column: (_has_time_of_day(column), column.cardinality))
    if all(is_same_time(column, finest) for column in candidates):
        return finest
    raise UserError(
        f"Validation must not train on later rows, and the time of a row could be {_join_headers(candidates)}. Name it "
        "with --time COL. If the rows have no time, give --set data.time=false."
    )


def is_same_time(column: ColumnProfile, reference: ColumnProfile) -> bool:
    """Return whether `column` repeats the times of `reference`, up to 1% of their range or truncation to the date."""
    if not column.times or not reference.times:
        return False
    lags = _get_seconds(reference) - _get_seconds(column)
    time_range = np.nanmax(_get_seconds(reference)) - np.nanmin(_get_seconds(reference))
    is_close = np.abs(lags) <= min(0.01 * time_range, times.SECONDS_PER_DAY)
    if not _has_time_of_day(column):
        is_close |= np.abs(lags) < times.SECONDS_PER_DAY  # a partition's date may be that of another zone
    return bool(is_close.mean() >= 0.99)


def is_later_than_row_time(column: ColumnProfile, row_time: TimeColumn) -> bool:
    """Return whether over `MAX_LATER_FRACTION` of the dates in `column` are a day or more after `row_time`.

    The margin allows for a row time that is truncated to its date, or in another time zone.
    """
    delays = _get_seconds(column) - row_time.seconds
    later_count = np.count_nonzero(delays >= times.SECONDS_PER_DAY)
    return bool(later_count > MAX_LATER_FRACTION * np.count_nonzero(~np.isnan(delays)))


def _get_seconds(column: ColumnProfile) -> np.ndarray:
    assert column.times
    return column.times.seconds


def _has_time_of_day(column: ColumnProfile) -> bool:
    return bool(np.nansum(_get_seconds(column) % times.SECONDS_PER_DAY))


def _is_attribute(column: ColumnProfile, has_one_row_per_entity: bool) -> bool:
    if column.naming.is_attribute_date:
        return True
    if not has_one_row_per_entity or column.naming.is_event_date or column.cardinality == 1:
        return False
    is_creation_time = not {"created", "creation", "start", "started"}.isdisjoint(column.naming.words)
    return is_creation_time or not _has_time_of_day(column)


def _is_later_in_test(column: ColumnProfile, test_column: ColumnProfile | None) -> bool:
    if test_column is None or not column.times:
        return False
    spec = column.time_hint.model_copy(update={"format": column.times.formats[0]})
    test_seconds = times.parse_times(test_column.cells, spec).values
    return bool(np.mean(test_seconds >= np.nanmax(column.times.seconds)) >= 0.95)


def _join_headers(columns: Sequence[ColumnProfile]) -> str:
    return " or ".join(repr(column.header) for column in columns)


def write_time_table(builder: RecipeBuilder, path: KeyPath, column: ColumnProfile) -> TimeColumn:
    """Write `column` and its format as the `time` key of the table at `path`."""
    format_key = ".".join((*path, "time", "format"))
    declared_format = builder.get_value(*path, "time", "format")
    inferred = column.times
    if declared_format or inferred is None:
        inferred = infer_times(column.cells, column.time_hint, has_time_name=True, is_declared=True)
    if inferred is None:
        raise_unknown_format(column, format_key)
    if len(inferred.formats) > 1:
        raise_ambiguous_format(column, inferred.formats, format_key)
    if inferred.formats == ("days",) and not declared_format:
        builder.add_note(*path, "time", text=f"Read {column.header!r} as a count of days.")
    builder.set_value(*path, "time", "column", value=column.header)
    builder.set_value(*path, "time", "format", value=inferred.formats[0])
    spec = TimeSpec.parse(builder.get_value(*path, "time"), ".".join((*path, "time")))
    return TimeColumn(column, spec, inferred.seconds)


def parse_time_hint(builder: RecipeBuilder, path: KeyPath) -> TimeSpec:
    """Return the format and the zone that the user has given in the `time` key of the table at `path`."""
    return TimeSpec.parse({"column": ""} | builder.get_value(*path, "time", default={}), ".".join((*path, "time")))


def raise_unknown_format(column: ColumnProfile, format_key: str, advice: str = "") -> NoReturn:
    """Refuse `column`, whose times no known format reads, naming the recipe key `format_key` and further `advice`."""
    example = next(iter(column.probe.to_pylist()), "")
    problem = times.describe_invalid_time(example, column.time_hint, format_key)
    raise UserError(f"Column {column.header!r} {problem}. {advice}".strip())


def raise_ambiguous_format(column: ColumnProfile, formats: Sequence[str | None], format_key: str) -> NoReturn:
    """Refuse `column`, which all of `formats` read, and name the recipe key `format_key`."""
    raise UserError(
        f"Every date in {column.header!r} can be read as {formats[0]!r} or as {formats[1]!r}. "
        f"Give the format, like --set '{format_key}={formats[0]}'."
    )


def write_period(builder: RecipeBuilder, row_time: TimeColumn, test_column: ColumnProfile | None) -> None:
    """Write `data.time.period` unless the user has. `test_column` is the row time in the test file, if it has one."""
    if builder.get_value("data", "time", "period"):
        return
    seconds = row_time.seconds[~np.isnan(row_time.seconds)].astype(np.int64)
    if test_column is not None:
        test_seconds = times.parse_times(test_column.cells, row_time.spec).values
        if np.mean(test_seconds < seconds.max()) > 0.5:
            text = "The test rows are not later than the training rows, so validation uses seeded folds, not periods."
            builder.add_note("data", "time", text=text)
            builder.set_value("data", "time", "period", value="none")
            return
    periods = (unit for unit, count in _MIN_PERIOD_COUNTS.items() if count_periods(seconds, unit) >= count)
    builder.set_value("data", "time", "period", value=next(periods, "hour"))


def count_periods(seconds: np.ndarray, period: Period) -> int:
    """Return the number of distinct periods of length `period` among the valid `seconds`."""
    return len(np.unique(times.compute_periods(seconds[~np.isnan(seconds)].astype(np.int64), period)))
