"""Refuses new files that repeat each other's rows, such as two extracts of overlapping time ranges."""

import numpy as np

from zoo_featurestore.dataset.duplicates import combine_hashes
from zoo_featurestore.dataset.new_rows import NewRows
from zoo_featurestore.dataset.parsed_files import hash_ids
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers.raw_batch import iter_raw_batches
from zoo_featurestore.readers.source import Source
from zoo_featurestore.settings import normalize_name

MAX_RATIO_TO_CHANCE = 10


def check_disjoint_files(rows: NewRows) -> None:
    """Raise `UserError` if the files of `rows` have more rows in common than the repeats within each file explain."""
    sources = rows.table.training_sources
    if len(sources) < 2 or sources[0].is_sparse:
        return
    id_columns = [name for name in map(normalize_name, rows.table.spec.id) if name in sources[0].columns]
    hashes = [_hash_file_rows(rows, source, id_columns) for source in sources]
    distinct_hashes = list(map(np.unique, hashes))
    distinct_count = sum(map(len, distinct_hashes))
    within_file_count = sum(map(len, hashes)) - distinct_count
    across_file_count = distinct_count - len(np.unique(np.concatenate(distinct_hashes)))
    if not id_columns:
        within_file_count += 1  # equal rows are possible, even if no file has any
    # In a random partition into k files, a pair of equal rows is at most k - 1 times as likely to span two files.
    if across_file_count > MAX_RATIO_TO_CHANCE * (len(sources) - 1) * within_file_count:
        raise UserError(
            f"{across_file_count:,} of the new rows are in more than one of the {len(sources):,} files, and an update "
            "must not count a row twice. Remove the overlap, or update with one file at a time and --skip-seen."
        )


def _hash_file_rows(rows: NewRows, source: Source, id_columns: list[str]) -> np.ndarray:
    """Return a hash of the single-valued cells of each row of `source` that is not before `rows.start_time`."""
    spec = rows.table.spec
    time_columns = [spec.time.column] if spec.time else []
    text_columns = sorted({*rows.table.column_names, *spec.outcome_columns, *id_columns} - {*spec.multi, *time_columns})
    hashes = [np.empty(0, np.uint64)]
    for batch in iter_raw_batches(source, [*text_columns, *time_columns]):
        times = np.asarray(batch.read_typed(spec.time.column)) if spec.time else np.zeros(len(batch), np.int64)
        batch_hashes = combine_hashes(times, hash_ids(batch, text_columns))
        hashes.append(batch_hashes if rows.start_time is None else batch_hashes[times >= rows.start_time])
    return np.concatenate(hashes)
