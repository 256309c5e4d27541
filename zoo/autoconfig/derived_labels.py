"""Writes the recipe of `init --predict`, whose rows and labels derive from an event log."""

from collections.abc import Sequence
from functools import partial

from zoo.autoconfig.event_log_profile import LOG_PATH, profile_event_log
from zoo.autoconfig.export_time_columns import find_export_time_columns
from zoo.autoconfig.order_section import OrderSectionWriter, list_referenced_names
from zoo.autoconfig.recipe_writer import RecipeBuilder
from zoo.autoconfig.side_tables import SideTableProfile, write_row_tables
from zoo.autoconfig.snapshot_models import SnapshotProfile, write_snapshot_models
from zoo_featurestore.labels.schema import AS_OF
from zoo_featurestore.settings import normalize_name


def write_derived_label_recipe(builder: RecipeBuilder, tables: Sequence[SideTableProfile], amount: str | None) -> str:
    """Complete `builder`, which has `[labels]` and the log's file, and return a description of the sampled events.

    Each of `tables` joins the rows if the entity is its key, and else the events. `amount` is a column or SQL.
    """
    entity = [normalize_name(name) for name in builder.get_value("labels", "entity")]
    log = profile_event_log(builder, entity)
    filter_names = list_referenced_names(builder.get_value(*LOG_PATH, "where"), "--where")
    required_names = {*entity, *filter_names, *list_referenced_names(amount, "--amount")} - log.columns.keys()
    row_tables = [
        table for table in tables if set(table.option.key) <= set(entity) and required_names.isdisjoint(table.columns)
    ]
    event_tables = [table for table in tables if table.name not in {row_table.name for row_table in row_tables}]
    features = OrderSectionWriter(builder, log, {name: name for name in entity}, event_tables, amount).write_section()

    columns = {name: column for table in event_tables for name, column in table.columns.items()} | dict(log.columns)
    headers = [columns[name].header if name in columns else name for name in entity]
    builder.set_value("labels", "entity", value=headers)
    row_columns = [*entity, AS_OF, builder.get_value("labels", "predict")]
    table_columns = write_row_tables(builder, row_tables, row_columns, partial(find_export_time_columns, log=log))
    entity_count = columns[entity[0]].cardinality if entity[0] in columns else len(log.sample)
    write_snapshot_models(
        builder, SnapshotProfile(headers, entity_count, log.sample.is_complete, features, table_columns)
    )
    return f"{len(log.sample):,} events" if log.sample.is_complete else f"a sample of {len(log.sample):,} events"
