"""Each kernel for online requests gives the bits of the batch traversal."""

import numpy as np
import pytest

from zoo.plugin import Binned
from zoo_plugins.trees.forest import Forest
from zoo_plugins.trees.online import bind_totals
from zoo_plugins.trees.records import CHILD, CUT, FEATURE, SHIFT

FEATURE_COUNT = 5
BIN_COUNT = 20


def generate_tree(random, leaf_count):
    nodes = np.zeros((2 * leaf_count - 1, 4), np.int32)
    leaves = [0]
    for child in range(1, len(nodes), 2):
        node = nodes[leaves.pop(random.integers(len(leaves)))]
        node[[FEATURE, SHIFT, CUT]] = random.integers([FEATURE_COUNT, 2, BIN_COUNT])
        node[CHILD] = child
        leaves += [child, child + 1]
    values = random.normal(size=len(nodes)).astype(np.float32)
    return Forest(nodes, values, np.zeros_like(values), np.array([0, len(nodes)]))


@pytest.mark.parametrize("max_leaf_count", [1, 2, 7, 33, 64, 200])
@pytest.mark.parametrize("row_count", [1, 16, 100])
def test_bind_totals_equals_the_batch_traversal(max_leaf_count, row_count):
    random = np.random.default_rng(max_leaf_count)
    leaf_counts = [max_leaf_count, *random.integers(1, max_leaf_count + 1, 20)]
    forest = Forest.from_forests([generate_tree(random, leaf_count) for leaf_count in leaf_counts])
    x = Binned(random.integers(0, BIN_COUNT, (FEATURE_COUNT, row_count), np.uint8))
    expected = np.full(row_count, -1.3, np.float32)
    forest.add_values(expected, x)
    actual = np.empty(row_count)
    bind_totals(forest, np.float32(-1.3), x, actual)()
    np.testing.assert_array_equal(actual, expected)
