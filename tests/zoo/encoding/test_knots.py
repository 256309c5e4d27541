"""Piecewise linear encoding of numbers in a sparse input."""

import numpy as np

from zoo.encoding.sparse import _interpolate_knots


def test_interpolate_knots_matches_linear_interpolation():
    knots = np.array([[-1, 0, 2, np.inf], [0, 1, 2, 3]], np.float32)
    numbers = np.random.default_rng(0).normal(0, 2, (50, 2)).astype(np.float32)
    heights = np.arange(7.0) ** 2
    numbers[0, 1] = np.nan
    actual = _interpolate_knots(numbers, knots, np.array([0, 3, 7]))
    parts = np.interp(numbers[:, 0], knots[0, :3], heights[:3]), np.interp(numbers[:, 1], knots[1], heights[3:])
    np.testing.assert_allclose(
        (heights[actual.levels] * actual.values).reshape(50, 4).sum(1), np.nansum(parts, 0), 1e-5
    )
