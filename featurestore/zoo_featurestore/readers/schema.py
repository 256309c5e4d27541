"""The recipe keys that say how a file is read."""

import codecs
from typing import Annotated, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, BeforeValidator, Field

from zoo_featurestore.columns.column import ColumnType
from zoo_featurestore.settings import Name, Names, OneOrMany, Settings
from zoo_featurestore.sql.expressions import find_referenced_columns

MAX_COLUMNS = 5_000
MAX_LINE_BYTES = 1 << 20


def _validate_expression(text: str) -> str:
    find_referenced_columns(text)
    return text


def _validate_encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError(f"unknown encoding {name!r}; common ones are utf-8, utf-16 and cp1252") from None


def _validate_zone(name: str) -> str:
    try:
        return name if name == "UTC" else ZoneInfo(name).key
    except ZoneInfoNotFoundError, ValueError:
        raise ValueError(f"unknown time zone {name!r}; write it like 'Europe/Paris'") from None


Expression = Annotated[str, AfterValidator(_validate_expression)]
Period = Literal["hour", "day", "week", "month", "none"]


class TimeSpec(Settings):
    """The time `column`, its `format` and `zone`, and the `period` of validation splits and windows."""

    column: Name
    format: str | None = Field(None, description="As for strptime, 'epoch' or 'days'. ISO 8601 is always read.")
    period: Period = "day"
    zone: Annotated[str, AfterValidator(_validate_zone)] = "UTC"


Time = Annotated[TimeSpec, BeforeValidator(lambda value: {"column": value} if isinstance(value, str) else value)]


class FileSpec(Settings):
    """How to read a file. An unset key is detected for each file from its first lines."""

    format: Literal["csv", "libffm", "libsvm"] | None = None
    names: OneOrMany[str] = Field((), description="Column names for a file that has no header.")
    aliases: dict[Name, Name] = Field({}, description="Another header for a column: {other = 'name'}.")
    separator: str | None = Field(None, min_length=1, max_length=1)
    decimal: Literal[".", ","] | None = None
    encoding: Annotated[str, AfterValidator(_validate_encoding)] = "utf-8"
    sheet: str | None = Field(None, description="The worksheet of an xlsx file.", exclude_if=lambda name: name is None)
    time: Time | None = None
    numeric: Names = ()
    multi: dict[Name, Annotated[str, Field(min_length=1)]] = Field({}, description="Each column's separator.")
    missing: dict[Name, OneOrMany[str]] = Field(
        {}, description="Cell texts to read as empty, for each column.", exclude_if=lambda texts: not texts
    )
    level_format: Literal[1, 2] = Field(
        2,
        description="Set to 1 when a format-1 model is loaded, so that cells give the levels that it was trained on.",
        exclude_if=lambda version: version == 2,
    )

    def get_column_type(self, column: str) -> ColumnType:
        """Return the declared type of `column`; by default it is categorical."""
        if self.time and column == self.time.column:
            return "time"
        if column in self.numeric:
            return "number"
        return "multi" if column in self.multi else "level"
