"""Refreshes the leaf values of a boosted forest on new rows. The splits, and so the model's size, stay the same.

Each tree in order takes one shrunken Newton step on the loss of all rows, earlier and new. The earlier rows' gradient
is taken as 0, and their Hessian as that of the new rows in the same leaf, scaled by the row counts:

    value += LEARNING_RATE · G / (H / share + l2),   where share = new rows / all rows
"""

from dataclasses import replace
from functools import partial

import numpy as np

from zoo.kernels import kernel
from zoo.plugin import Binned, Input, Partition
from zoo_plugins.trees.forest import Forest

LEARNING_RATE = 0.1
TREES_PER_PASS = 5  # these share one gradient; their number times LEARNING_RATE must not exceed 1
MIN_L2 = 1.0


@kernel(allocates=False)
def _add_node_sums(row_nodes: np.ndarray, gradient: np.ndarray, hessian: np.ndarray, sums: np.ndarray) -> None:
    """Add each row's `gradient` and `hessian` to `sums[node]`, float64 (nodes, 2), for its float32 node index."""
    for row in range(len(row_nodes)):
        node = np.uint32(row_nodes[row])
        sums[node, 0] += gradient[row]
        sums[node, 1] += hessian[row]


def _sum_partition(forest: Forest, trees: range, partition: Partition[Binned], logits: np.ndarray) -> np.ndarray:
    """Return G and H, float64 (nodes of `trees`, 2). The values of `forest` are each node's index within its tree."""
    probability = 1 / (1 + np.exp(-logits.clip(-30, 30)))
    gradient = partition.weight * (partition.label - probability)
    hessian = partition.weight * probability * (1 - probability)
    starts = forest.starts[trees.start : trees.stop + 1] - forest.starts[trees.start]
    sums = np.zeros((starts[-1], 2))
    for tree, start in zip(trees, starts, strict=False):
        row_nodes = np.zeros(len(logits), np.float32)
        forest.add_values(row_nodes, partition.x, tree, tree + 1)
        _add_node_sums(row_nodes, gradient, hessian, sums[start:])
    return sums


def refresh_leaves(forest: Forest, data: Input[Binned], logits: list[np.ndarray], share: float, l2: float) -> Forest:
    """Return `forest` with its leaf values moved toward `data`, which is `share` of all rows that it has seen.

    `logits` holds the initial float32 logits of each partition, without any tree, and is overwritten.
    """
    node_indexes = np.arange(len(forest.values)) - forest.starts[:-1].repeat(np.diff(forest.starts))
    index_forest = replace(forest, values=node_indexes.astype(np.float32))
    changes = replace(forest, values=np.zeros_like(forest.values))
    add_pending_values = forest.add_values
    for first_tree in range(0, len(forest), TREES_PER_PASS):
        trees = range(first_tree, min(first_tree + TREES_PER_PASS, len(forest)))
        nodes = slice(forest.starts[trees.start], forest.starts[trees.stop])
        sums = np.zeros((nodes.stop - nodes.start, 2))
        for partition, partition_logits in zip(data, logits, strict=True):
            add_pending_values(partition_logits, partition.x)
            sums += _sum_partition(index_forest, trees, partition, partition_logits)
        changes.values[nodes] = LEARNING_RATE * sums[:, 0] / (sums[:, 1] / share + max(l2, MIN_L2))
        add_pending_values = partial(changes.add_values, start=trees.start, stop=trees.stop)
    return replace(forest, values=forest.values + changes.values)
