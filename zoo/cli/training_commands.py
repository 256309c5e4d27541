"""The commands that create recipes, features and runs."""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Argument, Option

import zoo
from zoo.cli.formatting import CommandOutput, format_arrow_table, format_result
from zoo.cli.options import (
    AgainstOption,
    ByOption,
    DataOption,
    GateOption,
    GroupOption,
    ModelArgument,
    OutputOption,
    OverridesOption,
    PromoteOption,
    RecipeArgument,
)


def demo(
    contest: Annotated[str, Argument(description="avazu, tmall or orders.")] = "avazu",
    rows: Annotated[int | None, Option(metavar="N", description="Training rows for avazu; else log rows.")] = None,
    save: Annotated[str | None, Option(metavar="DIR", description="Keep the generated files here.")] = None,
    nested: Annotated[bool, Option("--nested", description="Write Tmall's format 2.")] = False,
    overrides: OverridesOption = None,
    output: OutputOption = None,
    **options: Any,
) -> CommandOutput:
    """Generate a contest's data and run its paper, or generate orders and predict churn."""
    return format_result(
        zoo.demo(contest, rows=rows, save=save, nested=nested, set=overrides or (), output=output, **options)
    )


def init(
    train: Annotated[str, Argument(description="The rows, or with --predict the events: a file, directory or glob.")],
    label: Annotated[str | None, Option(metavar="COL", description="The 0/1 column to predict.")] = None,
    positive: Annotated[
        str | None, Option(metavar="VALUE", description="The label value of the positive class.")
    ] = None,
    trials: Annotated[
        str | None, Option(metavar="COL", description="Trials per row; --label counts the positives.")
    ] = None,
    test: Annotated[str | None, Option(metavar="FILE", description="The rows to score.")] = None,
    id: Annotated[
        list[str] | None, Option(metavar="COL", description="Copied to the predictions; may be repeated.")
    ] = None,
    time: Annotated[str | None, Option(metavar="COL", description="When each row happened. Default: found.")] = None,
    group: Annotated[str | None, Option(metavar="COL", description="Keep its rows together in validation.")] = None,
    entity: Annotated[
        list[str] | None, Option(metavar="COL", description="Whom to predict for; repeat it for a pair.")
    ] = None,
    predict: Annotated[
        str | None, Option(metavar="churn|repeat", description="Derive the rows and labels from events.")
    ] = None,
    horizon: Annotated[
        str | None, Option(metavar="SPAN", description="The time that a label covers, like 60d.")
    ] = None,
    active: Annotated[
        str | None, Option(metavar="SPAN", description="Only entities with an event in this span.")
    ] = None,
    new_within: Annotated[
        str | None, Option(metavar="SPAN", description="Only entities first seen in this span.")
    ] = None,
    where: Annotated[
        str | None, Option(metavar="SQL", description="Use only these events, like 'quantity > 0'.")
    ] = None,
    amount: Annotated[str | None, Option(metavar="SQL", description="The money of an event. Default: found.")] = None,
    table: Annotated[list[str] | None, Option(metavar="FILE", description="A side table to join; repeatable.")] = None,
    table_key: Annotated[list[str] | None, Option(metavar="COL", description="The key of each --table.")] = None,
    label_from: Annotated[
        str | None, Option(metavar="FILE", description="A table of outcomes, matched by --id.")
    ] = None,
    label_time: Annotated[str | None, Option(metavar="COL", description="The time column of --label-from.")] = None,
    events: Annotated[str | None, Option(metavar="FILE", description="An event log to aggregate by each key.")] = None,
    key: Annotated[
        list[str] | None, Option(metavar="COL[=EVENT_COL]", description="Shared with the log; repeatable.")
    ] = None,
    event_time: Annotated[str | None, Option(metavar="COL", description="The log's time column.")] = None,
    cutoff: Annotated[str | None, Option(metavar="TIME|end", description="Use only events before this time.")] = None,
    lag: Annotated[str | None, Option(metavar="SPAN", description="The age of the event log in production.")] = None,
    overrides: OverridesOption = None,
    output: Annotated[str, Option("-o", "--output", metavar="FILE", description="The new recipe.")] = "recipe.toml",
    **options: Any,
) -> CommandOutput:
    """Profile your own file, and write a recipe that works unedited."""
    rows: dict[str, Any] = {"label": label, "test": test, "id": id or (), "time": time, "group": group}
    log: dict[str, Any] = {"events": events, "key": key or (), "event_time": event_time, "cutoff": cutoff}
    rows |= {"positive": positive, "trials": trials, "table": table or (), "table_key": table_key or ()}
    log |= {"where": where, "amount": amount, "lag": lag}
    labels: dict[str, Any] = {"entity": entity or (), "predict": predict, "horizon": horizon, "active": active}
    labels |= {"new_within": new_within, "label_from": label_from, "label_time": label_time}
    return CommandOutput(zoo.init(train, **rows, **log, **labels, set=overrides or (), output=output, **options), [])


def features(
    recipe: RecipeArgument, data: DataOption = None, overrides: OverridesOption = None, **options: Any
) -> CommandOutput | None:
    """Materialize a recipe's columns, and show each one's validation loss."""
    return format_arrow_table(zoo.features(recipe, data, set=overrides or (), **options))


def train(
    recipe: RecipeArgument,
    model: ModelArgument,
    data: DataOption = None,
    overrides: OverridesOption = None,
    output: OutputOption = None,
    **options: Any,
) -> CommandOutput:
    """Validate and refit one model."""
    return format_result(zoo.train(recipe, model, data, set=overrides or (), output=output, **options))


def ensemble(
    plugin: Annotated[str, Argument(description="An ensemble plugin, like geometric, stacking or logit.")],
    runs: Annotated[list[str], Argument(description="Run ids, or models' names.")],
    name: Annotated[str, Option(description="Of the new run.")] = "ensemble",
    overrides: OverridesOption = None,
    output: OutputOption = None,
    **options: Any,
) -> CommandOutput:
    """Combine finished runs into a new run."""
    return format_result(zoo.ensemble(plugin, runs, name=name, set=overrides or (), output=output, **options))


def run(
    recipe: RecipeArgument,
    data: DataOption = None,
    overrides: OverridesOption = None,
    output: OutputOption = None,
    against: AgainstOption = None,
    gate: GateOption = None,
    promote: PromoteOption = None,
    by: ByOption = None,
    group: GroupOption = None,
    time_limit: Annotated[
        str | None, Option(metavar="SPAN", description="Add ensemble members for this long, like 10m.")
    ] = None,
    choices: Annotated[
        str | None, Option(metavar="FILE", description="Reproduce a --time-limit run from its choices.toml.")
    ] = None,
    **options: Any,
) -> CommandOutput:
    """Validate, refit and combine a recipe's models; score its test file."""
    gating: dict[str, Any] = {
        "against": against,
        "gate": gate or (),
        "promote": promote,
        "by": by or (),
        "group": group,
    }
    search: dict[str, Any] = {"time_limit": time_limit, "choices": choices}
    return format_result(zoo.run(recipe, data, set=overrides or (), output=output, **gating, **search, **options))


def tune(
    recipe: RecipeArgument,
    model: ModelArgument,
    data: DataOption = None,
    search: Annotated[str, Option(metavar="WHAT", description="parameters, features or order.")] = "parameters",
    trials: Annotated[
        int | None, Option(metavar="N", description="Default: 40, 8 orders, or as --time allows.")
    ] = None,
    time: Annotated[str | None, Option(metavar="SPAN", description="Start no trial after this long, like 10m.")] = None,
    parallel: Annotated[int, Option(metavar="N", description="Concurrent trials.")] = 2,
    overrides: OverridesOption = None,
    **options: Any,
) -> CommandOutput:
    """Search for a better model, and print the recipe lines to keep."""
    limits: dict[str, Any] = {"trials": trials, "time": time, "parallel": parallel}
    result = zoo.tune(recipe, model, data, search=search, set=overrides or (), **limits, **options)
    trial_count = len(result.trials) - 1
    heading = f"# Validation {result.metric} {result.before:.5f} before, {result.after:.5f} after {trial_count} trials."
    return CommandOutput(asdict(result) | {"trials": trial_count}, f"{heading}\n{result.lines}")
