"""The commands that measure a trained model."""

from typing import Annotated, Any

from typer import Argument, Option

import zoo
from zoo.cli.formatting import CommandOutput, format_judgement, format_with_warnings
from zoo.cli.options import ByOption, GateOption, GroupOption, PromoteOption


def report(
    runs: Annotated[list[str], Argument(description="Run ids, or models' names. The first is the reference.")],
    output: Annotated[str, Option("-o", "--output", metavar="FILE", description="The page to write.")] = "report.html",
    **options: Any,
) -> CommandOutput:
    """Write an HTML page on runs and their members."""
    judgement = zoo.report(runs, output=output, **options)
    return CommandOutput(judgement.summary(), format_with_warnings(judgement.warnings, judgement.leaderboard()))


def evaluate(
    run: Annotated[str, Argument(description="A run, an export directory or an MLflow URI.")],
    file: Annotated[str, Argument(description="Labelled rows that came after training.")],
    against: Annotated[
        list[str] | None,
        Option(metavar="RUN|FILE", description="A model or a predictions file; may be repeated."),
    ] = None,
    events: Annotated[
        list[str] | None, Option(metavar="PATH", description="Newer events: the whole log, or those since training.")
    ] = None,
    negative_rate: Annotated[
        float | None,
        Option(metavar="SHARE", description="The fraction of negatives that FILE keeps; 1 if it is complete."),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            description="FILE's data.label, positive, trials, weight, where, horizon or origin; repeatable.",
        ),
    ] = None,
    gate: GateOption = None,
    promote: PromoteOption = None,
    by: ByOption = None,
    group: GroupOption = None,
    output: Annotated[
        str | None, Option("-o", "--output", metavar="FILE", description="An HTML page to write.")
    ] = None,
    **options: Any,
) -> CommandOutput:
    """Evaluate a trained model on later labelled rows."""
    labelling: dict[str, Any] = {"negative_rate": negative_rate, "set": overrides or (), "events": events or None}
    gating: dict[str, Any] = {
        "against": against,
        "gate": gate or (),
        "promote": promote,
        "by": by or (),
        "group": group,
    }
    judgement = zoo.evaluate(run, file, output=output, **gating, **labelling, **options)
    return CommandOutput(judgement.summary(), format_judgement(judgement), exit_code=0 if judgement.passed else 1)
