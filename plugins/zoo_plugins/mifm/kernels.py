"""The arithmetic of the multi-instance factorisation machine.

For an event with features x:   M = bias + Σ wⱼ xⱼ + ½ (‖S‖² − Σ ‖vⱼ xⱼ‖²),   where S = Σ vⱼ xⱼ.
The flag is one more feature:    M + w_flag + v_flag · S.
A row's hazard is  H = log(1 + e^leak) + Σ log(1 + e^M)  over its bag, and noisy-OR is  p = 1 − e^−H.

`table` has a row [w, v₁ ... vₖ] for the bias, the leak, the flag, each numeric feature and each level, then LANES
padding rows. A table row is loaded as one vector; the lanes past vₖ contain the following rows and are masked. M and S
are computed once per *group*: the input rows whose bags start at the same event.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import uint32

from zoo.kernels import kernel, prefetch
from zoo.vectors import LANES, inline_kernel, load, reduce_sum, splat, store

BIAS, LEAK, FLAG, FIRST_FEATURE = range(4)  # rows of the table
MAX_LOGIT = 30.0
PREFETCH_DISTANCE = 8  # in events


class BagArrays(NamedTuple):
    """The arrays of a `Bags`, and an `order` of its rows in which each group is contiguous, its longest bag last."""

    order: np.ndarray
    first: np.ndarray
    last: np.ndarray
    match: np.ndarray
    levels: np.ndarray
    numbers: np.ndarray


class Activations(NamedTuple):
    """The values that the forward pass saves for the backward pass, by event of the current group."""

    masks: np.ndarray  # float32 (2, LANES): ones on the lane of w; ones on the lanes of v
    sums: np.ndarray  # float32 (events, LANES): [1, S]
    logits: np.ndarray  # float32 (events,): M without the flag
    odds: np.ndarray  # float32 (2, events): e^M without and with the flag
    hazard_gradients: np.ndarray  # float32 (2, events): Σ ∂loss/∂H over the rows without and with the event flagged
    hazards: np.ndarray  # float64 (rows,)


class SparseGradient(NamedTuple):
    """The gradient of the table rows in use, one per slot. A table row before the levels is the slot of that index."""

    table_rows: np.ndarray  # int32 (capacity,): the table row of each slot
    values: np.ndarray  # float32 (capacity, LANES); zero in the unused slots
    slot_by_row: np.ndarray  # int32 (table rows,): a level's slot, or 0
    slot_count: np.ndarray  # int64 (1,)


@inline_kernel
def _compute_odds(logit: float) -> float:
    return math.exp(min(max(np.float32(logit), np.float32(-MAX_LOGIT)), np.float32(MAX_LOGIT)))


@inline_kernel
def _score_events(table: np.ndarray, bags: BagArrays, start: int, event_count: int, activations: Activations) -> None:
    """Save M, [1, S] and e^M, without the flag, for `event_count` events from `start`."""
    levels = bags.levels
    numbers = bags.numbers
    width = table.shape[1]
    first_level = FIRST_FEATURE + numbers.shape[1]
    w_mask = load(activations.masks, 0)
    v_mask = load(activations.masks, LANES)
    for event in range(event_count):
        index = start + event
        prefetch_index = start + min(event + PREFETCH_DISTANCE, event_count - 1)
        sums = splat(0.0)
        squares = splat(0.0)
        for field in range(levels.shape[1]):
            prefetch(table, (first_level + levels[prefetch_index, field]) * width)
            term = load(table, (first_level + levels[index, field]) * width)
            sums = sums + term
            squares = squares + term * term
        for column in range(numbers.shape[1]):
            term = load(table, (FIRST_FEATURE + column) * width) * splat(numbers[index, column])
            sums = sums + term
            squares = squares + term * term
        interactions = (sums * sums - squares) * v_mask * splat(0.5)
        activations.logits[event] = table[BIAS, 0] + reduce_sum(sums * w_mask + interactions)
        store(activations.sums, event * LANES, w_mask + sums * v_mask)
    for event in range(event_count):
        activations.odds[0, event] = _compute_odds(activations.logits[event])


@kernel
def run_forward_pass(table: np.ndarray, bags: BagArrays, groups: np.ndarray, activations: Activations) -> None:
    """Write H of each row in `groups`, which are (start, stop) pairs into `bags.order`, to `activations.hazards`."""
    levels = bags.levels
    odds = activations.odds
    flag_offset = FLAG * table.shape[1]
    for group in range(len(groups)):
        longest_row = bags.order[groups[group, 1] - 1]
        start = bags.first[longest_row]
        _score_events(table, bags, start, bags.last[longest_row] - start, activations)
        for position in range(groups[group, 0], groups[group, 1]):
            row = bags.order[position]
            match = bags.match[row] if levels.shape[1] else -1
            hazard = 0.0
            product = 1.0 + _compute_odds(table[LEAK, 0])
            for event in range(bags.last[row] - start):
                is_flagged = match >= 0 and levels[start + event, 0] == match
                if is_flagged:
                    flag_term = reduce_sum(load(table, flag_offset) * load(activations.sums, event * LANES))
                    odds[1, event] = _compute_odds(activations.logits[event] + flag_term)
                product *= 1.0 + odds[uint32(is_flagged), event]
                if product > 1e200:  # take a logarithm only when the product approaches float64 overflow
                    hazard += math.log(product)
                    product = 1.0
            activations.hazards[row] = hazard + math.log(product)


@inline_kernel
def _backpropagate_events(
    table: np.ndarray, bags: BagArrays, start: int, event_count: int, activations: Activations, gradient: SparseGradient
) -> None:
    """Add to `gradient`, with c = ∂loss/∂M:   ∂loss/∂wⱼ = c xⱼ   and   ∂loss/∂vⱼ = c xⱼ (S − vⱼ xⱼ)."""
    levels = bags.levels
    numbers = bags.numbers
    width = table.shape[1]
    odds = activations.odds
    hazard_gradients = activations.hazard_gradients
    values = gradient.values
    slot_by_row = gradient.slot_by_row
    slot_count = gradient.slot_count[0]
    first_level = FIRST_FEATURE + numbers.shape[1]
    v_mask = load(activations.masks, LANES)
    for event in range(event_count):
        index = start + event
        prefetch_index = start + min(event + PREFETCH_DISTANCE, event_count - 1)
        sums = load(activations.sums, event * LANES)
        c = hazard_gradients[0, event] * odds[0, event] / (np.float32(1) + odds[0, event])
        c_sums = splat(c) * sums  # c [1, S]
        if hazard_gradients[1, event] != 0:
            c_flagged = hazard_gradients[1, event] * odds[1, event] / (np.float32(1) + odds[1, event])
            store(values, FLAG * LANES, load(values, FLAG * LANES) + splat(c_flagged) * sums)
            c_sums = c_sums + splat(c_flagged) * (sums + load(table, FLAG * width) * v_mask)
            c += c_flagged
        hazard_gradients[0, event] = 0
        hazard_gradients[1, event] = 0
        values[BIAS, 0] += c
        c_masked = splat(c) * v_mask
        for field in range(levels.shape[1]):
            prefetch(slot_by_row, first_level + levels[prefetch_index, field])
            table_row = uint32(first_level + levels[index, field])
            is_new = slot_by_row[table_row] == 0  # used arithmetically, because a branch would be mispredicted
            slot = slot_by_row[table_row] + is_new * slot_count
            slot_by_row[table_row] = slot
            gradient.table_rows[uint32(slot_count)] = table_row
            slot_count += is_new
            store(values, slot * LANES, load(values, slot * LANES) + c_sums - c_masked * load(table, table_row * width))
        for column in range(numbers.shape[1]):
            slot = FIRST_FEATURE + column
            x = splat(numbers[index, column])
            term = x * (c_sums - c_masked * x * load(table, slot * width))
            store(values, slot * LANES, load(values, slot * LANES) + term)
    gradient.slot_count[0] = slot_count


@kernel
def accumulate_log_loss(
    table: np.ndarray,
    bags: BagArrays,
    groups: np.ndarray,
    label: np.ndarray,
    weight: np.ndarray,
    activations: Activations,
    gradient: SparseGradient,
) -> float:
    """Return Σ `weight` · loss over the rows of `groups`, and add its gradient to `gradient`.

    The loss is H for a negative `label`, and −log(1 − e^−H) for a positive one.
    """
    levels = bags.levels
    hazard_gradients = activations.hazard_gradients
    leak_odds = _compute_odds(table[LEAK, 0])
    loss = 0.0
    for group in range(len(groups)):
        run_forward_pass(table, bags, groups[group : group + 1], activations)
        start = event_count = bags.first[0]  # any int64: a literal would compile the callee twice
        for position in range(groups[group, 0], groups[group, 1]):
            row = bags.order[position]
            start = bags.first[row]
            event_count = bags.last[row] - bags.first[row]
            match = bags.match[row] if levels.shape[1] else -1
            hazard = activations.hazards[row]
            p = -math.expm1(-hazard)
            loss += weight[row] * (-math.log(p) if label[row] else hazard)
            hazard_gradient = np.float32(weight[row] * (1 - label[row] / p))
            gradient.values[LEAK, 0] += hazard_gradient * leak_odds / (1 + leak_odds)
            for event in range(event_count):
                is_flagged = match >= 0 and levels[start + event, 0] == match
                hazard_gradients[uint32(is_flagged), event] += hazard_gradient
        _backpropagate_events(table, bags, start, event_count, activations, gradient)
    return loss


@kernel
def apply_adagrad(
    table: np.ndarray,
    squared_gradients: np.ndarray,
    gradient: SparseGradient,
    learning_rate: float,
    damping: np.ndarray,
) -> None:
    """Add −g / (`damping` + √Σg² / `learning_rate`) to `table`, and zero `gradient`.

    `squared_gradients` has two Σg² per table row and `damping` two values: one for w, and one shared by the k factors.
    """
    table_rows = gradient.table_rows
    values = gradient.values
    k = table.shape[1] - 1
    slot_count = gradient.slot_count[0]
    for slot in range(slot_count):
        row = uint32(table_rows[slot])
        prefetch_row = table_rows[min(slot + 2 * PREFETCH_DISTANCE, slot_count - 1)]
        prefetch(squared_gradients, 2 * prefetch_row)
        prefetch(table, (k + 1) * prefetch_row)
        squared_norm = np.float32(0)
        for lane in range(1, k + 1):
            squared_norm += values[slot, lane] * values[slot, lane]
        squared_gradients[row, 0] += values[slot, 0] * values[slot, 0]
        squared_gradients[row, 1] += squared_norm / np.float32(max(k, 1))
        w_divisor = damping[0] + math.sqrt(squared_gradients[row, 0]) / np.float32(learning_rate)
        table[row, 0] -= values[slot, 0] / w_divisor
        v_step = np.float32(1) / (damping[1] + math.sqrt(squared_gradients[row, 1]) / np.float32(learning_rate))
        for lane in range(1, k + 1):
            table[row, lane] -= v_step * values[slot, lane]
        store(values, slot * LANES, splat(0.0))
        gradient.slot_by_row[row] = 0


@kernel
def scatter_add(out: np.ndarray, table_rows: np.ndarray, values: np.ndarray) -> None:
    """Add the leading columns of `values` to `out[table_rows]`."""
    for slot in range(len(table_rows)):
        for lane in range(out.shape[1]):
            out[uint32(table_rows[slot]), lane] += values[slot, lane]
