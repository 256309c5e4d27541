"""An ensemble that is a recalibrated weighted mean of logits."""

from zoo.plugin import Ensemble, hook
from zoo_plugins.logit.model import Logit


@hook
def zoo_ensembles() -> dict[str, type[Ensemble]]:
    """Register the `logit` ensemble."""
    return {"logit": Logit}
