"""The Avazu paper's ensemble, a weighted geometric mean."""

from zoo.plugin import Ensemble, hook
from zoo_plugins.geometric.model import Geometric


@hook
def zoo_ensembles() -> dict[str, type[Ensemble]]:
    """Register the `geometric` ensemble."""
    return {"geometric": Geometric}
