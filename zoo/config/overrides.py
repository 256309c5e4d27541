"""Applies `--set KEY=VALUE` overrides to a recipe's tables."""

import tomllib
from collections.abc import Iterable, Mapping
from typing import Any

from zoo_featurestore.errors import UserError

Overrides = Mapping[str, Any] | Iterable[str]


def merge_tables(tables: Mapping[str, Any], overlay: Mapping[str, Any]) -> dict[str, Any]:
    """Return `tables` merged recursively with `overlay`, in which `false` removes an existing non-boolean key."""
    result = dict(tables)
    for key, value in overlay.items():
        if isinstance(value, dict):
            result[key] = merge_tables(_get_subtable(result, key), value)
        elif value is False and key in result and not isinstance(result[key], bool):
            del result[key]
        else:
            result[key] = value
    return result


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    """Return `overrides`, such as `models.fm.k=8`, by dotted key. A value that is not valid TOML is a string."""
    if isinstance(overrides, Mapping):
        return dict(overrides)
    assignments = [overrides] if isinstance(overrides, str) else overrides
    values = {}
    for assignment in assignments:
        key, separator, text = map(str.strip, assignment.partition("="))
        if not (key and separator):
            raise UserError(f"--set {assignment}: write it as KEY=VALUE, like models.fm.k=8.")
        try:
            values[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            values[key] = text
    return values


def apply_overrides(tables: Mapping[str, Any], overrides: Overrides) -> dict[str, Any]:
    """Return `tables` with the value at each dotted key of `overrides` replaced. `false` acts as in `merge_tables`."""
    result = dict(tables)
    for key, value in parse_overrides(overrides).items():
        table_name, _, nested_key = key.partition(".")
        if nested_key:
            result[table_name] = apply_overrides(_get_subtable(result, table_name), {nested_key: value})
        elif value is False:
            result = merge_tables(result, {key: value})
        else:
            result[key] = value
    return result


def _get_subtable(tables: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = tables.get(key)
    return value if isinstance(value, dict) else {}
