"""Sums over windows of periods that omit every period whose label windows overlap those of the row's own."""

from collections.abc import Sequence

import numpy as np

from zoo_featurestore.columns.column import Column
from zoo_featurestore.dataset.metadata import PurgeBounds
from zoo_featurestore.dataset.split import Split
from zoo_featurestore.features import period_sums
from zoo_featurestore.features.period_sums import PeriodTable

MAX_ENTITIES_PER_KEY = 20


def choose_period_count(bounds: PurgeBounds, span_count: int) -> int:
    """Return `span_count`, or the unmerged period count if `bounds` already omit as many periods as a span has."""
    period_count = len(bounds.earlier_stops) - 1
    purged_count = np.subtract(bounds.later_starts, bounds.earlier_stops).max()
    return period_count if purged_count * span_count >= period_count else span_count


def has_entity_key(keys: Sequence[Column], split: Split) -> bool:
    """Return whether one of `keys` nearly identifies the entity of `split`.

    Such a key must read only earlier periods: that an entity still has rows later reveals that it did not churn.
    """
    return any(0 < split.metadata.entity_count <= MAX_ENTITIES_PER_KEY * key.cardinality for key in keys)


class PurgedWindows:
    """The windows of a split's periods, and of its prediction rows, over a table of `period_count` merged periods.

    `bounds` are in merged periods. `mode` and `window_length` are as in `period_sums.compute_window_sums`.
    """

    def __init__(self, bounds: PurgeBounds, period_count: int, mode: int, window_length: int) -> None:
        self._earlier_stops = np.array(bounds.earlier_stops, np.int16)
        self._later_starts = np.array(bounds.later_starts, np.int16)
        self._period_count = period_count
        self._mode = mode
        self._window_length = window_length

    def sum_totals(self, period_totals: np.ndarray) -> np.ndarray:
        """From the (sums, merged periods + 1) totals that start at period -1, return the totals of each window."""
        cumulative = period_totals.cumsum(axis=1)
        earlier = cumulative[:, self._earlier_stops]
        if self._mode == period_sums.OTHER_PERIODS:
            return earlier + cumulative[:, -1:] - cumulative[:, self._later_starts]
        return earlier - cumulative[:, (self._earlier_stops - self._window_length).clip(0)]

    def compute_coverage(self) -> np.ndarray:
        """Return each window's period count divided by a prediction row's, or NaN for an empty window."""
        sizes = self.sum_totals(np.r_[0.0, np.ones(self._period_count)][None])[0]
        return np.where(sizes > 0, sizes / sizes[-1], np.nan)

    def compute_sums(self, keys: np.ndarray, periods: np.ndarray, table: PeriodTable) -> np.ndarray:
        """Return the (sums, rows) totals in `table` of `keys`, over the windows of the unmerged `periods`."""
        out = np.empty((table.sums.shape[1], len(keys)))
        stops = self._earlier_stops.take(periods)
        if self._mode != period_sums.OTHER_PERIODS:
            period_sums.compute_window_sums(keys, stops, *table, self._mode, self._window_length, out)
            return out

        def sum_periods_before(stop_periods: np.ndarray) -> np.ndarray:
            sums = np.empty(out.shape, np.int64)  # integers, so that a purged label cancels exactly
            period_sums.compute_window_sums(
                keys, stop_periods, *table, period_sums.EARLIER_PERIODS, self._period_count, sums
            )
            return sums

        totals = sum_periods_before(np.array([self._period_count], np.int16))
        out[:] = sum_periods_before(stops) + totals - sum_periods_before(self._later_starts.take(periods))
        return out
