"""Derives features from the row time and from the other date columns."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from zoo.autoconfig.column_types import ColumnProfile
from zoo.autoconfig.declarations import make_feature_name
from zoo.autoconfig.recipe_writer import FeatureTable, RecipeBuilder
from zoo.autoconfig.time_column import TimeColumn, raise_ambiguous_format
from zoo_featurestore.readers import times
from zoo_featurestore.readers.schema import TimeSpec
from zoo_featurestore.readers.times import SECONDS_PER_DAY


def get_elapsed_feature_name(column_name: str) -> str:
    """Return the name of the feature that reads the date column `column_name`."""
    return make_feature_name("days_since_{}", column_name)


def get_format_key(column: ColumnProfile) -> str:
    """Return the recipe key of the format of `column`, a date other than the row time."""
    return f"features.{get_elapsed_feature_name(column.name)}.format"


@dataclass(frozen=True)
class DateColumns:
    """The `row_time`, if the rows have one, and the `attributes`: other dates, such as a sign-up."""

    row_time: TimeColumn | None
    attributes: list[TimeColumn]


def resolve_date_format(column: ColumnProfile, known_formats: set[str | None]) -> TimeColumn:
    """Return the date `column` with one format. `known_formats`, those of the file's other dates, break a tie."""
    assert column.times
    formats = column.times.formats
    if len(formats) > 1:
        known_orders = {_get_field_order(time_format) for time_format in known_formats}
        matching = tuple(time_format for time_format in formats if _get_field_order(time_format) in known_orders)
        if len(matching) != 1:
            raise_ambiguous_format(column, formats, get_format_key(column))
        formats = matching
    spec = TimeSpec(column=column.name, format=formats[0], zone=column.time_hint.zone)
    return TimeColumn(column, spec, times.parse_times(column.cells, spec).values)


def _get_field_order(time_format: str | None) -> tuple[str, ...]:
    return tuple(re.findall("%([dmy])", (time_format or "").replace("%Y", "%y")))


def iterate_date_features(builder: RecipeBuilder, dates: DateColumns) -> Iterator[tuple[str, FeatureTable]]:
    """Yield the name and the table of each feature of `dates`. Each depends on its own row alone."""
    if row_time := dates.row_time:
        header = row_time.column.header
        time_range = np.ptp(row_time.seconds)
        # A cyclic part of the clock is used only once the rows have covered its cycle.
        if time_range > SECONDS_PER_DAY and np.ptp(row_time.seconds % SECONDS_PER_DAY):
            yield "hour_of_day", {"kind": "clock", "of": header, "part": "hour"}
        if time_range > 14 * SECONDS_PER_DAY:
            yield "weekday", {"kind": "clock", "of": header, "part": "weekday"}
        is_interpolated = builder.get_value("data", "time", "period") == "none"
        if time_range and (is_interpolated or row_time.column.naming.is_attribute_date):
            yield "days", {"kind": "elapsed", "of": header}
    for date in dates.attributes:
        table = {"kind": "elapsed", "of": date.column.header}
        if date.spec.format:
            table["format"] = date.spec.format
        if row_time:
            table["until"] = row_time.column.header
        yield get_elapsed_feature_name(date.column.name), table
