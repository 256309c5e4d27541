"""Infers the format of a column of times. The data determines the order of day and month, or the user must."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo_featurestore.readers import cells, times
from zoo_featurestore.readers.cells import ParsedCells
from zoo_featurestore.readers.schema import TimeSpec

PROBE_SIZE = 24  # cells on which every candidate format is tried before any is tried on the whole column
MAX_DAY_COUNT = 50_000  # a larger plain number counts seconds, not days

_CLOCK_FORMATS = (
    *(" %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p", ", %H:%M:%S", ", %I:%M:%S %p"),
    *(" %H:%M:%S %z", ":%H:%M:%S %z"),
)
_FULL_YEAR_FORMATS = ("%d/%m/%Y", "%m/%d/%Y", "%Y/%m/%d", "%d/%b/%Y")
_SHORT_YEAR_FORMATS = ("%d/%m/%y", "%m/%d/%y", "%y/%m/%d", "%d/%b/%y")
_MONTH_FORMATS = ("%Y/%m", "%m/%Y", "%b/%Y")
_FORMATS_BY_DIGIT_COUNT = {
    6: ["%y%m%d", "%Y%m"],
    8: ["%Y%m%d", "%y%m%d%H"],
    9: ["epoch"],
    10: ["%Y%m%d%H", "epoch"],
    12: ["%Y%m%d%H%M"],
    13: ["epoch"],
    14: ["%Y%m%d%H%M%S"],
    16: ["epoch"],
    19: ["epoch"],
}
_NUMBER = re.compile(r"\d+(\.\d+)?")
_SEPARATED_FIELDS = re.compile(r"(?=.*\d)\w+,?[-/. ]\w+([-/., ].*)?|\d\d?[A-Za-z]{3}\d{4}.*")
_DATE_SHAPE = r"(\w{2,9},? )?\d{1,4}([-/.年]|\.? )\w{1,9}([-/.月]|\.? )\d{1,4}"
# Plain digits are a time only from 1990 to 2040.
_MIN_DIGITS_TIME = 20 * 365 * times.SECONDS_PER_DAY
_MAX_DIGITS_TIME = 70 * 365 * times.SECONDS_PER_DAY


@dataclass(frozen=True)
class InferredTimes:
    """A column parsed as times."""

    formats: tuple[str | None, ...]  # those that read the most cells and differ in result; None is ISO 8601
    parsed: ParsedCells  # under the first of `formats`

    @property
    def seconds(self) -> np.ndarray:
        """Seconds since 1970, and NaN for a missing or invalid cell."""
        return self.parsed.values

    @property
    def valid_count(self) -> int:
        """The number of cells that hold a time."""
        return int(np.count_nonzero(~np.isnan(self.seconds)))


def infer_times(
    column: pa.Array, hint: TimeSpec, has_time_name: bool, is_declared: bool = False
) -> InferredTimes | None:
    """Parse `column` in `hint.zone` under the format that reads the most cells. Return None if none reads a third.

    `hint.format` is preferred, and is the only candidate if the column `is_declared` a time. Plain digits are tried
    only if `has_time_name`, and those without a year only if it `is_declared`.
    """
    if is_declared and hint.format:
        return _parse_column(column, hint.format, hint.zone)
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return _parse_column(column, None, hint.zone)
    if pa.types.is_nested(column.type):
        return None
    probe = select_probe(cells.read_texts(column))
    probe_texts = probe.to_pylist()
    numbers = [text for text in probe_texts if _NUMBER.fullmatch(text)]
    if 2 * len(numbers) > len(probe_texts):
        return _infer_numeric_times(column, probe, numbers, hint.zone, is_declared) if has_time_name else None
    hinted = _select_formats(column, probe, [None, hint.format], hint.zone) if hint.format else None
    if hinted and _is_mostly_valid(hinted):
        return hinted
    if 2 * sum(bool(_SEPARATED_FIELDS.fullmatch(text)) for text in probe_texts) <= len(probe_texts):
        return None
    return _select_formats(column, probe, _list_text_formats(probe_texts, has_time_name), hint.zone)


def resembles_dates(probe: pa.Array, has_time_name: bool) -> bool:
    """Return whether most cells of `probe` have the shape of a date, with a clock time unless `has_time_name`."""
    pattern = _DATE_SHAPE if has_time_name else rf"{_DATE_SHAPE}\W*[ T]\d\d?:\d\d"
    probe_texts = probe.to_pylist()
    return sum(bool(re.match(pattern, text)) for text in probe_texts) > 0.8 * len(probe_texts)


def select_probe(texts: pa.Array) -> pa.Array:
    """Return up to `PROBE_SIZE` evenly spaced cells of `texts` that are not missing."""
    for step in (1 + len(texts) // (40 * PROBE_SIZE), 1):  # only a sparse column is searched in full
        candidates = texts[::step]
        present = candidates.filter(~cells.is_one_of(pc.utf8_lower(candidates), times.MISSING_TIMES))
        if len(present) >= PROBE_SIZE:
            break
    return present.take(np.linspace(0, len(present) - 1, min(PROBE_SIZE, len(present))).astype(int))


def _parse_column(column: pa.Array, time_format: str | None, zone: str) -> InferredTimes:
    return InferredTimes((time_format,), times.parse_times(column, TimeSpec(column="", format=time_format, zone=zone)))


def _list_text_formats(probe_texts: Sequence[str], has_time_name: bool) -> list[str | None]:
    dates = [text.partition(":")[0] for text in probe_texts]
    has_full_year = any(re.search(r"\d{4}", date) for date in dates)
    date_formats: tuple[str, ...] = _FULL_YEAR_FORMATS if has_full_year else _SHORT_YEAR_FORMATS
    if has_time_name:
        date_formats += _MONTH_FORMATS
    separators = [separator for separator in "/-. " if any(separator in date for date in dates)]
    clock_formats = ("", *_CLOCK_FORMATS) if any(":" in text for text in probe_texts) else ("",)
    separated = [date_format.replace("/", separator) for date_format in date_formats for separator in separators]
    return [None, *(date_format + clock_format for date_format in separated for clock_format in clock_formats)]


def _select_formats(
    column: pa.Array, probe: pa.Array, formats: Sequence[str | None], zone: str
) -> InferredTimes | None:
    probe_counts: dict[str | None, int] = {}
    for time_format in formats:
        probe_counts[time_format] = _parse_column(probe, time_format, zone).valid_count
        if time_format is None and probe_counts[None] == len(probe):
            break
    best_count = max(probe_counts.values(), default=0)
    if not best_count or 3 * best_count < len(probe):
        return None
    # One invalid cell in the probe must not eliminate the right format, and every format also reads ISO 8601.
    shortlist = [time_format for time_format, count in probe_counts.items() if count >= max(1, best_count - 2)]
    if probe_counts.get(None) == best_count:
        shortlist = [None]
    results = [_parse_column(column, time_format, zone) for time_format in shortlist]
    best = max(results, key=lambda result: result.valid_count)
    alternatives = [
        result.formats[0]
        for result in results
        if result.valid_count == best.valid_count and not np.array_equal(result.seconds, best.seconds, equal_nan=True)
    ]
    return InferredTimes((*best.formats, *alternatives), best.parsed)


def _infer_numeric_times(
    column: pa.Array, probe: pa.Array, numbers: Sequence[str], zone: str, is_declared: bool
) -> InferredTimes | None:
    digit_count = int(np.median([len(number.partition(".")[0]) for number in numbers]))
    for time_format in _FORMATS_BY_DIGIT_COUNT.get(digit_count, ()):
        if (result := _select_formats(column, probe, [time_format], zone)) and _is_plausible(result):
            return result
    if not is_declared:
        return None
    if digit_count in (3, 4):
        result = _select_formats(column, probe, ["%m%d", "%d%m"], zone)
        if result and _is_mostly_valid(result):
            return result
    count_format = "days" if max(map(float, numbers)) < MAX_DAY_COUNT else "epoch"
    return _parse_column(column, count_format, zone)


def _is_mostly_valid(result: InferredTimes) -> bool:
    return int(np.count_nonzero(result.parsed.invalid)) <= max(1, 0.01 * result.valid_count)


def _is_plausible(result: InferredTimes) -> bool:
    earliest, latest = np.nanquantile(result.seconds, [0.005, 0.995], method="nearest")
    return _is_mostly_valid(result) and earliest > _MIN_DIGITS_TIME and latest < _MAX_DIGITS_TIME
