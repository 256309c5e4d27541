"""Finds the roles of the columns of an order log: the amount, the order id, and what is known only later."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from zoo.autoconfig import time_column
from zoo.autoconfig.column_types import ColumnProfile
from zoo.autoconfig.time_column import TimeColumn
from zoo_featurestore.readers.times import parse_times
from zoo_featurestore.sql.database import quote_identifier

_TOTAL_WORD = re.compile("sales?|revenue|amount|amt|total|subtotal|value|spend|spent|dollars?|gmv|turnover|paid")
_PRICE_WORD = re.compile("(unit)?price")
_QUANTITY_WORD = re.compile("quantity|qty|units|items")
_ADJUSTMENT_WORD = re.compile("disc|discounts?|coupon|tax|vat|shipping|freight|fees?|tip|refund(ed)?|margin|cost|list")
_ORDER_NAME = re.compile(
    "(.*_)?(order|basket|invoice|transaction|txn|receipt|ticket|cart|purchase|booking)_?(id|uu?id|no|nr|num|number|ref)?"
)
_CALENDAR_WORDS = {"year", "quarter", "month", "week", "weekday", "day", "dow", "hour"}
# Such a date is overwritten by later events, so even its past values would leak.
_ENTITY_DATE_WORDS = {"last", "latest", "next", "churn", "churned", "updated", "modified", "exported", "loaded"}
_PLACEHOLDER_ID = re.compile("0+|-1|9{4,}|guest|anonymous|unknown|walk.?in|cash")
_MIN_ENTITIES = 30
_MIN_LINE_PAIRS = 5
_STEM_LENGTH = 4  # `delivered_at` and `delivery_status` share a stem
_GENERIC_TIME_WORDS = {"date", "time", "datetime", "timestamp", "order", "customer"}


def _select_by_word(columns: Iterable[ColumnProfile], pattern: re.Pattern[str]) -> list[ColumnProfile]:
    return [column for column in columns if any(map(pattern.fullmatch, column.naming.words))]


def find_amount(columns: Sequence[ColumnProfile]) -> str | None:
    """Return the SQL for the money of an event: a total among `columns`, else a quantity times a price, or None."""
    numbers = [column for column in columns if column.numbers is not None and not column.naming.is_identifier]
    adjustments = _select_by_word(numbers, _ADJUSTMENT_WORD)
    numbers = [column for column in numbers if column not in adjustments]
    quantities = _select_by_word(numbers, _QUANTITY_WORD)
    prices = _select_by_word(numbers, _PRICE_WORD)
    totals = [column for column in _select_by_word(numbers, _TOTAL_WORD) if column not in quantities]
    totals = [column for column in totals if "unit" not in column.naming.words]
    factors = totals[:1] or (prices and [*quantities[:1], prices[0]])
    return " * ".join(format_column_reference(column.header) for column in factors) or None


def is_total(column: ColumnProfile) -> bool:
    """Return whether `column` is named like a sum of money, as `Order Total` and `total_price` are."""
    return bool(_select_by_word([column], _TOTAL_WORD)) and not column.naming.is_identifier


def format_column_reference(header: str) -> str:
    """Return `header` as an SQL expression names it."""
    return header if re.fullmatch(r"[A-Za-z_]\w*", header) else quote_identifier(header)


def find_order_id(columns: Sequence[ColumnProfile]) -> ColumnProfile | None:
    """Return the one of `columns` that groups the lines of an order, if an order may have several."""
    named = [column for column in columns if _ORDER_NAME.fullmatch("_".join(column.naming.words))]
    # A counter of an entity's orders has the same name, and few values.
    ids = [column for column in named if len(column.cells) / 100 < column.cardinality < len(column.cells)]
    return max(ids, key=lambda column: column.cardinality, default=None)


def list_order_level_columns(order: ColumnProfile, columns: Sequence[ColumnProfile]) -> list[ColumnProfile]:
    """Return the numbers among `columns` that repeat on every line of an `order`, and differ between orders."""
    rows = np.flatnonzero(~order.is_missing)
    rows = rows[order.codes[rows].argsort(kind="stable")]
    is_same_order = np.diff(order.codes[rows]) == 0
    changes = {column: np.diff(column.codes[rows]) != 0 for column in columns}
    is_next_line = is_same_order & np.logical_or.reduce(list(changes.values()))  # a repeated line is no evidence
    if np.count_nonzero(is_next_line) < _MIN_LINE_PAIRS:
        return []
    return [
        column
        for column, is_changed in changes.items()
        if column.numbers is not None
        and is_changed[is_next_line].mean() < 0.02
        and is_changed[~is_same_order].mean() > 0.5
    ]


def find_placeholder_id(column: ColumnProfile) -> str | None:
    """Return the text of the entity `column` that stands for all guests, such as `0`, if it is the most frequent."""
    counts = np.bincount(column.codes[~column.is_missing], minlength=2)
    text = column.distinct_texts[int(counts.argmax())].as_py()
    second_count, first_count = np.sort(counts)[-2:]
    is_dominant = column.cardinality >= _MIN_ENTITIES and first_count > 2 * second_count
    return text if is_dominant and _PLACEHOLDER_ID.fullmatch(text.lower()) else None


def is_calendar_part(column: ColumnProfile) -> bool:
    """Return whether `column` is named like a part of the event's time, such as `week`."""
    words = column.naming.words
    return bool(words) and (words[-1] in _CALENDAR_WORDS or words[0] in _CALENDAR_WORDS)


def has_event_time_format(column: ColumnProfile, event_time: TimeColumn) -> bool:
    """Return whether the format of `event_time` reads every time in `column`."""
    if not column.times or column.times.parsed.invalid.any():
        return False
    if None in column.times.formats:
        return True
    parsed = parse_times(column.distinct_texts, event_time.spec)
    # With only days up to 12, the column has two readings, and that of the event's time decides.
    is_ambiguous = len(column.times.formats) > 1
    is_equal = np.array_equal(parsed.values[column.codes], column.times.seconds, equal_nan=True)
    return not parsed.invalid.any() and (is_equal or is_ambiguous)


def is_later_time(column: ColumnProfile, event_time: TimeColumn) -> bool:
    """Return whether `column` holds times that follow `event_time` as a delivery does."""
    if column.column_type != "time" or not column.times:
        return False
    if not _ENTITY_DATE_WORDS.isdisjoint(column.naming.words):
        return False
    delays = column.times.seconds - event_time.seconds
    later_count = np.count_nonzero(delays > 0)
    return bool(later_count > time_column.MAX_LATER_FRACTION * np.count_nonzero(~np.isnan(delays)))


def is_known_with(column: ColumnProfile, later_time: ColumnProfile) -> bool:
    """Return whether `column` is filled only once `later_time` is, or is named after it, as a delivery's rating is."""
    if later_time.is_missing.any() and column.is_missing[later_time.is_missing].all():
        return True
    stems = {word[:_STEM_LENGTH] for word in later_time.naming.words if word not in _GENERIC_TIME_WORDS}
    return any(len(word) >= _STEM_LENGTH and word[:_STEM_LENGTH] in stems for word in column.naming.words)
