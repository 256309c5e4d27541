"""The spellings of one date or timestamp. `times` applies them to columns."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

import numpy as np

from zoo_featurestore.readers.schema import TimeSpec
from zoo_featurestore.readers.zones import resolve_zone, split_zone_name

SECONDS_PER_DAY = 86_400
_ORIGIN = datetime(1970, 1, 1)
_ISO = re.compile(r"\d{4}([-/])\d\d\1\d\d")
FIELD_WIDTHS = {"%Y": 4, "%y": 2, "%m": 2, "%d": 2, "%H": 2, "%M": 2, "%S": 2}
EPOCH_DIGITS = {9: 1, 10: 1, 12: 10**3, 13: 10**3, 15: 10**6, 16: 10**6, 18: 10**9, 19: 10**9}
PARSE_ERRORS = (ValueError, OverflowError, OSError, re.error)
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {
    spelling: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for spelling in (name, name[:3], name[:4])
}
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DAY_NUMBER = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_CLOCK = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)? ?(?P<meridiem>[ap]m)?"
    r" ?(?P<offset>z|[-+]\d\d(?::?\d\d)?)?"
)
_OPTIONAL_CLOCK = rf"(?:(?:,? +| at |[t:]){_CLOCK})?"
# Spellings whose order of fields is evident: the year has four digits, and comes first or the month is a name.
_UNAMBIGUOUS_SPELLINGS = (
    rf"(?P<year>\d{{4}})[-/](?P<month>\d\d?|[a-z]+)[-/](?P<day>\d\d?){_OPTIONAL_CLOCK}",
    rf"{_WEEKDAY}{_DAY_NUMBER}[-/. ]*(?P<month>[a-z]+)[-/., ]*(?P<year>\d{{4}}){_OPTIONAL_CLOCK}",
    rf"{_WEEKDAY}(?P<month>[a-z]+)[-/. ]+{_DAY_NUMBER}[-/., ]+(?P<year>\d{{4}}){_OPTIONAL_CLOCK}",
    rf"{_WEEKDAY}(?P<month>[a-z]+) +{_DAY_NUMBER} {_CLOCK} (?P<year>\d{{4}})",
)


def parse_time(cell: str, spec: TimeSpec) -> int:
    """Return the seconds of one `cell` on the clock of `spec.zone`, or raise one of `PARSE_ERRORS`."""
    if spec.format == "days" or (spec.format == "epoch" and re.fullmatch(r"[-+]?\d+(\.\d*)?", cell)):
        return _parse_count(cell, spec.format, spec.zone)
    return _convert_to_seconds(parse_zoned(cell, None if spec.format == "epoch" else spec.format, spec.zone), spec.zone)


def _parse_count(cell: str, format: str, zone: str) -> int:
    if format == "days":
        return int(float(cell) * SECONDS_PER_DAY)
    count = int(cell.partition(".")[0])
    return _convert_to_seconds(datetime.fromtimestamp(count // EPOCH_DIGITS.get(len(str(count)), 1), UTC), zone)


def _convert_to_seconds(moment: datetime, zone: str) -> int:
    if moment.tzinfo:
        moment = moment.astimezone(UTC if zone == "UTC" else ZoneInfo(zone)).replace(tzinfo=None)
    return (moment - _ORIGIN) // timedelta(seconds=1)


def parse_format_1_time(cell: str, format: str | None) -> float:
    """Return the seconds that a format-1 model was trained with: NaN unless `cell` is exactly in `format` or ISO."""
    with suppress(*PARSE_ERRORS):
        if format == "days" or (format == "epoch" and not _ISO.match(cell)):
            return _parse_count(cell, format, "UTC")
        if format and format != "epoch":
            with suppress(ValueError):
                return _convert_to_seconds(_parse_formatted(cell, format), "UTC")
        return _convert_to_seconds(_parse_iso(cell), "UTC")
    return np.nan


def parse_zoned(cell: str, format: str | None, recipe_zone: str) -> datetime:
    """Parse `cell` under `format` or an unambiguous spelling, with its zone if it names one. Raises `ValueError`."""
    local_text, zone_name = split_zone_name(cell)
    if format and "%Z" in format:  # strptime's own %Z depends on the machine's zone, and discards the offset
        format = re.sub(r" ?[\[(]?%Z[\])]?", "", format)
    elif format and zone_name and zone_name in format:
        return _parse_datetime(cell, format)
    moment = _parse_datetime(local_text, format)
    if zone_name and not moment.tzinfo:
        return moment.replace(tzinfo=resolve_zone(zone_name, moment.year, recipe_zone))
    return moment


def _parse_datetime(cell: str, format: str | None) -> datetime:
    for variant in _list_format_variants(format) if format else ():
        with suppress(ValueError):
            return _parse_formatted(cell, variant)
    with suppress(ValueError):
        return _parse_iso(cell)
    for pattern in _UNAMBIGUOUS_SPELLINGS:
        if match := re.fullmatch(pattern, cell.lower().replace("\u202f", " ")):
            return _build_datetime(match)
    raise ValueError(cell)


def _parse_iso(cell: str) -> datetime:
    if not _ISO.match(cell):
        raise ValueError(cell)
    return datetime.fromisoformat(cell.replace("/", "-").replace(" UTC", "Z"))


@lru_cache(maxsize=256)
def _list_format_variants(format: str) -> tuple[str, ...]:
    """Return `format`, then the same order of fields with the other width of year or month name, or no clock."""
    variants = [format]
    if not re.search("%[yY]%|%.%[yY]", format):  # without separators the width of the year is significant
        if "%y" in format:
            variants.append(format.replace("%y", "%Y"))
        elif "%Y" in format and not format.startswith("%Y"):  # 01/02/03 is rarely year-first
            variants.append(format.replace("%Y", "%y"))
    for written, other in (("%b", "%B"), ("%B", "%b")):
        if written in format:
            variants += [variant.replace(written, other) for variant in variants]
    dates = [re.sub(r"[ ,:T]+%[HI].*", "", variant) for variant in variants if re.search("%d.*%[HI]", variant)]
    return tuple(dict.fromkeys([*variants, *(date for date in dates if "%y" in date.lower())]))


def _build_datetime(match: re.Match[str]) -> datetime:
    month = _MONTHS.get(match["month"]) or int(match["month"])
    hour = int(match["hour"] or 0)
    if match["meridiem"]:
        if not 1 <= hour <= 12:
            raise ValueError(match.string)
        hour = hour % 12 + (12 if match["meridiem"] == "pm" else 0)
    zone = datetime.fromisoformat(f"2000-01-01T00:00{match['offset'].upper()}").tzinfo if match["offset"] else None
    minute = int(match["minute"] or 0)
    second = int(match["second"] or 0)
    return datetime(int(match["year"]), month, int(match["day"]), hour, minute, second, tzinfo=zone)


@lru_cache(maxsize=1 << 12)  # every batch of an unsorted log holds the same few days
def _parse_formatted(cell: str, format: str) -> datetime:
    fields = re.findall("..", format)
    if cell.isdigit() and all(field in FIELD_WIDTHS for field in fields):
        width = sum(FIELD_WIDTHS[field] for field in fields)
        if len(cell) not in (width - 1, width):
            raise ValueError(cell)
        cell = cell.zfill(width)  # a spreadsheet drops the leading zero
    if "%y" not in format.lower():  # a leap year, so that 29 February is a date
        cell, format = f"2000 {cell}", f"%Y {format}"
    return datetime.strptime(cell, format)
