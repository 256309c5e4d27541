"""Durations in recipes and options, such as `60d`."""

import re
from fractions import Fraction
from typing import Annotated

from pydantic import BeforeValidator

from zoo_featurestore.errors import UserError

MAX_DURATION_DAYS = 36_500
_UNIT_SECONDS = {"w": 7 * 86_400, "d": 86_400, "h": 3_600, "m": 60, "s": 1}
_UNIT_NAMES = {"d": "day", "h": "hour", "m": "minute", "s": "second"}


def parse_duration(text: str) -> int:
    """Return the seconds in `text`: a number and one of the units w, d, h, m (minutes) and s. Raise `UserError`."""
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,12})?) ?([wdhms])", str(text).strip())
    if not match:
        raise UserError(
            f"{text!r} is not a duration. Write a number and a unit: '2w', '60d', '12h', '30m' (minutes) or '0d'"
        )
    seconds = Fraction(match[1]) * _UNIT_SECONDS[match[2]]
    if seconds.denominator != 1 or seconds > MAX_DURATION_DAYS * _UNIT_SECONDS["d"]:
        raise UserError(f"the duration {text!r} must be a whole number of seconds, and at most {MAX_DURATION_DAYS}d")
    return int(seconds)


def _split_duration(seconds: int) -> tuple[int, str]:
    """Return the count and the largest unit, up to days, that express `seconds` exactly."""
    unit = next(unit for unit in _UNIT_NAMES if seconds % _UNIT_SECONDS[unit] == 0)
    return seconds // _UNIT_SECONDS[unit], unit


def format_duration(seconds: int) -> str:
    """Return `seconds` as a recipe writes them, such as `60d`."""
    count, unit = _split_duration(seconds)
    return f"{count}{unit}"


def describe_duration(seconds: int) -> str:
    """Return `seconds` in words, such as `60 days`."""
    count, unit = _split_duration(seconds)
    return f"{count:,} {_UNIT_NAMES[unit]}{'' if count == 1 else 's'}"


def _validate_duration(value: object) -> str:
    parse_duration(str(value))
    return str(value).strip()


Duration = Annotated[str, BeforeValidator(_validate_duration)]
