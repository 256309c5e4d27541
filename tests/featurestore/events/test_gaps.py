"""The longest gap between events."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from zoo_featurestore.events.gaps import find_longest_gap


@settings(max_examples=50, deadline=None, derandomize=True)
@given(times=st.lists(st.integers(-100_000, 100_000), min_size=1, max_size=40), chunk_count=st.integers(1, 4))
def test_longest_gap_equals_largest_difference_of_sorted_times(times, chunk_count):
    chunks = np.array_split(np.array(times, np.int32), chunk_count)
    assert find_longest_gap(chunks, min(times), max(times)) == np.diff(sorted(times)).max(initial=0)
