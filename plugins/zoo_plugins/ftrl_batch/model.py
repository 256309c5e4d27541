"""The `ftrl_batch` model: `ftrl` with the parameter `sort_by`, which makes the trainer sort its input."""

from zoo.plugin import SortedParams
from zoo_plugins.ftrl.model import Ftrl, FtrlParams


class FtrlBatchParams(FtrlParams, SortedParams):
    """The recipe keys of `ftrl`, and `sort_by`."""


class FtrlBatch(Ftrl):
    """FTRL-Proximal over sorted rows; each group is predicted directly after its training rows."""

    Params = FtrlBatchParams
