"""Chooses the snapshot times of labels that derive from an event log. Times are seconds since 1970."""

import math
from dataclasses import dataclass

import numpy as np

from zoo_featurestore.durations import describe_duration, parse_duration
from zoo_featurestore.errors import UserError
from zoo_featurestore.labels.coverage import format_time
from zoo_featurestore.labels.entity_events import SNAPSHOTS_PER_MASK, EntityEvents
from zoo_featurestore.labels.schema import EventLabelSpec
from zoo_featurestore.readers.times import SECONDS_PER_DAY

SECONDS_PER_WEEK = 7 * SECONDS_PER_DAY
SNAPSHOTS_PER_HORIZON = 8
MAX_SNAPSHOTS = 1_000
MAX_HISTORY_SHARE = 1 / 3  # of the time from the start of the log to the last snapshot
# The start of a log inflates the rate of first events, because existing entities appear in it for the first time.
MAX_FIRST_EVENT_RATE_RATIO = 1.5
RETURN_INTERVAL_QUANTILE = 0.95


@dataclass(frozen=True)
class SnapshotSchedule:
    """The snapshot `times`. With `new_within`, an entity seen before `min_first_time` may be older than the log."""

    times: range
    min_first_time: int | None


def plan_snapshots(events: EntityEvents, start: int, origin: int) -> SnapshotSchedule:
    """Return the snapshots of `events`, a log that begins at `start`. The last one's label is complete at `origin`."""
    spec = events.spec
    unit = _select_time_unit(spec, events.log.load_schema().time_resolution)
    last = (origin - spec.horizon_seconds) // unit * unit
    if spec.history:
        history = parse_duration(spec.history)
    else:
        required = (
            _estimate_burn_in(events, start) if spec.new_within else max(spec.horizon_seconds, spec.span_seconds or 0)
        )
        history = max(0, min(required, int(MAX_HISTORY_SHARE * (last - start))))
    earliest = start // unit * unit + history // unit * unit
    if last < earliest or last <= start + spec.lag_seconds:
        remedy = "--horizon (data.horizon) or labels.history" if spec.history else "--horizon (data.horizon)"
        raise UserError(
            f"The events run from {format_time(start)} to {format_time(origin)}, which leaves no snapshot with earlier "
            f"events and a complete horizon of {describe_duration(spec.horizon_seconds)}. Shorten {remedy}, or add "
            "older events."
        )
    step = parse_duration(spec.every) if spec.every else _select_step(spec, last - earliest, unit)
    step_count = (last - earliest) // step
    if step_count >= MAX_SNAPSHOTS:
        raise UserError(
            f"labels.every = {spec.every!r} gives {step_count + 1:,} snapshots, and the limit is {MAX_SNAPSHOTS:,}. "
            "Lengthen it."
        )
    min_first_time = earliest if spec.new_within and history >= unit else None
    return SnapshotSchedule(range(last - step_count * step, last + 1, step), min_first_time)


def _select_time_unit(spec: EventLabelSpec, resolution: int) -> int:
    """Return the unit to which snapshots are aligned. Refuse durations that times in `resolution` cannot measure."""
    for key, duration in (("data.horizon", spec.horizon), ("labels.every", spec.every)):
        if duration and parse_duration(duration) % resolution:
            raise UserError(
                f"{key} is {duration}, but the events' times have a resolution of {describe_duration(resolution)}. "
                "Set it to a multiple of that."
            )
    return next(unit for unit in (SECONDS_PER_DAY, 3600, 60, 1) if spec.horizon_seconds % unit == 0)


def _select_step(spec: EventLabelSpec, time_range: int, unit: int) -> int:
    """Return the interval between snapshots over `time_range`: whole weeks if possible, so that all share a weekday."""
    is_weekly = unit == SECONDS_PER_DAY and spec.horizon_seconds >= SECONDS_PER_WEEK
    has_enough_weeks = time_range >= SNAPSHOTS_PER_HORIZON * SECONDS_PER_WEEK
    step_unit = SECONDS_PER_WEEK if is_weekly and has_enough_weeks else unit
    target = min(spec.horizon_seconds, time_range) // SNAPSHOTS_PER_HORIZON
    step = max(1, target // step_unit) * step_unit
    max_count = SNAPSHOTS_PER_MASK
    if spec.new_within:  # a longer step would skip entities
        step = min(step, max(1, (spec.span_seconds or 0) // unit) * unit)
        max_count = MAX_SNAPSHOTS
    return step * math.ceil((time_range + 1) / (max_count * step))


def _estimate_burn_in(events: EntityEvents, start: int) -> int:
    """Return for how many seconds after `start` a first event is often that of an entity older than the log.

    That lasts until the rate of first events has fallen to its later level, or until most entities would have returned.
    It is 0 for a log that begins with the business, or that follows a cohort.
    """
    table = events.count_entities_by_first_day()
    entity_counts = table["entity_count"].to_numpy()
    intervals = table["interval"].to_numpy()
    is_returning = intervals > 0
    if not is_returning.any():
        return 0
    return_days = np.quantile(
        intervals[is_returning], RETURN_INTERVAL_QUANTILE, weights=entity_counts[is_returning], method="inverted_cdf"
    )
    daily_counts = np.bincount((table["first_day"].to_numpy() - start // SECONDS_PER_DAY).clip(0), entity_counts)
    day_count = int(daily_counts.cumsum().searchsorted(0.99 * daily_counts.sum())) + 1
    later_rate = daily_counts[day_count // 2 : day_count].mean()
    weekly_rates = np.convolve(daily_counts, np.full(7, 1 / 7))[6:]  # over each day and the next six
    is_settled = np.append(weekly_rates <= MAX_FIRST_EVENT_RATE_RATIO * later_rate, True)
    return int(min(is_settled.argmax(), return_days)) * SECONDS_PER_DAY
