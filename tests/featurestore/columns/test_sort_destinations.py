"""The external sort's destinations against NumPy."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from zoo_featurestore.columns.sorting import SortKey, compute_destinations


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.sampled_from([2, 7, 2**20, 2**31 - 1]), max_size=5), st.integers(1, 200), st.integers(0, 99))
def test_destinations_are_a_stable_sort(sizes, rows, seed):
    columns = [np.random.default_rng([seed, i]).choice([0, size // 2, size - 1], rows) for i, size in enumerate(sizes)]
    keys = [
        SortKey(size, lambda column=column: np.array_split(column, 3))
        for size, column in zip(sizes, columns, strict=True)
    ]
    assert compute_destinations(keys, rows).argsort().tolist() == np.lexsort([np.arange(rows), *columns[::-1]]).tolist()
