"""Reads the new data of an update as the parent read its training files, and refuses rows that it has seen."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from zoo.artifacts.model_records import SourceRecord, TrainingCoverage
from zoo.scoring.overlap import OverlapCounter, TrainingSample
from zoo_featurestore.columns.column import Column
from zoo_featurestore.dataset.duplicates import hash_rows
from zoo_featurestore.dataset.maturity import format_time
from zoo_featurestore.dataset.new_rows import NewRows
from zoo_featurestore.dataset.parsed_files import ID_HASH
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.dataset.table import Table
from zoo_featurestore.errors import UserError
from zoo_featurestore.graph.new_columns import NewColumns

OVERRIDABLE_KEYS = ("data.origin", "data.where")
MAX_CLOCK_LEAD_SECONDS = 86_400  # covers local times that are read as UTC


def create_data_spec(source: SourceRecord, data: Any, overrides: Mapping[str, Any]) -> DataSpec:
    """Return the spec that reads `data`, in only the columns that `source` needs. `overrides` are those of `--set`."""
    for key in overrides:
        if key not in OVERRIDABLE_KEYS:
            raise UserError(f"--set {key}: an update can set only {' and '.join(OVERRIDABLE_KEYS)}.")
    raw_columns = source.pipeline.raw_columns
    settings = source.data | {"train": data, "categorical": (), "ignore": (), "last_periods": None, "origin": None}
    settings["numeric"] = [name for name in source.data["numeric"] if name in raw_columns]
    settings["multi"] = {name: separator for name, separator in source.data["multi"].items() if name in raw_columns}
    settings |= {key.removeprefix("data."): value for key, value in overrides.items()}
    return DataSpec.parse(settings, "data")


def select_unseen_rows(table: Table, coverage: TrainingCoverage, skip_seen: bool) -> tuple[NewRows, list[str]]:
    """Return the rows of `table` that follow `coverage`, and a note on any others, which `skip_seen` permits.

    They are also permitted with a horizon, where a file is supplied again once its remaining labels are mature.
    """
    all_rows = NewRows(table)
    if coverage.last_time is None:
        for file, digest in zip(table.training_sources, table.training_digests, strict=True):
            if digest in coverage.file_digests:
                raise UserError(f"The model has already been trained on {file.name}. Give only new files.")
        return all_rows, []
    unseen_rows = NewRows(table, coverage.last_time + 1)
    seen_count = all_rows.row_count - unseen_rows.row_count
    if not seen_count:
        return unseen_rows, []
    last_time = format_time(coverage.last_time)
    if not unseen_rows.row_count:
        mature = " mature" if table.spec.horizon_seconds else ""
        raise UserError(
            f"The model has already been trained on rows up to {last_time}, and none of the {seen_count:,}{mature} "
            "rows of the new data is later. Give later rows, or retrain with `zoo run` to include late rows."
        )
    if not skip_seen and not table.spec.horizon_seconds:
        raise UserError(
            f"The model has already been trained on rows up to {last_time}, and {seen_count:,} of the "
            f"{all_rows.row_count:,} new rows are not later. Remove them, or pass --skip-seen to exclude them."
        )
    return unseen_rows, [f"Excluded {seen_count:,} rows up to {last_time}, which the model has already covered."]


def check_no_future_rows(rows: NewRows, coverage: TrainingCoverage) -> None:
    """Raise `UserError` if `rows` are ahead of the system clock, unless `coverage` already is."""
    max_time = int(time.time()) + MAX_CLOCK_LEAD_SECONDS
    time_spec = rows.table.spec.time
    if not time_spec or (coverage.last_time or 0) > max_time:
        return
    times = np.concatenate(rows.times)
    if future_count := np.count_nonzero(times > max_time):
        raise UserError(
            f"{time_spec.column!r} is in the future, up to {format_time(int(times.max()))}, in {future_count:,} of the "
            f"{len(times):,} new rows, so every earlier row would then count as seen. Correct those rows, or exclude "
            "them with --set data.where."
        )


def check_both_classes(rows: NewRows) -> None:
    """Raise `UserError` unless `rows` have positive and negative labels of nonzero weight."""
    negative_weight, positive_weight = rows.compute_class_weights()
    if not negative_weight or not positive_weight:
        raise UserError(
            f"The {rows.row_count:,} new rows have no label {int(negative_weight > 0)}, and an update needs both "
            "classes. Update with a longer span of rows."
        )


def compute_batch_digest(columns: NewColumns) -> str:
    """Return a digest of the encoded rows of `columns` that is independent of their order and their file format."""
    raw_columns: list[Column] = [columns.columns[name] for name in columns.pipeline.raw_columns]
    total = 0
    for index, labels in enumerate(columns.new_rows.labels):
        hashes = hash_rows(raw_columns, index).view(np.uint64)
        total += int(np.where(labels > 0, hashes * np.uint64(3), hashes).sum())
    return f"{total % 2**64:016x}"


def iter_row_values(columns: NewColumns, sample: TrainingSample) -> Iterator[dict[str, np.ndarray]]:
    """Yield for each partition of `columns` the values that `sample` hashes."""
    new_rows = columns.new_rows
    ids = new_rows.read_arrays(ID_HASH) if ID_HASH in new_rows.table.columns else None
    for index in columns.partitions:
        values = {name: columns.columns[name].read_array(index) for name in sample.columns}
        yield values | {ID_HASH: ids[index]} if ids else values


def check_unseen_content(columns: NewColumns, coverage: TrainingCoverage, sample: TrainingSample | None) -> None:
    """Raise `UserError` if the rows of `columns`, which have no time, are among those of `coverage` and `sample`."""
    evidence = ""
    if compute_batch_digest(columns) in coverage.batch_digests:
        evidence = "An earlier update was trained on these rows"
    elif sample:
        counter = OverlapCounter(sample, coverage.row_count)
        has_ids = not columns.new_rows.table.training_sources[0].has_implicit_row_ids
        for values in iter_row_values(columns, sample):
            counter.add_batch(values if has_ids else {name: values[name] for name in sample.columns})
        evidence = counter.describe_overlap()
    if evidence:
        raise UserError(f"{evidence}, and an update must not count a row twice. Give only new rows.")
