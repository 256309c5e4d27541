"""FTRL-Proximal (McMahan et al. 2013; Algorithm 3 of Efimov 2015), vectorised over 16 levels of a row.

    w = −(z − clip(z, ±λ₁)) / ((β + √n) / α + λ₂)        p = σ(bias + Σ w x)
    g = weight (p − y) x        n' = n + g²        z' = z + g − w (√n' − √n) / α

`accumulators` holds z and √n of each level, float32 (levels + 1, 2). The last row is the padding level, which fills
the unused lanes of a vector and remains 0.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from zoo.kernels import aligned, kernel, prefetch
from zoo.vectors import (
    LANES,
    Vector,
    clip,
    fma,
    gather_pairs,
    inline_kernel,
    load,
    load_scalar,
    reduce_sum,
    scatter_pairs,
    splat,
    sqrt,
    store,
)
from zoo_plugins.fields.activation import sigmoid
from zoo_plugins.fields.arrays import MultiValuedFields

PREFETCH_DISTANCE = 8  # in rows


class Coefficients(NamedTuple):
    """The hyperparameters, rearranged so that the denominator of w is `√n * inverse_alpha + offset`."""

    inverse_alpha: float
    offset: float  # β / α + λ₂
    l1: float

    @classmethod
    def from_hyperparameters(cls, alpha: float, beta: float, l1: float, l2: float) -> Self:
        """Return the coefficients for α = `alpha`, β = `beta`, λ₁ = `l1` and λ₂ = `l2`."""
        offset = max(beta / alpha + l2, 1e-20)  # a level with n = 0 must not give 0 / 0
        return cls(1 / alpha, offset, float(l1))


class RowBuffer(NamedTuple):
    """The levels and values of the current row, contiguous and padded to a multiple of `LANES`."""

    levels: np.ndarray  # uint32; padded with the padding level
    x: np.ndarray  # float32; padded with 0
    saved: np.ndarray  # float32: z, √n and w of each vector, written by the forward pass and read by the update
    level_positions: np.ndarray  # int32 (all levels,): the latest index in `levels` of each multi-valued level

    @classmethod
    def allocate(cls, single_count: int, max_entry_count: int, padding_level: int, level_positions: np.ndarray) -> Self:
        """Return a buffer for rows of up to `max_entry_count` levels, whose first `single_count` have the value 1."""
        capacity = max_entry_count + LANES
        x = aligned(capacity, np.float32)
        x[:] = np.arange(capacity) < single_count
        levels = np.full(capacity, padding_level, np.uint32)
        return cls(levels, x, aligned(3 * capacity, np.float32), level_positions)


@inline_kernel
def _compute_weight(z: Vector, sqrt_n: Vector, coefficients: Coefficients) -> Vector:
    """Return w = −(z − clip(z, ±λ₁)) / ((β + √n) / α + λ₂)."""
    numerator = clip(z, splat(-coefficients.l1), splat(coefficients.l1)) - z
    denominator = fma(sqrt_n, splat(coefficients.inverse_alpha), splat(coefficients.offset))
    return numerator / denominator


@inline_kernel
def _append_multi_valued(
    multi: MultiValuedFields, row: int, buffer: RowBuffer, single_count: int, padding_level: int
) -> int:
    """Append the multi-valued levels of `row` and return the level count. A repeated level's values are summed."""
    level_count = single_count
    for field in range(len(multi.starts)):
        for entry in range(multi.starts[field, row], multi.starts[field, row + 1]):
            level = multi.levels[entry]
            position = buffer.level_positions[level]
            if position < level_count and buffer.levels[position] == level:
                buffer.x[position] += multi.values[entry]
            else:
                value = multi.values[entry]
                buffer.levels[level_count] = level
                buffer.x[level_count] = value
                buffer.level_positions[level] = level_count
                level_count += 1
    padding_count = -level_count % LANES
    for position in range(level_count, level_count + padding_count):
        buffer.levels[position] = padding_level
        buffer.x[position] = 0
    return level_count


@inline_kernel
def _compute_score(accumulators: np.ndarray, buffer: RowBuffer, level_count: int, coefficients: Coefficients) -> float:
    """Return Σ w x of the buffered row, and save z, √n and w for the update."""
    score = splat(0)
    for start in range(0, level_count, LANES):
        z, sqrt_n = gather_pairs(accumulators, buffer.levels, start)
        w = _compute_weight(z, sqrt_n, coefficients)
        store(buffer.saved, 3 * start, z)
        store(buffer.saved, 3 * start + LANES, sqrt_n)
        store(buffer.saved, 3 * start + 2 * LANES, w)
        score = fma(w, load(buffer.x, start), score)
    return reduce_sum(score)


@inline_kernel
def _update_accumulators(
    accumulators: np.ndarray, buffer: RowBuffer, level_count: int, coefficients: Coefficients, residual: float
) -> None:
    """Update z and √n of the buffered row's levels, for `residual` = weight (p − y)."""
    for start in range(0, level_count, LANES):
        z = load(buffer.saved, 3 * start)
        sqrt_n = load(buffer.saved, 3 * start + LANES)
        w = load(buffer.saved, 3 * start + 2 * LANES)
        g = splat(residual) * load(buffer.x, start)
        new_sqrt_n = sqrt(fma(g, g, sqrt_n * sqrt_n))
        new_z = fma(sqrt_n - new_sqrt_n, w * splat(coefficients.inverse_alpha), z + g)
        scatter_pairs(accumulators, buffer.levels, start, new_z, new_sqrt_n)


@kernel(allocates=False)
def train_rows(
    accumulators: np.ndarray,
    bias: float,
    coefficients: Coefficients,
    levels: np.ndarray,
    multi: MultiValuedFields,
    label: np.ndarray,
    weight: np.ndarray,
    buffer: RowBuffer,
    probabilities: np.ndarray,
) -> None:
    """Update `accumulators` with each row in order. A row of `weight` 0 is predicted into `probabilities` instead."""
    row_count, single_count = levels.shape
    for row in range(row_count):
        for field in range(single_count):
            buffer.levels[field] = load_scalar(levels, row * single_count + field)
        if len(multi.starts):
            level_count = _append_multi_valued(multi, row, buffer, single_count, len(accumulators) - 1)
        else:
            level_count = single_count
        score = _compute_score(accumulators, buffer, level_count, coefficients)
        # Prefetching here overlaps with the latency of the dependency chain from the score to the gradient.
        prefetch_row = min(row + PREFETCH_DISTANCE, row_count - 1)
        for field in range(single_count):
            prefetch(accumulators, 2 * load_scalar(levels, prefetch_row * single_count + field))
        if weight[row] == 0:
            probabilities[row] = sigmoid(bias + score)
        else:  # float32 shortens that dependency chain
            p = np.float32(1) / (np.float32(1) + math.exp(np.float32(-bias) - score))
            _update_accumulators(accumulators, buffer, level_count, coefficients, weight[row] * (p - label[row]))


@kernel
def compute_weights(accumulators: np.ndarray, coefficients: Coefficients, weights: np.ndarray) -> None:
    """Write w of every level to `weights`. Each vector passes through a buffer, because the last may be partial."""
    levels = np.empty(LANES, np.uint32)
    w = np.empty(LANES, np.float32)
    for start in range(0, len(weights), LANES):
        for lane in range(LANES):
            levels[lane] = min(start + lane, len(weights))
        z, sqrt_n = gather_pairs(accumulators, levels, 0)
        store(w, 0, _compute_weight(z, sqrt_n, coefficients))
        for lane in range(min(LANES, len(weights) - start)):
            weights[start + lane] = w[lane]


@kernel(allocates=False)
def predict_rows(
    weights: np.ndarray, bias: float, levels: np.ndarray, multi: MultiValuedFields, probabilities: np.ndarray
) -> None:
    """Write p = σ(`bias` + Σ w x) of each row of `levels` and `multi` to `probabilities`."""
    row_count, single_count = levels.shape
    for row in range(row_count):
        score = bias
        for field in range(single_count):
            score += load_scalar(weights, load_scalar(levels, row * single_count + field))
        for field in range(len(multi.starts)):
            for entry in range(multi.starts[field, row], multi.starts[field, row + 1]):
                score += weights[multi.levels[entry]] * multi.values[entry]
        probabilities[row] = score
    for row in range(row_count):  # a separate loop, so that the cache misses of many rows overlap in the first
        probabilities[row] = sigmoid(probabilities[row])
