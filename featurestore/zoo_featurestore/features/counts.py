"""Windowed features that read no label."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from zoo_featurestore.features.base import Feature, Lookup, Part, Rows
from zoo_featurestore.features.latest import Latest
from zoo_featurestore.features.rowwise import build_key_feature, get_key_name
from zoo_featurestore.features.windowed import Sums, Window, Windowed
from zoo_featurestore.settings import Name, Names
from zoo_featurestore.storage.array_file import Pack


class Count(Windowed):
    """The number of rows with the same key, scaled to the number of periods in a prediction row's window."""

    sum_count: ClassVar[int | None] = 1

    def sql(self, window: Window) -> str:
        """Select the row count."""
        return "SELECT key, period, count(*) FROM rows GROUP BY ALL"

    def value(self, *sums: Sums) -> np.ndarray:
        """Return the row count divided by the window's coverage. An update sets the unit `rows`, to keep the scale."""
        return sums[0].own[0] * sums[0].units.get("rows", 1.0) / sums[0].coverage


class Unique(Windowed):
    """The number of distinct values of `of` among the rows with the same key."""

    sum_count: ClassVar[int | None] = 1
    of: Names = Field(min_length=1)

    @model_validator(mode="after")
    def _refuse_last(self) -> Self:
        if self.last:
            raise ValueError(f"last = {self.last} is not supported: distinct counts are not additive. Remove last")
        return self

    def get_dependencies(self) -> Mapping[str, Feature]:
        """Return the features that encode `by` and `of`."""
        return dict([build_key_feature(self.by), build_key_feature(self.of)])

    def columns(self) -> Mapping[str, str]:
        """Return the encoded `of`, as `value`."""
        return {"value": get_key_name(self.of)}

    def sql(self, window: Window) -> str:
        """Count each value in one period, chosen so that the sum over `window` is the distinct count."""
        if window in ("all", "previous_period"):
            return "SELECT key, period, count(DISTINCT value) FROM rows GROUP BY ALL"
        period = "first" if window == "past" else "if(first = latest, first, -1)"
        return f"""
            SELECT key, {period}, count(*)
            FROM (SELECT key, value, min(period) AS first, max(period) AS latest FROM rows GROUP BY ALL)
            GROUP BY ALL
        """

    def value(self, *sums: Sums) -> np.ndarray:
        """Return the distinct count."""
        return sums[0].own[0]


class Mean(Windowed):
    """The mean of the number `of` over the rows with the same key; missing if there are none."""

    linear_sums: ClassVar[tuple[int, ...]] = (0,)
    sum_count: ClassVar[int | None] = 2
    of: Name

    def columns(self) -> Mapping[str, str]:
        """Return `of`, as `value`."""
        return {"value": self.of}

    def fit(self, rows: Rows) -> Mapping[str, np.ndarray]:
        """Check that `of` is numeric in `rows`, and write the tables."""
        rows.part(0).of_type(self.of, "number")
        return super().fit(rows)

    def sql(self, window: Window) -> str:
        """Select the sum and the count of the non-missing values."""
        return "SELECT key, period, sum(value)::BIGINT, count(value) FROM rows GROUP BY ALL"

    def value(self, *sums: Sums) -> np.ndarray:
        """Return the sum divided by the count."""
        total, count = sums[0].own
        return total * sums[0].units["value"] / np.where(count > 0, count, np.nan)


class Since(Latest):
    """Seconds since the key's last row in an earlier period; missing if there is none."""

    sum_count: ClassVar[int | None] = 2

    def sql(self, window: Window) -> str:
        """Select the latest time and the row count."""
        return "SELECT key, period, max(time), count(*) FROM rows GROUP BY ALL"

    def value(self, *sums: Sums) -> np.ndarray:
        """Return each row's time minus the latest time."""
        latest_time, count = sums[0].own
        return np.where(count > 0, sums[0].part[self.time] - latest_time, np.nan)


class Rare(Feature):
    """The level of `of` if it has at least `below` rows in `window`, and otherwise one level for each count."""

    reads_text: ClassVar[bool] = False
    of: Names = Field(min_length=1)
    below: int = Field(10, ge=1)
    window: Window = "other_periods"

    def get_dependencies(self) -> Mapping[str, Feature]:
        """Return the features that encode and count `of`."""
        count_name = f"count by {', '.join(self.of)} in {self.window}"
        return dict([build_key_feature(self.of), (count_name, Count(by=self.of, window=self.window))])

    def inputs(self) -> Sequence[str]:
        """Return the encoded `of` and its count."""
        return list(self.get_dependencies())

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> Lookup:
        """Return the function that gives counts the codes under `below`, and frequent levels the codes from it."""
        key_name, count_name = self.inputs()

        def replace_rare_levels(part: Part) -> np.ndarray:
            counts = np.rint(np.nan_to_num(part[count_name]))
            return np.where(counts < self.below, counts, part[key_name] + self.below).astype(np.int32)

        return replace_rare_levels
