"""The views of `zoo sql`: the rows of the latest recipe, the runs, and their held-out predictions."""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import partial

import numpy as np
import pyarrow as pa

from zoo.artifacts.run import Run
from zoo.workspace.column_manifest import ColumnManifest
from zoo.workspace.session import Workspace
from zoo_featurestore.columns.column import Column, open_columns
from zoo_featurestore.dataset.extended_column import extend_columns
from zoo_featurestore.dataset.parsed_files import LABEL
from zoo_featurestore.errors import UserError
from zoo_featurestore.features.base import Part, name_outputs
from zoo_featurestore.graph.resolver import is_internal_name
from zoo_featurestore.readers.raw_batch import convert_for_sql
from zoo_featurestore.sql.database import BatchStream, run_query
from zoo_featurestore.storage.array_file import Pack

BUILT_IN_COLUMNS = ("position", "part", "label")


def query_views(workspace: Workspace, statement: str) -> Iterator[pa.RecordBatch]:
    """Yield the result of the SQL `statement` over the views `rows`, `runs` and `predictions` of `workspace`."""
    query_text = statement.casefold()
    if not query_text.strip(" ;"):
        raise UserError("Give an SQL query over the views rows, runs and predictions.")
    view_factories = {
        "rows": partial(_open_rows_view, workspace, query_text),
        "runs": partial(_open_runs_view, workspace),
        "predictions": partial(_open_predictions_view, workspace),
    }
    views = {name: open_view() for name, open_view in view_factories.items() if re.search(rf"\b{name}\b", query_text)}
    return run_query(statement, views, "The query (over rows, runs or predictions)", None)


def _open_rows_view(workspace: Workspace, query_text: str) -> BatchStream:
    """Return the training rows, then the test rows, as the refit read them, in the columns `query_text` may read."""
    manifest = ColumnManifest.from_workspace(workspace)
    table_columns = _open_cached_columns(workspace, manifest.table_key, manifest.test_table_key) if manifest else {}
    if manifest is None or not table_columns:
        raise UserError(f"{workspace.directory} holds no columns. Create them with `zoo features` or `zoo run`.")
    reads_all_columns = "*" in query_text.replace("(*)", "") or "select" not in query_text
    visible_columns = {name: column for name, column in table_columns.items() if not is_internal_name(name)}
    columns = {name: column for name, column in visible_columns.items() if reads_all_columns or name in query_text}
    for name, key in manifest.feature_keys.items():
        if reads_all_columns or name in query_text:
            columns |= name_outputs(name, _open_cached_columns(workspace, key, manifest.test_feature_keys.get(name)))
    stored_names = {*table_columns, *manifest.feature_keys}
    view_columns = {_get_view_name(name, stored_names): column for name, column in columns.items()}
    reference_column = next(iter(visible_columns.values()))
    return BatchStream(partial(_iter_row_batches, view_columns, table_columns[LABEL], reference_column))


def _open_cached_columns(workspace: Workspace, key: str, test_key: str | None) -> dict[str, Column]:
    """Return the columns cached under `key`, extended by those under `test_key`; none if a file is absent."""
    keys = [key, test_key] if test_key else [key]
    paths = [workspace.directory / "cache" / f"{name}.{suffix}" for name in keys for suffix in ("state", "rows")]
    if not all(path.exists() for path in paths):
        return {}
    state, rows, *test_files = map(Pack.open, paths)
    columns = open_columns(state, rows)
    return extend_columns(columns, *test_files) if test_files else columns


def _iter_row_batches(
    columns: Mapping[str, Column], labels: Column, reference_column: Column
) -> Iterator[pa.RecordBatch]:
    """Yield a batch for each partition of `reference_column`. Those beyond the partitions of `labels` are test rows."""
    dictionaries = {name: column.load_dictionary() for name, column in columns.items()}
    training_partition_count = len(labels)
    start = 0
    for index in range(len(reference_column)):
        row_count = len(reference_column[index])
        is_training = index < training_partition_count
        batch = Part({name: column[index] for name, column in columns.items()}, dictionaries.get)
        built_in_columns = {
            "position": start + np.arange(row_count),
            "part": pa.repeat("train" if is_training else "test", row_count),
            "label": labels.read_array(index).astype(np.int8) if is_training else pa.nulls(row_count, pa.int8()),
        }
        yield pa.record_batch(built_in_columns | {name: convert_for_sql(batch.decoded(name)) for name in columns})
        start += row_count


def _get_view_name(column: str, stored_names: Collection[str]) -> str:
    """Return the name of `column` in the view `rows`: with the prefix `data_` if a built-in column has its name."""
    if column not in BUILT_IN_COLUMNS:
        return column
    while column in BUILT_IN_COLUMNS or column in stored_names:
        column = f"data_{column}"
    return column


def _open_runs_view(workspace: Workspace) -> BatchStream:
    summaries = [run.summary() | {"recipe": run.recipe, "created": run.created} for run in _require_runs(workspace)]
    return BatchStream(lambda: [pa.RecordBatch.from_pylist(summaries)])


def _open_predictions_view(workspace: Workspace) -> BatchStream:
    return BatchStream(partial(_iter_prediction_batches, _require_runs(workspace)))


def _iter_prediction_batches(runs: list[Run]) -> Iterator[pa.RecordBatch]:
    for run in runs:
        rows = run.rows()
        for index, probabilities in enumerate(run.scores().iter_chunks("held out")):
            yield pa.record_batch({
                "name": pa.repeat(run.name, len(probabilities)),
                "run_id": pa.repeat(run.run_id, len(probabilities)),
                "position": rows.read_chunk("position", index),
                "label": rows.read_chunk("label", index),
                "weight": rows.read_chunk("weight", index),
                "probability": probabilities,
            })  # fmt: skip


def _require_runs(workspace: Workspace) -> list[Run]:
    runs = workspace.repository.list_runs()
    if not runs:
        raise UserError(f"{workspace.directory} holds no run. Create one with `zoo run`, or give another --workspace.")
    return runs
