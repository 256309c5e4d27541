"""Recognizes the common spellings of a cell, for which the result of the batch readers is known in advance.

Each function takes the UTF-8 bytes of one cell. Any other spelling is left to the batch readers.
"""

import numpy as np

from zoo_featurestore.readers.datetimes import SECONDS_PER_DAY
from zoo_featurestore.runtime.jit import kernel

MAX_EXACT_DIGITS = 15  # of a float64
_SPACE, _MINUS, _POINT, _ZERO, _NINE, _COLON, _UPPER_T, _UPPER_Z, _UNDERSCORE, _TILDE = b" -.09:TZ_~"
_LOWER_A, _LOWER_E, _LOWER_T, _LOWER_Z = b"aetz"
_CASE_BIT = 32
_DATE_LENGTH = len("2000-01-01")
_TIMESTAMP_LENGTH = len("2000-01-01 00:00:00")
_DAYS_BEFORE_EPOCH = 719_469  # from 29 February of the year 0


@kernel(allocates=False)
def _parse_digits(text: np.ndarray) -> int:
    """Return the value of `text`, or -1 unless it consists of 1 to `MAX_EXACT_DIGITS` digits."""
    value: int | np.int64 = 0
    for byte in text:
        if not _ZERO <= byte <= _NINE:
            return -1
        value = 10 * value + (np.int64(byte) - _ZERO)
    return int(value) if 0 < len(text) <= MAX_EXACT_DIGITS else -1


@kernel(allocates=False, forceinline=True)
def parse_integer(text: np.ndarray) -> float:
    """Return the value of `text` if it is digits after an optional minus sign, and otherwise NaN."""
    if len(text) > 1 and text[0] == _MINUS:
        magnitude = _parse_digits(text[1:])
        return -np.float64(magnitude) if magnitude > 0 else np.nan
    value = _parse_digits(text)
    return np.float64(value) if value >= 0 else np.nan


@kernel(allocates=False, forceinline=True)
def parse_epoch(text: np.ndarray) -> float:
    """Return the seconds of `text` if it is a count of seconds in 10 digits or of milliseconds in 13, else NaN."""
    count = _parse_digits(text)
    if count < 0 or text[0] == _ZERO or (len(text) != 10 and len(text) != 13):
        return np.nan
    return np.float64(count if len(text) == 10 else count // 1000)


@kernel(allocates=False, forceinline=True)
def _has_date_separators(text: np.ndarray) -> bool:
    return len(text) >= _DATE_LENGTH and text[4] == _MINUS and text[7] == _MINUS


@kernel(allocates=False, forceinline=True)
def _parse_iso_date(text: np.ndarray) -> float:
    """Return the days since 1970 of the date that `text` starts with, or NaN."""
    if not _has_date_separators(text):
        return np.nan
    year = _parse_digits(text[:4])
    month = _parse_digits(text[5:7])
    day = _parse_digits(text[8:10])
    is_leap_year = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    month_length = 31 if (month + month // 8) % 2 else 30
    if month == 2:
        month_length = 29 if is_leap_year else 28
    if year < 1000 or not 1 <= month <= 12 or not 1 <= day <= month_length:
        return np.nan
    if month < 3:  # count years from March, so that the leap day is last
        year -= 1
        month += 12
    leap_day_count = year // 4 - year // 100 + year // 400
    return np.float64(365 * year + leap_day_count + (153 * (month - 3) + 2) // 5 + day - _DAYS_BEFORE_EPOCH)


@kernel(allocates=False)
def parse_iso_time(text: np.ndarray, is_utc: bool) -> float:
    """Return the seconds of `YYYY-MM-DD[ HH:MM:SS[.fraction]]`, or NaN. A final `Z` is allowed if `is_utc`."""
    seconds = _parse_iso_date(text) * SECONDS_PER_DAY
    if len(text) == _DATE_LENGTH:
        return seconds
    if len(text) < _TIMESTAMP_LENGTH or (text[10] != _SPACE and text[10] != _UPPER_T):
        return np.nan
    hour = _parse_digits(text[11:13])
    minute = _parse_digits(text[14:16])
    second = _parse_digits(text[17:19])
    if text[13] != _COLON or text[16] != _COLON or not (0 <= hour < 24 and 0 <= minute < 60 and 0 <= second < 60):
        return np.nan
    end = len(text) - 1 if is_utc and text[-1] == _UPPER_Z else len(text)
    fraction = text[_TIMESTAMP_LENGTH:end]
    if len(fraction) and (fraction[0] != _POINT or _parse_digits(fraction[1:]) < 0):
        return np.nan
    return seconds + 3600 * hour + 60 * minute + second


@kernel(allocates=False, forceinline=True)
def is_normalized_date(text: np.ndarray) -> bool:
    """Return whether `text` is an ISO date or timestamp with the same fingerprint after `normalize_level`."""
    seconds = parse_iso_time(text, np.bool_(False))
    if np.isnan(seconds):
        return False
    return len(text) == _DATE_LENGTH or (len(text) == _TIMESTAMP_LENGTH and np.int64(seconds) % SECONDS_PER_DAY != 0)


@kernel(allocates=False, forceinline=True)
def is_normalized_identifier(text: np.ndarray) -> bool:
    """Return whether `normalize_level` leaves `text` unchanged, unless it is a date.

    That holds for printable ASCII with single inner spaces that cannot be a decimal, a grouped number or a clock time.
    """
    has_letter = False  # other than the E of an exponent
    has_punctuation = False
    previous_byte: int | np.int64 = _SPACE
    for index in range(len(text)):
        byte = np.int64(text[index])
        if not _SPACE <= byte <= _TILDE or byte == previous_byte == _SPACE:
            return False
        if _LOWER_A <= byte | _CASE_BIT <= _LOWER_Z:
            has_letter |= byte | _CASE_BIT != _LOWER_E
        elif not (_ZERO <= byte <= _NINE or byte == _UNDERSCORE or (index == 0 and byte == _MINUS)):
            has_punctuation = True
        previous_byte = byte
    return previous_byte != _SPACE and (has_letter or not has_punctuation)


@kernel(allocates=False)
def compute_fingerprint(text: np.ndarray) -> np.uint32:
    """Return the FNV-1a hash of `text`, ignoring letter case, leading zeros, and `T` against a space."""
    state = np.uint32(2166136261)
    is_leading = True
    for byte in text:
        is_leading &= byte == _ZERO
        if not is_leading:
            folded = byte | _CASE_BIT
            state = np.uint32((state ^ np.uint32(_SPACE if folded == _LOWER_T else folded)) * 16777619)
    return state


@kernel(allocates=False)
def compute_fingerprints(data: np.ndarray, starts: np.ndarray, out: np.ndarray) -> bool:
    """Write the fingerprint of each text of `data` and `starts` to `out`. Return whether any may be an ISO date."""
    has_date = False
    for index in range(len(out)):
        text = data[starts[index] : starts[index + 1]]
        out[index] = compute_fingerprint(text)
        has_date |= _has_date_separators(text) and _parse_digits(text[:4]) >= 0
    return has_date
