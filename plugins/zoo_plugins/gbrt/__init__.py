"""Gradient-boosted trees."""

from zoo.plugin import Model, hook
from zoo_plugins.gbrt.model import BoostedTrees


@hook
def zoo_models() -> dict[str, type[Model]]:
    """Register the `gbrt` model."""
    return {"gbrt": BoostedTrees}
