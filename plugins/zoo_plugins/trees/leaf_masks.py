"""Finds one row's leaf in every tree with one table row per feature, as in QuickScorer (Lucchese et al. 2015).

A tree has one bit per leaf. For each feature and bin, the table has the leaves that no split on that feature excludes,
so the AND of a row's table rows leaves exactly one bit in each tree.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy import uint64

from zoo.kernels import aligned, kernel
from zoo_plugins.trees.bit_vectors import WORD_BITS, count_trailing_zeros
from zoo_plugins.trees.forest import Forest
from zoo_plugins.trees.records import CHILD, CUT, FEATURE, SHIFT

MAX_TABLE_BYTES = 4 << 20  # a larger table does not stay in the CPU cache, and traversal is faster
_BIN_COUNT = 256
_WORDS_PER_CACHE_LINE = 8


class LeafMasks(NamedTuple):
    """The table of a forest."""

    features: np.ndarray  # int64: those that have a split
    table_rows: np.ndarray  # uint32 (features, bins): bins that every split treats alike share a row
    table: np.ndarray  # uint64 (table rows, words)
    leaf_values: np.ndarray  # float32 (trees, bits per tree)

    @classmethod
    def from_forest(cls, forest: Forest) -> Self | None:
        """Return the table of `forest`, or None if it has no split or the table is too large."""
        nodes = forest.nodes
        splits = np.flatnonzero(nodes[:, CHILD])
        if not len(splits):
            return None
        max_leaf_count = int(np.diff(forest.starts).max() + 1) // 2
        tree_bits = 1 << (max_leaf_count - 1).bit_length()
        features, feature_indices = np.unique(nodes[splits, FEATURE].astype(np.int64), return_inverse=True)
        is_boundary = np.zeros((len(features), _BIN_COUNT + 2), bool)
        is_boundary[:, :2] = True  # bin 0, which is missing, may be on either side
        is_boundary[feature_indices, nodes[splits, CUT] + nodes[splits, SHIFT] + 1] = True
        is_boundary = is_boundary[:, :_BIN_COUNT]
        word_count = -(-len(forest) * tree_bits // (WORD_BITS * _WORDS_PER_CACHE_LINE)) * _WORDS_PER_CACHE_LINE
        if tree_bits > WORD_BITS or 8 * word_count * is_boundary.sum() > MAX_TABLE_BYTES:
            return None
        table_rows = (is_boundary.cumsum() - 1).astype(np.uint32).reshape(is_boundary.shape)
        table = aligned((int(is_boundary.sum()), word_count), np.uint64)
        table[:] = np.iinfo(np.uint64).max
        masks = cls(features, table_rows, table, np.zeros((len(forest), tree_bits), np.float32))
        node_features = np.zeros(len(nodes), np.int64)
        node_features[splits] = feature_indices
        subtree_leaves = np.zeros(len(nodes), np.uint64)
        _fill_table(nodes, forest.values, forest.starts, node_features, subtree_leaves, *masks[1:])
        return masks


@kernel(allocates=False)
def _fill_table(
    nodes: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    node_features: np.ndarray,
    subtree_leaves: np.ndarray,
    table_rows: np.ndarray,
    table: np.ndarray,
    leaf_values: np.ndarray,
) -> None:
    tree_bits = leaf_values.shape[1]
    for tree in range(len(leaf_values)):
        word, first_bit = divmod(tree * tree_bits, WORD_BITS)
        leaf_count = 0
        for node in range(starts[tree + 1] - 1, starts[tree] - 1, -1):  # children follow their parent
            if not nodes[node, CHILD]:
                leaf = min(leaf_count, tree_bits - 1)
                subtree_leaves[node] = uint64(1) << uint64(first_bit + leaf)
                leaf_values[tree, leaf] = values[node]
                leaf_count += 1
                continue
            left = starts[tree] + nodes[node, CHILD]
            subtree_leaves[node] = subtree_leaves[left] | subtree_leaves[left + 1]
            for bin_index in range(_BIN_COUNT):
                goes_right = (bin_index - nodes[node, SHIFT]) % _BIN_COUNT > nodes[node, CUT]
                excluded_leaves = subtree_leaves[left if goes_right else left + 1]
                table[table_rows[node_features[node], bin_index], word] &= ~excluded_leaves


@kernel(allocates=False)
def sum_masked_leaves(
    initial_total: float,
    bins: np.ndarray,
    features: np.ndarray,
    table_rows: np.ndarray,
    table: np.ndarray,
    leaf_values: np.ndarray,
    words: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write `initial_total` plus each row's leaf values, in tree order, to `out`. `words` holds one table row."""
    tree_bits = uint64(leaf_values.shape[1])
    for row in range(uint64(len(out))):
        for word in range(uint64(len(words))):
            words[word] = ~uint64(0)
        for index in range(uint64(len(features))):
            table_row = table_rows[index, bins[uint64(features[index]), row]]
            for word in range(uint64(len(words))):
                words[word] &= table[table_row, word]
        total = np.float32(initial_total)
        for tree in range(uint64(len(leaf_values))):
            bit = tree * tree_bits
            leaf = count_trailing_zeros(words[bit >> uint64(6)] >> (bit & uint64(63)) | uint64(1) << uint64(63))
            total += leaf_values[tree, leaf & (tree_bits - uint64(1))]
        out[row] = total
