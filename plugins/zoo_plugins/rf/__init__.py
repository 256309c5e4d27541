"""Random forests."""

from zoo.plugin import Model, hook
from zoo_plugins.rf.model import RandomForest


@hook
def zoo_models() -> dict[str, type[Model]]:
    """Register the `rf` model."""
    return {"rf": RandomForest}
