"""Fitted trees, concatenated in flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from zoo.plugin import Binned, State, check_array, check_offsets, require_stored
from zoo_plugins.state_checks import check_parameters
from zoo_plugins.trees.records import CHILD, CUT, FEATURE, SHIFT
lazy from zoo_plugins.trees.predictor import TILE_SIZE, add_tree_values

TREES_PER_CALL = 128  # bounds the duration of a kernel call, which Ctrl-C cannot interrupt
MAX_TREE_NODES = 65_535  # the predictor stores node indices as uint16


@dataclass(frozen=True)
class Forest:
    """A sequence of trees. `records.py` describes the columns of `nodes`; a child index is relative to its root."""

    nodes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), np.int32))
    values: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    gains: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    starts: np.ndarray = field(default_factory=lambda: np.zeros(1, np.int64))  # each tree's root, and then the end

    @classmethod
    def from_node_records(cls, tree: np.ndarray, gain_unit: float) -> Self:
        """Return a forest of one `tree`, an array of `NODE_DTYPE` whose gains are multiples of `gain_unit`."""
        is_internal = tree["child"] > 0
        nodes = tree.view(np.int32).reshape(len(tree), -1)[:, :4].copy()
        nodes[~is_internal] = (0, 0, 255, 0)  # no bin exceeds a leaf's cut
        gains = (tree["gain"] * is_internal / gain_unit).astype(np.float32)
        return cls(nodes, tree["value"].astype(np.float32), gains, np.array([0, len(tree)]))

    @classmethod
    def from_state(cls, state: State, feature_count: int) -> Self:
        """Return the forest in `state`. Raise `CorruptFileError` unless each tree is valid for `feature_count`.

        Both children of a node must follow it within its tree, so every path ends at a leaf.
        """
        nodes = check_array("nodes", state["nodes"], dtype=np.int32, shape=(None, 4))
        values = check_parameters(state, "values", (len(nodes),))
        gains = check_array("gains", state["gains"], dtype=np.float32, shape=(len(nodes),))
        starts = check_offsets("starts", check_array("starts", state["starts"], dtype=np.int64), len(nodes))
        sizes = check_array("tree sizes", np.diff(starts), minimum=1, maximum=MAX_TREE_NODES)
        is_internal = nodes[:, CHILD] != 0
        check_array("node features", nodes[is_internal, FEATURE], minimum=0, maximum=feature_count - 1)
        check_array("leaf features", nodes[~is_internal, FEATURE], minimum=0, maximum=0)
        check_array("node shifts", nodes[:, SHIFT], minimum=0, maximum=1)
        check_array("node cuts", nodes[:, CUT], minimum=-1, maximum=255)
        indices = np.arange(len(nodes)) - starts[:-1].repeat(sizes)
        is_forward = (indices < nodes[:, CHILD]) & (nodes[:, CHILD] < sizes.repeat(sizes) - 1)
        message = "has a child index that is not later in its parent's tree"
        require_stored(is_forward[is_internal].all(), "nodes", message)
        return cls(nodes, values, gains, starts)

    def to_state(self) -> dict[str, np.ndarray]:
        """Return the arrays to store, under their keys in the stored format."""
        return {"nodes": self.nodes, "values": self.values, "gains": self.gains, "starts": self.starts}

    @classmethod
    def from_forests(cls, forests: Sequence[Forest]) -> Self:
        """Return the concatenation of `forests`."""
        sizes = np.concatenate([[0], *(forest.starts[1:] - forest.starts[:-1] for forest in forests)])
        return cls(
            np.concatenate([forest.nodes for forest in forests]),
            np.concatenate([forest.values for forest in forests]),
            np.concatenate([forest.gains for forest in forests]),
            sizes.cumsum(),
        )

    def __len__(self) -> int:
        return len(self.starts) - 1

    def add_values(self, totals: np.ndarray, x: Binned, start: int = 0, stop: int | None = None) -> None:
        """Add the values that trees `start` up to `stop` give the rows of `x` to `totals`, float32 (rows,)."""
        starts = self.starts if stop is None else self.starts[: stop + 1]
        byte_buffer = np.empty(TILE_SIZE, np.uint8)
        word_buffer = np.empty((2, TILE_SIZE), np.uint16)
        batch_size = TREES_PER_CALL * max(1, TILE_SIZE // max(1, len(x)))
        for tree in range(start, len(starts) - 1, batch_size):
            batch_starts = starts[tree : tree + batch_size + 1]
            add_tree_values(x.bins, self.nodes, self.values, batch_starts, totals, byte_buffer, word_buffer)

    def find_leaves(self, x: Binned) -> np.ndarray:
        """Return the leaf index of each row of `x` in each tree, by predicting with the indices as leaf values."""
        leaves_before = np.concatenate([[0], np.cumsum(self.nodes[:, CHILD] == 0)])
        leaf_indices = leaves_before[:-1] - np.repeat(leaves_before[self.starts[:-1]], np.diff(self.starts))
        index_forest = replace(self, values=leaf_indices.astype(np.float32))
        leaves = np.zeros((len(self), len(x)), np.float32)
        for tree, tree_leaves in enumerate(leaves):
            index_forest.add_values(tree_leaves, x, tree, tree + 1)
        return leaves.T.astype(np.int32, order="C")
