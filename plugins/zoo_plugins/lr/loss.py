"""The log loss and its gradient as a map-reduce over partitions, in centred coordinates."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zoo.plugin import Input, Layout, Partition, Sparse
from zoo_plugins.lbfgs.kernels import dot
from zoo_plugins.lr import kernels


@dataclass(frozen=True)
class CompactRows:
    """A partition renumbered over only the columns that it uses, so that its gradient is short and stays in cache."""

    columns: np.ndarray  # int32: the model's column for each of the partition's, numeric features first
    starts: np.ndarray
    levels: np.ndarray
    values: np.ndarray  # empty if all are 1
    numbers: np.ndarray

    @property
    def kernel_arguments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The leading arguments of the row kernels."""
        return self.starts, self.levels, self.values, self.numbers


class PartitionLoss(NamedTuple):
    """One partition's terms of the loss and of its gradient."""

    loss: float
    intercept_gradient: float
    columns: np.ndarray
    gradient: np.ndarray  # for `columns`


def compact_columns(x: Sparse) -> CompactRows:
    """Return `x` with its levels renumbered consecutively."""
    numeric_count = x.numbers.shape[1]
    level_count = int(x.hot.levels.max(initial=0)) + 1
    distinct = np.empty(level_count, np.int32)
    levels = np.empty(len(x.hot.levels), np.int32)
    distinct_count = kernels.renumber_levels(x.hot.levels, np.zeros(level_count, np.int32), distinct, levels)
    columns = np.concatenate([np.arange(numeric_count, dtype=np.int32), distinct[:distinct_count] + numeric_count])
    values = np.empty(0, np.float32) if (x.hot.values == 1).all() else x.hot.values
    return CompactRows(columns, x.hot.starts, levels, values, x.numbers)


class CenteredLoss:
    """The loss on `data` at x = (w, c), where c is the score of the mean row: the intercept is c − w · mean.

    The columns of every one-hot field sum to the intercept's column of ones. Centring removes that correlation, the
    strongest in the data, and does not move the optimum, because the intercept has no penalty.
    """

    def __init__(self, data: Input[Sparse], layout: Layout) -> None:
        self.data = data.derive(compact_columns)
        self.numeric_count = len(layout.numbers)
        # The first column of each feature, and then the index of c.
        self.feature_starts = np.append(np.arange(self.numeric_count), self.numeric_count + layout.offsets)
        sums, squares = np.zeros((2, self.feature_starts[-1]), np.float32)
        for columns, partition_sums, partition_squares in self.data.map(_compute_moments):
            kernels.scatter_add(sums, columns, partition_sums)
            kernels.scatter_add(squares, columns, partition_squares)
        self.mean = sums / np.float32(data.weight)
        # The Hessian's diagonal if every row has the base rate. The lower bound exceeds the sums' rounding error.
        centered_squares = np.maximum(squares - sums * self.mean, 1e-3 * squares)
        label_variance = np.float32(data.base_rate * (1 - data.base_rate))
        self.curvature = np.append(centered_squares, np.float32(data.weight)) * label_variance

    def compute_intercept(self, x: np.ndarray) -> float:
        """Return c − w · mean, for `x` = (w, c)."""
        return float(x[-1]) - dot(x[:-1], self.mean)

    def sum_by_feature(self, vector: np.ndarray) -> np.ndarray:
        """Return the sums of `vector` over each feature's columns: the numeric features, then the fields."""
        return np.add.reduceat(vector, self.feature_starts, dtype=np.float64)[:-1]

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss and its gradient at `x`."""
        return self._sum_partitions(self.data.map(_compute_partition_loss, x, self.compute_intercept(x)))

    def sample_gradient_noise(self, x: np.ndarray, seed: tuple[int, int]) -> np.ndarray:
        """Return a random vector, determined by `seed`, whose covariance is the Hessian at `x`."""
        _, noise = self._sum_partitions(self.data.map(_sample_partition_noise, x, self.compute_intercept(x), seed))
        return noise

    def _sum_partitions(self, terms: Iterable[PartitionLoss]) -> tuple[float, np.ndarray]:
        loss = 0.0
        intercept_gradient = 0.0
        gradient = np.zeros_like(self.curvature)
        for term in terms:
            loss += term.loss
            intercept_gradient += term.intercept_gradient
            kernels.scatter_add(gradient, term.columns, term.gradient)
        gradient[:-1] -= np.float32(intercept_gradient) * self.mean
        gradient[-1] = intercept_gradient
        return loss, gradient


def _compute_moments(partition: Partition[CompactRows]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the columns of `partition`, their weighted sums, and their weighted sums of squares."""
    rows = partition.x
    weight = partition.weight.astype(np.float64)
    sums = np.zeros(len(rows.columns), np.float32)
    kernels.add_scaled_rows(*rows.kernel_arguments, weight, sums)
    if len(rows.values):
        squares = np.zeros_like(sums)
        kernels.add_scaled_rows(rows.starts, rows.levels, rows.values**2, rows.numbers, weight, squares)
    else:
        squares = sums.copy()
    squares[: rows.numbers.shape[1]] = np.einsum("r,rc,rc->c", partition.weight, rows.numbers, rows.numbers)
    return rows.columns, sums, squares


def _compute_partition_loss(partition: Partition[CompactRows], x: np.ndarray, intercept: float) -> PartitionLoss:
    rows = partition.x
    w = x.take(rows.columns, mode="clip")
    gradient = np.zeros(len(w), np.float32)
    log_arguments = np.empty(len(partition))
    loss, intercept_gradient = kernels.accumulate_log_loss(
        *rows.kernel_arguments, partition.label, partition.weight, w, intercept, gradient, log_arguments
    )
    loss += np.einsum("r,r", partition.weight, np.log(log_arguments, out=log_arguments))
    return PartitionLoss(loss, intercept_gradient, rows.columns, gradient)


def _sample_partition_noise(
    partition: Partition[CompactRows], x: np.ndarray, intercept: float, seed: tuple[int, int]
) -> PartitionLoss:
    """Return the gradient with each row's residual replaced by ± its standard deviation, √(weight p (1 − p))."""
    rows = partition.x
    scores = np.empty(len(partition))
    kernels.compute_scores(*rows.kernel_arguments, x.take(rows.columns, mode="clip"), scores)
    rng = np.random.default_rng([*seed, zlib.crc32(partition.label.data), len(rows.columns)])
    signs = rng.choice([-1, 1], len(partition))
    sqrt_odds = np.exp(-np.abs(scores + intercept) / 2)
    residuals = signs * np.sqrt(partition.weight) * sqrt_odds / (1 + sqrt_odds**2)
    gradient = np.zeros(len(rows.columns), np.float32)
    kernels.add_scaled_rows(*rows.kernel_arguments, residuals, gradient)
    return PartitionLoss(0.0, residuals.sum(), rows.columns, gradient)
