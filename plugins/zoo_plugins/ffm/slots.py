"""Numbers the distinct levels of a block of rows, so that a work item uses a compact buffer that stays in cache.

A *slot* is one line of that buffer, and each group numbers its slots separately. The first four contain zeros and
serve the padding fields. Next is one slot for each row of each multi-valued field, which receives the weighted mean of
the row's lines, and then one for each distinct level.
"""

from typing import NamedTuple, Self

import numpy as np

from zoo.kernels import aligned
from zoo.vectors import LANES, inline_kernel, load_scalar
from zoo_plugins.fields.arrays import MultiValuedFields

PADDING_SLOT_COUNT = 4


class Block(NamedTuple):
    """Rows `start` up to `stop` of a partition."""

    levels: np.ndarray
    multi: MultiValuedFields
    start: int
    stop: int


class Slots(NamedTuple):
    """The slot assignment of one block. An *offset* is `LANES` times a slot: the flat index of its line."""

    field_offsets: np.ndarray  # uint32 (groups, block rows, 4): the offset for each field of each row
    entry_offsets: np.ndarray  # uint32 (entries,): the offset for each multi-valued entry
    levels: np.ndarray  # uint32 (groups, slots): the level in each slot
    weights: np.ndarray  # float32 (groups, slots): the summed weight of the rows that contain the level
    bounds: np.ndarray  # int64 (groups, 2): the start and stop of the slots that hold levels
    slot_by_level: np.ndarray  # uint32 (all levels,): reset to zeros after each block

    @classmethod
    def allocate(cls, factors: np.ndarray, multi: MultiValuedFields, block_size: int) -> Self:
        """Return the arrays for blocks of `block_size` rows, sized for `factors` and the entries of `multi`."""
        group_count, _, level_count, *_ = factors.shape
        slot_count = PADDING_SLOT_COUNT + 4 * block_size + min(len(multi.levels), level_count)
        return cls(
            np.full((group_count, block_size, 4), LANES * np.arange(PADDING_SLOT_COUNT), np.uint32),
            np.empty(len(multi.levels), np.uint32),
            np.empty((group_count, slot_count), np.uint32),
            np.empty((group_count, slot_count), np.float32),
            np.empty((group_count, 2), np.int64),
            np.zeros(level_count, np.uint32),
        )

    def allocate_lines(self) -> np.ndarray:
        """Return one thread's buffer, float32 (3, slots, 16): the factors of groups I and J, then the gradients."""
        lines = aligned((3, self.levels.shape[1], LANES), np.float32)
        lines[:, :PADDING_SLOT_COUNT] = 0
        return lines


@inline_kernel
def get_multi_valued_range(block: Block, group: int) -> range:
    """Return the indices in `block.multi` of the multi-valued fields of `group`."""
    first_field = 4 * group - block.levels.shape[1]
    return range(max(first_field, 0), min(first_field + 4, len(block.multi.starts)))


@inline_kernel
def _find_or_add_slot(slot_by_level: np.ndarray, levels: np.ndarray, level: int, slot_count: int) -> tuple[int, int]:
    """Return the slot of `level`, and the new `slot_count`."""
    slot = int(load_scalar(slot_by_level, level))
    if slot:
        return slot, slot_count
    slot_by_level[np.uint32(level)] = slot_count
    levels[np.uint32(slot_count)] = level
    return slot_count, slot_count + 1


@inline_kernel
def assign_slots(slots: Slots, block: Block, group: int) -> None:
    """Fill the offsets, levels and bounds of `group` in `slots`, for the rows of `block`."""
    offsets = slots.field_offsets[group]
    levels = slots.levels[group]
    multi = block.multi
    row_count = block.stop - block.start
    single_count = block.levels.shape[1]
    slot_count = PADDING_SLOT_COUNT
    for field in get_multi_valued_range(block, group):
        for row in range(row_count):
            offsets[row, (single_count + field) % 4] = LANES * slot_count
            slot_count += 1
    first_level_slot = slot_count
    for field in range(4 * group, min(4 * group + 4, single_count)):
        for row in range(row_count):
            level = load_scalar(block.levels, (block.start + row) * single_count + field)
            slot, slot_count = _find_or_add_slot(slots.slot_by_level, levels, level, slot_count)
            offsets[np.uint32(row), field & 3] = LANES * slot
    for field in get_multi_valued_range(block, group):
        for entry in range(multi.starts[field, block.start], multi.starts[field, block.stop]):
            slot, slot_count = _find_or_add_slot(slots.slot_by_level, levels, multi.levels[entry], slot_count)
            slots.entry_offsets[entry] = LANES * slot
    slots.bounds[group, 0] = first_level_slot
    slots.bounds[group, 1] = slot_count
    for slot in range(first_level_slot, slot_count):
        slots.slot_by_level[load_scalar(levels, slot)] = 0


@inline_kernel
def sum_slot_weights(slots: Slots, block: Block, group: int, weight: np.ndarray) -> None:
    """Set `slots.weights[group]` to the summed `weight` of the rows of `block` that use each slot."""
    offsets = slots.field_offsets[group]
    slot_weights = slots.weights[group]
    multi = block.multi
    for slot in range(slots.bounds[group, 1]):
        slot_weights[slot] = 0
    for row in range(block.start, block.stop):
        for field in range(4):
            offset = load_scalar(offsets, 4 * (row - block.start) + field)
            slot_weights[np.uint32(offset // LANES)] += load_scalar(weight, row)
    for field in get_multi_valued_range(block, group):
        for row in range(block.start, block.stop):
            for entry in range(multi.starts[field, row], multi.starts[field, row + 1]):
                slot_weights[slots.entry_offsets[entry] // LANES] += weight[row]
