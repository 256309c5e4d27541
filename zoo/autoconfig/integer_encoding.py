"""Decides whether a column of whole numbers is a quantity, a nominal code, or possibly either."""

from enum import Enum, auto

import numpy as np

from zoo.autoconfig.column_names import ColumnName

LOW_CARDINALITY = 12
MIN_ROWS_PER_CATEGORY = 5  # on average; with fewer, a categorical copy of a number has nothing to estimate from


class IntegerEncoding(Enum):
    """How models receive an integer column."""

    NUMBER = auto()
    NUMBER_AND_CATEGORY = auto()  # numeric, with a categorical copy
    CATEGORY = auto()  # categorical; trees also receive its numeric order


def select_integer_encoding(numbers: np.ndarray, naming: ColumnName) -> IntegerEncoding:
    """Select the encoding of the valid `numbers` of a column, by `naming` and then by their distribution."""
    if naming.is_code:
        return IntegerEncoding.CATEGORY
    values, counts = np.unique(numbers, return_counts=True)
    if len(values) <= 2:
        return IntegerEncoding.NUMBER if naming.is_quantity else IntegerEncoding.CATEGORY
    is_irregular = _is_irregular(values, counts)
    if is_irregular and not naming.is_quantity and not _prefers_round_values(values):
        return IntegerEncoding.CATEGORY
    if counts.mean() < MIN_ROWS_PER_CATEGORY:
        return IntegerEncoding.NUMBER
    may_be_code = not naming.is_quantity and (len(values) <= LOW_CARDINALITY or _is_uniform(values, counts))
    return IntegerEncoding.NUMBER_AND_CATEGORY if is_irregular or may_be_code else IntegerEncoding.NUMBER


def _prefers_round_values(values: np.ndarray) -> bool:
    """Prices and limits are mostly multiples of 5, and a fifth of arbitrary codes are."""
    return len(values) > LOW_CARDINALITY and bool(np.mean(values % 5 == 0) > 0.6)


def _is_uniform(values: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether the histogram is flat within sampling error, as for evenly assigned codes."""
    heights = counts if len(values) <= 200 else np.histogram(values, 10, weights=counts)[0]
    tolerance = 4 * np.sqrt(heights.mean()) + 0.05 * heights.mean()
    return bool(np.abs(heights - heights.mean()).max() < tolerance)


def _is_irregular(values: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether adjacent values differ widely in frequency, as codes do and quantities rarely do.

    The statistic is the fraction of rows by which counts lie above or below both neighbors, beyond two standard errors.
    The mode is excluded, because a quantity often has a spike at 0 or at a cap.
    """
    if len(values) <= LOW_CARDINALITY and np.median(np.diff(values)) > 1:
        return True
    counts = np.delete(counts, counts.argmax())
    inner = counts[1:-1]
    lower, upper = np.sort([counts[:-2], counts[2:]], axis=0)
    nearest = inner.clip(lower, upper)
    excess = np.maximum(np.abs(inner - nearest) - 2 * np.sqrt(inner + nearest), 0)
    return bool(excess.sum() > 0.15 * counts.sum())
