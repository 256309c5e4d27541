"""Chooses the origins of a backtest. Times are seconds since 1970, and durations are seconds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from zoo_featurestore.dataset.table import Table
from zoo_featurestore.durations import describe_duration, format_duration
from zoo_featurestore.errors import UserError
from zoo_featurestore.events.log_schema import EventLogSchema
from zoo_featurestore.events.records import EPOCH
from zoo_featurestore.labels.coverage import format_time
from zoo_featurestore.labels.schema import EventLabelSpec
from zoo_featurestore.readers.schema import TimeSpec
from zoo_featurestore.readers.times import SECONDS_PER_DAY, format_period

MAX_ORIGINS = 60
TARGET_MINORITY_COUNT = 30  # rows of the rarer class in each test period, by default
MAX_TEST_SHARE = 0.5  # of the periods, by default
_TIME_UNITS = (SECONDS_PER_DAY, 3600, 60, 1)


@dataclass(frozen=True)
class EvaluationPeriod:
    """A fit is made at `origin`, and scores the rows whose times lie in [`origin`, `stop`)."""

    origin: int
    stop: int


def format_origin(seconds: int, time_spec: TimeSpec) -> str:
    """Return `seconds` as a value of `data.origin` under `time_spec`."""
    return f"{seconds / SECONDS_PER_DAY:.12g}" if time_spec.format == "days" else format_time(seconds)


def check_schedule_options(origin_count: int, step: int | None) -> None:
    """Raise `UserError` if `origin_count` or `step` is out of range."""
    if not 1 <= origin_count <= MAX_ORIGINS:
        raise UserError(f"--origins must be from 1 to {MAX_ORIGINS}, and is {origin_count}.")
    if step == 0:
        raise UserError("--step must be longer than 0, like 30d.")


def plan_snapshot_periods(
    spec: EventLabelSpec, log: EventLogSchema, end_time: int, origin_count: int, step: int | None
) -> list[EvaluationPeriod]:
    """Return `origin_count` snapshots of `log`, `step` apart. The last one's label is complete at `end_time`.

    The default `step` is half the horizon of `spec`.
    """
    horizon = spec.horizon_seconds
    if step is None:
        horizon_unit = _select_unit(horizon)
        step = math.ceil(horizon / 2 / horizon_unit) * horizon_unit
    if step % log.time_resolution:
        raise UserError(
            f"--step is {format_duration(step)}, but the events' times have a resolution of "
            f"{describe_duration(log.time_resolution)}. Set it to a multiple of that."
        )
    unit = _select_unit(math.gcd(horizon, step))
    last_origin = (end_time - horizon) // unit * unit
    min_origin = log.first_time + EPOCH + spec.lag_seconds + unit + horizon
    _check_history(origin_count, step, last_origin, min_origin, horizon)
    origins = range(last_origin - (origin_count - 1) * step, last_origin + 1, step)
    return [EvaluationPeriod(origin, origin + 1) for origin in origins]


def plan_row_periods(table: Table, origin_count: int, step: int | None) -> list[EvaluationPeriod]:
    """Return the last `origin_count` intervals of `step` among the mature rows of `table`.

    Without `step`, each is a run of the table's periods: the shortest with enough rows of both classes.
    """
    first_time = min(int(times.min()) for times in _iter_times(table))
    last_time = max(int(times.max()) for times in _iter_times(table))
    min_origin = first_time + max(table.spec.horizon_seconds, 1)
    if step is None:
        origins = _select_period_starts(table, origin_count, min_origin)
    else:
        unit = _select_unit(step)
        last_origin = (last_time // unit + 1) * unit - step
        _check_history(origin_count, step, last_origin, min_origin, table.spec.horizon_seconds)
        origins = list(range(last_origin - (origin_count - 1) * step, last_origin + 1, step))
        _check_periods_filled(table, origins, step)
    return [EvaluationPeriod(origin, stop) for origin, stop in pairwise([*origins, last_time + 1])]


def _select_unit(duration: int) -> int:
    return next(unit for unit in _TIME_UNITS if duration % unit == 0)


def _iter_times(table: Table) -> Iterator[np.ndarray]:
    assert table.spec.time
    return map(table.columns[table.spec.time.column].read_array, range(table.training_partition_count))


def _check_history(origin_count: int, step: int, last_origin: int, min_origin: int, horizon: int) -> None:
    max_count = max(0, (last_origin - min_origin) // step + 1)
    if origin_count > max_count:
        raise _create_history_error(f"{origin_count} with --step {format_duration(step)}", max_count, horizon)


def _create_history_error(request: str, max_count: int, horizon: int) -> UserError:
    requirement = "earlier rows to train on, and later rows to score"
    if horizon:
        requirement = f"a complete horizon of {describe_duration(horizon)} before it to train on, and one after it"
    remedy = "Decrease --origins or --step" if max_count else "Add older data, or decrease --step or data.horizon"
    return UserError(
        f"--origins {request} needs more history: the data allow at most {max_count} origins, since each needs "
        f"{requirement}. {remedy}."
    )


def _select_period_starts(table: Table, origin_count: int, min_origin: int) -> list[int]:
    assert table.spec.time
    unit = table.spec.time.period
    if unit == "none":
        raise UserError("data.time.period is 'none', so --step must give the time between origins, like 7d.")
    starts = np.array([format_period(period, unit) for period in table.periods], "datetime64[s]").astype(np.int64)
    usable_count = int(np.count_nonzero(starts >= min_origin))
    if origin_count > usable_count:
        raise _create_history_error(f"{origin_count}, one {unit} each,", usable_count, table.spec.horizon_seconds)
    row_counts, positive_counts = np.array(list(table.periods.values())).T
    max_run_length = max(1, int(MAX_TEST_SHARE * usable_count) // origin_count)
    for run_length in range(1, max_run_length + 1):
        indexes = np.arange(len(starts) - run_length * origin_count, len(starts), run_length)
        class_counts = np.add.reduceat([positive_counts, row_counts - positive_counts], indexes, axis=1)
        if class_counts.min() >= TARGET_MINORITY_COUNT:
            break
    return starts[indexes].tolist()


def _check_periods_filled(table: Table, origins: list[int], step: int) -> None:
    assert table.spec.time
    indexes = (np.searchsorted(origins, times, "right") for times in _iter_times(table))
    row_counts = np.sum([np.bincount(chunk, minlength=len(origins) + 1) for chunk in indexes], axis=0)[1:]
    if not row_counts.all():
        origin = format_origin(origins[row_counts.argmin()], table.spec.time)
        raise UserError(
            f"No labelled row lies within --step {format_duration(step)} after the origin {origin}. Increase --step, "
            "or omit it."
        )
