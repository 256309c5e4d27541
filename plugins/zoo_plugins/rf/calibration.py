"""Platt scaling of a forest on its out-of-bag predictions:  logit p' = intercept + slope · logit p.

A leaf's rate is a ratio of two small sums, and so is biased when the classes have unequal weights. An average of leaves
is also shrunk toward the base rate, which biases the correction for down-sampled negatives. Both are measured on the
rows that a tree did not sample.
"""

from collections.abc import Iterable

import numpy as np

from zoo.plugin import Binned, Partition

MAX_LOGIT = 24
BINS_PER_LOGIT = 64
BIN_COUNT = 2 * MAX_LOGIT * BINS_PER_LOGIT + 1
MIN_SLOPE = 0.75  # with few trees, or with duplicated rows, out-of-bag predictions misstate the slope
MAX_SLOPE = 1.5
SLOPE_PRECISION = 25.0  # of a Gaussian prior around 1, in rows
NEWTON_ITERATIONS = 25


def compute_logits(probabilities: np.ndarray) -> np.ndarray:
    """Return the logits of `probabilities`, which are strictly between 0 and 1."""
    return np.log(probabilities / (1 - probabilities))


def apply_calibration(calibration: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Return the probabilities that `calibration`, (intercept, slope), gives to `logits`."""
    intercept, slope = calibration
    return 1 / (1 + np.exp(-(intercept + slope * logits).clip(-30, 30)))


def build_histogram(partition: Partition[Binned], is_out_of_bag: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return the out-of-bag weight of `partition` by label and by the logit of `probabilities`: (2, bins)."""
    logits = compute_logits(probabilities).clip(-MAX_LOGIT, MAX_LOGIT)
    bins = np.rint((logits + MAX_LOGIT) * BINS_PER_LOGIT).astype(np.intp)
    cells = bins + BIN_COUNT * partition.label.astype(np.intp)
    return np.bincount(cells, np.where(is_out_of_bag, partition.weight, 0), 2 * BIN_COUNT).reshape(2, BIN_COUNT)


def fit_calibration(histograms: Iterable[np.ndarray], base_rate: float, row_count: int) -> np.ndarray:
    """Return (intercept, slope) from the partitions' `histograms`; (0, 1) if a class has no out-of-bag row.

    Each class is rescaled to its fraction of the `row_count` training rows, given by `base_rate`.
    """
    histogram = sum(histograms, np.zeros((2, BIN_COUNT)))
    class_weights = histogram.sum(axis=1)
    if not class_weights.all():
        return np.array([0.0, 1.0])
    positives = histogram[1] * (row_count * base_rate / class_weights[1])
    weights = positives + histogram[0] * (row_count * (1 - base_rate) / class_weights[0])
    logits = np.arange(BIN_COUNT) / BINS_PER_LOGIT - MAX_LOGIT
    calibration = np.array([0.0, 1.0])
    for _ in range(NEWTON_ITERATIONS):
        probabilities = apply_calibration(calibration, logits)
        residuals = positives - weights * probabilities
        curvatures = weights * probabilities * (1 - probabilities)
        # About this centre the Hessian is diagonal, so the slope can be clipped without disturbing the mean.
        center = (curvatures * logits).sum() / curvatures.sum()
        offsets = logits - center
        slope = calibration[1]
        slope_gradient = (residuals * offsets).sum() - SLOPE_PRECISION * (slope - 1)
        slope_curvature = (curvatures * offsets**2).sum() + SLOPE_PRECISION
        slope_step = np.clip(slope + slope_gradient / slope_curvature, MIN_SLOPE, MAX_SLOPE) - slope
        center_step = np.clip(residuals.sum() / curvatures.sum(), -1, 1)
        calibration += (center_step - slope_step * center, slope_step)
    return calibration
