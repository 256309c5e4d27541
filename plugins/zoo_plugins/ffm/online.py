"""Prediction for online requests. It reads the factors in place, and sums in the order of `kernels.predict_rows`."""

from collections.abc import Callable
from functools import partial

import numpy as np

from zoo.kernels import kernel
from zoo.plugin import Fields
from zoo.vectors import (
    LANES,
    Tile,
    fma,
    inline_kernel,
    load,
    load_scalar,
    reduce_sum,
    replace_diagonal,
    splat,
    transpose,
)
from zoo_plugins.ffm.layout import WorkPlan
from zoo_plugins.fields.activation import sigmoid


def bind_probabilities(
    factors: np.ndarray, bias: float, plan: WorkPlan, x: Fields, out: np.ndarray
) -> Callable[[], object]:
    """Return a function that writes to `out` the probabilities of `x` under `factors`, `bias` and `plan`."""
    chunk_scores = np.empty(len(x), np.float32)
    arrays = (factors, plan.items, plan.chunk_starts, plan.linear, x.levels, chunk_scores, out)
    return partial(_predict_rows, bias, plan.scale, *arrays)


@inline_kernel
def _load_tile(plane: np.ndarray, levels: np.ndarray, row: int, group: int) -> Tile:
    """Return the lines of `plane` for the four fields of `group` in `row`, with zeros for the padding fields."""
    remaining_count = levels.shape[1] - 4 * group
    first = row * levels.shape[1] + 4 * group
    return (
        load(plane, LANES * load_scalar(levels, first)),
        load(plane, LANES * load_scalar(levels, first + 1)) if remaining_count > 1 else splat(0),
        load(plane, LANES * load_scalar(levels, first + 2)) if remaining_count > 2 else splat(0),
        load(plane, LANES * load_scalar(levels, first + 3)) if remaining_count > 3 else splat(0),
    )


@inline_kernel
def _dot_tiles(a: Tile, b: Tile) -> float:
    return reduce_sum(fma(a[3], b[3], fma(a[2], b[2], fma(a[1], b[1], a[0] * b[0]))))


@kernel(allocates=False)
def _predict_rows(
    bias: float,
    scale: float,
    factors: np.ndarray,
    items: np.ndarray,
    chunk_starts: np.ndarray,
    linear: np.ndarray,
    levels: np.ndarray,
    chunk_scores: np.ndarray,
    out: np.ndarray,
) -> None:
    row_count = len(out)
    for row in range(row_count):
        out[row] = 0
        chunk_scores[row] = 0
    for chunk in range(len(chunk_starts) - 1):
        for item in range(chunk_starts[chunk], chunk_starts[chunk + 1]):
            group_i = items[item, 0]
            group_j = items[item, 1]
            slice_index = items[item, 2]
            plane_i = factors[group_j, slice_index]
            plane_j = factors[group_i, slice_index]
            diagonal = splat(2) * load(linear, LANES * slice_index)
            for row in range(row_count):
                tile = _load_tile(plane_i, levels, row, group_i)
                if group_i == group_j:
                    chunk_scores[row] += np.float32(0.5) * _dot_tiles(tile, replace_diagonal(transpose(tile), diagonal))
                else:
                    chunk_scores[row] += _dot_tiles(transpose(_load_tile(plane_j, levels, row, group_j)), tile)
        for row in range(row_count):
            out[row] += chunk_scores[row]
            chunk_scores[row] = 0
    for row in range(row_count):
        out[row] = sigmoid(bias + scale * out[row])
