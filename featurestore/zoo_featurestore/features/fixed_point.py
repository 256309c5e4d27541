"""Numbers as integer multiples of a power of two, so that their sums do not depend on the order of addition.

One unit cannot serve values of very different magnitudes: a unit that fits 1e19 rounds 10 to 0. Such a column is
divided into bands of magnitude, each with its own unit and its own sums.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from zoo_featurestore.errors import UserError

MIN_EXPONENT = -1073  # of a float64, as `frexp` gives it
EXPONENT_COUNT = 1024 - MIN_EXPONENT + 1
FLOAT_SUM_BITS = 52  # a sum of this size is exact as a float
INTEGER_SUM_BITS = 62
BAND_PRECISION_BITS = 22  # the minimum significant bits of any value in its band
SINGLE_UNIT_PRECISION_BITS = 10  # the minimum significant bits of nine values in ten, if there is only one unit


@dataclass(frozen=True)
class Band:
    """The values whose magnitude is from `low` up to `high`. The largest band also holds zeros and missing values."""

    unit: float
    low: float = 0.0
    high: float = math.inf

    def select(self, values: np.ndarray) -> np.ndarray:
        """Return the mask of the `values` that belong to this band."""
        magnitudes = np.abs(values, dtype=np.float64)
        magnitudes[~(magnitudes > 0)] = np.finfo(np.float64).max
        return (self.low <= magnitudes) & (magnitudes < self.high)


@dataclass(frozen=True)
class Magnitudes:
    """A histogram of a column's nonzero values by binary exponent."""

    counts: dict[int, int]  # how many values have 2 ** (exponent - 1) <= |value| < 2 ** exponent; largest first
    largest: float


def measure_magnitudes(chunks: Iterable[np.ndarray]) -> Magnitudes:
    """Return the histogram of the finite, nonzero values in `chunks`."""
    counts = np.zeros(EXPONENT_COUNT, np.int64)
    largest = 0.0
    for chunk in chunks:
        magnitudes = np.abs(chunk[np.isfinite(chunk) & (chunk != 0)])
        counts += np.bincount(np.frexp(magnitudes)[1] - MIN_EXPONENT, minlength=EXPONENT_COUNT)
        largest = max(largest, float(magnitudes.max(initial=0)))
    occupied = np.flatnonzero(counts)[::-1].tolist()
    return Magnitudes({index + MIN_EXPONENT: int(counts[index]) for index in occupied}, largest)


def _find_unit_exponent(counts: dict[int, int], sum_bits: int) -> int:
    """Return the exponent of a unit in which the sum of the values in the histogram `counts` fits `sum_bits` bits."""
    if not counts:
        return 0
    bound = sum(count << (exponent - MIN_EXPONENT) for exponent, count in counts.items())
    return max(bound.bit_length() + MIN_EXPONENT - sum_bits, MIN_EXPONENT - 1)


def find_bands(magnitudes: Magnitudes) -> list[Band]:
    """Return the bands that cover all of `magnitudes`, largest first. An ordinary column has one."""
    bands = []
    remaining = magnitudes.counts
    high = math.inf
    while True:
        unit_exponent = _find_unit_exponent(remaining, INTEGER_SUM_BITS)
        largest_exponent = next(iter(remaining), 0)
        low_exponent = min(unit_exponent + BAND_PRECISION_BITS, largest_exponent - 1)
        remaining = {exponent: count for exponent, count in remaining.items() if exponent <= low_exponent}
        low = 2.0**low_exponent if remaining else 0.0
        bands.append(Band(2.0**unit_exponent, low, high))
        if not remaining:
            return bands
        high = low


def find_single_unit(magnitudes: Magnitudes, column: str) -> float:
    """Return one unit for all of `magnitudes`, or raise `UserError` naming `column` if it would round many away."""
    unit_exponent = _find_unit_exponent(magnitudes.counts, FLOAT_SUM_BITS)
    low_exponent = unit_exponent + SINGLE_UNIT_PRECISION_BITS
    imprecise_count = sum(count for exponent, count in magnitudes.counts.items() if exponent <= low_exponent)
    if 10 * imprecise_count > sum(magnitudes.counts.values()):
        raise UserError(
            f"{column} holds a value of magnitude {magnitudes.largest:g}, too large to be summed with its other "
            "values. Correct that value, or exclude its row with data.where."
        )
    return 2.0**unit_exponent


def to_fixed_point(values: np.ndarray, unit: float) -> pa.Array:
    """Return `values` as int64 multiples of `unit`, with null for NaN."""
    missing = np.isnan(values)
    multiples = np.rint(np.where(missing, 0, values.astype(np.float64)) / unit).astype(np.int64)
    return pa.array(multiples, mask=missing if missing.any() else None)
