"""The options of `init` that say what is predicted, and the combinations of them that are valid."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from zoo_featurestore.durations import parse_duration
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers import locate
from zoo_featurestore.settings import normalize_name

_PREDICT_EXAMPLE = "--entity COL --time COL --predict churn --horizon 60d"
# For each option, by its Python name: those that it needs, and those that it cannot be combined with.
_REQUIRED_OPTIONS = {
    "predict": ("entity", "time", "horizon"),
    "active": ("predict",),
    "new_within": ("predict",),
    "label_from": ("label_time", "id", "time", "horizon"),
    "label_time": ("label_from",),
    "table": ("table_key",),
    "table_key": ("table",),
}
_EXCLUDED_OPTIONS = {
    "predict": ("label", "label_from", "positive", "trials", "id", "group", "events", "key", "event_time", "cutoff"),
    "active": ("new_within",),
    "label_from": ("positive", "trials"),
    "cutoff": ("lag", "amount"),
}


@dataclass(frozen=True)
class SideTableOption:
    """One `--table`: its `location`, and the normalized names of its `key` columns."""

    location: Any
    key: tuple[str, ...]


def _format_options(names: Sequence[str]) -> str:
    flags = [f"--{name.replace('_', '-')}" for name in names]
    return " and ".join(filter(None, [", ".join(flags[:-1]), flags[-1]]))


def check_options(options: Mapping[str, Any]) -> None:
    """Raise `UserError` unless `options`, the arguments of `init` by name, describe one task."""
    option_names = {name for name, value in options.items() if value is not None and value != []}
    for name in filter(option_names.__contains__, _EXCLUDED_OPTIONS):
        if conflicts := [other for other in _EXCLUDED_OPTIONS[name] if other in option_names]:
            raise UserError(f"{_format_options([name])} cannot be combined with {_format_options(conflicts)}.")
    for name in filter(option_names.__contains__, _REQUIRED_OPTIONS):
        if missing := [other for other in _REQUIRED_OPTIONS[name] if other not in option_names]:
            raise UserError(f"{_format_options([name])} needs {_format_options(missing)}.")
    if option_names.isdisjoint({"label", "predict", "label_from"}):
        raise UserError(
            f"Say what to predict: a column with --label COL, labels derived from events with {_PREDICT_EXAMPLE}, or "
            "outcomes in a second table with --label-from FILE."
        )
    if len({"events", "key", "event_time"} & option_names) in (1, 2):
        raise UserError("--events, --key and --event-time go together. Give all three, or none.")
    if "cutoff" in option_names and "events" not in option_names:
        raise UserError("--cutoff limits an event log. Give it with --events, --key and --event-time.")
    if option_names.isdisjoint({"predict", "events"}) and (unused := sorted({"where", "amount", "lag"} & option_names)):
        advice = " To filter the rows, give --set data.where=CONDITION." if unused[-1] == "where" else ""
        raise UserError(f"--{unused[-1]} applies to an event log. Give it with --predict or with --events.{advice}")
    _check_values(options, option_names)


def _check_values(options: Mapping[str, Any], option_names: set[str]) -> None:
    seconds = {}
    for name in filter(option_names.__contains__, ("horizon", "active", "new_within", "lag")):
        try:
            seconds[name] = parse_duration(options[name])
        except UserError as error:
            raise UserError(f"{_format_options([name])}: {error}.") from None
    if "predict" in option_names and options["predict"] not in ("churn", "repeat"):
        raise UserError(f"--predict must be churn or repeat, got {options['predict']!r}.")
    for name in filter(option_names.__contains__, ("predict", "label_from", "amount")):
        if not seconds.get("horizon"):
            raise UserError(f"{_format_options([name])} needs a --horizon longer than 0, like --horizon 60d.")
    if "entity" in option_names and "horizon" not in option_names:
        raise UserError("--entity needs --horizon, the time that a label covers. --horizon 0d declares it complete.")


def pair_tables_with_keys(tables: Sequence[Any], keys: Sequence[str]) -> list[SideTableOption]:
    """Return each of `tables` with its one of `keys`. A single table takes all of them, as a composite key."""
    if len(tables) > 1 and len(keys) != len(tables):
        raise UserError(f"Give one --table-key after each --table, got {len(keys)} for {len(tables)} tables.")
    key_sets = [keys] if len(tables) == 1 else [[key] for key in keys]
    return [
        SideTableOption(require_file(table, "--table"), tuple(map(normalize_name, key_set)))
        for table, key_set in zip(tables, key_sets, strict=True)
    ]


def require_file(location: Any, description: str) -> Any:
    """Return `location` as an absolute path or a URL. Refuse an in-memory table, which `description` names."""
    if not isinstance(location, str | os.PathLike):
        raise UserError(
            f"{description} must be a file, a directory or a glob, got {type(location).__name__}. Save it as Parquet."
        )
    return locate.resolve_location(location)
