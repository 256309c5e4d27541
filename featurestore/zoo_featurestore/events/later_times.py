"""Orders events by a later time, such as a delivery, and tracks those that do not have it yet."""

import numpy as np

from zoo_featurestore.readers.times import SECONDS_PER_DAY

MAX_LATER_TIME = np.iinfo(np.int32).max - SECONDS_PER_DAY  # a later one is a placeholder, such as 9999-12-31


def delay_times(times: np.ndarray, later_times: np.ndarray) -> np.ndarray:
    """Return the later of `times` and `later_times`, where there is one. A date stands for the end of its day."""
    is_filled = ~np.isnan(later_times)
    known_times = later_times[is_filled]
    known_times[known_times % SECONDS_PER_DAY == 0] += SECONDS_PER_DAY - 1
    return np.maximum(known_times, times[is_filled]).astype(np.int32)


class PendingEventTracker:
    """Finds the events that may still gain their later time: those without one, within the longest delay of the end."""

    def __init__(self) -> None:
        self._first_times: dict[int, int] = {}  # by day, of the events without a later time
        self._last_time = -(1 << 31)
        self._longest_delay = 0.0

    def add_events(self, times: np.ndarray, later_times: np.ndarray) -> None:
        """Add the events at `times`, whose `later_times` are NaN where absent."""
        is_pending = np.isnan(later_times)
        self._last_time = int(times.max(initial=self._last_time))
        self._longest_delay = (later_times - times)[~is_pending].max(initial=self._longest_delay)
        pending_times = np.sort(times[is_pending])
        days, first_indices = np.unique(pending_times // SECONDS_PER_DAY, return_index=True)
        for day, time in zip(days.tolist(), pending_times[first_indices].tolist(), strict=True):
            self._first_times[day] = min(time, self._first_times.get(day, time))

    def find_first_time(self) -> int | None:
        """Return the time of the first such event, or None if there is none."""
        first_day = (self._last_time - self._longest_delay) // SECONDS_PER_DAY
        return min((time for day, time in self._first_times.items() if day >= first_day), default=None)
