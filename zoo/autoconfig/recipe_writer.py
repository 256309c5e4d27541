"""Collects a recipe's tables and comments, and serializes them as TOML."""

import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import Array, Item, Table

KeyPath = tuple[str, ...]
FeatureTable = dict[str, Any]  # one entry of `[features]`

LINE_WIDTH = 120
_INDENT = "    "
_SUPER_TABLES = ("events", "tables", "models")  # each of their entries has its own table header


@dataclass
class RecipeBuilder:
    """A recipe under construction."""

    tables: dict[str, Any] = field(default_factory=dict)
    comments: dict[KeyPath, list[str]] = field(default_factory=dict)  # written above the key or header at each path
    notes: list[str] = field(default_factory=list)  # the comments that are also printed

    def get_value(self, *path: str, default: Any = None) -> Any:
        """Return the value at `path`, or `default` if it is unset."""
        value = self.tables
        for key in path:
            if not isinstance(value, Mapping) or key not in value:
                return default
            value = value[key]
        return value

    def set_value(self, *path: str, value: Any, comment: str = "") -> None:
        """Set `value` at `path`, with an optional `comment`. None and empty values are not written."""
        if not value and value != 0:
            return
        table = self.tables
        for key in path[:-1]:
            table = table.setdefault(key, {})
        table[path[-1]] = value
        if comment:
            self.comments.setdefault(path, []).append(comment)

    def add_note(self, *path: str, text: str) -> None:
        """Record `text` as a comment at `path` and as a message for the user."""
        self.comments.setdefault(path, []).append(text)
        self.notes.append(text)

    def format_toml(self, output_directory: Path) -> str:
        """Return the recipe as TOML, with file paths relative to `output_directory`."""
        sections = [self._format_comments(())]
        for path, table in self._iterate_sections():
            body = tomlkit.table()
            for key, value in table.items():
                for line in self._wrap_comments((*path, key)):
                    body.add(tomlkit.comment(line))
                body.add(key, _build_item(_relativize_path(key, value, output_directory), len(key)))
            sections.append(self._format_comments(path) + _format_section(path, body))
        return "\n".join(filter(None, sections))

    def _iterate_sections(self) -> Iterator[tuple[KeyPath, Mapping[str, Any]]]:
        for name, table in self.tables.items():
            # The features of derived rows are few, and have too many keys for one line.
            if name in _SUPER_TABLES or (name == "features" and self.get_value("labels", "predict")):
                for key, entry in table.items():
                    side_tables = entry.get("tables", {}) if name == "events" else {}
                    yield (name, key), {k: value for k, value in entry.items() if value is not side_tables}
                    yield from (((name, key, "tables", k), value) for k, value in side_tables.items())
            else:
                yield (name,), table

    def _wrap_comments(self, path: KeyPath) -> Iterator[str]:
        for comment in self.comments.get(path, ()):
            printable = "".join(character if character.isprintable() else " " for character in comment)
            yield from textwrap.wrap(printable, LINE_WIDTH - len("# "))

    def _format_comments(self, path: KeyPath) -> str:
        return "".join(f"# {line}\n" for line in self._wrap_comments(path))


def _format_section(path: KeyPath, body: Table) -> str:
    for key in reversed(path[1:]):
        body = tomlkit.table(is_super_table=True).add(key, body)
    return tomlkit.document().add(path[0], body).as_string()


def _relativize_path(key: str, value: Any, output_directory: Path) -> Any:
    """An in-memory table has no path, and is written as `train.csv` or `test.csv`."""
    if isinstance(value, Path):
        absolute_path = value.parent.resolve() / value.name
        return Path(os.path.relpath(absolute_path, output_directory.resolve())).as_posix()
    if key in ("train", "test") and not isinstance(value, str):
        return f"{key}.csv"
    return value


def _build_item(value: Any, start_column: int) -> Item:
    """Convert `value` to an inline TOML item whose key ends at `start_column` of its line."""
    if isinstance(value, Mapping):
        table = tomlkit.inline_table()
        for key, entry in value.items():
            table.append(key, _build_item(entry, start_column + len(table.as_string()) + len(key) + len(" = ")))
        return table
    if isinstance(value, list | tuple):
        return _build_array([_build_item(entry, 0) for entry in value], start_column)
    return tomlkit.item(value)


def _build_array(items: Sequence[Item], start_column: int) -> Array:
    array = tomlkit.array()
    widths = [len(item.as_string()) + len(", ") for item in items]
    if not items or start_column + len(" = ") + sum(widths) <= LINE_WIDTH:
        array.extend(items)
        return array
    line: list[Item] = []
    line_width = len(_INDENT)
    for item, width in zip(items, widths, strict=True):
        if line and line_width + width > LINE_WIDTH:
            array.add_line(*line, indent=_INDENT)
            line = []
            line_width = len(_INDENT)
        line.append(item)
        line_width += width
    array.add_line(*line, indent=_INDENT)
    array.add_line(indent="")
    return array
