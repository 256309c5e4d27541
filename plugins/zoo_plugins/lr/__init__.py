"""Logistic regression, the Tmall paper's second-stage model."""

from zoo.plugin import Model, hook
from zoo_plugins.lr.model import Lr


@hook
def zoo_models() -> dict[str, type[Model]]:
    """Register the `lr` model."""
    return {"lr": Lr}
