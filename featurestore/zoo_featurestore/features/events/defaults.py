"""The feature tables that `zoo init` writes for an order log."""

from collections.abc import Sequence
from typing import Any

from zoo_featurestore.features.events.timeline import parse_join_key

MAX_CATEGORIES = 3
MAX_NUMERIC_COLUMNS = 3
# A second key, such as a category, is shared by many entities. Its lifetime totals only count calendar time.
_SHARED_KEY_STATISTICS = ["recent_distinct", "recent_lines_per"]

type FeatureTable = dict[str, Any]


def build_default_event_features(
    events: str,
    entity: Sequence[str],
    horizon: str,
    *,
    amount: str | None = None,
    order: str | None = None,
    categories: Sequence[str] = (),
    numeric: Sequence[str] = (),
    later_times: Sequence[str] = (),
) -> dict[str, FeatureTable]:
    """Return, by name, the features of the log `events` for predicting `horizon` ahead.

    `entity` lists the keys that identify what is predicted, as in `by`, the customer first. `amount` is the monetary
    value of an event and `order` the id of its order.
    `categories` are categorical columns, coarsest first; `numeric` are the other numeric columns, and `later_times`
    the keys of the log's `later_times`.
    """
    customer, *shared_keys = entity
    row_columns, event_columns = zip(*map(parse_join_key, entity), strict=True)
    categories = [column for column in categories if column not in (*event_columns, order)][:MAX_CATEGORIES]

    def build_feature(kind: str, by: Sequence[str], **parameters: Any) -> FeatureTable:
        return {"kind": kind, "events": events, "by": list(by), **{k: v for k, v in parameters.items() if v}}

    name = "_".join(row_columns)
    history = {"horizon": horizon, "amount": amount, "order": order}
    features = {f"of_{name}": build_feature("rfm", entity, **history, breadth=categories)}
    if shared_keys:
        breadth = list(event_columns[1:][:MAX_CATEGORIES])
        features[f"of_{row_columns[0]}"] = build_feature("rfm", [customer], **history, breadth=breadth)
    for key, row_column in zip(shared_keys, row_columns[1:], strict=True):
        features[f"of_{row_column}"] = build_feature(
            "rfm", [key], horizon=horizon, breadth=[event_columns[0]], statistics=_SHARED_KEY_STATISTICS
        )
    if categories:
        features[f"top_{categories[0]}"] = build_feature("favourite", entity, of=categories[0])
    means = [f"mean({column})" for column in numeric if column != amount and _is_statistic_operand(column)]
    if means:
        features[f"line_of_{name}"] = build_feature(
            "activity", entity, overall=means[:MAX_NUMERIC_COLUMNS], actions=["any"]
        )
    for time in filter(_is_statistic_operand, later_times):
        overall = [f"mean({time})", f"max({time})"]
        features[f"until_{time}"] = build_feature("activity", [customer], time=time, overall=overall, actions=["any"])
    return features


def _is_statistic_operand(column: str) -> bool:
    """Return whether the syntax of an `activity` statistic can name `column`."""
    return set("(),/@").isdisjoint(column)
