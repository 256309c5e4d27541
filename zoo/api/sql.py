"""The `sql` command."""

from typing import Unpack

import pyarrow as pa

from zoo.api.arguments import PathLike
from zoo.config.options import Options
from zoo.workspace import sql_views
from zoo.workspace.output import write_table
from zoo.workspace.output_checks import check_output_path
from zoo.workspace.session import open_workspace


def sql(query: str, *, output: PathLike | None = None, **options: Unpack[Options]) -> pa.Table | None:
    """Run `query` on the views `rows`, `runs` and `predictions`. Return the result, or write it to `output`."""
    with open_workspace(options) as workspace:
        path = None if output is None else check_output_path(workspace, output, "table")
        batches = sql_views.query_views(workspace, query)
        if path is None:
            return pa.Table.from_batches(list(batches))
        write_table(batches, path)
        return None
