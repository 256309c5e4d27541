"""Parses a recipe's `[labels]` table, and fills in the keys of `[data]` that it determines."""

from collections.abc import Mapping
from typing import Any

from zoo.config.schema import RecipeTables
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.errors import UserError, format_suggestion
from zoo_featurestore.events.schema import EventsSpec
from zoo_featurestore.labels.schema import AS_OF, EventLabelSpec, JoinedLabelSpec, LabelSpec, is_joined_label_table

JOINED_LABEL = "converted"  # the default name of a label from a second table
_DERIVED_DATA_KEYS = ("train", "label", "positive", "trials", "weight", "context_label", "entity")


def parse_data_and_labels(tables: RecipeTables) -> tuple[DataSpec, LabelSpec | None]:
    """Return the `[data]` of `tables`, completed from their `[labels]`, and the latter if there is one."""
    if "labels" in tables.data:
        raise UserError("data.labels: write it as the top-level table [labels]. A label column is data.label.")
    if tables.labels is None:
        return DataSpec.parse(tables.data, "data"), None
    if not tables.data.get("horizon"):
        raise UserError('[labels] needs data.horizon, the time that a label covers, like horizon = "60d".')
    if is_joined_label_table(tables.labels):
        return _parse_joined_labels(tables.data, tables.labels)
    return _parse_event_labels(tables.data, tables.labels, tables.events)


def _parse_event_labels(
    data: Mapping[str, Any], table: Mapping[str, Any], logs: Mapping[str, Any]
) -> tuple[DataSpec, EventLabelSpec]:
    for key in ("horizon", "lag"):
        if key in table:
            raise UserError(f"labels.{key}: set it as data.{key}.")
    for key in _DERIVED_DATA_KEYS:
        if key in data:
            raise UserError(f"data.{key} cannot be combined with labels.predict, which derives the rows from events.")
    log_name = table.get("events", next(iter(logs), "log"))
    if not isinstance(log_name, str) or log_name not in logs:
        suggestion = format_suggestion(str(log_name), logs)
        raise UserError(f"labels.events: the recipe has no table [events.{log_name}]. {suggestion}")
    log = EventsSpec.parse({"row_time": AS_OF} | logs[log_name], f"events.{log_name}")
    lag = log.lag or data.get("lag") or "0d"
    labels = EventLabelSpec.parse({**table, "events": log_name, "horizon": data["horizon"], "lag": lag}, "labels")
    declared_time = data.get("time", {})
    if not isinstance(declared_time, Mapping) or declared_time.get("column", AS_OF) != AS_OF:
        raise UserError(f"data.time: the time of the rows that [labels] derives is {AS_OF!r}. Remove the key.")
    derived = {
        "train": None,
        "label": labels.predict,
        "time": {"column": AS_OF, "zone": log.time.zone, **declared_time},
        "entity": labels.entity,
        "labels": labels,
    }
    return DataSpec.parse({"id": labels.entity, "categorical": (), **data, **derived}, "data"), labels


def _parse_joined_labels(data_table: Mapping[str, Any], table: Mapping[str, Any]) -> tuple[DataSpec, JoinedLabelSpec]:
    data = DataSpec.parse({"label": JOINED_LABEL, **data_table}, "data")
    labels = JoinedLabelSpec.parse(table, "labels")
    if not (data.id and data.time and data.horizon_seconds):
        raise UserError("labels.file needs data.id, data.time and a data.horizon longer than 0.")
    if not isinstance(data.label, str) or data.positive or data.trials or data.context_label:
        raise UserError("labels.file gives a 0/1 label: remove data.positive, trials, context_label and label.expr.")
    if labels.time.zone != data.time.zone:
        if "zone" in labels.time.model_fields_set:
            raise UserError(
                f"labels.time: its zone is {labels.time.zone!r}, and that of data.time is {data.time.zone!r}. "
                "Set time.zone to the same value in both."
            )
        labels = labels.model_copy(update={"time": labels.time.model_copy(update={"zone": data.time.zone})})
    return data, labels
