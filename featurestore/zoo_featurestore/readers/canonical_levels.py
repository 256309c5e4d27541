"""The canonical spelling of a level, under which file types and exports of one value compare equal."""

import re
import unicodedata
from contextlib import suppress
from datetime import UTC
from decimal import Decimal
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from zoo_featurestore.readers.datetimes import parse_zoned

_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))
# An exponent needs a point or a sign, because `1e23` is usually a hexadecimal identifier.
_DECIMAL = r"-?(0|[1-9][0-9]*)?\.[0-9]+([eE][-+]?[0-9]{1,2})?|-?[0-9]+[eE][-+][0-9]{1,2}"
_COMMA_DECIMAL = r"-?(0,[0-9]+|[1-9][0-9]*,([0-9]{1,2}|[0-9]{4,}))"
_GROUPED_INTEGER = r"-?[1-9][0-9]{0,2}([,' ][0-9]{3})+"
_TIME_OF_DAY = r"[0-9]{1,2}:[0-9]{2}(:00)?"
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DATE = rf"[0-9]{{4}}[-/][0-9]{{1,2}}[-/][0-9].*|.{{0,16}}{_MONTH}.{{0,12}}[0-9]{{4}}(.{{1,4}}[0-9]:.*)?"
_VALUE = re.compile(
    f"(?P<decimal>{_DECIMAL}|{_COMMA_DECIMAL})|(?P<grouped>{_GROUPED_INTEGER})|(?P<clock>{_TIME_OF_DAY})|(?P<date>{_DATE})"
)
# How a column writes its dates. With "unknown", day and month are numbers and none of them exceeds 12.
type DateOrder = Literal["year first", "day first", "month first", "unknown"]
YEAR_FIRST_DATE = r"^\d{4}[-/]\d\d?[-/]\d\d?($|[ T])"
YEAR_LAST_DATE = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)($| )"
_MAY_CHANGE = f"^({_VALUE.pattern})$|[^ -~]|  "
_MIN_VECTORIZED_ROWS = 64  # below this, compiling `_MAY_CHANGE` costs more than it saves


def normalize_level(text: str) -> str:
    """Return `text` in NFKC with single spaces, and a decimal, date or timestamp in one form. Letter case is kept."""
    text = " ".join(unicodedata.normalize("NFKC", text).translate(_INVISIBLE).split())
    match = _VALUE.fullmatch(text)
    if match is None:
        return text
    if match["decimal"]:
        digits = format(Decimal(text.replace(",", ".")), "f")
        return digits.rstrip("0").removesuffix(".") if "." in digits else digits
    if match["grouped"]:
        return re.sub("[,' ]", "", text)
    if match["clock"]:
        hour, minute = text.split(":")[:2]
        return f"{hour:0>2}:{minute}:00"
    with suppress(ValueError, OverflowError, OSError):
        moment = parse_zoned(text, None, "UTC")
        moment = moment.astimezone(UTC) if moment.tzinfo else moment
        return moment.isoformat(" ").replace("+00:00", "Z").removesuffix(" 00:00:00")
    return text


def normalize_levels(texts: pa.Array) -> pa.Array:
    """Return `normalize_level` of each of `texts`. Only those that may change are handled in Python."""
    if len(texts) < _MIN_VECTORIZED_ROWS:
        return pa.array([normalize_level(text) for text in texts.to_pylist()], texts.type)
    may_change = pc.match_substring_regex(texts, _MAY_CHANGE)
    if not may_change.true_count:
        return texts
    encoded = texts.filter(may_change).dictionary_encode()
    normalized = pa.array([normalize_level(text) for text in encoded.dictionary.to_pylist()], texts.type)
    return pc.replace_with_mask(texts, may_change, normalized.take(encoded.indices))


def infer_date_order(levels: list[str]) -> DateOrder | None:
    """Return the order of fields in `levels`, or None unless all are dates in one order."""
    if not levels:
        return None
    if all(re.match(YEAR_FIRST_DATE, level) for level in levels):
        return "year first"
    is_day_first = False
    is_month_first = False
    for level in levels:
        match = re.match(YEAR_LAST_DATE, level)
        if match is None:
            return None
        is_day_first |= int(match[1]) > 12
        is_month_first |= int(match[2]) > 12
    if is_day_first and is_month_first:
        return None
    return "day first" if is_day_first else "month first" if is_month_first else "unknown"


def move_year_first(texts: pa.Array, order: DateOrder | None) -> pa.Array:
    """Return `texts` with each year-last date rewritten as year-month-day, if `order` says which field is the day."""
    if order not in ("day first", "month first"):
        return texts
    texts = pc.replace_substring_regex(texts, YEAR_LAST_DATE, r"\3-\2-\1\4" if order == "day first" else r"\3-\1-\2\4")
    texts = pc.replace_substring_regex(texts, r"^(([0-3]\d|40)-\d\d?-\d\d?($| ))", r"20\1")
    return pc.replace_substring_regex(texts, r"^(\d\d-\d\d?-\d\d?($| ))", r"19\1")


def remove_point_grouping(texts: pa.Array) -> pa.Array:
    """Return `texts` with `7.841` as `7841`, which is right only for a column of integers."""
    is_grouped = pc.match_substring_regex(texts, r"^-?[1-9]\d{0,2}(\.\d{3})+$")
    return pc.if_else(is_grouped, pc.replace_substring(texts, ".", ""), texts) if is_grouped.true_count else texts


def remove_leading_zeros(texts: pa.Array) -> pa.Array:
    """Return `texts` with `007` as `7`. A text with any other character than digits is unchanged."""
    return pc.replace_substring_regex(texts, r"^0+(\d+)$", r"\1")


def fold_case(texts: pa.Array) -> pa.Array:
    """Return `texts` in lower case, with one form of the letters that have two (ς and σ, ß and ss)."""
    return pc.replace_substring(pc.utf8_lower(pc.utf8_upper(texts)), "ß", "ss")
