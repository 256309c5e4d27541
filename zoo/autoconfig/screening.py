"""Finds the columns that must not be features, each with the reason: row ids, constants and label leakage."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo.autoconfig.class_counts import ClassCounts
from zoo.autoconfig.column_types import ColumnProfile
from zoo.metrics import compute_metrics

NEAR_PERFECT_AUC = 0.995
MIN_CLASS_COUNT = 10  # below it, a near-perfect AUC may be chance
MIN_ID_ROWS = 20
MIN_ID_UNIQUENESS = 0.98  # distinct values per distinct row
MIN_ID_VALUE = 10**6  # unique integers of one width, from this size on, are account numbers
_FOLD_COUNT = 5


def find_unusable_reason(column: ColumnProfile) -> str | None:
    """Return why `column` carries no usable information, if so."""
    if column.name.startswith("unnamed:_") or column.name == "__index_level_0__":
        return "it is a table's index"
    if _holds_records(column.cells.type) and not column.is_declared:
        return "its cells are records or nested lists"
    if column.is_missing.all():
        return "it is empty"
    return "it is constant" if column.cardinality == 1 else None


def _holds_records(data_type: pa.DataType) -> bool:
    if pa.types.is_struct(data_type) or pa.types.is_map(data_type):
        return True
    return pa.types.is_nested(data_type) and pa.types.is_nested(data_type.field(0).type)


def find_unavailable_reason(column: ColumnProfile, test_columns: Mapping[str, ColumnProfile]) -> str | None:
    """Return why `column` is unknown at prediction time, as `test_columns` show. They are empty with no test file."""
    if not test_columns:
        return None
    if column.name not in test_columns:
        return "the test file lacks it"
    test_column = test_columns[column.name]
    expected_count = (1 - column.is_missing.mean()) * len(test_column.cells)
    return "it is empty in the test file" if test_column.is_missing.all() and expected_count > 20 else None


def count_distinct_rows(columns: Iterable[ColumnProfile]) -> int:
    """Return the number of distinct rows over `columns`, by a 64-bit polynomial hash of their codes."""
    hashes = np.zeros(1, np.uint64)
    for column in columns:
        hashes = hashes * np.uint64(0x9E3779B97F4A7C15) + column.codes.astype(np.uint64)
    return len(np.unique(hashes))


def is_row_id(column: ColumnProfile, distinct_row_count: int, is_complete: bool) -> bool:
    """Return whether `column` only identifies the row, in a sample of `distinct_row_count` distinct rows.

    Unless the sample `is_complete`, a category with any repeat is not one: it may be frequent in the whole file.
    """
    if column.naming.is_row_id and column.cardinality > 2:
        return True
    if column.column_type in ("time", "multi") or (column.is_declared and column.column_type == "number"):
        return False
    if distinct_row_count < MIN_ID_ROWS or column.cardinality < MIN_ID_UNIQUENESS * distinct_row_count:
        return False
    if column.column_type == "level" or column.numbers is None:
        is_unique = column.cardinality + int(np.count_nonzero(column.is_missing)) >= distinct_row_count
        return is_unique or (is_complete and column.naming.is_identifier)
    if not column.is_integer or column.naming.is_quantity or column.is_formatted_amount:
        return False
    numbers = column.numbers[~np.isnan(column.numbers)]
    is_dense = np.ptp(numbers) < 3 * column.cardinality
    has_fixed_width = numbers.min() >= MIN_ID_VALUE and len(f"{numbers.min():.0f}") == len(f"{numbers.max():.0f}")
    return bool(is_dense or has_fixed_width or is_sorted(numbers))


def is_sorted(numbers: np.ndarray) -> bool:
    """Return whether `numbers` never decrease or never increase, NaN aside."""
    steps = np.diff(numbers[~np.isnan(numbers)])
    return bool((steps >= 0).all() or (steps <= 0).all())


def measure_overlap(column: ColumnProfile, test_column: ColumnProfile) -> float:
    """Return the fraction of the non-missing rows of `test_column` whose value occurs in `column`."""
    known_texts = column.distinct_texts.cast(test_column.texts.type)
    is_known = pc.is_in(test_column.texts.filter(~test_column.is_missing), known_texts)
    return pc.mean(is_known).as_py() or 0.0


def find_leakage_reason(column: ColumnProfile, counts: ClassCounts, numbers: np.ndarray | None) -> str | None:
    """Return how `column` reveals the label, if it does. `numbers` are its values, if models receive it as numbers."""
    if reason := find_positive_only_reason(column, counts):
        return reason
    if min(np.count_nonzero(counts.positives), np.count_nonzero(counts.negatives)) < MIN_CLASS_COUNT:
        return None
    auc = _compute_univariate_auc(column, counts, numbers)
    return f"it alone predicts the label (AUC {auc:.3f})" if auc > NEAR_PERFECT_AUC else None


def find_positive_only_reason(column: ColumnProfile, counts: ClassCounts) -> str | None:
    """Return a reason if `column` has one value in all rows without a positive, and others too often for chance."""
    codes = np.where(column.is_missing, -1, column.codes)
    has_positive = counts.positives > 0
    negative_codes = codes[~has_positive]
    if not len(negative_codes) or np.ptp(negative_codes):
        return None
    differing_count = np.count_nonzero(codes != negative_codes[0])
    if differing_count * math.log(has_positive.mean()) > math.log(1e-6):
        return None
    if negative_codes[0] == -1:
        return "it is filled only for positives"
    return "it varies only for positives" if differing_count > 0.2 * has_positive.sum() else None


def _compute_univariate_auc(column: ColumnProfile, counts: ClassCounts, numbers: np.ndarray | None) -> float:
    """Return the best AUC among the out-of-fold target encoding of `column` and the orders of `numbers`."""
    folds = np.random.default_rng(0).integers(_FOLD_COUNT, size=len(counts))

    def sum_other_folds(weights: np.ndarray) -> np.ndarray:
        flat_sums = np.bincount(column.codes * _FOLD_COUNT + folds, weights, _FOLD_COUNT * column.cardinality)
        sums = flat_sums.reshape(-1, _FOLD_COUNT)
        return (sums.sum(axis=1, keepdims=True) - sums)[column.codes, folds]

    totals = sum_other_folds(counts.positives + counts.negatives)
    scores = [(sum_other_folds(counts.positives) + counts.positive_rate) / (totals + 1)]
    if numbers is not None:
        is_nan = np.isnan(numbers)
        for fill_value in (-np.inf, np.inf) if is_nan.any() else (0,):
            ranks = np.unique(np.where(is_nan, fill_value, numbers), return_inverse=True)[1]
            quantiles = (ranks + 1) / (ranks.max() + 2)
            scores += [quantiles, 1 - quantiles]
    weights = np.stack([counts.negatives, counts.positives])
    labels, rows = np.nonzero(weights)
    return max(compute_metrics([(score[rows], labels.astype(np.int8), weights[labels, rows])]).auc for score in scores)
