"""Times, held as seconds since 1970 on the clock of the recipe's zone, and the periods they fall in."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo_featurestore.readers.cells import (
    MISSING_SPELLINGS,
    SPREADSHEET_ERRORS,
    CellError,
    ParsedCells,
    is_one_of,
    parse_distinct,
    read_texts,
)
from zoo_featurestore.readers.datetimes import EPOCH_DIGITS, FIELD_WIDTHS, PARSE_ERRORS, parse_time
from zoo_featurestore.readers.datetimes import SECONDS_PER_DAY as SECONDS_PER_DAY
from zoo_featurestore.readers.schema import Period, TimeSpec
from zoo_featurestore.readers.zones import ZoneError

MISSING_TIMES = (*MISSING_SPELLINGS, "nat", "0000-00-00", "0000-00-00 00:00:00")
_SAMPLE_CELLS = 1024
_ZONE_MARK = r"(\d:\d\d|T\d{4,6})([.,]\d+)? ?(Z|[-+]\d\d|[\[(]?[A-Z]([A-Z]|[a-z]+/))"


def _is_typed_time(cells: pa.Array) -> bool:
    return pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)


def parse_times(cells: pa.Array, spec: TimeSpec) -> ParsedCells:
    """Parse `cells` as seconds since 1970 under `spec.format`. Zoned times and epoch counts move to `spec.zone`."""
    if pa.types.is_nested(cells.type):
        return ParsedCells.from_wrong_type(cells)
    if _is_typed_time(cells):
        return ParsedCells.from_values(_convert_typed_times(cells, spec))
    if _has_distinct_iso_times(cells, spec) and (values := _parse_vectorized(cells, spec)) is not None:
        return ParsedCells.from_values(values)
    return parse_distinct(read_texts(cells), lambda distinct: _parse_time_texts(distinct, spec))


def _has_distinct_iso_times(cells: pa.Array, spec: TimeSpec) -> bool:
    """Return whether `cells` start with ISO 8601 texts that repeat so rarely that hashing costs more than parsing."""
    if spec.format or cells.type != pa.string() or cells.null_count or len(cells) < 8 * _SAMPLE_CELLS:
        return False
    sample = cells[:_SAMPLE_CELLS]
    return len(pc.unique(sample)) > _SAMPLE_CELLS // 8 and _parse_vectorized(sample, spec) is not None


def read_seconds(cells: pa.Array, spec: TimeSpec) -> np.ndarray:
    """Return the values of `parse_times` as int64, or raise `CellError` for the first missing or invalid cell."""
    parsed = parse_times(cells, spec)
    is_absent = np.isnan(parsed.values)
    if not is_absent.any():
        return parsed.values.astype(np.int64)
    row = int(is_absent.argmax())
    cell = cells[row].as_py()
    if parsed.invalid[row]:
        raise CellError(row, describe_invalid_time(str(cell), spec))
    content = f"holds {cell!r}" if isinstance(cell, str) and cell.strip() else "is empty"
    raise CellError(row, f"{content}, and every row needs a time. Correct it, or exclude the row with where")


def parse_timestamps(cells: pa.Array, spec: TimeSpec) -> pa.Array:
    """Return `cells` as Arrow timestamps, null where missing, or raise `CellError` for the first invalid cell."""
    parsed = parse_times(cells, spec)
    if parsed.invalid.any():
        row = int(parsed.invalid.argmax())
        raise CellError(row, describe_invalid_time(str(cells[row].as_py()), spec))
    return pa.array(parsed.values, from_pandas=True).cast(pa.int64()).cast(pa.timestamp("s"))


def describe_invalid_time(cell: str, spec: TimeSpec, format_key: str = "time.format") -> str:
    """Return "holds <cell>, <cause>. <advice>" for an invalid `cell`. `format_key` is the recipe key of the format."""
    try:
        parse_time(cell.strip(), spec)
    except ZoneError as error:
        return f"holds {cell[:60]!r}, {error}"
    except PARSE_ERRORS:
        pass
    if spec.format == "days":  # the origin of the count is unknown, so no date can be compared with it
        return (
            f"holds {cell[:60]!r}, and {format_key} is 'days'. Write it as a count of days from the origin of the "
            "other times, such as a spreadsheet's serial number, or save those times as dates"
        )
    expected = f"the format {spec.format!r} or ISO 8601" if spec.format else "ISO 8601"
    advice = f"Correct the cell, or set {format_key} in the recipe, such as '%d/%m/%Y %H:%M' or 'epoch'"
    return f"holds {cell[:60]!r}, which is not a time in {expected}. {advice}"


def has_utc_offset(cells: pa.Array, spec: TimeSpec) -> bool:
    """Return whether any of `cells` is an absolute instant: zoned, with an offset or zone name, or an epoch count."""
    if _is_typed_time(cells) or pa.types.is_nested(cells.type):
        return bool(getattr(cells.type, "tz", None))
    distinct = pc.unique(read_texts(cells))
    if spec.format == "epoch" and pc.any(pc.match_substring_regex(distinct, r"^-?\d+(\.\d*)?$")).as_py():
        return True
    if "%z" in (spec.format or "") and pc.any(pc.match_substring_regex(distinct, r"[-+]\d\d:?\d\d|Z$")).as_py():
        return True
    without_meridiem = pc.replace_substring_regex(distinct, r" ?[AaPp][Mm]\b", "")
    return bool(pc.any(pc.match_substring_regex(without_meridiem, _ZONE_MARK)).as_py())


def _convert_typed_times(cells: pa.Array, spec: TimeSpec) -> np.ndarray:
    if getattr(cells.type, "tz", None):
        cells = pc.local_timestamp(cells.cast(pa.timestamp(cells.type.unit, spec.zone)))
    timestamps = cells.to_numpy(zero_copy_only=False).astype("datetime64[s]")
    values = timestamps.view(np.int64).astype(np.float64)
    if cells.null_count:
        values[np.isnat(timestamps)] = np.nan
    return values


def _parse_time_texts(cells: pa.Array, spec: TimeSpec) -> ParsedCells:
    if (values := _parse_vectorized(cells, spec)) is not None:
        return ParsedCells.from_values(values)
    lowered = pc.utf8_lower(cells)
    spreadsheet_error = is_one_of(lowered, SPREADSHEET_ERRORS)
    is_present = ~(is_one_of(lowered, MISSING_TIMES) | spreadsheet_error)
    present = cells.filter(is_present)
    present_values = None if len(present) == len(cells) else _parse_vectorized(present, spec)
    if present_values is None:
        present_values = np.full(len(present), np.nan)
        for row, cell in enumerate(present.to_pylist()):
            with suppress(*PARSE_ERRORS):
                present_values[row] = parse_time(cell, spec)
    values = np.full(len(cells), np.nan)
    values[is_present] = present_values
    return ParsedCells(values, is_present & np.isnan(values), spreadsheet_error)


def _parse_vectorized(cells: pa.Array, spec: TimeSpec) -> np.ndarray | None:
    if len(cells) > 256:
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            if (timestamps := _parse_with_arrow(cells, spec)) is not None:
                return _convert_typed_times(timestamps, spec)
    return None


def _parse_with_arrow(cells: pa.Array, spec: TimeSpec) -> pa.Array | None:
    """Return `cells` as timestamps if Arrow is certain to agree with the reference, `parse_time`; else None."""
    if not spec.format:
        zoned = re.search(r"(Z|:\d\d.*[-+][\d:]+)$", cells[0].as_py())
        return cells.cast(pa.timestamp("ns", "UTC" if zoned else None))
    if spec.format == "epoch":
        counts = pc.replace_substring_regex(cells, r"\.\d*$", "").cast(pa.int64()).to_numpy()
        units = {EPOCH_DIGITS.get(len(str(count))) for count in (counts.min(), counts.max())}
        unit = units.pop() if len(units) == 1 and counts.min() > 0 else None
        return pa.array(counts // unit, pa.timestamp("s", "UTC")) if unit else None
    if "%y" not in spec.format.lower() or not set(re.findall("%.", spec.format)) <= FIELD_WIDTHS.keys():
        return None
    timestamps = pc.strptime(cells, spec.format, "s")  # reads 30 February as 1 March, so verify by a round trip
    return timestamps if pc.strftime(timestamps, spec.format).cast(cells.type).equals(cells) else None


def compute_periods(times: np.ndarray, period: Period) -> np.ndarray:
    """Return the index since 1970 of the `period` of each of `times`, which are seconds. Weeks start on Monday."""
    match period:
        case "none":
            return np.zeros_like(times)
        case "hour":
            return times // 3600
        case "day":
            return times // SECONDS_PER_DAY
        case "week":  # 1970-01-01 was a Thursday
            return (times + 3 * SECONDS_PER_DAY) // (7 * SECONDS_PER_DAY)
        case "month":
            return times.astype("datetime64[s]").astype("datetime64[M]").astype(np.int64)


def format_period(number: int, period: Period) -> str:
    """Return the ISO 8601 start of the `period` with index `number`."""
    if period == "none":
        return "all"
    if period == "week":
        return str(np.datetime64(7 * number - 3, "D"))
    return str(np.datetime64(number, {"hour": "h", "day": "D", "month": "M"}[period]))  # type: ignore[call-overload]
