"""Chooses the validation splits of a table: a holdout, seeded folds, the last periods, expanding windows or spans."""

from dataclasses import dataclass
from datetime import UTC, datetime
from fractions import Fraction
from functools import partial
from itertools import pairwise

import numpy as np

from zoo.config.validation import ValidationSpec
from zoo.workflow.purged_splits import check_entity_known, create_purged_splits
from zoo.workflow.time_splits import GROUP_FOLDS, Timeline, separate_groups
from zoo_featurestore.dataset.folds import assign_folds, describe_grouping
from zoo_featurestore.dataset.maturity import format_time
from zoo_featurestore.dataset.purging import TimeRanges, read_times
from zoo_featurestore.dataset.split import MIN_PERIODS, PREDICT, TRAIN, UNUSED, Split, create_split, read_period_numbers
from zoo_featurestore.dataset.table import Table
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers.times import format_period

TARGET_POSITIVE_COUNT = 500
DEFAULT_FOLD_COUNT = 5
DEFAULT_WINDOW_COUNT = 4


@dataclass(frozen=True)
class ValidationScheme:
    """`latest_count` is the number of last periods or of expanding windows, and 0 if the splits ignore time order."""

    splits: list[Split]
    description: str
    latest_count: int = 0

    @property
    def is_expanding(self) -> bool:
        """Whether the splits are expanding windows, the latest first."""
        return self.latest_count > 0 and len(self.splits) > 1


def choose_scheme(table: Table, spec: ValidationSpec, seed: int) -> ValidationScheme:
    """Return the splits of `table` that `spec` requests, or the default ones, which follow time if they can."""
    time = table.spec.time
    if spec.windows and (not time or time.period == "none"):
        raise UserError("validation.windows needs data.time, with a period. Set it, or use validation.folds.")
    if spec.holdout:
        share = Fraction(spec.holdout).limit_denominator(20)
        get_folds = assign_folds(table, share.denominator, seed, "validation")
        split = create_split(
            table, str(share), lambda index: np.where(get_folds(index) < share.numerator, PREDICT, TRAIN), seed
        )
        return ValidationScheme([split], f"a seeded {share} of the rows{describe_grouping(table)}")
    if spec.folds or not time:
        return _create_folds(table, spec.folds or DEFAULT_FOLD_COUNT, seed)
    if table.spec.horizon_seconds and not (spec.spans and len(table.periods) >= MIN_PERIODS):
        return _create_purged_scheme(table, spec, seed)
    if time.period == "none":
        return _create_folds(table, DEFAULT_FOLD_COUNT, seed, ', as data.time.period is "none"')
    if spec.spans and len(table.periods) < MIN_PERIODS:
        return _create_folds(table, DEFAULT_FOLD_COUNT, seed, f", as the rows span fewer than {MIN_PERIODS} periods")
    if spec.spans:
        description = f"each of up to {spec.spans} spans of time in turn{describe_group_separation(table)}"
        return ValidationScheme(_create_span_splits(table, spec.spans, seed), description)
    if scheme := _split_by_periods(table, spec, seed) or _split_by_timestamps(table, spec, seed):
        return scheme
    if spec.windows:
        raise UserError(
            f"validation.windows: {time.column!r} has too few distinct times for {spec.windows} windows with both "
            "labels before and after the first. Decrease it, or use validation.folds."
        )
    return _create_folds(table, DEFAULT_FOLD_COUNT, seed, ", as the history is too short for a split by time")


def _create_folds(table: Table, fold_count: int, seed: int, reason: str = "") -> ValidationScheme:
    get_folds = assign_folds(table, fold_count, seed, "validation")

    def get_roles(fold: int, index: int) -> np.ndarray:
        return np.where(get_folds(index) == fold, PREDICT, TRAIN)

    splits = [
        create_split(table, ["folds", fold, fold_count], partial(get_roles, fold), seed) for fold in range(fold_count)
    ]
    return ValidationScheme(splits, f"{fold_count} seeded folds{describe_grouping(table)}{reason}")


def _create_purged_scheme(table: Table, spec: ValidationSpec, seed: int) -> ValidationScheme:
    """Return purged windows, or folds grouped by entity if the history of `table` is too short for its horizon."""
    if purged := create_purged_splits(table, spec, seed):
        description = f"the rows from {format_time(purged.first_time)}{describe_group_separation(table)}"
        if len(purged.splits) > 1:
            description = f"{len(purged.splits)} expanding windows over {description}"
        description += f", purging the {purged.purged_count:,} rows whose labels are immature at the last boundary"
        return ValidationScheme(purged.splits, description, len(purged.splits))
    if spec.windows:
        raise UserError(
            f"validation.windows: the rows span too little time for {spec.windows} windows that are purged by "
            f"data.horizon = {table.spec.horizon!r}. Decrease it, or remove it."
        )
    check_entity_known(table, describe_grouping(table))
    return _create_folds(table, DEFAULT_FOLD_COUNT, seed, ", as the history is too short for a purged split by time")


def describe_group_separation(table: Table) -> str:
    """Return the clause that names the `data.group` of `table` in a description; empty if it has none."""
    return f", with no {table.spec.group} on both sides" if table.spec.group else ""


def _choose_boundaries(table: Table, timeline: Timeline, window_count: int | None) -> list[int]:
    """Return the first interval of each validated range; none if `timeline` cannot be split as requested."""
    if window_count:
        boundaries = timeline.choose_boundaries(window_count)
        return boundaries if len(boundaries) == window_count else []
    positive_count = TARGET_POSITIVE_COUNT * GROUP_FOLDS if table.spec.group else TARGET_POSITIVE_COUNT
    if interval_count := timeline.count_last_intervals(positive_count):
        return [len(timeline.starts) - interval_count]
    return timeline.choose_boundaries(DEFAULT_WINDOW_COUNT)


def _create_time_splits(table: Table, timeline: Timeline, boundaries: list[int], unit: str, seed: int) -> list[Split]:
    """Return one split for each boundary, the latest first: reports and feature selection use the first split."""
    splits = []
    for split_index, (first, stop) in enumerate(pairwise([*boundaries, len(timeline.starts)])):
        get_roles = separate_groups(table, partial(timeline.assign_roles, first, stop), split_index, seed)
        splits.append(create_split(table, [unit, first, stop, split_index], get_roles, seed))
    return splits[::-1]


def _split_by_periods(table: Table, spec: ValidationSpec, seed: int) -> ValidationScheme | None:
    assert table.spec.time
    period_count = len(table.periods)
    if period_count < MIN_PERIODS:
        return None
    if spec.last_periods and spec.last_periods >= period_count:
        raise UserError(
            f"validation.last_periods: {spec.last_periods} of the {period_count} periods leaves no training period. "
            "Decrease it."
        )
    timeline = Timeline.from_periods(table)
    if spec.last_periods:
        boundaries = [period_count - spec.last_periods]
    elif not (boundaries := _choose_boundaries(table, timeline, spec.windows)):
        return None
    unit = table.spec.time.period
    splits = _create_time_splits(table, timeline, boundaries, unit, seed)
    held_out_count = period_count - boundaries[0]
    length = f"{held_out_count} {unit}s" if held_out_count > 1 else unit
    description = f"the last {length} (from {format_period(int(timeline.starts[boundaries[0]]), unit)})"
    description += describe_group_separation(table)
    if len(splits) == 1:
        return ValidationScheme(splits, description, held_out_count)
    return ValidationScheme(splits, f"{len(splits)} expanding windows over {description}", len(splits))


def _split_by_timestamps(table: Table, spec: ValidationSpec, seed: int) -> ValidationScheme | None:
    timeline = Timeline.from_timestamps(table)
    boundaries = _choose_boundaries(table, timeline, spec.windows)
    if not boundaries:
        return None
    if len(boundaries) == 1 and not spec.windows:  # one interval is too small a sample of a day's traffic
        boundaries = [min(boundaries[0], max(timeline.choose_boundaries(1)[0], len(timeline.starts) * 4 // 5))]
    splits = _create_time_splits(table, timeline, boundaries, "timestamps", seed)
    start = datetime.fromtimestamp(int(timeline.starts[boundaries[0]]), UTC)
    description = f"the rows from {start:%Y-%m-%d %H:%M:%S}{describe_group_separation(table)}"
    if len(splits) > 1:
        description = f"{len(splits)} expanding windows over {description}"
    return ValidationScheme(splits, description, len(splits))


def _create_span_splits(table: Table, span_count: int, seed: int) -> list[Split]:
    """Hold out each of `span_count` runs of periods, about equal in rows. A period is in the span of its middle row."""
    periods = np.array(list(table.periods))
    row_counts = np.array([row_count for row_count, _ in table.periods.values()])
    period_spans = (2 * row_counts.cumsum() - row_counts) * span_count // (2 * row_counts.sum())

    def get_spans(index: int) -> np.ndarray:
        return period_spans[periods.searchsorted(read_period_numbers(table, index))]

    horizon = table.spec.horizon_seconds
    ranges = TimeRanges.from_table(table, get_spans, span_count) if horizon else None

    def get_roles(span: int, index: int) -> np.ndarray:
        other_roles = np.asarray(TRAIN)
        if ranges:
            times = read_times(table, index)
            overlaps = (times + horizon > ranges.first_times[span]) & (times < ranges.last_times[span] + horizon)
            other_roles = np.where(overlaps, UNUSED, TRAIN)
        return np.where(get_spans(index) == span, PREDICT, other_roles)

    splits = []
    for span in np.unique(period_spans).tolist():
        get_separated_roles = separate_groups(table, partial(get_roles, span), span, seed)
        splits.append(create_split(table, ["spans", span, span_count], get_separated_roles, seed))
    return splits
