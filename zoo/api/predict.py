"""The `predict` command."""

import datetime
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Unpack

import pyarrow as pa

from zoo.api.arguments import PathLike, find_files
from zoo.api.batch_scoring import ScoringRequest, iter_scored_batches
from zoo.api.model_lookup import find_model
from zoo.artifacts.run import Run
from zoo.artifacts.stored_model import StoredModel
from zoo.config.options import Options
from zoo.workspace.output import is_stream, is_workbook, open_output, write_table
from zoo.workspace.output_checks import check_output_path
from zoo.workspace.output_workbook import check_workbook_rows
from zoo.workspace.session import open_workspace
from zoo_featurestore.errors import UserError
from zoo_featurestore.graph.event_inputs import EventUpdate
from zoo_featurestore.runtime.jit import announce_compilation
lazy from zoo.api.distributed_scoring import score_on_cluster


def predict(
    run: PathLike | Run,
    data: Any = None,
    *,
    events: Any = None,
    tables: Any = None,
    as_of: str | datetime.date | None = None,
    limit: int | None = None,
    value: str | None = None,
    output: PathLike | None = None,
    strict: bool = False,
    explain: bool = False,
    top: int = 3,
    **options: Unpack[Options],
) -> pa.Table | None:
    """Score `data`, a file, a directory or a table, with `run`. Return ids and probabilities, or write `output`.

    `events` are newer events, and `tables` newer side tables, as paths or tables. Without `data`, the rows are the
    entities that are eligible at `as_of`, by default at the end of the log. `limit` keeps that many rows in descending
    order of probability or, with the column `value`, of the probability times it.

    An `output` of "-" is standard output. Rows that have drifted or were trained on issue an `InputWarning`, which
    `strict` turns into an error. `explain` adds each row's `top` largest contributions.
    """
    if top < 1:
        raise UserError(f"--top must be at least 1, got {top}.")
    if limit is not None and limit < 1:
        raise UserError(f"--limit must be at least 1, got {limit}.")
    update = EventUpdate.from_arguments(events, tables, as_of)
    with open_workspace(options) as workspace, announce_compilation(workspace.log_message):
        model = find_model(workspace, run)
        output_path = None
        if output is not None and output != "-":
            output_path = check_output_path(
                workspace, output, "table", inputs=[data, *update.list_paths()], model_directories=[model.directory]
            )
        is_for_workbook = is_workbook(output_path)
        if is_for_workbook and limit:
            check_workbook_rows(limit)
        request = ScoringRequest(model, strict, top if explain else 0, update, limit, value, is_for_workbook)
        is_partitionable = update.is_empty and not request.is_ranked and not is_for_workbook
        paths = find_files(data) if options.get("scheduler") and is_partitionable else []
        if len(paths) > 1 and not StoredModel.from_directory(model.directory).requires_history:
            batches = score_on_cluster(workspace, request, paths)
        else:
            batches = iter_scored_batches(workspace, request, data)
        if output is None:
            return pa.concat_tables(map(pa.table, batches), promote_options="permissive")
        id_columns = StoredModel.from_directory(model.directory).id_columns
        if strict and is_stream(output_path):
            _write_spooled(batches, output_path, id_columns)
        else:
            write_table(batches, output_path, id_columns)
        return None


def _write_spooled(batches: Iterator[dict[str, Any]], stream: Path | None, id_columns: Sequence[str]) -> None:
    """Write to `stream` only after the last batch has succeeded, because a stream cannot be rolled back."""
    with tempfile.TemporaryDirectory(prefix="zoo-") as temporary_directory:
        spool_path = Path(temporary_directory, stream.name if stream else "rows.csv")
        write_table(batches, spool_path, id_columns)
        with spool_path.open("rb") as spool, open_output(stream) as target:
            shutil.copyfileobj(spool, target)
