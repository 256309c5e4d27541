"""The commands that inspect or maintain a workspace."""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

import zoo
from zoo.cli import startup
from zoo.cli.formatting import CommandOutput, format_arrow_table
from zoo.cli.options import OutputOption


def runs(**options: Any) -> CommandOutput:
    """List the finished runs, the newest last."""
    completed_runs = zoo.runs(**options)
    keys = ("name", "plugin", "recipe", "logloss", "auc", "calibration")
    rows = [
        {"run": run.run_id[:8], **{key: getattr(run, key) for key in keys}, "created": run.created[:19]}
        for run in completed_runs
    ]
    return CommandOutput(
        [run.summary() | {"recipe": run.recipe, "created": run.created} for run in completed_runs], rows
    )


def plugins(**options: Any) -> CommandOutput:
    """List models, ensembles, feature kinds and recipes."""
    with startup.pause_garbage_collection():
        rows = [asdict(plugin) for plugin in zoo.plugins()]
    return CommandOutput(rows, rows)


def sql(
    query: Annotated[str, Argument(description="DuckDB SQL.")], output: OutputOption = None, **options: Any
) -> CommandOutput | None:
    """Query the views rows, runs and predictions."""
    return format_arrow_table(zoo.sql(query, output=output, **options))


def clean(
    runs: Annotated[list[str] | None, Argument(description="Runs to remove as well.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", description="Only show what would be removed.")] = False,
    **options: Any,
) -> CommandOutput:
    """Free the cached files that no run references."""
    rows = [asdict(removal) for removal in zoo.clean(runs or (), dry_run=dry_run, **options)]
    return CommandOutput(rows, rows)


def ui(
    port: Annotated[int, Option(metavar="N", description="On 127.0.0.1.")] = 5000,
    sync_only: Annotated[
        bool, Option("--sync-only", description="Bring MLflow up to date, and serve nothing.")
    ] = False,
    **options: Any,
) -> None:
    """Browse and compare the runs in MLflow."""
    zoo.ui(port, sync_only=sync_only, **options)
