"""Label maturity: a fit at the origin T may use a row at time t only if t + horizon <= T."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from zoo_featurestore.columns.column import Values
from zoo_featurestore.columns.ragged import Ragged
from zoo_featurestore.dataset.metadata import Maturity, UnlabelledRows
from zoo_featurestore.dataset.parsed_files import ParsedFile
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.durations import describe_duration
from zoo_featurestore.errors import UserError
from zoo_featurestore.events.log import ParsedLog
from zoo_featurestore.events.records import EPOCH
from zoo_featurestore.labels.coverage import format_time as format_time
from zoo_featurestore.readers.source import Source


def find_log_end(event_logs: Sequence[ParsedLog]) -> int | None:
    """Return the time, in seconds since 1970, up to which all `event_logs` extend, or None if there is no log."""
    return min((log.load_schema().end_time + EPOCH for log in event_logs), default=None)


def iter_row_times(parsed_files: Iterable[ParsedFile], spec: DataSpec) -> Iterator[np.ndarray]:
    """Yield the times of each chunk of `parsed_files`, from the time column of `spec`."""
    assert spec.time
    for parsed_file in parsed_files:
        column = parsed_file.get_column(spec.time.column)
        yield from map(column.read_array, range(len(column)))


def assess_maturity(parsed_files: Sequence[ParsedFile], spec: DataSpec, log_end: int | None) -> Maturity:
    """Return the origin of `parsed_files` and their immature row count. Raise `UserError` if no row is mature.

    The origin is `spec.origin`, or else the later of `log_end` and the last row's time. Only an immature row may
    have an empty label.
    """
    unlabelled = [(file.source, rows) for file in parsed_files for rows in file.list_unlabelled_rows()]
    parsed_files = [parsed_file for parsed_file in parsed_files if parsed_file.counts.stored]
    origin = spec.parse_origin()
    source = "data.origin"
    if origin is None:
        origin = max(int(times.max()) for times in iter_row_times(parsed_files, spec) if len(times))
        origin = max([origin, *(rows.last_time for _, rows in unlabelled)])
        source = "the last row's time"
        if log_end is not None and log_end > origin:
            origin = log_end
            source = "the end of the event log"
    counts = Counter[str]()
    for file_source, rows in unlabelled:
        check_unlabelled_rows(rows, file_source, spec, origin)
        counts.update(immature=rows.row_count)
    for times in iter_row_times(parsed_files, spec):
        mature_count = int(np.count_nonzero(times + spec.horizon_seconds <= origin))
        counts.update(mature=mature_count, immature=len(times) - mature_count)
    if not counts["mature"]:
        raise UserError(
            f"No label is complete: none of the {counts['immature']:,} rows is data.horizon = "
            f"{describe_duration(spec.horizon_seconds)} before the origin, {format_time(origin)} ({source}). "
            "Set data.origin to the time at which the labels were collected, or decrease data.horizon."
        )
    return Maturity(origin, source, counts["immature"])


def check_unlabelled_rows(rows: UnlabelledRows, source: Source, spec: DataSpec, origin: int) -> None:
    """Raise `UserError` if one of `rows` of `source` is mature at `origin`, under the horizon of `spec`."""
    if rows.first_time + spec.horizon_seconds <= origin:
        raise UserError(
            f"{source.locate_row(rows.first_row)}: the label is empty, but its window ends at "
            f"{format_time(rows.first_time + spec.horizon_seconds)}, no later than the origin, {format_time(origin)}. "
            "Fill it in, exclude the row with data.where, or set data.origin to when the labels were collected."
        )


def describe_maturity(maturity: Maturity, spec: DataSpec) -> str:
    """Return the note that counts the rows that `maturity` excludes under the horizon of `spec`."""
    origin = f"the origin, {format_time(maturity.origin)} ({maturity.origin_source})"
    if not spec.horizon_seconds:
        return f"Excluded {maturity.immature_count:,} rows after {origin}."
    window = f"label window of {describe_duration(spec.horizon_seconds)}"
    if not maturity.immature_count:
        return f"Every {window} ends by {origin}."
    note = f"Excluded {maturity.immature_count:,} immature rows, whose {window} ends after {origin}."
    if not spec.origin:
        note += " If the labels were collected at another time, state it with --set data.origin=DATE."
    return note


def read_selected_chunks(
    name: str, parsed_files: Iterable[ParsedFile], masks: Iterator[np.ndarray], encode: Callable[[pa.Array], np.ndarray]
) -> Iterator[Values]:
    """Yield the rows of the column `name` in `parsed_files` that `masks` select, with one mask for each chunk.

    `encode` receives only the selected rows' texts, in row order, so that an excluded row changes no code.
    """
    for parsed_file in parsed_files:
        column = parsed_file.get_column(name)
        chunks = (chunk[np.flatnonzero(next(masks))] for chunk in column)
        file_dictionary = column.load_dictionary()
        if file_dictionary is None:
            yield from chunks
            continue
        codes = np.full(len(file_dictionary), -1, np.int32)
        for chunk in chunks:
            file_codes = chunk.levels if isinstance(chunk, Ragged) else chunk
            new_codes, first_indices = np.unique(file_codes[codes[file_codes] < 0], return_index=True)
            if len(new_codes):
                new_codes = new_codes[first_indices.argsort()]
                codes[new_codes] = encode(file_dictionary.get_texts(new_codes))
            yield replace(chunk, levels=codes[file_codes]) if isinstance(chunk, Ragged) else codes[file_codes]
