"""Readable descriptions of the columns of an `activity` feature."""

import re
from collections.abc import Iterable, Sequence
from itertools import product

from zoo_featurestore.durations import describe_duration
from zoo_featurestore.events.schema import ALL, ANY
from zoo_featurestore.events.statistics import Measure, Statistic, parse_window_seconds

_MEASURE_TEMPLATES = {
    "count": "{event}s",
    "days": "days with {event}s",
    "periods": "periods with {event}s",
    "first": "days since first {event}",
    "last": "days since last {event}",
    "span": "days from first to last {event}",
    "age": "mean age of {event}s in days",
    "distinct": "distinct {column}{scope}",
    "new": "new {column}{scope}",
    "days_over": "distinct {column}{scope} on over {threshold} days",
    "periods_over": "distinct {column}{scope} in over {threshold} periods",
    "spread": "standard deviation of {event}s per {column}",
    "share": "share of all {event}s with the same {column}",
    "filled": "{event}s with a {column}",
    "sum": "total {column}{scope}",
    "mean": "mean {column}{scope}",
    "max": "highest {column}{scope}",
}
_SPAN_SUFFIX = re.compile(r"(.+)_(?:([1-9]\d{0,5}[mhd])|(\d{6,8}(?:t\d\d)?|all))")  # a window or a period


def describe_statistic_columns(
    column_names: Iterable[str], statistics: Sequence[Statistic], actions: Sequence[str]
) -> dict[str, str]:
    """Return the description of each of `column_names`, which `statistics` give for a log with `actions`."""
    stems = {
        "_".join(filter(None, [action, statistic.name])): _describe_statistic(statistic, action)
        for statistic, action in product(statistics, ["", *actions])
    }
    descriptions = {}
    for name in column_names:
        if name in stems:
            descriptions[name] = stems[name]
        elif (match := _SPAN_SUFFIX.fullmatch(name)) and match[1] in stems:
            span = f"last {describe_duration(parse_window_seconds(match[2]))}" if match[2] else f"period {match[3]}"
            descriptions[name] = f"{stems[match[1]]} ({span})"
    return descriptions


def _describe_statistic(statistic: Statistic, action: str) -> str:
    numerator = statistic.numerator
    if numerator and statistic.name == (mean := Measure("mean", numerator.column, 0, numerator.qualifier)).name:
        return _describe_measure(mean, action)
    description = _describe_measure(numerator, action) if numerator else "1"
    return (
        f"{description} / {_describe_measure(statistic.denominator, action)}" if statistic.denominator else description
    )


def _describe_measure(measure: Measure, action: str) -> str:
    action = measure.qualifier if measure.has_fixed_action else action
    event = "event" if action in ("", ANY) else f"{action} event"
    scope = "" if event == "event" else f" of {event}s"
    template = _MEASURE_TEMPLATES[measure.kind]
    description = template.format(event=event, column=measure.column, threshold=measure.threshold, scope=scope)
    return f"all-time {description}" if measure.qualifier == ALL else description
