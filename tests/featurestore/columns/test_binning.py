"""Quantile bin_count, against `numpy.searchsorted`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zoo_featurestore.columns import binning

DISTRIBUTIONS = {
    "bell": lambda generator, row_count: generator.normal(size=row_count),
    "counts": lambda generator, row_count: np.floor(np.exp(2 * generator.normal(size=row_count))),
    "long left tail": lambda generator, row_count: -np.exp(9 * generator.normal(size=row_count)),
    "times": lambda generator, row_count: 1.7e18 + 1e5 * generator.random(row_count),
}


def assert_bins_match_searchsorted(values, cuts):
    with np.errstate(over="ignore"):
        neighbors = [np.nextafter(cuts, side) for side in (-np.inf, np.inf)]
    values = np.concatenate([values, cuts, *neighbors, [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]])
    expected = np.where(np.isnan(values), 0, cuts.searchsorted(values) + 1)
    assert np.array_equal(binning.compute_bins(values, binning.build_search_table(cuts)), expected)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("bin_count", [2, 32, 255, 10_000])
def test_compute_bins_matches_searchsorted_for_each_distribution(distribution, bin_count):
    values = DISTRIBUTIONS[distribution](np.random.default_rng(0), 30_000)
    assert_bins_match_searchsorted(values, binning.compute_cuts(values[:20_000], bin_count))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.floats(), max_size=30), st.integers(2, 20))
def test_compute_bins_matches_searchsorted_for_any_floats(floats, bin_count):
    values = np.array(floats, float)
    assert_bins_match_searchsorted(values, binning.compute_cuts(values[::2], bin_count))
