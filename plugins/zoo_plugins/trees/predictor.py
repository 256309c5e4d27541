"""Tree traversal. `nodes` is one tree, or the concatenation of all, in which tree t starts at `starts[t]`."""

import numpy as np
from numpy import uint8, uint64

from zoo.kernels import kernel
from zoo_plugins.trees.records import CHILD, CUT, FEATURE, SHIFT

TILE_SIZE = 4096  # rows that traverse the trees together
MAX_VECTORIZED_NODES = 255  # the first nodes of a tree, whose indices fit in a byte
MIN_VECTORIZED_ROWS = 64  # a smaller tile is traversed row by row from the root


@kernel(allocates=False)
def _traverse_vectorized(bins: np.ndarray, first_row: int, nodes: np.ndarray, row_nodes: np.ndarray) -> None:
    """Evaluate every split within `nodes` on every row. With uint8 `row_nodes`, an instruction covers up to 64 rows."""
    for row in range(len(row_nodes)):
        row_nodes[row] = 0
    for index in range(len(nodes)):
        if 0 < nodes[index, CHILD] < len(nodes):
            column = bins[nodes[index, FEATURE], first_row:]
            parent = uint8(index)
            left_child = uint8(nodes[index, CHILD])
            shift = uint8(nodes[index, SHIFT])
            cut = uint8(nodes[index, CUT])
            for row in range(len(row_nodes)):
                child = uint8(left_child + uint8(uint8(column[row] - shift) > cut))
                row_nodes[row] = max(row_nodes[row], child if row_nodes[row] == parent else uint8(0))


@kernel(allocates=False)
def _traverse_by_level(
    bins: np.ndarray,
    first_row: int,
    nodes: np.ndarray,
    start_nodes: np.ndarray,
    row_nodes: np.ndarray,
    active_rows: np.ndarray,
) -> None:
    """Advance all rows from `start_nodes` to their leaves one level at a time, with no branch or dependent load."""
    active_count = uint64(0)
    for row in range(len(start_nodes)):
        row_nodes[row] = start_nodes[row]
        active_rows[active_count] = row
        active_count += uint64(nodes[start_nodes[row], CHILD] != 0)
    while active_count:
        remaining_count = uint64(0)
        for index in range(active_count):
            row = active_rows[index]
            node = nodes[row_nodes[row]]
            goes_right = uint8(bins[uint64(node[FEATURE]), uint64(first_row + row)] - node[SHIFT]) > node[CUT]
            child = uint64(node[CHILD] + goes_right)
            row_nodes[row] = child
            active_rows[remaining_count] = row
            remaining_count += uint64(nodes[child, CHILD] != 0)
        active_count = remaining_count


@kernel(allocates=False)
def add_tree_values(
    bins: np.ndarray,
    nodes: np.ndarray,
    values: np.ndarray,
    starts: np.ndarray,
    totals: np.ndarray,
    byte_buffer: np.ndarray,
    word_buffer: np.ndarray,
) -> None:
    """Add each tree's leaf `values` for the rows of `bins` to `totals`, in tree order.

    `byte_buffer` is uint8 (TILE_SIZE,), and `word_buffer` is uint16 (2, TILE_SIZE).
    """
    for first_row in range(0, len(totals), TILE_SIZE):
        tile = totals[first_row : first_row + TILE_SIZE]
        for tree in range(len(starts) - 1):
            tree_nodes = nodes[starts[tree] : starts[tree + 1]]
            tree_values = values[starts[tree] :]
            top_nodes = tree_nodes[: MAX_VECTORIZED_NODES if len(tile) >= MIN_VECTORIZED_ROWS else 1]
            _traverse_vectorized(bins, first_row, top_nodes, byte_buffer[: len(tile)])
            if len(top_nodes) == len(tree_nodes):
                for row in range(len(tile)):
                    tile[row] += tree_values[byte_buffer[row]]
            else:
                start_nodes = byte_buffer[: len(tile)]
                _traverse_by_level(bins, first_row, tree_nodes, start_nodes, word_buffer[0], word_buffer[1])
                for row in range(len(tile)):
                    tile[row] += tree_values[word_buffer[0, row]]
