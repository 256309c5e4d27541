"""The Tmall paper's ensemble, a linear regression on the members' probabilities."""

from zoo.plugin import Ensemble, hook
from zoo_plugins.stacking.model import Stacking


@hook
def zoo_ensembles() -> dict[str, type[Ensemble]]:
    """Register the `stacking` ensemble."""
    return {"stacking": Stacking}
