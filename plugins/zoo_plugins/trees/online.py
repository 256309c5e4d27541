"""Tree traversal for online requests, on buffers that are allocated once."""

from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

import numpy as np
from numpy import uint8, uint32, uint64

from zoo.kernels import aligned, kernel
from zoo.plugin import Binned
from zoo_plugins.trees.bit_vectors import WORD_BITS, add_masked, compare_bins
from zoo_plugins.trees.forest import Forest
from zoo_plugins.trees.leaf_masks import LeafMasks, sum_masked_leaves
from zoo_plugins.trees.records import CHILD, CUT, FEATURE, SHIFT


class _OnlineForest:
    """The arrays that online scoring derives from `forest`."""

    def __init__(self, forest: Forest) -> None:
        self.forest = forest
        self.leaf_masks = LeafMasks.from_forest(forest)
        nodes = forest.nodes
        local_indices = np.arange(len(nodes)) - forest.starts[:-1].repeat(np.diff(forest.starts))
        is_leaf = nodes[:, CHILD] == 0
        self.splits = np.column_stack([nodes, local_indices])[~is_leaf].astype(np.uint32)
        self.leaves = local_indices[is_leaf].astype(np.uint32)
        self.leaf_values = forest.values[is_leaf]
        leaf_starts = np.r_[0, is_leaf.cumsum()][forest.starts]
        self.tree_starts = np.column_stack([forest.starts - leaf_starts, leaf_starts]).astype(np.uint64)


_LOCAL_INDEX = 4  # the column of `splits` after those of a node
# By the id of a forest, which its entry keeps alive. An entry lasts while a function of `bind_totals` refers to it.
_online_forests: WeakValueDictionary[int, _OnlineForest] = WeakValueDictionary()


def bind_totals(forest: Forest, initial_total: np.float32, x: Binned, out: np.ndarray) -> Callable[[], object]:
    """Return a function that writes to `out` the sum of `initial_total` and the values of `forest` for `x`."""
    online = _online_forests.get(id(forest)) or _online_forests.setdefault(id(forest), _OnlineForest(forest))
    if len(x) >= WORD_BITS:
        node_masks = np.zeros(int(np.diff(forest.starts).max(initial=1)), np.uint64)
        arrays = (online.splits, online.leaves, online.leaf_values, online.tree_starts, node_masks)
        call = partial(
            _sum_trees_by_word, float(initial_total), x.bins, *arrays, aligned((WORD_BITS,), np.float32), out
        )
    elif masks := online.leaf_masks:
        words = aligned((masks.table.shape[1],), np.uint64)
        call = partial(sum_masked_leaves, float(initial_total), x.bins, *masks, words, out)
    else:
        buffer = np.empty((2, len(forest)), np.uint32)
        row_arrays = (x.bins, forest.nodes, forest.values, forest.starts, buffer)
        call = partial(_sum_trees_by_row, float(initial_total), *row_arrays, out)
    vars(call)["online_forest"] = online
    return call


@kernel(allocates=False)
def _sum_trees_by_word(
    initial_total: float,
    bins: np.ndarray,
    splits: np.ndarray,
    leaves: np.ndarray,
    leaf_values: np.ndarray,
    tree_starts: np.ndarray,
    node_masks: np.ndarray,
    totals: np.ndarray,
    out: np.ndarray,
) -> None:
    """Score 64 rows at a time. Bit i of `node_masks[node]` says whether row i reaches `node` of the current tree."""
    row_count = len(out)
    for tile_start in range(0, row_count, WORD_BITS):
        first_row = min(tile_start, row_count - WORD_BITS)  # the last tile may overlap the one before it
        for row in range(WORD_BITS):
            totals[row] = initial_total
        node_masks[0] = ~uint64(0)
        for tree in range(uint64(len(tree_starts) - 1)):
            next_tree = tree + uint64(1)
            for index in range(tree_starts[tree, 0], tree_starts[next_tree, 0]):
                split = splits[index]
                start = np.int64(split[FEATURE]) * row_count + first_row
                goes_right = compare_bins(bins, start, uint8(split[SHIFT]), uint8(split[CUT]))
                mask = node_masks[split[_LOCAL_INDEX]]
                node_masks[split[CHILD]] = mask & ~goes_right
                node_masks[uint64(split[CHILD]) + uint64(1)] = mask & goes_right
            for index in range(tree_starts[tree, 1], tree_starts[next_tree, 1]):
                add_masked(totals, node_masks[leaves[index]], leaf_values[index])
        for row in range(WORD_BITS):
            out[first_row + row] = totals[row]


@kernel(allocates=False)
def _sum_trees_by_row(
    initial_total: float,
    bins: np.ndarray,
    nodes: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    buffer: np.ndarray,
    out: np.ndarray,
) -> None:
    """Advance all trees one level at a time for each row, so that their loads overlap. Then add in tree order."""
    tree_nodes = buffer[0]
    active_trees = buffer[1]
    for row in range(uint64(len(out))):
        active_count = uint64(0)
        for tree in range(uint64(len(tree_nodes))):
            tree_nodes[tree] = starts[tree]
            active_trees[active_count] = tree
            active_count += uint64(nodes[uint64(starts[tree]), CHILD] != 0)
        while active_count:
            remaining_count = uint64(0)
            for index in range(active_count):
                active_tree = active_trees[index]
                node = nodes[tree_nodes[active_tree]]
                goes_right = uint8(bins[uint32(node[FEATURE]), row] - node[SHIFT]) > node[CUT]
                child = uint64(starts[active_tree] + node[CHILD] + goes_right)
                tree_nodes[active_tree] = child
                active_trees[remaining_count] = active_tree
                remaining_count += uint64(nodes[child, CHILD] != 0)
            active_count = remaining_count
        total = np.float32(initial_total)
        for leaf in tree_nodes:
            total += values[leaf]
        out[row] = total
