"""Row weights that undo the down-sampling of negatives."""

import numpy as np


def correct_weights(weights: np.ndarray | float, labels: np.ndarray, negative_rate: float) -> np.ndarray:
    """Return float64 `weights`, divided by `negative_rate` where `labels` is 0.

    If the data keeps the fraction `negative_rate` of its negatives, each one represents 1 / `negative_rate` rows.
    """
    return weights / np.where(labels, 1, negative_rate)
