"""The command that evaluates a recipe at past origins."""

from typing import Annotated, Any

from typer import Option

import zoo
from zoo.cli.formatting import CommandOutput, format_with_warnings
from zoo.cli.options import DataOption, OverridesOption, RecipeArgument


def backtest(
    recipe: RecipeArgument,
    data: DataOption = None,
    origins: Annotated[int, Option(metavar="N", description="How many past times to refit at.")] = 4,
    step: Annotated[
        str | None, Option(metavar="DURATION", description="Between origins, like 30d. Default: from the data.")
    ] = None,
    against: Annotated[
        list[str] | None,
        Option(metavar="NAME", description="rfm (the default with events), constant, or a model; may be repeated."),
    ] = None,
    output: Annotated[
        str, Option("-o", "--output", metavar="FILE", description="The page to write.")
    ] = "backtest.html",
    overrides: OverridesOption = None,
    **options: Any,
) -> CommandOutput:
    """Refit a recipe at past times, and evaluate it on what followed."""
    result = zoo.backtest(
        recipe, data, origins=origins, step=step, against=against or (), output=output, set=overrides or (), **options
    )
    return CommandOutput(result.summary(), format_with_warnings(result.warnings, result.leaderboard()))
