"""The stored description of a windowed feature's periods and fixed-point units."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from zoo_featurestore.dataset.metadata import PurgeBounds
from zoo_featurestore.storage.array_checks import require_stored

Window = Literal["other_periods", "previous_period", "past", "all"]
MAX_PERIOD_COUNT = 2**15 - 1  # periods are int16


@dataclass(frozen=True)
class WindowMetadata:
    """What a windowed feature's lookup needs in addition to its tables of sums."""

    window: Window  # the window in effect: `other_periods` if the periods are folds
    period_count: int  # after merging to at most `spans`
    unmerged_period_count: int
    units: Mapping[str, float]  # the fixed-point unit of `weight` and of each numeric column
    band_units: tuple[float, ...]  # the unit of each magnitude band; empty for a kind without `linear_sums`
    purge: PurgeBounds | None = None  # by unmerged period, in unmerged periods; None without a horizon

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> Self:
        """Return the record that `serialize` wrote as `stored`, or raise `CorruptFileError`."""
        for key in ("periods", "unmerged"):
            is_valid = isinstance(stored[key], int) and 0 < stored[key] <= MAX_PERIOD_COUNT
            require_stored(is_valid, key, f"must be an integer from 1 to {MAX_PERIOD_COUNT}")
        return cls(
            window=stored["window"],
            period_count=stored["periods"],
            unmerged_period_count=stored["unmerged"],
            units=stored["units"],
            band_units=tuple(stored.get("band_units", ())),
            purge=PurgeBounds.deserialize(stored.get("purge"), stored["unmerged"]),
        )

    def serialize(self) -> dict[str, Any]:
        """Return the record as JSON, under the keys of the stored format."""
        return {
            "window": self.window,
            "periods": self.period_count,
            "unmerged": self.unmerged_period_count,
            "units": dict(self.units),
            "band_units": list(self.band_units),
        } | ({"purge": self.purge} if self.purge else {})

    def merge_purge_bounds(self) -> PurgeBounds:
        """Return `purge` in merged periods. A merged period is omitted if any of its periods is."""
        assert self.purge
        earlier_stops = self.merge_periods(np.array(self.purge.earlier_stops))
        later_starts = self.merge_periods(np.array(self.purge.later_starts) - 1) + 1
        return PurgeBounds(tuple(earlier_stops.tolist()), tuple(later_starts.tolist()))

    def merge_periods(self, periods: np.ndarray) -> np.ndarray:
        """Map a split's `periods` to merged periods. The period after the last one maps to `period_count`."""
        if self.period_count == self.unmerged_period_count:
            return periods
        return (periods.astype(np.int32) * self.period_count // self.unmerged_period_count).astype(np.int16)
