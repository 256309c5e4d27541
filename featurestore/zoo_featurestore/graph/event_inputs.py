"""Assigns the newer logs and side tables that a caller gives to those of a stored pipeline."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Self

from zoo_featurestore.errors import UserError
from zoo_featurestore.events.schema import EventsSpec, TableSpec
from zoo_featurestore.readers import locate
from zoo_featurestore.readers.source import Source


@dataclass(frozen=True)
class EventUpdate:
    """Newer data for a fitted pipeline. An input is a path or an in-memory table.

    `events` is an input or a list of them. For several logs it maps their names to those, or lists `NAME=PATH`.
    `tables` is an input or a list of them; each replaces the side table whose columns it has.
    `as_of` replaces the cutoff of a log that has one.
    """

    events: Any = None
    tables: Any = None
    as_of: str | None = None

    @classmethod
    def from_arguments(cls, events: Any, tables: Any, as_of: object) -> Self:
        """Return the update for a caller's arguments, of which `as_of` is a text, a date, a time or None."""
        return cls(events, tables, None if as_of is None else str(as_of))

    @property
    def is_empty(self) -> bool:
        """Whether nothing is given."""
        return self.events is None and self.tables is None and self.as_of is None

    def list_paths(self) -> list[Any]:
        """Return every text that may be the path of an input."""
        groups = self.events.values() if isinstance(self.events, Mapping) else [self.events]
        inputs = [item for group in (*groups, self.tables) for item in list_inputs(group)]
        paths = [os.fspath(item) for item in inputs if isinstance(item, str | os.PathLike)]
        return [*paths, *filter(None, (path.partition("=")[2] for path in paths))]


def get_log_name(spec: EventsSpec) -> str:
    """Return the name of the recipe table of `spec`. Format 1 does not record it, so its first file stands in."""
    return spec.name or PurePath(spec.file[0]).name.partition(".")[0]


def list_inputs(value: Any) -> list[Any]:
    """Return `value`, which is None, an input or a list of inputs, as a list. A list of dicts is one table."""
    if value is None:
        return []
    is_row_list = isinstance(value, list) and all(isinstance(row, dict) and not _has_columns(row) for row in value)
    return list(value) if isinstance(value, list | tuple) and not (value and is_row_list) else [value]


def _has_columns(table: dict[str, Any]) -> bool:
    return all(hasattr(cells, "__len__") and not isinstance(cells, str) for cells in table.values())


def assign_event_inputs(events: Any, log_names: Collection[str]) -> dict[str, list[Any]]:
    """Return the inputs among `events` for each of `log_names` that has any."""
    if isinstance(events, list | tuple | Mapping) and not events:
        raise UserError("events is empty. Give a path or a table, or None to use the model's stored events.")
    if isinstance(events, Mapping) and events.keys() <= set(log_names):
        return {name: list_inputs(inputs) for name, inputs in events.items()}
    assigned: dict[str, list[Any]] = {}
    for item in list_inputs(events):
        name, _, path = item.partition("=") if isinstance(item, str) else ("", "", "")
        if path and name in log_names and not Path(item).exists():
            assigned.setdefault(name, []).append(path)
        elif len(log_names) == 1:
            assigned.setdefault(min(log_names), []).append(item)
        elif log_names:
            raise UserError(
                f"The model reads the logs {', '.join(sorted(log_names))}. Name the one to update, as in "
                f"--events {min(log_names)}=PATH, or events={{{min(log_names)!r}: ...}} in Python."
            )
        else:
            raise UserError("--events was given, but the model has no feature of an event log. Remove the option.")
    return assigned


def assign_table_inputs(tables: Any, specs: Sequence[TableSpec]) -> dict[str, list[Source]]:
    """Return, by the digest of each of `specs` that one of `tables` replaces, the sources of that input."""
    assigned: dict[str, list[Source]] = {}
    for item in list_inputs(tables):
        if not specs:
            raise UserError("--table was given, but the model reads no side table. Remove the option.")
        matches: dict[str, list[Source]] = {}
        problems = []
        for spec in specs:
            try:
                matches[spec.digest] = _open_table(item, spec)
            except UserError as error:
                problems.append(str(error))
        if not matches:
            raise UserError(f"--table fits none of the model's side tables. {' '.join(dict.fromkeys(problems))}")
        name = next(iter(matches.values()))[0].name
        if len({spec.file for spec in specs if spec.digest in matches}) > 1:
            raise UserError(f"--table: {name} has the columns of several side tables. Keep those of only one.")
        if not assigned.keys().isdisjoint(matches):
            raise UserError(f"--table: {name} replaces the same side table as another input. Give their directory.")
        assigned |= matches
    return assigned


def _open_table(table: Any, spec: TableSpec) -> list[Source]:
    columns = [*spec.key, *spec.columns]
    sources = locate.open_sources(table, Path(), spec, columns)
    sources[0].get_column_indices(columns)
    return sources
