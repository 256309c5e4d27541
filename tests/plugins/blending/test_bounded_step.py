"""The bounded Newton step, against the Karush-Kuhn-Tucker conditions."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from zoo_plugins.blending import QuadraticModel, solve_bounded_step


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(0, 2**32 - 1), st.integers(1, 8))
def test_bounded_step_satisfies_the_optimality_conditions(seed, size):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(size + 2, size))
    model = QuadraticModel(0.0, rng.normal(size=size), matrix.T @ matrix)
    lower_bounds = rng.choice([0, -0.3, -np.inf], size)
    step = solve_bounded_step(model, lower_bounds)
    gradient = model.gradient + model.hessian @ step
    assert (step >= lower_bounds - 1e-12).all()
    assert (gradient > -1e-9).all()
    np.testing.assert_allclose(gradient[step > lower_bounds + 1e-12], 0, atol=1e-9)


def test_bounded_step_has_minimum_norm_for_a_singular_hessian():
    model = QuadraticModel(0.0, np.array([-1.0, -1.0]), np.ones((2, 2)))
    np.testing.assert_allclose(solve_bounded_step(model, np.zeros(2)), [0.5, 0.5])
