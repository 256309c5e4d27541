"""The command that continues a model on new rows."""

from dataclasses import replace
from typing import Annotated, Any

from typer import Argument, Option

import zoo
from zoo.cli.formatting import CommandOutput, format_result
from zoo.cli.options import AgainstOption, ByOption, GateOption, GroupOption, OverridesOption, PromoteOption


def update(
    model: Annotated[str, Argument(description="A run, an export's directory or an MLflow URI.")],
    data: Annotated[str, Argument(description="The new labelled rows: a file, a directory of parts or a glob.")],
    events: Annotated[
        list[str] | None, Option(metavar="[NAME=]FILE", description="A newer event log, or its new part; repeatable.")
    ] = None,
    table: Annotated[list[str] | None, Option(metavar="FILE", description="A newer side table; repeatable.")] = None,
    label_from: Annotated[
        list[str] | None, Option(metavar="FILE", description="The outcomes, if the labels come from a second table.")
    ] = None,
    skip_seen: Annotated[
        bool, Option("--skip-seen", description="Exclude rows that are not later than the model's training rows.")
    ] = False,
    against: AgainstOption = None,
    gate: GateOption = None,
    promote: PromoteOption = None,
    by: ByOption = None,
    group: GroupOption = None,
    overrides: OverridesOption = None,
    output: Annotated[
        str | None, Option("-o", "--output", metavar="DIR", description="Export the updated model here.")
    ] = None,
    **options: Any,
) -> CommandOutput:
    """Continue a model on new rows, without its earlier training files."""
    result = zoo.update(
        model,
        data,
        output=output,
        events=events or None,
        tables=table or None,
        label_from=label_from or (),
        skip_seen=skip_seen,
        set=overrides or (),
        against=against,
        gate=gate or (),
        promote=promote,
        by=by or (),
        group=group,
        **options,
    )
    formatted = format_result(result)
    run = result.final
    lines = [*result.notes, f"Measured on {run.validation}.", "", formatted.content]
    json_value = formatted.json_value | {"parent": run.parent, "notes": result.notes}
    return replace(formatted, json_value=json_value, content="\n".join(map(str, lines)))
