"""One partition's work in a round: apply the new splits to its rows, and add them to the new nodes' histograms.

`order` (uint16) lists the partition's sampled rows by node, ascending within each, and `spans[node]` is a node's range
in it. `histograms` is int64 (len(`nodes`), feature groups, bins * LANES), for the `nodes` that need one in this round.
"""

import numpy as np
from numpy import uint8, uint64

from zoo.kernels import aligned, kernel, prefetch
from zoo.plugin import Binned
from zoo_plugins.trees.records import LANES

PREFETCH_DISTANCE = 32  # in rows


def interleave_features(features: np.ndarray, x: Binned) -> np.ndarray:
    """Return the `features` of `x` as uint8 (groups, rows, LANES). A group's histogram fits in the L1 cache."""
    group_count = -(-len(features) // LANES)
    groups = aligned((group_count, len(x), LANES), np.uint8)
    _copy_interleaved(x.bins, features, groups)
    return groups


@kernel(allocates=False)
def _copy_interleaved(bins: np.ndarray, features: np.ndarray, groups: np.ndarray) -> None:
    for lane in range(len(groups) * LANES):
        column = bins[features[lane % len(features)]]
        group = groups[lane // LANES]
        for row in range(len(column)):
            group[row, lane % LANES] = column[row]


@kernel(allocates=False)
def partition_rows(
    bins: np.ndarray, tree: np.ndarray, parents: np.ndarray, order: np.ndarray, spans: np.ndarray, buffer: np.ndarray
) -> None:
    """Stably partition the rows of each of `parents` in `order`, and set the `spans` of its children.

    To avoid a branch, each row is written both to the left side and to `buffer`, which collects the right side.
    """
    for parent in parents:
        node = tree[parent]
        start = spans[parent, 0]
        stop = spans[parent, 1]
        column = bins[node.feature]
        shift = uint8(node.shift)
        cut = uint8(node.cut)
        rows = order[start:stop]
        left_count = uint64(0)
        for index in range(len(rows)):
            row = rows[index]
            rows[left_count] = row
            buffer[uint64(index) - left_count] = row
            left_count += uint64(uint8(column[row] - shift) <= cut)
        for index in range(len(rows) - np.int64(left_count)):
            rows[left_count + uint64(index)] = buffer[index]
        middle = start + np.int64(left_count)
        spans[node.child, 0] = start
        spans[node.child, 1] = middle
        spans[node.child + 1, 0] = middle
        spans[node.child + 1, 1] = stop


@kernel(allocates=False)
def add_all_features(
    groups: np.ndarray,
    packed: np.ndarray,
    order: np.ndarray,
    spans: np.ndarray,
    nodes: np.ndarray,
    histograms: np.ndarray,
    worker: int,
    worker_count: int,
) -> None:
    """Add the `packed` gradients to `histograms`, for `worker`'s subset of the interleaved feature `groups`.

    The outer loop is over groups, so that a group's rows are read from memory once for all `nodes`.
    """
    for group in range(worker, len(groups), worker_count):
        bins = groups[group]
        for position in range(len(nodes)):
            rows = order[spans[nodes[position], 0] : spans[nodes[position], 1]]
            histogram = histograms[position, group]
            for index in range(len(rows)):
                prefetch_row = rows[uint64(min(index + PREFETCH_DISTANCE, len(rows) - 1))]
                prefetch(bins, prefetch_row * LANES)
                prefetch(packed, prefetch_row)
                row = rows[index]
                pair = packed[row]
                for lane in range(LANES):
                    histogram[uint64(bins[row, lane] * LANES + lane)] += pair


@kernel(allocates=False)
def add_sampled_features(
    bins: np.ndarray,
    node_features: np.ndarray,
    packed: np.ndarray,
    order: np.ndarray,
    spans: np.ndarray,
    nodes: np.ndarray,
    histograms: np.ndarray,
    worker: int,
    worker_count: int,
) -> None:
    """Add the `packed` gradients to `histograms`, for `worker`'s subset of `node_features[node]`.

    Each pass over a node's rows accumulates four features and prefetches the next four.
    """
    stride = 4 * worker_count
    for position in range(len(nodes)):
        rows = order[spans[nodes[position], 0] : spans[nodes[position], 1]]
        features = node_features[nodes[position]]
        for start in range(4 * worker, len(features), stride):
            if features[start] < 0:
                break
            histogram = histograms[position, start // LANES, start % LANES :]
            column_0 = bins[features[start]]
            column_1 = bins[features[start + 1]]
            column_2 = bins[features[start + 2]]
            column_3 = bins[features[start + 3]]
            upcoming = features[start + stride :] if start + stride < len(features) else features
            upcoming_columns = (bins[upcoming[0]], bins[upcoming[1]], bins[upcoming[2]], bins[upcoming[3]])
            for row in rows:
                for column in upcoming_columns:
                    prefetch(column, row)
                pair = packed[row]
                histogram[uint64(column_0[row] * LANES)] += pair
                histogram[uint64(column_1[row] * LANES + 1)] += pair
                histogram[uint64(column_2[row] * LANES + 2)] += pair
                histogram[uint64(column_3[row] * LANES + 3)] += pair
