"""The memory layout of the factors, and the division of the work on them.

w[level, f] is the k-vector with which a level interacts with field f. Fields are stored in *groups* of four and the k
factors in *slices* of four, both padded with zeros, which have no gradient and so remain zero. One 64-byte cache
*line* holds one slice of one level for one group:

    factors[f // 4, h // 4, level, f % 4, h % 4] = w[level, f][h]

A level does not interact with its own field f, so w[level, f][0] holds its linear weight.

A *work item* is one slice of the field pairs between groups I and J. Work items access disjoint lines, so they can run
in parallel. A *chunk* is a range of work items that sum to one partial score. Chunks depend only on the shape of the
factors, so the order of summation does not depend on the thread count.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from zoo.plugin import Layout

MAX_CHUNK_COUNT = 64


class WorkPlan(NamedTuple):
    """The work items and constants of a model, as a kernel argument."""

    items: np.ndarray  # int64 (work items, 3): groups I <= J, and the slice
    chunk_starts: np.ndarray  # int64 (chunks + 1,): chunk c is `items[chunk_starts[c] : chunk_starts[c + 1]]`
    linear: np.ndarray  # float32 (slices, 4, 4): the constant that multiplies w[level, its field]
    scale: float  # 2 / n, for n fields

    @classmethod
    def from_layout(cls, layout: Layout, k: int, has_linear_term: bool) -> Self:
        """Return the plan for `k` factors per field of `layout`, with linear weights if `has_linear_term`."""
        group_count, slice_count, *_ = compute_factor_shape(layout, k)
        items = [(i, j, h) for i in range(group_count) for j in range(i, group_count) for h in range(slice_count)]
        chunk_count = min(len(items), MAX_CHUNK_COUNT)
        chunk_starts = np.arange(chunk_count + 1) * len(items) // chunk_count
        scale = 2 / len(layout.names)
        linear = np.zeros((slice_count, 4, 4), np.float32)
        if has_linear_term:
            linear[0, :, 0] = 1 / math.sqrt(scale)
        return cls(np.array(items, np.int64), chunk_starts, linear, scale)


def compute_factor_shape(layout: Layout, k: int) -> tuple[int, ...]:
    """Return (groups, slices, levels, 4, 4), the shape of `k` factors per level and field of `layout`."""
    return math.ceil(len(layout.names) / 4), math.ceil(k / 4), layout.levels, 4, 4


def initialize_group(factors: np.ndarray, group: int, layout: Layout, k: int, seed: int) -> None:
    """Draw `factors[group]` from `seed`: uniform on ±0.25 / √`k`, and 0 in the padding and the linear weights."""
    values = np.random.default_rng([seed, group]).random(dtype=np.float32, out=factors[group])
    fields = 4 * group + np.arange(4).reshape(4, 1)
    factor_indices = np.arange(4 * len(values)).reshape(-1, 1, 1, 4)
    is_used = (fields < len(layout.names)) & (factor_indices < k)
    values -= 0.5
    values *= is_used * np.float32(0.5 / math.sqrt(k))
    for field in range(4 * group, min(4 * group + 4, len(layout.names))):
        values[:, layout.offsets[field] : layout.offsets[field + 1], field % 4] = 0
