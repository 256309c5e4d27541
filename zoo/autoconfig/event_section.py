"""Writes `[events.log]`, and derives the features that aggregate the log."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from zoo.autoconfig import screening
from zoo.autoconfig.column_types import ColumnProfile
from zoo.autoconfig.data_section import DataProfile
from zoo.autoconfig.declarations import declare_types, extend_column_list, make_feature_name
from zoo.autoconfig.event_log_profile import LOG_PATH, is_action_column, profile_event_log
from zoo.autoconfig.invalid_cells import TypedColumn, report_invalid_cells
from zoo.autoconfig.order_section import OrderSectionWriter
from zoo.autoconfig.recipe_writer import FeatureTable, RecipeBuilder
from zoo.autoconfig.side_tables import SideTableProfile
from zoo.autoconfig.time_column import TimeColumn
from zoo_featurestore.durations import parse_duration
from zoo_featurestore.errors import UserError
from zoo_featurestore.events.schema import END_OF_LOG
from zoo_featurestore.readers import raw_batch, times
from zoo_featurestore.settings import normalize_name

MAX_ATTRIBUTES = 3  # columns of the log, such as a category, whose most frequent value for a row becomes a key
MAX_SIMILARITY_CARDINALITY = 10_000  # of the second key, among whose values similar ones are sought


def share_time_zone(builder: RecipeBuilder) -> None:
    """Copy a zone that the user has set for the rows or for the log to the other, as both must have the same."""
    zone = builder.get_value("data", "time", "zone") or builder.get_value(*LOG_PATH, "time", "zone")
    for path in (("data",), LOG_PATH):
        if not builder.get_value(*path, "time", "zone"):
            builder.set_value(*path, "time", "zone", value=zone)


def write_event_section(
    builder: RecipeBuilder,
    keys: Mapping[str, str],
    data: DataProfile,
    tables: Sequence[SideTableProfile],
    amount: str | None,
) -> dict[str, FeatureTable]:
    """Complete `[events.log]`, and return its features. `keys` maps each key's name in the rows to that in the log.

    Labels with a horizon get the features of `OrderSectionWriter`, which alone read side `tables` and an `amount`.
    """
    table = builder.get_value(*LOG_PATH)
    log = profile_event_log(builder, keys.values())
    _write_time_limit(builder, log.time, data.dates.row_time)
    if "row_time" in table and parse_duration(builder.get_value("data", "horizon", default="0d")):
        return OrderSectionWriter(builder, log, keys, tables, amount).write_section()
    if tables:
        raise UserError(
            f"--table-key: the rows have no column {tables[0].option.key[0]!r}. A table is joined to the events only "
            "with a --horizon longer than 0, and no --cutoff."
        )
    sample = log.sample
    columns = log.columns
    named = {log.time.column.name, *keys.values()}
    sample.sources[0].get_column_indices(sorted(named))

    other_columns = [column for name, column in columns.items() if name not in named]
    usable = [column for column in other_columns if column.name not in log.ignored_names and _is_usable(column)]
    action = normalize_name(table.get("action") or next((c.name for c in usable if is_action_column(c)), ""))
    builder.set_value(*LOG_PATH, "action", value=action)
    attributes = [column for column in usable if column.name != action]
    declare_types(builder, LOG_PATH, attributes, sample)
    unused = (column for column in other_columns if column not in usable and column.name != action)
    extend_column_list(builder, (*LOG_PATH, "ignore"), unused)
    numeric = [TypedColumn(column) for column in attributes if column.column_type == "number"]
    report_invalid_cells(builder, LOG_PATH, sample, numeric, raw_batch.iter_raw_batches)

    # Events are sorted by the first key, so the one with the fewest events per value leads.
    ordered_keys = dict(sorted(keys.items(), key=lambda pair: (np.bincount(columns[pair[1]].codes) ** 2).sum()))
    categories = [column for column in attributes if column.column_type == "level" and column.cardinality > 2]
    categories.sort(key=lambda column: column.cardinality)
    category_names = [column.name for column in categories[:MAX_ATTRIBUTES]]
    has_cutoff = "row_time" not in table
    features = _build_aggregates(ordered_keys, category_names, has_cutoff, data.columns)
    last_key = columns[[*ordered_keys.values()][-1]]
    if has_cutoff and len(keys) == 2 and last_key.cardinality <= MAX_SIMILARITY_CARDINALITY:
        features["similar"] = _build_feature("similar", ordered_keys)
    return features


def _write_time_limit(builder: RecipeBuilder, event_time: TimeColumn, row_time: TimeColumn | None) -> None:
    """Write `row_time` unless there is a cutoff. Refuse a comparison of absolute times with local ones in no zone."""
    cutoff = builder.get_value(*LOG_PATH, "cutoff")
    if cutoff == END_OF_LOG:
        return
    if cutoff is None:
        assert row_time
        comment = "Point-in-time features: a row sees only the events before its own time."
        builder.set_value(*LOG_PATH, "row_time", value=row_time.column.header, comment=comment)
        limit_name = f"the row time {row_time.column.header!r}"
        limit_has_offset = row_time.has_utc_offset
    else:
        limit_name = f"the cutoff {str(cutoff)!r}"
        limit_has_offset = times.has_utc_offset(pa.array([str(cutoff)]), event_time.spec)
    if limit_has_offset == event_time.has_utc_offset or builder.get_value(*LOG_PATH, "time", "zone"):
        return
    event_name = f"the event time {event_time.column.header!r}"
    absolute, local = (limit_name, event_name) if limit_has_offset else (event_name, limit_name)
    zone_key = "data.time.zone" if cutoff is None else "events.log.time.zone"
    raise UserError(
        f"The UTC offset of {absolute} is known, and that of {local} is not, so later events could leak into a row. "
        f"Name the time zone of {local}, like --set {zone_key}=Europe/Paris or --set {zone_key}=UTC."
    )


def _is_usable(column: ColumnProfile) -> bool:
    if screening.find_unusable_reason(column) or column.column_type not in ("level", "number"):
        return False
    return not screening.is_row_id(column, len(column.cells), is_complete=False)


def _build_aggregates(
    keys: Mapping[str, str], attributes: Sequence[str], has_cutoff: bool, reserved_names: Collection[str]
) -> dict[str, FeatureTable]:
    """For example, `keys` are a user and a shop, and `attributes` the category, brand and item of a purchase."""
    key_sets = [{row_key: log_key} for row_key, log_key in keys.items()]
    if len(keys) > 1:
        key_sets.append(dict(keys))
    features = {f"of_{'_'.join(key_set)}": _build_feature("activity", key_set) for key_set in key_sets}
    first_row_key, first_key = next(iter(keys.items()))
    last_key = [*keys.values()][-1]
    distinct_statistics = []
    repeat_statistics = []
    if set("(),/@").isdisjoint(first_key + last_key):  # otherwise a statistic could not name them
        distinct_statistics = [f"distinct({last_key})"]
        repeat_statistics = [f"count/distinct({first_key})", f"days_over({first_key}, 1)/distinct({first_key})"]
    for attribute in attributes:
        top = make_feature_name("top_{}", attribute)
        while top in reserved_names or top in features:
            top += "_"
        features[top] = _build_feature("favourite", keys, of=attribute)
        if attribute == attributes[0] and len(keys) > 1:
            overall = ["count", "days", "first", "last", *distinct_statistics]
            pair = {first_row_key: first_key, top: attribute}
            features[f"in_{top}"] = _build_feature("activity", pair, overall=overall)
        if has_cutoff:  # with a time for each row, each would scan much of the log
            overall = ["count", "age", *repeat_statistics]
            features[f"of_{top}"] = _build_feature("activity", {top: attribute}, overall=overall)
    return features


def _build_feature(kind: str, keys: Mapping[str, str], **parameters: Any) -> FeatureTable:
    by = [row_key if row_key == log_key else f"{row_key}={log_key}" for row_key, log_key in keys.items()]
    return {"kind": kind, "events": "log", "by": by, **parameters}
