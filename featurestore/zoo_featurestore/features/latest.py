"""The base of the windowed kinds that read only a key's latest earlier period."""

from collections.abc import Mapping
from typing import ClassVar, Literal

import numpy as np

from zoo_featurestore.errors import UserError
from zoo_featurestore.features import period_sums
from zoo_featurestore.features.base import Rows
from zoo_featurestore.features.window_metadata import WindowMetadata
from zoo_featurestore.features.windowed import Windowed
from zoo_featurestore.settings import Name


class Latest(Windowed):
    """Reads only the key's latest earlier period, by the column `time`. Reads nothing if the periods are folds."""

    _reads_latest_period: ClassVar[bool] = True

    time: Name
    window: Literal["past"] = "past"

    def columns(self) -> Mapping[str, str]:
        """Return the time column, as `time`."""
        return {"time": self.time}

    def fit(self, rows: Rows) -> Mapping[str, np.ndarray]:
        """Check the type of `time` in `rows`, and write the tables."""
        if rows.columns[self.time].type != "time":
            raise UserError(f"time must be the recipe's time column, and {self.time!r} is not.")
        return super().fit(rows)

    def _get_lookup_mode(self, metadata: WindowMetadata) -> tuple[int, int]:
        mode, window_length = super()._get_lookup_mode(metadata)
        if mode == period_sums.EARLIER_PERIODS:
            return period_sums.LATEST_EARLIER_PERIOD, window_length
        return period_sums.EARLIER_PERIODS, 0
