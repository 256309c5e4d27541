"""The field-aware factorisation machine."""

from zoo.plugin import Model, hook
from zoo_plugins.ffm.model import Ffm


@hook
def zoo_models() -> dict[str, type[Model]]:
    """Register the `ffm` model."""
    return {"ffm": Ffm}
