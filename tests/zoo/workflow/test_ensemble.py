"""An ensemble's treatment of drift, and its fallback to fixed weights."""

import numpy as np
import pandas as pd
import pytest

import zoo


def generate_drifting_rows():
    """The base rate rises steeply with time, and no feature is informative."""
    generator = np.random.default_rng(0)
    hours = pd.to_timedelta(generator.integers(0, 24 * 200, 2000), "h")
    frame = pd.DataFrame({
        "spend": generator.lognormal(3, 1, 2000).round(2),
        "score": generator.random(2000).round(3),
        "plan": generator.choice(list("abcde"), 2000),
        "at": hours + pd.Timestamp("2024-03-01"),
    })  # fmt: skip
    return frame.assign(y=(generator.random(2000) < 0.05 + 0.7 * frame["at"].rank(pct=True)).astype(int))


@pytest.mark.parametrize("validation", [{}, {"spans": 5}])
@pytest.mark.parametrize("plugin", ["logit", "stacking"])
def test_ensemble_is_never_much_worse_than_its_members(tmp_path, validation, plugin):
    recipe = {
        "data": {"train": generate_drifting_rows(), "label": "y", "time": "at", "numeric": ["spend", "score"]},
        "validation": validation,
        "models": {"lr": {}, "ftrl": {}},
        "ensemble": {"plugin": plugin},
    }
    *members, blend = zoo.run(recipe, workspace=tmp_path, quiet=True).runs
    assert blend.logloss <= 1.01 * max(member.logloss for member in members)
    if plugin == "logit":
        assert blend.logloss <= 1.005 * min(member.logloss for member in members)
        assert blend.auc >= min(member.auc for member in members) - 0.01
    assert min(member.logloss for member in members) > blend.constant_logloss


def test_ensemble_discounts_the_base_rate_of_one_period(tmp_path):
    rng = np.random.default_rng(0)
    day = np.arange(70_000) // 10_000
    site = rng.integers(10, size=len(day))
    probability = (0.1 + 0.02 * site) * np.where(day == 5, 1.2, 1)
    log = pd.DataFrame(
        {"when": pd.to_datetime(day, unit="D"), "site": site, "click": rng.random(len(day)) < probability}
    )
    recipe = {"data": {"label": "click", "time": "when"}, "models": {"lr": {}}, "ensemble": {"plugin": "logit"}}
    result = zoo.run(recipe, train=log[day < 6], test=log[day == 6], workspace=tmp_path, quiet=True)
    assert result.runs[0].calibration < 0.87
    assert result.final.scores()["test"].mean() < 1.1 * probability[day == 6].mean()
