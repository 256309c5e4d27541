"""The settings of a recipe's `[events.NAME]` and `[tables.NAME]` sections."""

import os
from collections.abc import Collection
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_serializer, model_validator

from zoo_featurestore.durations import Duration, parse_duration
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers import locate
from zoo_featurestore.readers.schema import Expression, FileSpec, Time, TimeSpec
from zoo_featurestore.readers.source import Source
from zoo_featurestore.settings import Name, Names, Settings, normalize_name
from zoo_featurestore.sql.expressions import find_referenced_columns
from zoo_featurestore.storage.cache import compute_content_key

MAX_ACTIONS = 16
ANY = "any"  # the action that matches every event
ALL = "all"  # after `@` in a statistic: over the whole log
END_OF_LOG = "end"  # the cutoff that keeps every event

# A value of a log's column. TOML integers and booleans are converted to their text.
CellText = Annotated[str, BeforeValidator(lambda value: str(value).lower() if isinstance(value, int) else value)]


def is_unset(value: object) -> bool:
    """Return whether `value` is empty. An empty key that format 1 lacks is not stored, so digests do not change."""
    return not value


def list_expression_columns(expression: str | None) -> list[str]:
    """Return the normalized names of the columns that the SQL `expression` reads, if there is one."""
    return [normalize_name(name) for name in find_referenced_columns(expression)] if expression else []


def _convert_paths(value: Any) -> Any:
    paths = value if isinstance(value, list | tuple) else [value]
    return [os.fspath(path) if isinstance(path, os.PathLike) else path for path in paths]


class FileSetSpec(FileSpec):
    """One or more files with the same columns."""

    file: Annotated[tuple[str, ...], BeforeValidator(_convert_paths)] = Field(
        min_length=1, description="A file, a directory of parts or a glob, or a list of these."
    )

    @field_serializer("file")
    def _hide_absolute_paths(self, names: tuple[str, ...]) -> list[str]:
        """Replace absolute paths and URLs by their digests: none may be stored, but two specs must stay distinct."""
        return [
            compute_content_key(name) if locate.is_url(name) or Path(name).is_absolute() else name for name in names
        ]

    @property
    def digest(self) -> str:
        """A short hash of the settings: the suffix of the names of the internal features that read these files."""
        return compute_content_key(self.model_dump(mode="json"))[:8]

    def open_sources(self, directory: Path | str, expected_columns: Collection[str], recipe_key: str) -> list[Source]:
        """Open the files, relative to `directory`, with a header of `expected_columns`. Errors name `recipe_key`."""
        return locate.open_files(self.file, directory, self, expected_columns, recipe_key)


class TableSpec(FileSetSpec):
    """A side table: one row per key."""

    key: Names = Field(min_length=1, description="The columns it shares with the rows.")
    columns: Names = Field(min_length=1, description="The columns it adds to the rows.")

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if self.time or self.multi:
            raise ValueError("a side table has categorical and numeric columns only; a table with times is [events]")
        if overlap := set(self.key) & {*self.columns, *self.numeric}:
            raise ValueError(f"{min(overlap)!r} is the key, so it cannot be in columns or numeric")
        return self


class NestedEventsSpec(Settings):
    """A column whose cells each hold several events."""

    column: Name
    fields: Names = Field(min_length=1)
    separator: str = Field("#", min_length=1, description="Between events.")
    field_separator: str = Field(":", min_length=1)


class EventsSpec(FileSetSpec):
    """Any number of rows per key, each with a time. `cutoff` or `row_time` determines the events visible to a row."""

    time: Time
    action: Name | None = Field(None, description="The column that holds the event type.")
    actions: dict[Name, CellText] = Field(
        {}, description="Names for its values; by default each value is its own name."
    )
    cutoff: CellText | None = Field(
        None, description="Only events before this time count, for every row; 'end' for all."
    )
    row_time: Name | None = Field(None, description="The rows' time column: only events before a row's time count.")
    nested: NestedEventsSpec | None = None
    ignore: Names = ()
    where: Expression | None = Field(None, description="Keep only events for which this is true.")
    retime: dict[str, CellText] = Field({}, description="Times to replace: {old = 'new'}.")
    smallest: dict[Name, Name] = Field({}, description="{brand = 'item'}: an item's events take its smallest brand.")
    lag: Duration | None = Field(None, description="A row sees events before its time minus this.", exclude_if=is_unset)
    computed: dict[Name, Expression] = Field({}, description="{amount = 'quantity * price'}.", exclude_if=is_unset)
    tables: dict[str, TableSpec] = Field({}, description="Side tables to join to the events.", exclude_if=is_unset)
    later_times: dict[Name, Names] = Field(
        {}, description="Each column that holds a later time, and the other columns known then.", exclude_if=is_unset
    )
    name: str | None = Field(None, description="Set from the name of the recipe table.", exclude_if=is_unset)
    later_time: Name | None = Field(None, description="Set from a feature's time.", exclude_if=is_unset)

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.cutoff and self.row_time:
            raise ValueError("set cutoff or row_time, not both")
        if self.smallest and self.row_time:
            raise ValueError("smallest cannot be combined with row_time: later events would change earlier ones")
        if self.multi:
            raise ValueError("multi is not supported for events: set nested for a cell that contains several events")
        if self.actions and not self.action:
            raise ValueError("actions requires action, the name of the event type column")
        if self.action in (*self.numeric, self.time.column):
            raise ValueError(f"action must be a categorical column, but {self.action!r} is numeric or the time")
        if {ANY, ALL} & set(self.actions) or len(set(map(normalize_name, self.actions.values()))) < len(self.actions):
            raise ValueError(f"actions must have different values, and none may be named {ANY!r} or {ALL!r}")
        if len(self.actions) > MAX_ACTIONS:
            raise ValueError(f"actions may have at most {MAX_ACTIONS} entries, but has {len(self.actions)}")
        if self.lag and self.cutoff:
            raise ValueError("lag requires row_time: with a cutoff, set the cutoff earlier instead")
        self._check_derived_columns()
        self._check_later_times()
        return self

    def _check_derived_columns(self) -> None:
        columns = [
            self.time.column,
            *self.computed,
            *(name for table in self.tables.values() for name in table.columns),
        ]
        if duplicates := [column for column in columns if columns.count(column) > 1]:
            raise ValueError(f"{duplicates[0]!r} is defined twice among time, computed and tables. Rename one")
        try:
            TopologicalSorter(self.map_derived_inputs()).prepare()
        except CycleError as error:
            raise ValueError(f"computed: {' -> '.join(error.args[1])} is a cycle. Give it a new name") from None

    def _check_later_times(self) -> None:
        if self.later_time and self.later_time not in self.later_times:
            raise ValueError(f"a feature's time must be a key of later_times, got {self.later_time!r}")
        if columns := set(self.later_times) & {self.time.column, *self.numeric, *self.map_derived_inputs()}:
            raise ValueError(f"later_times: {min(columns)!r} must be a time in the file, and not the events' own")
        roles = dict.fromkeys(list_expression_columns(self.where), "where") | {self.action or "": "action"}
        for column, role in roles.items():
            if later_times := self.find_later_times(column):
                raise ValueError(
                    f"{role} reads {column!r}, which is unknown until {min(later_times)!r}, so it would leak. Remove it"
                )

    def map_derived_inputs(self) -> dict[str, list[str]]:
        """Return the columns that each computed or joined column reads."""
        inputs = {column: list(table.key) for table in self.tables.values() for column in table.columns}
        return inputs | {column: list_expression_columns(expression) for column, expression in self.computed.items()}

    def find_later_times(self, column: str) -> set[str]:
        """Return the keys of `later_times` until which `column`, or a column that it derives from, is unknown."""
        later_times = {time for time, columns in self.later_times.items() if column in (time, *columns)}
        return later_times.union(*map(self.find_later_times, self.map_derived_inputs().get(column, ())))

    def list_numeric_columns(self) -> set[str]:
        """Return the numeric columns. A later time is stored as the days since the event's own time."""
        return {*self.numeric, *self.later_times, *(name for table in self.tables.values() for name in table.numeric)}

    @property
    def lag_seconds(self) -> int:
        """The `lag` in seconds."""
        return parse_duration(self.lag) if self.lag else 0

    @property
    def cutoff_time(self) -> str | None:
        """The `cutoff` if it is a time, and None if it is unset or `"end"`."""
        return None if self.cutoff == END_OF_LOG else self.cutoff

    def check_leakage(self, row_time_spec: TimeSpec | None) -> None:
        """Raise `UserError` if later events could be visible to a row. `row_time_spec` is `data.time`, if set."""
        if row_time_spec and not (self.cutoff or self.row_time):
            raise UserError(
                "events: the rows have a time, so later events would leak into them. "
                f"Set row_time = {row_time_spec.column!r}, or a cutoff."
            )
        if not (self.cutoff or self.row_time):
            raise UserError(
                "events: the rows have no time and the log has no cutoff, so events from the label period could leak "
                "into them. Set data.time to the rows' time column, or events.NAME.cutoff to the time at which the "
                'labels begin, or cutoff = "end" if the whole log precedes them.'
            )
        if row_time_spec and row_time_spec.zone != self.time.zone:
            raise UserError(
                f"events.time: its zone is {self.time.zone!r}, and that of data.time is {row_time_spec.zone!r}. "
                "Set time.zone to the same value in both."
            )

    def check_ignored_columns(self) -> None:
        """Raise `UserError` if `ignore` lists the time, the action, or a column that another derives from."""
        roles = {self.time.column: "time", self.action: "action"}
        roles |= dict.fromkeys(self.smallest.values(), "smallest")
        for name in self.computed.keys() - set(self.ignore):
            roles |= dict.fromkeys(list_expression_columns(self.computed[name]), f"computed.{name}")
        for column in self.ignore:
            if column in roles:
                raise UserError(f"events.ignore lists {column!r}, which events.{roles[column]} uses. Remove one.")
