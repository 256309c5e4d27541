"""The `init` command."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal, Unpack

from zoo.api.arguments import PathLike, resolve_location
from zoo.autoconfig.data_section import DataSectionWriter
from zoo.autoconfig.derived_labels import write_derived_label_recipe
from zoo.autoconfig.event_section import share_time_zone, write_event_section
from zoo.autoconfig.joined_labels import join_labels
from zoo.autoconfig.model_section import write_model_section
from zoo.autoconfig.recipe_writer import RecipeBuilder
from zoo.autoconfig.side_tables import SideTableProfile, profile_side_tables, write_row_tables
from zoo.autoconfig.task import check_options, pair_tables_with_keys, require_file
from zoo.config.options import Options
from zoo.config.overrides import Overrides, apply_overrides, parse_overrides
from zoo.config.recipe import Recipe
from zoo.workspace.output import check_writable_path
from zoo.workspace.session import Workspace, open_workspace
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers.schema import FileSpec
from zoo_featurestore.settings import normalize_name

# A value that the user sets for one of these keys is completed with what is inferred, instead of replacing it.
_COMPLETED_KEYS = {
    "data.categorical",
    "events.log.ignore",
    "labels.time",
    *(f"{table}.{key}" for table in ("data", "events.log") for key in ("time", "numeric", "multi", "missing")),
}


def init(
    train: Any,
    *,
    label: str | None = None,
    positive: str | None = None,
    trials: str | None = None,
    test: Any = None,
    id: str | Sequence[str] = (),
    time: str | None = None,
    group: str | None = None,
    entity: str | Sequence[str] = (),
    predict: Literal["churn", "repeat"] | str | None = None,
    horizon: str | None = None,
    active: str | None = None,
    new_within: str | None = None,
    where: str | None = None,
    amount: str | None = None,
    table: PathLike | Sequence[PathLike] = (),
    table_key: str | Sequence[str] = (),
    label_from: PathLike | None = None,
    label_time: str | None = None,
    events: PathLike | None = None,
    key: str | Sequence[str] = (),
    event_time: str | None = None,
    cutoff: str | None = None,
    lag: str | None = None,
    output: PathLike | None = None,
    set: Overrides = (),
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Profile `train`, a file or a table, and return a recipe that `run` accepts. `output` is a new file for it.

    The label is the column `label`, in which `positive` is the positive class, or which counts the positives among
    `trials`. With `predict`, `train` is an event log instead, and the rows are each `entity` that is `active` or
    `new_within` a span. With `label_from`, a row is positive if that table has its `id`, at a `label_time` within the
    horizon. A label covers `horizon` from its row's `time`.

    A `key` is a column shared with `events`, or `ROW_COLUMN=EVENT_COLUMN`. Each row sees the events that pass `where`
    and precede its `time` by `lag`, or precede `cutoff`, which is a time or `"end"`. `amount` is the money of an event.
    Each `table` is joined by its `table_key`. `set` gives recipe keys, like `data.encoding`.
    """
    task: dict[str, Any] = {"label": label, "positive": positive, "trials": trials}
    task |= {"id": _to_list(id), "time": time, "group": group}
    task |= {"entity": _to_list(entity), "predict": predict, "horizon": horizon, "active": active}
    task |= {"new_within": new_within, "where": where, "amount": amount, "lag": lag, "cutoff": cutoff}
    task |= {"table": _to_list(table), "table_key": _to_list(table_key), "key": _to_list(key)}
    task |= {"label_from": label_from, "label_time": label_time, "events": events, "event_time": event_time}
    check_options(task)
    table_options = pair_tables_with_keys(_to_list(table), _to_list(table_key))
    key_pairs = (text.partition("=") for text in _to_list(key))
    event_keys = {normalize_name(row_key): normalize_name(log_key or row_key) for row_key, _, log_key in key_pairs}
    if output is not None and os.path.lexists(output_path := check_writable_path(output, ())):
        raise UserError(f"{output_path} exists, and init never overwrites a recipe. Name another file with -o.")
    overrides = _redirect_reading_keys(parse_overrides(set)) if predict else parse_overrides(set)
    builder = RecipeBuilder(apply_overrides({}, _map_recipe_keys(train, test, task) | overrides))
    with open_workspace(options) as workspace:
        try:
            tables = profile_side_tables(table_options)
            _expand_time_keys(builder)
            if predict:
                summary = write_derived_label_recipe(builder, tables, amount)
            else:
                is_untimed = overrides.get("data.time") is False
                summary = _write_labelled_recipe(builder, event_keys, tables, amount, is_untimed, workspace)
        except UserError as error:
            if "the recipe" not in str(error):
                raise
            raise UserError(f"{error} With init, a key of the recipe is given like --set data.KEY=VALUE.") from None
        _apply_replacements(builder, overrides)
        recipe = Recipe.from_tables(builder.tables, "recipe", Path())
        if recipe.data.labels:
            builder.add_note("labels", text=f"Predicts {recipe.data.labels.describe()}.")
        for note in builder.notes:
            workspace.log_message(note)
        if output is not None:
            _save_recipe(builder, summary, output_path)
            predictions_option = "" if test is None and not predict else " -o predictions.csv"
            workspace.log_message(f"Wrote {output_path}. Next: zoo run {output_path}{predictions_option}")
    return builder.tables


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _map_recipe_keys(train: Any, test: Any, task: Mapping[str, Any]) -> dict[str, Any]:
    """Return the dotted recipe keys that `train`, `test` and the other arguments of `init`, `task`, set."""
    if task["predict"]:
        keys = {
            "data.horizon": task["horizon"],
            "data.test": resolve_location(test),
            **{f"labels.{name}": task[name] for name in ("predict", "entity", "active", "new_within")},
            "events.log.file": require_file(train, "With --predict, the event log"),
            "events.log.time.column": task["time"],
        }
    else:
        keys = {
            "data.train": resolve_location(train),
            "data.test": resolve_location(test),
            **{f"data.{name}": task[name] for name in ("label", "positive", "trials")},
            "data.id": task["id"] or None,
            "data.time.column": task["time"],
            "data.group": task["group"],
            "data.entity": task["entity"] or None,
            "data.horizon": task["horizon"],
            "labels.file": None if task["label_from"] is None else require_file(task["label_from"], "--label-from"),
            "labels.time.column": task["label_time"],
            "events.log.file": resolve_location(task["events"]),
            "events.log.time.column": task["event_time"],
            "events.log.cutoff": task["cutoff"],
        }
    keys |= {"data.lag": task["lag"], "events.log.where": task["where"]}
    return {name: value for name, value in keys.items() if value is not None}


def _redirect_reading_keys(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Move keys such as `data.encoding` to the event log, which is the only file that `--predict` reads."""
    redirected = {}
    for key, value in overrides.items():
        table, _, name = key.partition(".")
        is_reading_key = table == "data" and name.partition(".")[0] in FileSpec.model_fields and name != "time.period"
        redirected[f"events.log.{name}" if is_reading_key else key] = value
    return redirected


def _expand_time_keys(builder: RecipeBuilder) -> None:
    for path in (("data",), ("labels",), ("events", "log")):
        if isinstance(column := builder.get_value(*path, "time"), str):
            builder.set_value(*path, "time", value={"column": column})


def _write_labelled_recipe(
    builder: RecipeBuilder,
    event_keys: Mapping[str, str],
    tables: Sequence[SideTableProfile],
    amount: str | None,
    is_untimed: bool,
    workspace: Workspace,
) -> str:
    """Complete `builder` for a table of rows, and return a description of the sampled ones."""
    if is_untimed:
        builder.tables["data"].pop("time", None)
    if event_keys:
        share_time_zone(builder)
    with join_labels(builder, workspace) if builder.get_value("labels") else nullcontext():
        data = DataSectionWriter(builder, event_keys, is_untimed).write_section()
    row_tables = [table for table in tables if not event_keys or set(table.option.key) <= data.columns.keys()]
    for table in row_tables:
        table.check_key(data.columns, "the training file")
    write_row_tables(builder, row_tables, data.columns)
    event_tables = [table for table in tables if not set(table.option.key) <= data.columns.keys()]
    event_features = write_event_section(builder, event_keys, data, event_tables, amount) if event_keys else {}
    write_model_section(builder, data, event_features)
    rows = f"{len(data.counts):,} rows" if data.is_complete else f"a sample of {len(data.counts):,} rows"
    return f"{rows}, {data.counts.positive_rate:.2%} positive"


def _apply_replacements(builder: RecipeBuilder, overrides: Mapping[str, Any]) -> None:
    replacements = {name: value for name, value in overrides.items() if name not in _COMPLETED_KEYS}
    builder.tables = apply_overrides(builder.tables, replacements)
    has_row_time = builder.get_value("labels", "predict") or builder.get_value("data", "time", "column")
    if not has_row_time:
        builder.tables["data"].pop("time", None)  # a format or a zone alone, which served to read other dates


def _save_recipe(builder: RecipeBuilder, summary: str, path: Path) -> None:
    builder.comments[()] = [f"Written by `zoo init` from {summary}. Paths are relative to this file's directory."]
    text = builder.format_toml(path.absolute().parent)
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
