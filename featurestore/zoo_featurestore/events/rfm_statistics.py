"""The columns of the `rfm` kind: their names, descriptions and formulas over the totals of `rfm_totals`.

A value that is undefined, such as the recency of an entity without events or the interval of one order, is NaN.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from zoo_featurestore.durations import describe_duration, parse_duration
from zoo_featurestore.events import rfm_totals as cells
from zoo_featurestore.readers.times import SECONDS_PER_DAY


class Totals:
    """The float64 (totals, rows) `values`, with the `horizon` and the `lag` in seconds."""

    def __init__(self, values: np.ndarray, horizon: int, lag: int) -> None:
        self.values = values
        self.horizon_days = horizon / SECONDS_PER_DAY
        self.days = values[cells.DAYS]
        self.has_events = self.days > 0
        self.observed_days = np.where(self.has_events, values[cells.FIRST_AGE], np.nan)
        self.inactive_days = np.where(self.has_events, values[cells.LAST_AGE], np.nan)
        self.lag_days = lag / SECONDS_PER_DAY
        self.interval_count = np.where(self.days > 1, self.days - 1, np.nan)
        self.mean_interval = values[cells.INTERVAL_SUM] / self.interval_count
        self._overall_rates: dict[int, np.ndarray] = {}

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[index]

    def read_interval(self, index: int) -> np.ndarray:
        """Return the total `index`, or NaN for a row with fewer than two order days."""
        return np.where(self.days > 1, self.values[index], np.nan)

    def compute_rate(self, total: np.ndarray, window_days: float = np.inf) -> np.ndarray:
        """Return `total` per horizon of the last `window_days`, or of the tenure plus a day if that is shorter."""
        return total * self.horizon_days / np.minimum(self.observed_days + 1, window_days)

    def get_overall_rate(self, index: int) -> np.ndarray:
        """Return `compute_rate` of the total `index`, which is computed once for all the trends that divide by it."""
        if index not in self._overall_rates:
            self._overall_rates[index] = self.compute_rate(self.values[index])
        return self._overall_rates[index]

    def compute_decayed_rate(self, index: int, half_life: float) -> np.ndarray:
        """Return the decayed total `index` per horizon. Dividing by the decayed tenure removes its drift."""
        exposure = 1 - np.exp2(-(self.observed_days + 1) / (half_life * self.horizon_days))
        return self.values[index] * np.log(2) / (half_life * exposure)


@dataclass(frozen=True)
class RfmColumn:
    """One output. Columns of one `statistic` differ in their window or their breadth column, which is in `name`."""

    statistic: str
    name: str
    description: str
    compute: Callable[[Totals], np.ndarray]


def _compute_interval_spread(totals: Totals) -> np.ndarray:
    variance = totals[cells.INTERVAL_SQUARE_SUM] / totals.interval_count - totals.mean_interval**2
    return np.where(totals.days > 2, np.sqrt(variance.clip(0)), np.nan)


def _compute_lapse_share(totals: Totals) -> np.ndarray:
    """Among the past days whose next horizon is over, the share that no order followed within it."""
    lapsed_days = totals[cells.LAPSED_DAYS] + (totals.inactive_days - totals.horizon_days).clip(0)
    mature_days = totals.observed_days - totals.horizon_days
    return np.where(mature_days > 0, lapsed_days / mature_days, np.nan).clip(0, 1)


def _compute_missed_orders(totals: Totals) -> np.ndarray:
    """The log-likelihood ratio of having left to being active, as in BG/NBD with a prior of one order per horizon."""
    prior_days = totals.horizon_days
    active_days = totals.observed_days - totals.inactive_days
    return totals.days * np.log((totals.observed_days + prior_days) / (active_days + prior_days))


# (statistic, description, formula). In a description, {horizon} and {amount} are filled in.
type _Definition = tuple[str, str, Callable[[Totals], np.ndarray]]
_HISTORY: tuple[_Definition, ...] = (
    ("recency", "days since last order", lambda t: t.inactive_days + t.lag_days),
    ("tenure", "days since first order", lambda t: t.observed_days + t.lag_days),
    ("order_days", "days with an order", lambda t: t.days),
    ("lines", "order lines", lambda t: t[cells.LINES]),
    ("lines_per_day", "order lines per order day", lambda t: t[cells.LINES] / t.days),
    ("rate", "order days per {horizon}", lambda t: t.get_overall_rate(cells.DAYS)),
    (
        "fast_rate",
        "order days per {horizon}, weighted to the latest",
        lambda t: t.compute_decayed_rate(cells.FAST_DECAYED_DAYS, cells.FAST_HALF_LIFE),
    ),
    (
        "slow_rate",
        "order days per {horizon}, weighted to the recent",
        lambda t: t.compute_decayed_rate(cells.SLOW_DECAYED_DAYS, cells.SLOW_HALF_LIFE),
    ),
    ("mean_interval", "mean days between orders", lambda t: t.mean_interval),
    ("interval_spread", "standard deviation of days between orders", _compute_interval_spread),
    ("last_interval", "days between the last two orders", lambda t: t.read_interval(cells.LAST_INTERVAL)),
    ("longest_interval", "most days between orders", lambda t: t.read_interval(cells.LONGEST_INTERVAL)),
    ("overdue", "time since last order, in mean intervals", lambda t: t.inactive_days / t.mean_interval),
    (
        "overdue_longest",
        "time since last order, in longest intervals",
        lambda t: t.inactive_days / t.read_interval(cells.LONGEST_INTERVAL),
    ),
    ("missed_orders", "orders missed since the last, at the earlier rate", _compute_missed_orders),
    ("lapse_share", "share of past days with no order in the next {horizon}", _compute_lapse_share),
)
_ORDER_HISTORY: tuple[_Definition, ...] = (
    ("orders", "orders", lambda t: t[cells.ORDERS]),
    ("orders_per_day", "orders per order day", lambda t: t[cells.ORDERS] / t.days),
)
_AMOUNT_HISTORY: tuple[_Definition, ...] = (
    ("spend", "total {amount}", lambda t: t[cells.AMOUNT]),
    ("spend_per_day", "{amount} per order day", lambda t: t[cells.AMOUNT] / t.days),
    ("last_spend", "{amount} on the last order day", lambda t: np.where(t.has_events, t[cells.LAST_AMOUNT], np.nan)),
    ("spend_rate", "{amount} per {horizon}", lambda t: t.get_overall_rate(cells.AMOUNT)),
)
STATISTIC_NAMES = (
    *(definition[0] for definition in (*_HISTORY, *_ORDER_HISTORY, *_AMOUNT_HISTORY)),
    *("recent_order_days", "recent_lines", "trend", "recent_orders", "recent_spend", "spend_trend"),
    *("distinct", "recent_distinct", "recent_lines_per"),
)


def list_rfm_columns(
    horizon: str, windows: Sequence[str], amount: str | None, has_orders: bool, breadth: Sequence[str]
) -> list[RfmColumn]:
    """Return every column for the parameters of an `rfm` feature."""
    horizon_text = describe_duration(parse_duration(horizon))
    definitions = (*_HISTORY, *(_ORDER_HISTORY if has_orders else ()), *(_AMOUNT_HISTORY if amount else ()))
    columns = [
        RfmColumn(name, name, description.format(horizon=horizon_text, amount=amount), compute)
        for name, description, compute in definitions
    ]
    for index, window in enumerate(windows):
        columns += _iter_window_columns(index, window, amount, has_orders)
    for index, column in enumerate(breadth):
        columns += _iter_breadth_columns(index, column, horizon_text)
    return columns


def _iter_window_columns(index: int, window: str, amount: str | None, has_orders: bool) -> Iterator[RfmColumn]:
    offset = cells.get_window_offset(index)
    seconds = parse_duration(window)
    span = f"in the last {describe_duration(seconds)}"

    def create_total(name: str, noun: str, cell: int) -> RfmColumn:
        return RfmColumn(f"recent_{name}", f"{name}_{window}", f"{noun} {span}", lambda t: t[offset + cell])

    def create_trend(name: str, noun: str, cell: int) -> RfmColumn:
        def compute_trend(totals: Totals) -> np.ndarray:
            recent_rate = totals.compute_rate(totals[offset + cell], seconds / SECONDS_PER_DAY)
            return recent_rate / totals.get_overall_rate(cell)

        return RfmColumn(name, f"{name}_{window}", f"{noun} {span}, relative to the usual rate", compute_trend)

    yield create_total("order_days", "days with an order", cells.DAYS)
    yield create_total("lines", "order lines", cells.LINES)
    yield create_trend("trend", "order days", cells.DAYS)
    if has_orders:
        yield create_total("orders", "orders", cells.ORDERS)
    if amount:
        yield create_total("spend", amount, cells.AMOUNT)
        yield create_trend("spend_trend", amount, cells.AMOUNT)


def _iter_breadth_columns(index: int, column: str, horizon_text: str) -> Iterator[RfmColumn]:
    span = f"in the last {horizon_text}"
    overall = cells.DISTINCT + index
    recent = cells.RECENT_DISTINCT + index
    yield RfmColumn("distinct", f"distinct_{column}", f"distinct {column}", lambda t: t[overall])
    yield RfmColumn("recent_distinct", f"recent_distinct_{column}", f"distinct {column} {span}", lambda t: t[recent])
    yield RfmColumn(
        "recent_lines_per",
        f"recent_lines_per_{column}",
        f"order lines per {column} {span}",
        lambda t: t[cells.RECENT_LINES] / t[recent],
    )
