"""Keeps immature labels out of the evaluation of a model that has a horizon."""

from collections import defaultdict

import numpy as np

from zoo_featurestore.dataset.late_labels import PeriodRates, find_rate_collapse
from zoo_featurestore.dataset.maturity import format_time
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.durations import describe_duration
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers.times import compute_periods

_ORIGIN_ADVICE = "State when the labels were collected with --set data.origin=DATE, to exclude the immature rows."


class MaturityFilter:
    """Selects the mature rows of one labelled file, under the horizon and the origin of `spec`.

    `spec.origin` must be the time at which the file's labels were collected, or None; not the origin of the model.
    """

    def __init__(self, spec: DataSpec) -> None:
        self._spec = spec
        self._origin = spec.parse_origin()
        self._immature_count = 0
        self._last_time: int | None = None
        self._class_counts = defaultdict[int, np.ndarray](lambda: np.zeros(2))

    def select_rows(self, times: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """Return the mask of the mature rows among `times`, in seconds, and count their `labels` and `weights`."""
        assert self._spec.time
        is_mature = np.ones(len(times), bool)
        if self._origin is not None:
            is_mature = times + self._spec.horizon_seconds <= self._origin
        self._immature_count += int(np.count_nonzero(~is_mature))
        if not is_mature.any():
            return is_mature
        last_time = int(times[is_mature].max())
        self._last_time = last_time if self._last_time is None else max(self._last_time, last_time)
        periods, indexes = np.unique(compute_periods(times[is_mature], self._spec.time.period), return_inverse=True)
        trials = weights[is_mature] if self._spec.trials and weights is not None else None
        counts = np.bincount(2 * indexes + labels[is_mature].astype(np.intp), trials, 2 * len(periods))
        for period, class_counts in zip(periods.tolist(), counts.reshape(-1, 2), strict=True):
            self._class_counts[period] += class_counts
        return is_mature

    def check_rows(self) -> list[str]:
        """Return the notes on all rows given to `select_rows`. Raise `UserError` if their labels are incomplete."""
        horizon = self._spec.horizon_seconds
        window = f"label window of {describe_duration(horizon)}"
        if self._origin is not None and self._immature_count:
            condition = f"whose {window} ends after data.origin, {format_time(self._origin)}"
            if self._last_time is None:
                raise UserError(f"There is nothing to evaluate: the file has only immature rows, {condition}.")
            return [f"Excluded {self._immature_count:,} immature rows, {condition}."]
        if self._origin is not None or self._last_time is None or not horizon:
            return []
        assert self._spec.time
        periods = sorted(self._class_counts)
        counts = np.array([self._class_counts[period] for period in periods])
        if collapse := find_rate_collapse(PeriodRates(np.array(periods), counts.sum(axis=1), counts[:, 1])):
            raise UserError(
                f"The last labels look incomplete: {collapse.describe(self._spec.time.period)}. {_ORIGIN_ADVICE}"
            )
        end = format_time(self._last_time + horizon)
        return [f"Warning: the last row's {window} ends at {end}, and is assumed complete. {_ORIGIN_ADVICE}"]
