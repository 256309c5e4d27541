"""The event logs whose end is the default origin of a recipe."""

from collections.abc import Iterable

from zoo.config.recipe import Recipe
from zoo.workspace.session import Workspace
from zoo_featurestore.events.log import EventLog
from zoo_featurestore.features.base import Feature
from zoo_featurestore.features.events.timeline import EventFeature


def open_origin_logs(recipe: Recipe, features: Iterable[Feature], workspace: Workspace) -> list[EventLog]:
    """Return the point-in-time logs that `features` read; none unless `recipe` has a horizon and no origin."""
    data = recipe.data
    if not data.horizon_seconds or data.origin:
        return []
    specs = {feature.events.digest: feature.events for feature in features if isinstance(feature, EventFeature)}
    return [
        EventLog(spec, recipe.data_directory, workspace.cache, workspace.runtime, data.time)
        for spec in specs.values()
        if spec.row_time
    ]
