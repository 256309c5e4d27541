"""Estimates each feature's L2 penalty from the training rows alone, by MacKay's evidence approximation.

A penalty λ is a Gaussian prior of variance 1 / λ. The evidence is stationary where a feature's variance is Σ w² / γ.
γ, the feature's terms of the trace of H (H + Λ)⁻¹, is its effective number of well-determined weights.
"""

import math
from dataclasses import replace

import numpy as np

from zoo_plugins.lbfgs.kernels import dot
from zoo_plugins.lbfgs.optimizer import Lbfgs
from zoo_plugins.lr.loss import CenteredLoss

PERTURBATION = np.float32(0.1)  # small enough for the loss to be quadratic, and well above float32's rounding error
PROBE_ITERATIONS = 6
# Few rows give a small γ, which one probe estimates poorly: probes are added until rows x probes reaches this target.
TARGET_PROBED_ROWS = 100_000
MAX_PROBE_COUNT = 4
# A feature's variance is shrunk toward the pooled variance of its type (numeric or categorical), and that toward the
# initial variance. Each prior counts as this many well-determined weights.
POOLED_PRIOR_COUNT = 4.0
INITIAL_PRIOR_COUNT = 3.0


def estimate_penalties(optimizer: Lbfgs, loss: CenteredLoss, initial_l2: float, seed: int) -> np.ndarray:
    """Return one penalty per feature. `optimizer` must be near its optimum of `loss`; `seed` selects the probes."""
    x = optimizer.point.x
    probe_count = min(MAX_PROBE_COUNT, math.ceil(TARGET_PROBED_ROWS / loss.data.rows))
    gamma_by_probe = [
        loss.sum_by_feature(_estimate_leverage(optimizer, loss, loss.sample_gradient_noise(x, (seed, probe))))
        for probe in range(probe_count)
    ]
    gamma = np.mean(gamma_by_probe, axis=0).clip(0)
    squared_norms = loss.sum_by_feature(x**2)
    pooled_variances = np.empty_like(squared_norms)
    for features in (slice(loss.numeric_count), slice(loss.numeric_count, None)):
        pooled_norm = squared_norms[features].sum() + INITIAL_PRIOR_COUNT / initial_l2
        pooled_variances[features] = pooled_norm / (gamma[features].sum() + INITIAL_PRIOR_COUNT)
    return (gamma + POOLED_PRIOR_COUNT) / (squared_norms + POOLED_PRIOR_COUNT * pooled_variances)


def _estimate_leverage(optimizer: Lbfgs, loss: CenteredLoss, noise: np.ndarray) -> np.ndarray:
    """Return g ⊙ (H + Λ)⁻¹ g for g = `noise`. If g has covariance H, its mean is the diagonal of (H + Λ)⁻¹ H.

    This is Hutchinson's estimator. (H + Λ)⁻¹ g is the displacement of the optimum when g · x is subtracted from the
    objective.
    """
    origin = optimizer.point
    linear_term = origin.gradient + PERTURBATION * noise

    def compute_perturbed_loss(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = loss(x)
        gradient -= linear_term
        return value - dot(linear_term, x - origin.x), gradient

    state = optimizer.to_state() | {"_gradient": -PERTURBATION * noise}
    probe = Lbfgs(replace(optimizer.objective, loss=compute_perturbed_loss), origin.x, state)
    probe.run_iterations(PROBE_ITERATIONS, 0)
    return noise * (probe.point.x - origin.x) / PERTURBATION
