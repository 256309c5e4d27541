"""FTRL-Proximal: online logistic regression with L1, L2 and a learning rate per level."""

from zoo.plugin import Model, hook
from zoo_plugins.ftrl.model import Ftrl


@hook
def zoo_models() -> dict[str, type[Model]]:
    """Register the `ftrl` model."""
    return {"ftrl": Ftrl}
