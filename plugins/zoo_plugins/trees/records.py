"""The record types and constants shared by the tree kernels."""

import numpy as np

LANES = 16  # features interleaved in a histogram, which is int64 (feature groups, bins, LANES)

# A fitted tree is int32 (nodes, 4). A row goes to `child + 1` if uint8(bin - shift) > cut, and otherwise to `child`:
# a shift of 1 wraps the missing bin around to 255, and so sends it right. A leaf's child is 0. Parents come first.
FEATURE, SHIFT, CUT, CHILD = range(4)

# A node of a growing tree. Its first four fields are the columns above; until it is split, they hold its best split.
NODE_DTYPE = np.dtype(
    [
        ("feature", np.int32),
        ("shift", np.int32),
        ("cut", np.int32),
        ("child", np.int32),
        ("depth", np.int32),
        ("slot", np.int32),  # the index of its cumulative histogram
        ("sums", np.int64),  # G and H, packed
        ("left_sums", np.int64),  # the same for the left side of the split
        ("value", np.float64),
        ("gain", np.float64),
    ]
)

# The settings of one tree's split search.
SPLIT_SETTINGS_DTYPE = np.dtype(
    [
        ("seed", np.int64),
        ("uses_subtraction", np.int64),
        ("max_depth", np.int64),
        ("min_leaf", np.int64),
        ("max_cuts", np.int64),
        ("l2", np.float64),  # in the units of the packed sums
        ("cut_penalty", np.float64),  # in the same units; infinite if only the sampled cuts are searched
        ("inherit", np.float64),  # a node's prior is this fraction of its parent's value
    ]
)
