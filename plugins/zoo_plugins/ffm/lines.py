"""Prefetches, gathers and updates the lines of a *plane* of the factors: one group and slice, for all levels."""

from typing import NamedTuple

import numpy as np

from zoo.kernels import prefetch
from zoo.vectors import LANES, fma, inline_kernel, load, load_scalar, rsqrt, splat, store
from zoo_plugins.ffm.slots import PADDING_SLOT_COUNT, Block, Slots, get_multi_valued_range


class AdaGrad(NamedTuple):
    """The optimiser's state and hyperparameters."""

    squared_gradients: np.ndarray  # τ, in the layout of the factors
    learning_rate: float  # α
    l2: float  # λ


class Operand(NamedTuple):
    """Half of a work item: one slice of w[level, f], for the levels of `group` and the fields f of `partner_group`."""

    group: int
    partner_group: int
    slice_index: int


class PrefetchList(NamedTuple):
    """The lines that a later loop reads. Prefetching one per iteration of a row loop hides the memory latency."""

    plane: np.ndarray
    levels: np.ndarray


@inline_kernel
def start_prefetch(table: np.ndarray, slots: Slots, block: Block, operand: Operand) -> PrefetchList:
    """Return the lines of `operand` in `table`, and prefetch those that a loop over the rows of `block` will not."""
    levels = slots.levels[operand.group][slots.bounds[operand.group, 0] : slots.bounds[operand.group, 1]]
    lines = PrefetchList(table[operand.partner_group, operand.slice_index], levels)
    for index in range(block.stop - block.start, len(levels)):
        prefetch_line(lines, index)
    return lines


@inline_kernel
def prefetch_line(lines: PrefetchList, index: int) -> None:
    """Prefetch line `index` of `lines`, if there is one."""
    if index < len(lines.levels):
        prefetch(lines.plane, LANES * load_scalar(lines.levels, index))


@inline_kernel
def gather_lines(factors: np.ndarray, slots: Slots, block: Block, operand: Operand, lines: np.ndarray) -> None:
    """Copy `operand` to its slots in `lines`. A multi-valued field gets Σ value w[level, f]; its values sum to 1."""
    plane = factors[operand.partner_group, operand.slice_index]
    levels = slots.levels[operand.group]
    multi = block.multi
    for slot in range(slots.bounds[operand.group, 0], slots.bounds[operand.group, 1]):
        store(lines, LANES * slot, load(plane, LANES * load_scalar(levels, slot)))
    slot = PADDING_SLOT_COUNT
    for field in get_multi_valued_range(block, operand.group):
        for row in range(block.start, block.stop):
            mean = splat(0)
            for entry in range(multi.starts[field, row], multi.starts[field, row + 1]):
                value = splat(load_scalar(multi.values, entry))
                mean = fma(value, load(lines, load_scalar(slots.entry_offsets, entry)), mean)
            store(lines, LANES * slot, mean)
            slot += 1


@inline_kernel
def apply_gradients(
    factors: np.ndarray, optimizer: AdaGrad, slots: Slots, block: Block, operand: Operand, gradients: np.ndarray
) -> None:
    """Backpropagate the `gradients` of the multi-valued means to their levels, then update each level of `operand`.

    g += λ weight w        τ' = τ + g²        w' = w − α g / √τ'
    """
    multi = block.multi
    slot = PADDING_SLOT_COUNT
    for field in get_multi_valued_range(block, operand.group):
        for row in range(block.start, block.stop):
            g = load(gradients, LANES * slot)
            for entry in range(multi.starts[field, row], multi.starts[field, row + 1]):
                offset = load_scalar(slots.entry_offsets, entry)
                value = splat(load_scalar(multi.values, entry))
                store(gradients, offset, fma(value, g, load(gradients, offset)))
            slot += 1
    plane = factors[operand.partner_group, operand.slice_index]
    tau_plane = optimizer.squared_gradients[operand.partner_group, operand.slice_index]
    levels = slots.levels[operand.group]
    slot_weights = slots.weights[operand.group]
    for slot in range(slots.bounds[operand.group, 0], slots.bounds[operand.group, 1]):
        index = LANES * load_scalar(levels, slot)
        w = load(plane, index)
        penalty = splat(np.float32(optimizer.l2) * load_scalar(slot_weights, slot))
        g = fma(penalty, w, load(gradients, LANES * slot))
        tau = fma(g, g, load(tau_plane, index))
        store(tau_plane, index, tau)
        store(plane, index, fma(g * splat(-optimizer.learning_rate), rsqrt(tau), w))
