"""The commands that apply or export a trained model."""

from typing import Annotated, Any

from typer import Argument, Option

import zoo
from zoo.cli import startup
from zoo.cli.formatting import CommandOutput
from zoo.cli.options import OutputOption, RunArgument


def predict(
    run: Annotated[str, Argument(description="A run, or an export directory.")],
    file: Annotated[
        str | None, Argument(description="A file, a directory of parts or a glob. By default, the eligible entities.")
    ] = None,
    output: OutputOption = None,
    events: Annotated[
        list[str] | None, Option(metavar="PATH", description="Newer events: the whole log, or those since training.")
    ] = None,
    table: Annotated[list[str] | None, Option(metavar="PATH", description="A newer version of a side table.")] = None,
    as_of: Annotated[
        str | None, Option(metavar="TIME", description="The prediction time. By default, the end of the log.")
    ] = None,
    limit: Annotated[int | None, Option(metavar="N", description="Only the N highest scores, ranked.")] = None,
    value: Annotated[
        str | None, Option(metavar="COLUMN", description="Rank by the probability times this column or feature.")
    ] = None,
    strict: Annotated[bool, Option("--strict", description="Fail, and write nothing, instead of a warning.")] = False,
    explain: Annotated[bool, Option("--explain", description="Add each row's largest contributions.")] = False,
    top: Annotated[int, Option(metavar="N", description="How many, with --explain.")] = 3,
    **options: Any,
) -> None:
    """Score new rows. Without -o, print them as CSV."""
    startup.prepare_scoring()
    zoo.predict(
        run,
        file,
        events=events or None,
        tables=table or None,
        as_of=as_of,
        limit=limit,
        value=value,
        output=output or "-",
        strict=strict,
        explain=explain,
        top=top,
        **options,
    )


def export(
    run: RunArgument, folder: Annotated[str, Argument(description="A new directory.")], **options: Any
) -> CommandOutput:
    """Write a model as a directory that scores by itself."""
    record = {"folder": str(zoo.export(run, folder, **options))}
    return CommandOutput(record, [record])
