"""Operations on long float32 vectors, accumulated in float64. BLAS results would depend on its thread count."""

import numpy as np

from zoo.kernels import kernel


@kernel(fastmath={"reassoc"})
def dot(a: np.ndarray, b: np.ndarray) -> float:
    """Return `a` · `b`."""
    total = 0.0
    for i in range(len(a)):
        total += np.float64(a[i]) * b[i]
    return total


@kernel(fastmath={"reassoc"})
def add_then_dot(q: np.ndarray, factor: float, a: np.ndarray, b: np.ndarray) -> float:
    """Add `factor` times `a` to `q` in place, and return the new `q` · `b`."""
    total = 0.0
    for i in range(len(q)):
        q[i] += np.float32(factor) * a[i]
        total += np.float64(q[i]) * b[i]
    return total


@kernel(fastmath={"reassoc"})
def add_l2_penalty(gradient: np.ndarray, l2: np.ndarray, x: np.ndarray) -> float:
    """Return the penalty ½ Σ l2ᵢ xᵢ², and add its gradient to `gradient`."""
    total = 0.0
    for i in range(len(x)):
        gradient[i] += l2[i] * x[i]
        total += np.float64(x[i]) * x[i] * l2[i]
    return total / 2
