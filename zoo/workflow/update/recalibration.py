"""Recalibrates an ensemble on its members' out-of-time predictions for the new rows.

The parent's validation rows are not stored with a model. Its ensemble stands in for them as a prior: each new row is
also counted with the parent's probability as a soft label. One day's rate thus moves the calibration only part way.
"""

import math

import numpy as np

from zoo.core.model import Ensemble, State
from zoo.scoring.ensemble_step import predict_ensemble

PRIOR_WEIGHT = 4.0  # of the parent's ensemble, relative to the new rows
MIN_PRIOR_ROWS = 20_000  # so that a few new rows cannot outweigh it
MAX_SAMPLE_ROWS = 1 << 16


def recalibrate_ensemble(
    model: Ensemble, state: State, predictions: np.ndarray, label: np.ndarray, weight: np.ndarray
) -> State:
    """Return the state of `model` refitted from `state` on the (rows, members) `predictions`, `label` and `weight`."""
    repeat_count = math.ceil(MIN_PRIOR_ROWS / PRIOR_WEIGHT / len(label))
    prior = predict_ensemble(model, state, predictions, 1.0)
    positive_share = (label + repeat_count * PRIOR_WEIGHT * prior) / (1 + repeat_count * PRIOR_WEIGHT)
    class_weights = np.concatenate([weight * (1 - positive_share), weight * positive_share])
    classes = np.repeat(np.array([0, 1], np.float32), len(label))
    return model.fit(
        np.tile(predictions, (2 * repeat_count, 1)),
        np.tile(classes, repeat_count),
        np.tile(class_weights, repeat_count),
    )
