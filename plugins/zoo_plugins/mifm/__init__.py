"""The Tmall paper's multi-instance factorisation machine (section 3.4)."""

from zoo.plugin import Model, hook
from zoo_plugins.mifm.model import Mifm


@hook
def zoo_models() -> dict[str, type[Model]]:
    """Register the `mifm` model."""
    return {"mifm": Mifm}
