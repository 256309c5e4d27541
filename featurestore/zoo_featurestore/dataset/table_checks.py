"""Validates parsed files, and counts their rows by period."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import xxhash

from zoo_featurestore.dataset.metadata import PeriodCounts, RowCounts
from zoo_featurestore.dataset.parsed_files import ID_HASH, LABEL, TEST_IDS, ParsedFile
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers import times
from zoo_featurestore.readers.schema import TimeSpec

MAX_PERIODS = 30_000
_MAX_ID_CHUNKS = 32
_MIN_COMPARED_ROWS = 10


def iter_periods(
    parsed_files: Sequence[ParsedFile], time: TimeSpec | None, last_time: int | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the periods and the labels of each chunk of `parsed_files`, without its rows after `last_time`.

    Without `time`, every period is 0.
    """
    for parsed_file in parsed_files:
        labels = parsed_file.get_column(LABEL)
        for index in range(len(labels)):
            label = labels.read_array(index)
            seconds = parsed_file.get_column(time.column).read_array(index) if time else np.zeros(len(label), np.int64)
            rows = slice(None) if last_time is None else seconds <= last_time
            yield times.compute_periods(seconds[rows], time.period if time else "day"), label[rows]


def count_periods(chunks: Iterable[tuple[np.ndarray, np.ndarray]]) -> list[PeriodCounts]:
    """Return the counts of each period in `chunks` of periods and labels, in time order."""
    row_counts = Counter[int]()
    positive_counts = Counter[int]()
    for periods, label in chunks:
        row_counts.update(_count_values(periods))
        positive_counts.update(_count_values(periods[label > 0]))
    if len(row_counts) > MAX_PERIODS:
        raise UserError(
            f"The rows span {len(row_counts):,} periods, and the limit is {MAX_PERIODS:,}. Set a longer time.period."
        )
    return [PeriodCounts(period, row_counts[period], positive_counts[period]) for period in sorted(row_counts)]


def _count_values(values: np.ndarray) -> dict[int, int]:
    distinct, counts = np.unique(values, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


def check_both_classes(periods: Sequence[PeriodCounts], source_name: str) -> None:
    """Raise `UserError` naming `source_name` if all rows of `periods` have the same label."""
    row_count = sum(counts.row_count for counts in periods)
    positive_count = sum(counts.positive_count for counts in periods)
    if positive_count in (0, row_count):
        raise UserError(
            f"{source_name}: every label is {int(positive_count > 0)}, and a model needs both classes. "
            "Check data.label."
        )


def select_nonempty_files(parsed_files: Sequence[ParsedFile], spec: DataSpec) -> list[ParsedFile]:
    """Return those of `parsed_files` that have rows. Raise `UserError` if none has, or if one is a copy of another."""
    _check_no_copies(parsed_files)
    nonempty_files = [parsed_file for parsed_file in parsed_files if parsed_file.counts.stored]
    if not nonempty_files:
        first = parsed_files[0]
        condition = " that pass data.where" if spec.where and first.counts.excluded else ""
        if first.list_unlabelled_rows():
            condition = " with a label"
        raise UserError(f"{first.source.name} has no rows{condition}.")
    return nonempty_files


def _check_no_copies(parsed_files: Sequence[ParsedFile]) -> None:
    """Refuse two files of one Hive partition whose parsed rows are equal, even if their formats differ."""
    file_counts = Counter(parsed_file.counts.stored for parsed_file in parsed_files)
    first_files: dict[tuple[str, str], ParsedFile] = {}
    for parsed_file in parsed_files:
        source = parsed_file.source
        row_count = parsed_file.counts.stored
        if not row_count or file_counts[row_count] == 1:
            continue
        # A few rows can be equal by chance in the stored columns, so small files are compared byte for byte.
        digest = _digest_rows(parsed_file) if row_count >= _MIN_COMPARED_ROWS else source.compute_digest()
        first = first_files.setdefault((digest, repr(source.partition_values)), parsed_file)
        if first is not parsed_file:
            raise UserError(f"{source.name} is a copy of {first.source.name}. Remove one.")


def _digest_rows(parsed_file: ParsedFile) -> str:
    """Return a digest of the columns of `parsed_file` that does not depend on chunk boundaries."""
    digests = defaultdict[str, xxhash.xxh3_128](xxhash.xxh3_128)
    for file in parsed_file.files:
        for name in file.keys() - {TEST_IDS}:
            for chunk in file.iter_chunks(name):
                digests[name].update(chunk.data)
    return "".join(digests[name].hexdigest() for name in sorted(digests))


def describe_repeated_ids(parsed_file: ParsedFile, role: str) -> tuple[str, ...]:
    """Return a warning if ids repeat in the first chunks of `parsed_file`. `role` is "training" or "test"."""
    column = parsed_file.get_column(ID_HASH)
    hashes = np.concatenate([column.read_array(index) for index in range(min(len(column), _MAX_ID_CHUNKS))])
    repeat_count = int((np.diff(np.sort(hashes)) == 0).sum())
    if not repeat_count:
        return ()
    return (f"Warning: {repeat_count:,} of the first {len(hashes):,} {role} ids repeat. They stay as they came.",)


def describe_skipped_rows(counts: RowCounts, spec: DataSpec) -> Iterator[str]:
    """Yield a note for the empty rows in `counts`, and one for the rows that `spec` excludes."""
    if counts.empty:
        yield f"Passed over {counts.empty:,} empty rows."
    if counts.excluded:
        filters = {"data.where": spec.where, "data.trials": spec.trials, "data.context_label": spec.context_label}
        keys = [key for key, value in filters.items() if value]
        yield f"Left out {counts.excluded:,} rows, by {' or '.join(keys)}."
