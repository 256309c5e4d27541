"""Batch FTRL (Efimov 2015, Algorithm 4): one pass over sorted rows, predicting each group after training on it."""

from zoo.plugin import Model, hook
from zoo_plugins.ftrl_batch.model import FtrlBatch


@hook
def zoo_models() -> dict[str, type[Model]]:
    """Register the `ftrl_batch` model."""
    return {"ftrl_batch": FtrlBatch}
