"""Target encoding and label history. A row's window excludes its period, which prevents leakage of its label."""

from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from zoo_featurestore.features.latest import Latest
from zoo_featurestore.features.windowed import Sums, Window, Windowed
from zoo_featurestore.runtime.jit import kernel


class Likelihood(Windowed):
    """Target encoding: the rate of positives among the rows with the same key. The prior is the window's rate.

    Without `jumps` (Efimov's types 1 and 2, by the window), for c rows of which s are positive:

        f = (s + smoothing * prior) / (c + smoothing), or the prior if that is 0 / 0

    With `jumps` (his type 3), f starts at the prior and moves toward the rate in successively longer prefixes of `by`:

        f <- (1 - w) f + w s / c, where w = sigmoid(c - alpha), or 0 if c = 0
    """

    reads_labels: ClassVar[bool] = True
    smoothing: float = Field(10.0, ge=0)
    jumps: tuple[int, ...] = ()
    alpha: float = Field(20.0, gt=0)

    @model_validator(mode="after")
    def _validate_jumps(self) -> Self:
        if list(self.jumps) != sorted(set(self.jumps) & set(range(1, len(self.by) + 1))):
            raise ValueError(
                f"jumps must increase from 1 to at most {len(self.by)}, the length of by, not {list(self.jumps)}"
            )
        return self

    def get_key_columns(self) -> Sequence[Sequence[str]]:
        """Return the prefix of `by` for each of `jumps`, or else `by`."""
        return [self.by[:jump] for jump in self.jumps] or [self.by]

    def sql(self, window: Window) -> str:
        """Select the weight of the positives and the total weight."""
        return "SELECT key, period, sum(weight * label)::BIGINT, sum(weight)::BIGINT FROM rows GROUP BY ALL"

    def value(self, *sums: Sums) -> np.ndarray:
        """Return the prior, moved toward the rate in each of `sums` in order."""
        positive_weight, total_weight = sums[0].overall
        rates = np.empty(sums[0].own.shape[1])
        rates[:] = positive_weight / np.where(total_weight > 0, total_weight, np.nan)
        alpha = self.alpha if self.jumps else 0.0
        for key_sums in sums:
            _update_rates(rates, key_sums.own, key_sums.units["weight"], self.smoothing, alpha)
        return rates.astype(np.float32)


@kernel(allocates=False)
def _update_rates(rates: np.ndarray, sums: np.ndarray, unit: float, smoothing: float, alpha: float) -> None:
    """Apply a formula of `Likelihood` to `rates` in place: the first if `alpha` is 0, and otherwise the second."""
    for row in range(len(rates)):
        s = sums[0, row] * unit
        c = sums[1, row] * unit
        w = c / (c + smoothing)
        if alpha:
            w = 1.0 if c > alpha + 40 else 1 / (1 + np.exp(alpha - c))  # sigmoid(40) rounds to 1
        updated_rate = (1 - w) * rates[row] + w * s / c
        rates[row] = updated_rate if c > 0 else rates[row]


class History(Latest):
    """The key's last `length` labels in earlier periods, as one level: base 3, latest digit lowest, 0 for no row."""

    reads_labels: ClassVar[bool] = True
    length: int = Field(4, ge=1, le=12)

    def sql(self, window: Window) -> str:
        """Select the base-3 pattern at the last row of each key and period."""
        digits = " + ".join(f"{3**lag} * lag(label + 1, {lag}, 0) OVER earlier::INTEGER" for lag in range(self.length))
        return f"""
            SELECT key, period, arg_max(pattern, row_index)
            FROM (
                SELECT key, period, {digits} AS pattern, row_number() OVER earlier AS row_index
                FROM rows WINDOW earlier AS (PARTITION BY key ORDER BY time, position)
            )
            GROUP BY ALL
        """

    def value(self, *sums: Sums) -> np.ndarray:
        """Return the pattern as a level code."""
        return sums[0].own[0].astype(np.int32)
