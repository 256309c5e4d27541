"""The random forest's mean prediction when negatives are down-sampled."""

import numpy as np
import pytest

from tests.plugins.tree_samples import bin_features, fit_tree_model, generate_click_rows
from zoo_plugins.rf.model import RandomForest

TRAINING_ROWS = 30_000
NEGATIVE_RATE = 0.15


@pytest.mark.parametrize("correction", ["weights", "odds"])
def test_forest_is_calibrated_with_down_sampled_negatives(correction):
    values, labels = generate_click_rows(TRAINING_ROWS + 10_000, 12, seed=4)
    layout, features = bin_features(values, TRAINING_ROWS)
    labels = labels[:TRAINING_ROWS]
    sampled_rows = np.flatnonzero((labels > 0) | (np.random.default_rng(0).random(TRAINING_ROWS) < NEGATIVE_RATE))
    weights = np.where(labels[sampled_rows] > 0, 1, 1 / NEGATIVE_RATE) if correction == "weights" else None
    model = fit_tree_model(RandomForest, layout, features[sampled_rows], labels[sampled_rows], weights, trees=100)
    probabilities = model.predict(features[TRAINING_ROWS:])
    if correction == "odds":
        odds = NEGATIVE_RATE * probabilities / (1 - probabilities)
        probabilities = odds / (1 + odds)
    assert probabilities.mean() == pytest.approx(labels.mean(), rel=0.03)
