"""Delays events that have only a date, in a log whose other events have a time of day.

A date parses as midnight, although the event may have occurred at any time of that day. Moving it to the day's last
unit of time makes it visible only to later days' rows, and keeps its day and its period.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo_featurestore.events.records import ACTION, TIME
from zoo_featurestore.readers.times import SECONDS_PER_DAY

_DATE_PATTERN = r"^[^\d:]*(\d[^\d:]*){1,8}$"  # no more digits than a date has, and no colon
_MIN_MIDNIGHT_EXCESS = 4  # times the count expected of uniformly distributed times
_MIN_LOG_ODDS = 21  # a uniform distribution gives such an excess with a probability under 1e-9


def find_date_cells(cells: pa.Array, times: np.ndarray) -> np.ndarray:
    """Return a mask of those of `cells`, which parse as `times`, that are written without a time of day."""
    is_date = times % SECONDS_PER_DAY == 0
    if pa.types.is_date(cells.type) or not is_date.any():
        return is_date
    if pa.types.is_temporal(cells.type) or pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        return np.zeros(len(times), bool)
    encoded = cells.filter(pa.array(is_date)).cast(pa.large_string()).dictionary_encode()
    texts = pc.utf8_trim_whitespace(encoded.dictionary)
    # A plain number, such as 14102100 for an hour, does not show whether it includes a time of day.
    has_date_format = pc.and_not(pc.match_substring_regex(texts, _DATE_PATTERN), pc.utf8_is_digit(texts))
    is_date[is_date.copy()] = has_date_format.take(encoded.indices).to_numpy(zero_copy_only=False)
    return is_date


class DatedActionDetector:
    """Finds the actions whose events at midnight have only a date.

    An action qualifies if one of its cells is written as a date, or if far too many of its events are at midnight,
    which is how a timestamp column stores dates.
    """

    def __init__(self) -> None:
        self._counts = np.zeros((3, 0), np.int64)  # by action code: events, events at midnight, date cells

    def add_records(self, records: np.ndarray, is_date: np.ndarray) -> None:
        """Count `records`, of which those in the mask `is_date` are written as dates."""
        actions = records[:, ACTION]
        action_count = max(self._counts.shape[1], int(actions.max()) + 1)
        selections = (actions, actions[records[:, TIME] % SECONDS_PER_DAY == 0], actions[is_date])
        counts = np.array([np.bincount(selection, minlength=action_count) for selection in selections])
        counts[:, : self._counts.shape[1]] += self._counts
        self._counts = counts

    def create_action_mask(self, resolution: int) -> np.ndarray:
        """Return, by action code, whether to delay its events at midnight in a log with the time `resolution`."""
        event_counts, midnight_counts, date_counts = self._counts
        if resolution == SECONDS_PER_DAY:  # the rows' times are rounded down to days instead
            return np.zeros(len(event_counts), bool)
        expected = np.maximum(event_counts, 1) * resolution / SECONDS_PER_DAY
        excess = np.maximum(midnight_counts / expected, 1)
        log_odds = expected * (excess * np.log(excess) - excess + 1)  # the Chernoff bound of the Poisson tail
        return (date_counts > 0) | ((excess > _MIN_MIDNIGHT_EXCESS) & (log_odds > _MIN_LOG_ODDS))


def delay_dated_events(records: np.ndarray, action_mask: np.ndarray, resolution: int, cutoff: int | None) -> np.ndarray:
    """Return `records` with the midnight events of `action_mask` moved to the last `resolution` seconds of their day.

    Such an event is dropped if its day is not over at `cutoff`. `records` is modified in place.
    """
    is_dated = action_mask[records[:, ACTION]] & (records[:, TIME] % SECONDS_PER_DAY == 0)
    day_ends = records[:, TIME].astype(np.int64) + SECONDS_PER_DAY
    records[is_dated, TIME] = np.minimum(day_ends[is_dated] - resolution, np.iinfo(np.int32).max)
    return records if cutoff is None else records[~is_dated | (day_ends <= cutoff)]
