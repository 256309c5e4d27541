"""The logistic function, for use inside kernels."""

import math

from zoo.vectors import inline_kernel


@inline_kernel
def sigmoid(score: float) -> float:
    """Return σ(`score`), with `score` limited to ±30: strictly between 0 and 1, unless `score` is NaN."""
    return 1 / (1 + math.exp(-30.0 if score > 30 else 30.0 if score < -30 else -score))
