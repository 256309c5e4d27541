"""The arithmetic of logistic regression on sparse rows and a dense matrix of numeric features.

Row i consists of `levels[starts[i]:starts[i + 1]]` with their `values` (empty if all are 1), and `numbers[i]`. `w` has
one weight per numeric feature and then one per level. Unsigned indices avoid Numba's test for negative ones.
"""

import math

import numpy as np
from numba import uint32, uint64

from zoo.kernels import kernel

BLOCK_SIZE = 64  # rows scored together, so that their exponentials overlap and they are still cached for the gradient


@kernel(fastmath={"reassoc", "contract"})
def compute_scores(
    starts: np.ndarray, levels: np.ndarray, values: np.ndarray, numbers: np.ndarray, w: np.ndarray, out: np.ndarray
) -> None:
    """Set `out[i]` = `w` · xᵢ, for the first `len(out)` rows."""
    numeric_count = numbers.shape[1]
    level_weights = w[numeric_count:]
    for row in range(len(out)):
        total = 0.0
        for column in range(numeric_count):
            total += np.float64(w[column]) * numbers[row, column]
        for entry in range(uint64(starts[row]), uint64(starts[row + 1])):
            weight = np.float64(level_weights[uint32(levels[entry])])
            total += weight * values[entry] if len(values) else weight
        out[row] = total


@kernel(fastmath={"contract"})
def add_scaled_rows(
    starts: np.ndarray, levels: np.ndarray, values: np.ndarray, numbers: np.ndarray, scales: np.ndarray, out: np.ndarray
) -> None:
    """Add Σ `scales[i]` · xᵢ to `out`, for the first `len(scales)` rows."""
    numeric_count = numbers.shape[1]
    level_sums = out[numeric_count:]
    for row in range(len(scales)):
        scale = np.float32(scales[row])
        for column in range(numeric_count):
            out[column] += scale * numbers[row, column]
        for entry in range(uint64(starts[row]), uint64(starts[row + 1])):
            level_sums[uint32(levels[entry])] += scale * values[entry] if len(values) else scale


@kernel
def accumulate_log_loss(
    starts: np.ndarray,
    levels: np.ndarray,
    values: np.ndarray,
    numbers: np.ndarray,
    label: np.ndarray,
    weight: np.ndarray,
    w: np.ndarray,
    intercept: float,
    gradient: np.ndarray,
    log_arguments: np.ndarray,
) -> tuple[float, float]:
    """Return Σ weight · (max(z, 0) − y z) for z = intercept + w · x, and the loss's derivative in the intercept.

    The remaining term of the loss is Σ weight · log(1 + e^−|z|). Each row's 1 + e^−|z| is written to `log_arguments`,
    because NumPy's logarithm is vectorised. The gradient in w, Σ weight · (σ(z) − y) · x, is added to `gradient`.
    """
    loss = 0.0
    intercept_gradient = 0.0
    buffer = np.empty(BLOCK_SIZE)
    for start in range(0, len(label), BLOCK_SIZE):
        block = buffer[: len(label) - start]  # holds the scores, and then the residuals
        compute_scores(starts[start:], levels, values, numbers[start:], w, block)
        for i in range(len(block)):
            z = intercept + block[i]
            y = label[start + i]
            exponential = math.exp(-abs(z))
            log_arguments[start + i] = 1 + exponential
            loss += weight[start + i] * (max(z, 0.0) - y * z)
            p = (1.0 if z > 0 else exponential) / (1 + exponential)
            block[i] = weight[start + i] * (p - y)
            intercept_gradient += block[i]
        add_scaled_rows(starts[start:], levels, values, numbers[start:], block, gradient)
    return loss, intercept_gradient


@kernel
def renumber_levels(levels: np.ndarray, index_by_level: np.ndarray, distinct: np.ndarray, out: np.ndarray) -> int:
    """Write the distinct `levels` to `distinct` in ascending order, and each entry's index in that list to `out`.

    `index_by_level` is a zeroed buffer with one element per level. Returns the number of distinct levels.
    """
    for entry in range(len(levels)):
        index_by_level[uint32(levels[entry])] = 1
    distinct_count = 0
    for level in range(len(index_by_level)):
        is_present = index_by_level[level]
        index_by_level[level] = distinct_count
        distinct[distinct_count] = level
        distinct_count += is_present  # branchless
    for entry in range(len(levels)):
        out[entry] = index_by_level[uint32(levels[entry])]
    return distinct_count


@kernel
def scatter_add(out: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
    """Add `values` to `out[columns]`."""
    for i in range(len(columns)):
        out[uint32(columns[i])] += values[i]
