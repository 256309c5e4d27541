"""Each row's gradient and Hessian, quantised and packed into one integer as g 2³² + h.

One addition then updates both sums, and the sums are exact, so they do not depend on the thread count or the order.
The scale makes the sum of |g| over all rows 2³⁰. Since h <= |g|, neither half can overflow.
"""

import numpy as np
from numpy import float32, uint32

from zoo.kernels import kernel

PACKED_GRADIENT_NORM = 2.0**30


@kernel(allocates=False)
def hash_counter(seed: int, index: int) -> uint32:
    """Return 32 pseudorandom bits that depend only on `seed` and `index`."""
    bits = uint32(uint32(index) * uint32(0x9E3779B9) + uint32(seed))
    bits = uint32(uint32(bits ^ (bits >> uint32(16))) * uint32(0x21F0AAAD))
    bits = uint32(uint32(bits ^ (bits >> uint32(15))) * uint32(0x735A2D97))
    return uint32(bits ^ (bits >> uint32(15)))


@kernel(allocates=False)
def unpack_sums(sums: int) -> tuple[float, float]:
    """Return G and H from the packed `sums`."""
    return float(sums >> 32), float(sums & 0xFFFFFFFF)


@kernel(allocates=False, fastmath={"contract"})
def _compute_absolute_error(logit: float32, label: float32) -> float32:
    """Return |y - p| to five digits. exp(z) is a series in z / 64, squared six times: unlike libm's, it vectorises."""
    one = float32(1)
    z = min(max(logit * (label + label - one), float32(-20)), float32(20)) * float32(1 / 64)
    power = one + z * (one + z * (float32(1 / 2) + z * (float32(1 / 6) + z * (float32(1 / 24) + z * float32(1 / 120)))))
    for _ in range(6):
        power *= power
    return one / (one + power)


@kernel(allocates=False, fastmath={"reassoc", "contract"})
def compute_gradient_norm(logits: np.ndarray, label: np.ndarray, weight: np.ndarray) -> float:
    """Return Σ |g| = Σ `weight` |`label` - σ(`logits`)|."""
    norm = 0.0
    for row in range(len(label)):
        norm += float(weight[row]) * _compute_absolute_error(logits[row], label[row])
    return norm


@kernel(allocates=False)
def pack_gradients(
    logits: np.ndarray,
    label: np.ndarray,
    weight: np.ndarray,
    scale: float,
    sample_rate: float,
    min_magnitude: float,
    seed: int,
    packed: np.ndarray,
    order: np.ndarray,
) -> tuple[int, int]:
    """Sample rows at `sample_rate`, write their gradients to `packed` and list them in `order`; return count and sum.

    A row whose |g| times `scale` is below `min_magnitude` is raised to it and sampled proportionally less often, so
    the sums remain unbiased. Rounding is stochastic for the same reason: with many rows, each has only a few units.
    """
    total = np.int64(0)
    for row in range(len(label)):
        bits = hash_counter(seed, row)
        dither = float32(np.int32(bits & uint32(4095))) * float32(1 / 4096)
        error = _compute_absolute_error(logits[row], label[row])
        magnitude = float32(weight[row] * scale) * error
        clamped = max(magnitude, float32(min_magnitude))
        g = np.int32(clamped + dither)
        h = np.int32(clamped * (float32(1) - error) + dither)
        is_sampled = float32(np.int32(bits >> uint32(12))) * clamped < float32(sample_rate * 2**20) * magnitude
        pair = (np.int64(g if label[row] > 0 else -g) << 32) + h if is_sampled else np.int64(0)
        packed[row] = pair
        total += pair
    sampled_count = np.uint64(0)
    for row in range(len(label)):
        order[sampled_count] = row
        sampled_count += np.uint64(packed[row] != 0)  # branchless
    return int(sampled_count), int(total)
