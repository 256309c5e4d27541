"""The detection of incomplete labels from the positive rate per period."""

import numpy as np
import pytest

from zoo_featurestore.dataset.late_labels import PeriodRates, find_rate_collapse

DAYS = np.arange(28)


def sample_rates(probabilities, row_count, seed):
    positive_counts = np.random.default_rng(seed).binomial(row_count, probabilities)
    return PeriodRates(np.arange(len(probabilities)), np.full(len(probabilities), row_count), positive_counts)


@pytest.mark.parametrize("row_count", [20, 500, 1_000_000])
@pytest.mark.parametrize(
    "probabilities",
    [
        pytest.param(np.full(28, 0.05), id="constant"),
        pytest.param(np.linspace(0.3, 0.1, 28), id="linear decline"),
        pytest.param(np.linspace(0.1, 0.5, 28), id="linear increase"),
        pytest.param(0.4 * 0.93**DAYS, id="exponential decline"),
        pytest.param(np.where(DAYS % 7 >= 5, 0.04, 0.1), id="weekends"),
        pytest.param(np.where(DAYS >= 22, 0.14, 0.26 + 0.08 * np.sin(DAYS)), id="season after a varying baseline"),
        pytest.param(np.where(DAYS >= 24, 0.08, 0.1), id="small step"),
    ],
)
def test_find_rate_collapse_accepts_noise_and_drift(probabilities, row_count):
    assert not any(find_rate_collapse(sample_rates(probabilities, row_count, seed)) for seed in range(20))


@pytest.mark.parametrize("mean_delay", [1, 3, 10])
def test_find_rate_collapse_detects_late_conversions(mean_delay):
    observed_share = 1 - np.exp(-(27.5 - DAYS) / mean_delay)
    collapse = find_rate_collapse(sample_rates(0.1 * observed_share, 2000, 0))
    assert collapse.first_period == 27
    assert collapse.rate < collapse.baseline_rate / 2


def test_find_rate_collapse_detects_unfinished_churn_windows():
    churn_probabilities = np.exp(-0.2 * np.minimum(28 - DAYS, 9))
    assert "rises" in find_rate_collapse(sample_rates(churn_probabilities, 500, 0)).describe("day")
