"""Writes the features, the models and the ensemble of a recipe whose rows derive from an event log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from zoo.autoconfig.column_types import ColumnProfile
from zoo.autoconfig.recipe_writer import FeatureTable, RecipeBuilder
from zoo_featurestore.settings import normalize_name

# The snapshots of an entity overlap, so rows overstate the independent outcomes, and penalties must be stronger.
TREE_L2 = 200
LINEAR_L2 = 100
MAX_SMALL_ENTITY_COUNT = 30_000
# A purged validation fit of a small log has a fraction of the refit's history, and cannot choose the refit's settings.
SMALL_LOG_TREES = {"trees": 200, "learning_rate": 0.04, "leaves": 6, "cuts": 2, "patience": 0}
SMALL_LOG_WEIGHTS = {"gbrt": 0.6, "lr": 0.4}


@dataclass(frozen=True)
class SnapshotProfile:
    """What the models of a recipe with derived labels are chosen from."""

    entity: Sequence[str]  # the columns, as the recipe spells them
    entity_count: int  # the distinct values of the first column, in the sampled events
    is_complete: bool  # the sample holds every event
    event_features: Mapping[str, FeatureTable]
    table_columns: Sequence[ColumnProfile]  # of the side tables that are joined to the rows


def write_snapshot_models(builder: RecipeBuilder, profile: SnapshotProfile) -> None:
    """Write `[features]`, `[models]` and `[ensemble]` for `profile` to `builder`."""
    # The first column is whom a row describes. Any other, such as a product category, is shared by many rows.
    builder.set_value("data", "categorical", value=list(profile.entity[1:]))
    reserved_names = {*map(normalize_name, profile.entity), *(column.name for column in profile.table_columns)}
    features = {f"{name}_" if name in reserved_names else name: table for name, table in profile.event_features.items()}
    for name, table in features.items():
        builder.set_value("features", name, value=table)

    gbrt: dict[str, Any] = {"plugin": "gbrt", "l2": TREE_L2}
    ensemble: dict[str, Any] = {"plugin": "logit", "calibrate": False}
    if len(profile.entity) == 1 and profile.entity_count <= MAX_SMALL_ENTITY_COUNT:
        gbrt |= SMALL_LOG_TREES
        ensemble["weights"] = dict(SMALL_LOG_WEIGHTS)
        # Among few entities, trees use a favourite category to memorize which entity a row belongs to.
        if favourites := [name for name, table in features.items() if table["kind"] == "favourite"]:
            gbrt["exclude"] = favourites
    comment = "An entity's snapshots overlap, so both models have strong penalties."
    builder.set_value("models", "gbrt", value=gbrt, comment=comment)
    builder.set_value("models", "lr", value={"plugin": "lr", "l2": LINEAR_L2, "iterations": 60, "patience": 0})
    comment = "A weighted mean of log odds. It is not recalibrated, since validation fits lack the latest labels."
    builder.set_value("ensemble", value=ensemble, comment=comment)
