"""Trees see a low-cardinality column as orders of its levels, and any other by its out-of-fold encodings."""

import numpy as np
import pandas as pd
import pytest

import zoo


@pytest.mark.filterwarnings("ignore:.*were trained on")
def test_level_order_replaces_only_frequent_persistent_levels(tmp_path):
    generator = np.random.default_rng(0)
    days = generator.integers(10, size=12_000)
    sites = generator.integers(6, size=12_000)
    rates = np.array([0.5, 0.1, 0.4, 0.2, 0.7, 0.3])
    train = pd.DataFrame({
        "when": pd.Timestamp("2024-03-01") + pd.to_timedelta(days, "D"),
        "site": sites,
        "campaign": days,
        "user": generator.integers(1000, size=12_000),
        "y": (generator.random(12_000) < rates[sites]).astype(int),
    })  # fmt: skip
    recipe = {"data": {"train": train, "label": "y", "time": "when"}}
    settings = {"trees": 60, "learning_rate": 0.1, "patience": 0, "column_sample": 1}
    run = zoo.train(recipe, "gbrt", set=settings, workspace=tmp_path, quiet=True).final
    assert run.importance.keys() == {
        "rate order of site",
        "weight order of site",
        *(f"{kind} of {name}" for kind in ("likelihood", "count") for name in ("campaign", "user")),
    }
    rows = train.assign(site=np.where(np.arange(12_000) < 100, 99, sites), when=pd.Timestamp("2024-03-11"))
    probabilities = pd.Series(zoo.load(run).predict(rows.drop(columns="y"))).groupby(rows["site"]).mean()
    np.testing.assert_allclose(probabilities[:6], train.groupby("site")["y"].mean(), atol=0.02)
    assert rates.min() < probabilities[99] < rates.max()
