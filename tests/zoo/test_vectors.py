"""The SIMD vector intrinsics against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numba.core.errors import TypingError

from zoo.kernels import kernel
from zoo.vectors import (
    clip,
    fma,
    gather_pairs,
    load,
    load_scalar,
    reduce_sum,
    replace_diagonal,
    rsqrt,
    scatter_pairs,
    splat,
    sqrt,
    store,
    transpose,
)

uncached_kernel = kernel(cache=False)
SEQUENCE = np.arange(80, dtype=np.float32)


@uncached_kernel
def apply_arithmetic(values, out):
    a = load(values, 0)
    b = load(values, 16)
    c = load(values, 32)
    results = a + b, a - b, a * b, a / b, sqrt(a), clip(a, splat(1), splat(9.5)), fma(a, b, c), rsqrt(a)
    for row, result in enumerate(results):
        store(out, 16 * row, result)
    return reduce_sum(a), load_scalar(values, 17)


@uncached_kernel
def apply_shuffles(values, out):
    tile = load(values, 0), load(values, 16), load(values, 32), load(values, 48)
    results = transpose(tile) + replace_diagonal(tile, load(values, 64))
    for row, result in enumerate(results):
        store(out, 16 * row, result)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(arrays(np.float32, (3, 16), elements=st.floats(2**-20, 2**20, width=32)))
def test_vector_arithmetic_matches_numpy(numbers):
    a, b, c = numbers
    out = np.empty((8, 16), np.float32)
    assert apply_arithmetic(numbers, out) == (pytest.approx(a.sum(), rel=1e-6), b[1])
    np.testing.assert_array_equal(out[:6], [a + b, a - b, a * b, a / b, np.sqrt(a), a.clip(1, 9.5)])
    np.testing.assert_allclose(out[6], a * b + c, rtol=1e-6)
    np.testing.assert_allclose(out[7], a**-0.5, rtol=4e-4)


def test_tile_shuffles_match_numpy():
    out = np.empty((8, 16), np.float32)
    apply_shuffles(SEQUENCE, out)
    tile = SEQUENCE[:64].reshape(4, 4, 4).copy()
    np.testing.assert_array_equal(out[:4].ravel(), tile.transpose(1, 0, 2).ravel())
    tile[range(4), range(4)] = SEQUENCE[64:].reshape(4, 4)
    np.testing.assert_array_equal(out[4:8].ravel(), tile.ravel())


@uncached_kernel
def swap_columns(table, indices, out):
    first, second = gather_pairs(table, indices, 3)
    store(out, 0, first)
    store(out, 16, second)
    scatter_pairs(table, indices, 3, second, first)


def test_gather_and_scatter_pairs_match_fancy_indexing():
    table = SEQUENCE.reshape(40, 2).copy()
    out = np.empty((2, 16), np.float32)
    indices = np.random.default_rng(0).permutation(40).astype(np.uint32)
    expected = table.copy()
    swap_columns(table, indices, out)
    np.testing.assert_array_equal(out.T, expected[indices[3:19]])
    expected[indices[3:19]] = out.T[:, ::-1]
    np.testing.assert_array_equal(table, expected)


def test_load_rejects_a_strided_array():
    with pytest.raises(TypingError):
        uncached_kernel(lambda numbers: reduce_sum(load(numbers, 0)))(SEQUENCE[::2])
