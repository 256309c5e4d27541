"""The score and the gradient of one work item, for a block of rows (Algorithm 5 of Efimov 2015).

    score = bias + (2 / n) Σ_{i<j} w[x_i, j] · w[x_j, i]        g[x_i, j] = Σ_rows weight (p − y) (2 / n) w[x_j, i]

A row's lines for the four fields of group I form a 4 x 4 tile of w[x_i, j]; the partner factors w[x_j, i] are the
transpose of group J's tile. A level is updated once per block, with the summed gradient of the rows that contain it.
`layout.py` and `slots.py` describe the arrays.
"""

import numpy as np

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
    store,
    transpose,
)
from zoo_plugins.ffm.layout import WorkPlan
from zoo_plugins.ffm.lines import AdaGrad, Operand, apply_gradients, gather_lines, prefetch_line, start_prefetch
from zoo_plugins.ffm.slots import Block, Slots


@inline_kernel
def _get_row_offsets(offsets: np.ndarray, row: int) -> tuple[int, int, int, int]:
    return (
        load_scalar(offsets, 4 * row),
        load_scalar(offsets, 4 * row + 1),
        load_scalar(offsets, 4 * row + 2),
        load_scalar(offsets, 4 * row + 3),
    )


@inline_kernel
def _load_tile(lines: np.ndarray, offsets: np.ndarray, row: int) -> Tile:
    a, b, c, d = _get_row_offsets(offsets, row)
    return load(lines, a), load(lines, b), load(lines, c), load(lines, d)


@inline_kernel
def _dot_tiles(a: Tile, b: Tile) -> float:
    return reduce_sum(fma(a[3], b[3], fma(a[2], b[2], fma(a[1], b[1], a[0] * b[0]))))


@inline_kernel
def _add_tile(gradients: np.ndarray, offsets: np.ndarray, row: int, residual: float, partner: Tile) -> None:
    """Add `residual` times the `partner` factors to the `gradients` of the four slots of `row`."""
    a, b, c, d = _get_row_offsets(offsets, row)
    multiplier = splat(residual)
    store(gradients, a, fma(multiplier, partner[0], load(gradients, a)))
    store(gradients, b, fma(multiplier, partner[1], load(gradients, b)))
    store(gradients, c, fma(multiplier, partner[2], load(gradients, c)))
    store(gradients, d, fma(multiplier, partner[3], load(gradients, d)))


@inline_kernel
def _get_operand(plan: WorkPlan, item: int, side: int) -> Operand:
    """Return the operand of group I for `side` 0, or of group J for 1. An `item` past the end means the last."""
    index = 3 * min(item, len(plan.items) - 1)
    return Operand(
        load_scalar(plan.items, index + side),
        load_scalar(plan.items, index + 1 - side),
        load_scalar(plan.items, index + 2),
    )


@inline_kernel
def _gather_operands(
    factors: np.ndarray, plan: WorkPlan, item: int, slots: Slots, block: Block, lines: np.ndarray
) -> int:
    """Fill `lines[side]` for each operand of `item`, and return the operand count, which is 1 if I = J."""
    operand = _get_operand(plan, item, 0)
    operand_count = 1 if operand.group == operand.partner_group else 2
    for side in range(operand_count):
        gather_lines(factors, slots, block, _get_operand(plan, item, side), lines[side])
    return operand_count


@inline_kernel
def add_item_scores(
    factors: np.ndarray, plan: WorkPlan, item: int, slots: Slots, block: Block, lines: np.ndarray, scores: np.ndarray
) -> None:
    """Add the terms of Σ w[x_i, j] · w[x_j, i] that belong to `item` to `scores`, for each row of `block`."""
    operand_count = _gather_operands(factors, plan, item, slots, block, lines)
    operand = _get_operand(plan, item, 0)
    lines_i = lines[0]
    offsets_i = slots.field_offsets[operand.group]
    lines_j = lines[1]
    offsets_j = slots.field_offsets[operand.partner_group]
    next_lines_i = start_prefetch(factors, slots, block, _get_operand(plan, item + 1, 0))
    next_lines_j = start_prefetch(factors, slots, block, _get_operand(plan, item + 1, 1))
    linear = splat(2) * load(plan.linear, LANES * operand.slice_index)
    for row in range(block.stop - block.start):
        prefetch_line(next_lines_i, row)
        prefetch_line(next_lines_j, row)
        if operand_count == 1:  # the tile contains each pair twice
            tile = _load_tile(lines_i, offsets_i, row)
            scores[row] += np.float32(0.5) * _dot_tiles(tile, replace_diagonal(transpose(tile), linear))
        else:
            partner = transpose(_load_tile(lines_j, offsets_j, row))
            scores[row] += _dot_tiles(partner, _load_tile(lines_i, offsets_i, row))


@inline_kernel
def update_item_factors(
    factors: np.ndarray,
    optimizer: AdaGrad,
    plan: WorkPlan,
    item: int,
    slots: Slots,
    block: Block,
    lines: np.ndarray,
    residuals: np.ndarray,
) -> None:
    """Take one AdaGrad step on the factors of `item`. `residuals` holds weight (p − y) (2 / n) for each row."""
    operand_count = _gather_operands(factors, plan, item, slots, block, lines)
    gradients = lines[2]
    for side in range(operand_count):
        operand = _get_operand(plan, item, side)
        offsets = slots.field_offsets[operand.group]
        partner_lines = lines[operand_count - 1 - side]
        partner_offsets = slots.field_offsets[operand.partner_group]
        tau_lines = start_prefetch(optimizer.squared_gradients, slots, block, operand)
        next_lines = start_prefetch(factors, slots, block, _get_operand(plan, item + 1, side))
        linear = load(plan.linear, LANES * operand.slice_index)
        for slot in range(slots.bounds[operand.group, 1]):
            store(gradients, LANES * slot, splat(0))
        for row in range(block.stop - block.start):
            prefetch_line(tau_lines, row)
            prefetch_line(next_lines, row)
            if operand_count == 1:
                partner = replace_diagonal(transpose(_load_tile(partner_lines, offsets, row)), linear)
                _add_tile(gradients, offsets, row, residuals[row], partner)
            else:
                partner = transpose(_load_tile(partner_lines, partner_offsets, row))
                _add_tile(gradients, offsets, row, residuals[row], partner)
        apply_gradients(factors, optimizer, slots, block, operand, gradients)
