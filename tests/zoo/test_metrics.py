"""The metrics against scikit-learn."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from zoo import metrics


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 999), st.integers(1, 4), st.booleans())
def test_metrics_agree_with_scikit_learn(seed, chunk_count, uses_histogram):
    rng = np.random.default_rng(seed)
    label = np.r_[0, 1, rng.integers(0, 2, 200)]
    weight = rng.uniform(0.1, 3, 202)
    probability = (0.3 * label + rng.uniform(0.05, 0.65, 202)).round(2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics, "MAX_EXACT_AUC_ROWS", 100 if uses_histogram else 1000)
        actual = metrics.compute_metrics(
            zip(*(np.array_split(a, chunk_count) for a in (probability, label, weight)), strict=True)
        )
    assert actual.logloss == pytest.approx(log_loss(label, probability, sample_weight=weight))
    assert actual.auc == pytest.approx(roc_auc_score(label, probability, sample_weight=weight))
    assert actual.calibration == pytest.approx((probability * weight).sum() / (label * weight).sum())
