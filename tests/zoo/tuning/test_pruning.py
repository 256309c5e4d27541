"""The pruning rule of `zoo tune`."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from zoo.tuning import pruning


@settings(derandomize=True, deadline=None)
@given(st.floats(0.002, 1), st.floats(0.3, 3), st.integers(0, 5), st.booleans())
def test_should_prune_spares_a_slow_trial_that_ends_below_the_threshold(rate, power, patience, exponential):
    steps = rate * np.arange(1, 61)
    curve = (0.4 + 0.2 * (np.exp(-steps) if exponential else (1 + steps) ** -power)).tolist()
    assert not any(pruning.should_prune(curve[:step], curve[-1] + 1e-12, 60, patience) for step in range(61))


def test_should_prune_stops_a_trial_that_converges_above_the_threshold():
    curve = (0.45 + 0.2 * np.exp(-0.5 * np.arange(1, 16))).tolist()
    assert pruning.should_prune(curve, 0.42, 60, 2)
