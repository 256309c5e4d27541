"""The positive rate per period, and the detection of incomplete labels from its collapse in the last periods."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from zoo_featurestore.dataset.split import read_period_numbers
from zoo_featurestore.dataset.table import LABEL, WEIGHT, Table
from zoo_featurestore.readers.schema import Period
from zoo_featurestore.readers.times import format_period

MIN_BASELINE_PERIODS = 3
BASELINE_SHARE = 2 / 3  # of the periods: the earliest ones, which show the ordinary level, trend and variation
# The ratio of the last periods' rate to the expected one must be this many standard deviations of the baseline's log
# ratios below 1, within the range.
MIN_DRIFT_DEVIATIONS = 3.5
RATE_RATIO_RANGE = (0.2, 0.6)
MAX_RATIO_TO_LOWEST = 0.8  # of that ratio to the lowest one in the baseline
MIN_Z_SCORE = 4.5
MIN_Z_SCORE_TO_LOWEST = 2.5
MIN_EXPECTED_COUNT = 30  # a baseline window is widened until it expects this many rows of the class


@dataclass(frozen=True)
class PeriodRates:
    """The rows and the positive rows in each of `periods`, in time order. Weighted rows count in proportion."""

    periods: np.ndarray
    row_counts: np.ndarray
    positive_counts: np.ndarray

    @classmethod
    def from_table(cls, table: Table) -> Self:
        """Return the counts of the training rows of `table`, which must have a time column."""
        periods, row_counts, positive_counts = np.array(table.metadata.periods).T
        if WEIGHT not in table.columns:
            return cls(periods, row_counts, positive_counts)
        totals = np.zeros((2, len(periods)))
        squared_weight = 0.0
        for partition in range(table.training_partition_count):
            indexes = periods.searchsorted(read_period_numbers(table, partition))
            weights = table.columns[WEIGHT].read_array(partition)
            totals[0] += np.bincount(indexes, weights, len(periods))
            totals[1] += np.bincount(indexes, weights * table.columns[LABEL].read_array(partition), len(periods))
            squared_weight += float(np.square(weights).sum())
        if not table.metadata.class_totals and squared_weight:  # importance weights: scale to the effective sample size
            totals *= totals[0].sum() / squared_weight
        has_weight = totals[0] > 0
        return cls(periods[has_weight], totals[0, has_weight], totals[1, has_weight])


@dataclass(frozen=True)
class RateCollapse:
    """From `first_period` on, the positive rate is `rate`, after `baseline_rate` in the earliest periods."""

    first_period: int
    rate: float
    baseline_rate: float

    def describe(self, unit: Period) -> str:
        """Return a clause that gives the rates and the first period, whose length is `unit`."""
        direction = "falls" if self.rate < self.baseline_rate else "rises"
        start = format_period(self.first_period, unit)
        return (
            f"the positive rate {direction} from {self.baseline_rate:.2%} to {self.rate:.2%} in the rows from {start}"
        )


def find_rate_collapse(rates: PeriodRates) -> RateCollapse | None:
    """Return the collapse of either class over the last periods of `rates`, or None if noise and drift explain them.

    Late conversions remove positives. An unfinished churn window removes negatives.
    """
    baseline_count = int(BASELINE_SHARE * len(rates.periods) + 0.5)
    if baseline_count < MIN_BASELINE_PERIODS:
        return None
    baseline_rate = rates.positive_counts[:baseline_count].sum() / rates.row_counts[:baseline_count].sum()
    for class_counts in (rates.positive_counts, rates.row_counts - rates.positive_counts):
        first = _find_collapse_start(rates, class_counts, baseline_count)
        if first is not None:
            rate = rates.positive_counts[first:].sum() / rates.row_counts[first:].sum()
            return RateCollapse(int(rates.periods[first]), float(rate), float(baseline_rate))
    return None


def _find_collapse_start(rates: PeriodRates, class_counts: np.ndarray, baseline_count: int) -> int | None:
    """Return the index of the period that starts the shortest tail in which `class_counts` collapse, or None."""
    if class_counts[:baseline_count].sum() < MIN_EXPECTED_COUNT:
        return None
    expected = np.r_[0, _estimate_expected_counts(rates, class_counts, baseline_count).cumsum()]
    observed = np.r_[0, class_counts.cumsum()]
    baseline = (observed[: baseline_count + 1], expected[: baseline_count + 1])
    drift_ratio = np.exp(-MIN_DRIFT_DEVIATIONS * _estimate_drift(*_sum_windows(*baseline, 1)))
    max_ratio = np.clip(drift_ratio, *RATE_RATIO_RANGE)
    for first in range(len(class_counts) - 1, baseline_count - 1, -1):
        tail_expected = expected[-1] - expected[first]
        tail_observed = observed[-1] - observed[first]
        if not _is_below(tail_observed, tail_expected, max_ratio, MIN_Z_SCORE):
            continue
        lowest_ratio = np.divide(*_sum_windows(*baseline, len(class_counts) - first)).min(initial=1)
        if _is_below(tail_observed, lowest_ratio * tail_expected, MAX_RATIO_TO_LOWEST, MIN_Z_SCORE_TO_LOWEST):
            return first
    return None


def _is_below(observed: float, expected: float, max_ratio: float, min_z_score: float) -> bool:
    """Return whether `observed` is under `max_ratio` of `expected`, and `min_z_score` Poisson deviations below it."""
    return bool(observed < min(max_ratio * expected, expected - min_z_score * np.sqrt(expected)))


def _sum_windows(observed: np.ndarray, expected: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """From cumulative counts, return those of each window of `length` periods, widened to `MIN_EXPECTED_COUNT`."""
    starts = np.arange(len(expected))
    stops = np.maximum(starts + length, expected.searchsorted(expected + MIN_EXPECTED_COUNT))
    is_inside = stops < len(expected)
    starts = starts[is_inside]
    stops = stops[is_inside]
    return observed[stops] - observed[starts], expected[stops] - expected[starts]


def _estimate_drift(observed: np.ndarray, expected: np.ndarray) -> float:
    """Return the standard deviation of log(`observed` / `expected`) over windows, beyond sampling noise."""
    if not len(expected):
        return 0.0
    variance = np.mean(np.log((observed + 0.5) / expected) ** 2 - 1 / expected)
    small_sample_factor = 1 + 4 / len(expected)  # approximates Student's t at MIN_DRIFT_DEVIATIONS
    return float(np.sqrt(max(variance, 0)) * small_sample_factor)


def _estimate_expected_counts(rates: PeriodRates, class_counts: np.ndarray, baseline_count: int) -> np.ndarray:
    """Return each period's expected class count: the baseline's rate, with its log-linear trend if it declines."""
    baseline = slice(baseline_count)
    times = (rates.periods - rates.periods[0]) / (rates.periods[-1] - rates.periods[0])
    half = baseline_count // 2
    halves = (slice(half), slice(half, baseline_count))
    early_rate, late_rate = ((class_counts[part].sum() + 1) / rates.row_counts[part].sum() for part in halves)
    early_time, late_time = (np.average(times[part], weights=rates.row_counts[part]) for part in halves)
    slope = np.clip(np.log(late_rate / early_rate) / (late_time - early_time), -10, 0)
    exposures = rates.row_counts * np.exp(slope * times)
    return exposures * class_counts[baseline].sum() / exposures[baseline].sum()
