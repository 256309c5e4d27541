"""Chooses the levels of a multi-valued column that become features of a binned input, from the training rows alone.

A binned input is dense, one byte per feature and row, so it cannot hold millions of levels. The limit depends on the
data and never on the memory budget, which must not change a result.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from zoo.encoding.encoder import iter_training_values
from zoo.encoding.sparse import compute_signed_log
from zoo_featurestore.dataset.split import TRAIN
from zoo_featurestore.features.base import Rows

DENSE_BYTES = 1 << 27  # the target size of one column's bins over all training rows
MIN_LIMIT = 256
MAX_LIMIT = 4096
ENTRY_BYTES = 8  # of a stored entry: its code and its value
FREQUENT_DIVISOR = 4  # one in this many levels is selected by frequency, since it may matter only in interactions
L2 = 3.0  # Hessian added to each level, so that a few rows are weak evidence
BYTES_PER_LEVEL = 112  # while the levels are scored


@dataclass(frozen=True)
class _Entries:
    """The entries of one partition's training rows, each with its row's gradient and Hessian at the base rate."""

    levels: np.ndarray
    values: np.ndarray
    gradients: np.ndarray
    hessians: np.ndarray


def compute_level_limit(row_count: int, entry_count: int) -> int:
    """Return the default number of levels to keep of a column with `entry_count` entries in `row_count` rows.

    It is never less than the number whose bins take as much space as the entries do, so dense data is kept whole.
    """
    by_size = min(MAX_LIMIT, max(MIN_LIMIT, DENSE_BYTES // row_count))
    return max(by_size, ENTRY_BYTES * entry_count // row_count)


def select_levels(rows: Rows, name: str, counts: np.ndarray, limit: int | None) -> np.ndarray:
    """Return the sorted codes of the column `name` to keep: all that `counts` shows, or else the best `limit`.

    `limit` defaults to `compute_level_limit`. A message is logged if levels are omitted.
    """
    assert rows.split
    observed = np.flatnonzero(counts)
    limit = limit or compute_level_limit(sum(rows.split.count_rows(TRAIN)), int(counts.sum(dtype=np.int64)))
    if len(observed) <= limit:
        return observed
    rows.runtime.memory.check_fits(BYTES_PER_LEVEL * len(counts), f"Scoring the {len(counts):,} levels of {name!r}")
    scores = _score_levels(rows, name)[observed]
    most_frequent = np.argsort(-counts[observed], kind="stable")[: limit // FREQUENT_DIVISOR]
    scores[most_frequent] = np.inf
    rows.runtime.progress.log_message(
        f"Trees use {limit:,} of the {len(observed):,} levels of {name!r}: the most frequent, and those most "
        "associated with the label in the training rows. Set the model's max_levels to use more."
    )
    return np.sort(observed[np.argsort(-scores, kind="stable")[:limit]])


def _read_entries(rows: Rows, name: str) -> Iterator[_Entries]:
    split = rows.split
    assert split
    negative_weight, positive_weight = split.metadata.class_weights
    total_weight = negative_weight + positive_weight
    base_rate = positive_weight / total_weight
    mean_weight = total_weight / sum(split.count_rows(TRAIN))
    for index, column in zip(rows.learn_partitions, iter_training_values(rows, name), strict=True):
        is_training = rows.learn(index)
        weights = split.read_weights(index)[is_training].astype(np.float64) / mean_weight
        gradients = weights * (split.read_labels(index)[is_training] - base_rate)
        hessians = weights * base_rate * (1 - base_rate)
        lengths = np.diff(column.starts)
        values = compute_signed_log(column.values.astype(np.float64))
        yield _Entries(column.levels, values, gradients.repeat(lengths), hessians.repeat(lengths))


def _score_levels(rows: Rows, name: str) -> np.ndarray:
    """Return each code's score statistic: for its presence, plus the better of those for its value and its magnitude.

    With gradients g and Hessians h over the rows that hold the level, and x centred on those rows, they are
    (Σg)² / (Σh + L2) and (Σgx)² / Σhx², the latter shrunk by Σh / (Σh + L2).
    """
    level_count = rows.columns[name].cardinality
    gradient_sums, hessian_sums, square_sums = np.zeros((3, level_count))
    gradient_moments, hessian_moments = np.zeros((2, 2, level_count))
    for entries in _read_entries(rows, name):
        np.add.at(gradient_sums, entries.levels, entries.gradients)
        np.add.at(hessian_sums, entries.levels, entries.hessians)
        np.add.at(square_sums, entries.levels, entries.hessians * entries.values**2)
        for index, values in enumerate((entries.values, np.abs(entries.values))):
            np.add.at(gradient_moments[index], entries.levels, entries.gradients * values)
            np.add.at(hessian_moments[index], entries.levels, entries.hessians * values)
    value_scores = np.zeros(level_count)
    for gradient_moment, hessian_moment in zip(gradient_moments, hessian_moments, strict=True):
        means = hessian_moment / np.maximum(hessian_sums, np.finfo(np.float64).tiny)
        variances = square_sums - means * hessian_moment
        variances[variances <= 1e-9 * square_sums] = np.inf  # a constant value, up to rounding
        np.maximum(value_scores, (gradient_moment - means * gradient_sums) ** 2 / variances, out=value_scores)
    return (gradient_sums**2 + hessian_sums * value_scores) / (hessian_sums + L2)
