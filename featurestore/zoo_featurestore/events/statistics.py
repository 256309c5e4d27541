"""The syntax of the statistics and windows of an `activity` feature.

A statistic is a measure, or the ratio of two: `count`, `distinct(item)/count`, `count/count@buy`. It gives a column for
each action and time span, unless `@` restricts a measure to one action, or `@all` extends it to the whole log.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from zoo_featurestore.errors import format_suggestion
from zoo_featurestore.events import aggregation
from zoo_featurestore.events.log_schema import EventLogSchema
from zoo_featurestore.events.records import ACTION
from zoo_featurestore.events.schema import ALL
from zoo_featurestore.settings import normalize_name

Scope = Literal["overall", "each_period", "recent"]


class MeasureKind(NamedTuple):
    """The cell of the running totals that a measure reads, the type of its column, and its valid scopes."""

    cell: int
    column_type: Literal["categorical", "numeric"] | None = None
    scopes: tuple[Scope, ...] = ("overall",)


_ALL_SCOPES: tuple[Scope, ...] = ("overall", "each_period", "recent")
MEASURE_KINDS = {
    "count": MeasureKind(aggregation.EVENT_COUNT, None, _ALL_SCOPES),
    "days": MeasureKind(aggregation.DAY_COUNT, None, _ALL_SCOPES),
    "periods": MeasureKind(aggregation.PERIOD_COUNT),
    "first": MeasureKind(aggregation.DAYS_SINCE_FIRST),
    "last": MeasureKind(aggregation.DAYS_SINCE_LAST),
    "span": MeasureKind(aggregation.SPAN_DAYS),
    "age": MeasureKind(aggregation.MEAN_AGE_DAYS),
    "distinct": MeasureKind(aggregation.DISTINCT_COUNT, "categorical", ("overall", "each_period")),
    "new": MeasureKind(aggregation.DISTINCT_COUNT, "categorical", ("recent",)),
    "days_over": MeasureKind(aggregation.DAYS_OVER, "categorical"),
    "periods_over": MeasureKind(aggregation.PERIODS_OVER, "categorical"),
    "spread": MeasureKind(aggregation.COUNT_DEVIATION, "categorical"),
    "share": MeasureKind(aggregation.MEAN_SHARE, "categorical"),
    "filled": MeasureKind(aggregation.EVENT_COUNT, "numeric", _ALL_SCOPES),
    "sum": MeasureKind(aggregation.VALUE_SUM, "numeric", _ALL_SCOPES),
    "max": MeasureKind(aggregation.VALUE_MAX, "numeric", ("overall", "each_period")),
}
# kind(column, threshold)@qualifier
_MEASURE_PATTERN = r"\s*(\w+)\s*(?:\(([^(),]+)(?:,\s*(\d+)\s*)?\))?\s*(?:@([^/]+))?"
_WINDOW_UNIT_SECONDS = {"m": 60, "h": 3600, "d": 86_400}
_DEFAULT_OVERALL = ("count", "days", "first", "last", "span", "age", "count/days", "days/first", "count/count@any")
_DEFAULT_RECENT = ("count", "count/count@all")
_MAX_DEFAULT_COLUMNS = 6  # of each type


@dataclass(frozen=True)
class Measure:
    """`kind(column, threshold)@qualifier`. The qualifier is an action, `ALL` or empty."""

    kind: str
    column: str = ""
    threshold: int = 0
    qualifier: str = ""

    @property
    def has_threshold(self) -> bool:
        """Whether this kind of measure takes a threshold."""
        return self.kind.endswith("_over")

    @property
    def has_fixed_action(self) -> bool:
        """Whether the qualifier is an action."""
        return self.qualifier not in ("", ALL)

    @property
    def name(self) -> str:
        """This measure's part of a column name."""
        threshold = str(self.threshold) if self.has_threshold else ""
        return "_".join(filter(None, [self.qualifier, self.kind, threshold, self.column]))


@dataclass(frozen=True)
class Statistic:
    """The ratio of two measures, where None stands for the constant 1."""

    name: str
    numerator: Measure | None
    denominator: Measure | None

    @property
    def measures(self) -> list[Measure]:
        """The operands that are not constant."""
        return [measure for measure in (self.numerator, self.denominator) if measure]

    @classmethod
    def from_measures(cls, numerator: Measure | None, denominator: Measure | None = None) -> Self:
        """Return `numerator / denominator`. A `mean` without a denominator becomes `sum / filled`."""
        name = numerator.name if numerator else "one"
        if denominator:
            return cls(f"{name}_per_{denominator.name}", numerator, denominator)
        if numerator and numerator.kind == "mean":
            total = Measure("sum", numerator.column, 0, numerator.qualifier)
            count = Measure("filled", numerator.column, 0, numerator.qualifier)
            return cls(name, total, count)
        return cls(name, numerator, None)

    @classmethod
    def from_text(cls, text: str, scope: Scope) -> Self:
        """Parse `text`. Raise `ValueError` if it is malformed, or invalid in `scope`."""
        match = re.fullmatch(f"{_MEASURE_PATTERN}(?:/{_MEASURE_PATTERN})?", text)
        if not match:
            raise ValueError(f"{text!r} must be a measure such as distinct(item), or one divided by another")
        statistic = cls.from_measures(_create_measure(*match.groups()[:4]), _create_measure(*match.groups()[4:]))
        for measure in statistic.measures or [Measure(text)]:
            _check_measure(measure, "overall" if measure.qualifier == ALL else scope)
        return statistic


def _create_measure(
    kind: str | None, column: str | None, threshold: str | None, qualifier: str | None
) -> Measure | None:
    if not kind or kind == "1":
        return None
    return Measure(kind, normalize_name(column or ""), int(threshold or 0), normalize_name(qualifier or ""))


def _check_measure(measure: Measure, scope: Scope) -> None:
    if measure.kind == "mean":
        raise ValueError("mean is already a ratio, and cannot be part of another")
    kind = MEASURE_KINDS.get(measure.kind)
    if not kind:
        suggestion = format_suggestion(measure.kind, [*MEASURE_KINDS, "mean"])
        raise ValueError(f"unknown measure {measure.kind!r}. {suggestion}")
    if measure.has_threshold:
        is_threshold_valid = 1 <= measure.threshold <= aggregation.MAX_THRESHOLD
        signature = f"(column, 1 to {aggregation.MAX_THRESHOLD})"
    else:
        is_threshold_valid = measure.threshold == 0
        signature = "(column)" if kind.column_type else " with no column"
    if bool(kind.column_type) != bool(measure.column) or not is_threshold_valid:
        raise ValueError(f"invalid arguments for {measure.kind}: write {measure.kind}{signature}")
    if scope not in kind.scopes:
        raise ValueError(f"{measure.kind} is valid only in {' or '.join(kind.scopes)}, not in {scope}")


def parse_window_seconds(window: str) -> int:
    """Return the length of `window`, such as "12h", in seconds. Raise `ValueError` if it is malformed."""
    match = re.fullmatch(r"([1-9]\d{0,5})([mhd])", window)
    if not match:
        raise ValueError(f"{window!r} must be minutes, hours or days, such as '30m', '12h' or '7d'")
    return int(match[1]) * _WINDOW_UNIT_SECONDS[match[2]]


def create_default_statistics(
    schema: EventLogSchema, key_columns: Sequence[str], every_column: bool = False
) -> dict[Scope, list[Statistic]]:
    """Return the statistics of a feature that lists none, for a log with `schema` grouped by `key_columns`.

    With `every_column`, the result includes that for any other version of the log, whatever its cardinalities.
    """
    overall = [Statistic.from_text(text, "overall") for text in _DEFAULT_OVERALL]
    excluded_columns = {*key_columns, schema.columns[ACTION]}
    columns = [
        column
        for column in schema.categorical_columns
        if column not in excluded_columns and (every_column or schema.get_cardinality(column) > 2)
    ]
    columns.sort(key=schema.get_cardinality)
    for column in columns if every_column else columns[-_MAX_DEFAULT_COLUMNS:]:
        distinct = Measure("distinct", column)
        overall.append(Statistic.from_measures(distinct))
        overall.append(Statistic.from_measures(Measure("count"), distinct))
        overall.append(Statistic.from_measures(Measure("days_over", column, 1), distinct))
    for column in schema.numeric_columns[:_MAX_DEFAULT_COLUMNS]:
        overall += [Statistic.from_measures(Measure(kind, column)) for kind in ("sum", "mean", "max")]
    return {"overall": overall, "recent": [Statistic.from_text(text, "recent") for text in _DEFAULT_RECENT]}
