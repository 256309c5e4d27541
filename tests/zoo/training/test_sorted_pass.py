"""`sort_by` orders groups by value, whatever the order of the training file and of the file to score."""

import numpy as np
import pandas as pd
import pytest

import zoo
from tests.zoo.logs import generate_click_log

COLUMNS = ["when", "site", "ad", "click"]


@pytest.mark.parametrize("sort_by", ["site", "pair"])
def test_sorted_pass_gives_the_same_scores_for_any_order_of_rows(tmp_path, sort_by):
    train = generate_click_log(1500)[COLUMNS]
    train["when"] += pd.to_timedelta(train.index, "s")  # ties in time would keep the order of the file
    test = generate_click_log(200, seed=1)[COLUMNS[:-1]].assign(when=pd.Timestamp("2024-03-08"))
    test.loc[:5, "site"] = ["s0a", "7", "s35x", "a", "zz", "s2b"]
    scores = []
    for seed in range(2):
        recipe = {
            "data": {"train": train.sample(frac=1, random_state=seed), "label": "click", "time": "when"},
            "validation": {"last_periods": 1},
            "features": {"pair": {"kind": "block", "of": ["site", "ad"]}},
            "models": {"ftrl_batch": {"sort_by": sort_by, "features": ["site", "ad"]}},
        }
        options = {"workspace": tmp_path / str(seed), "quiet": True, "tracking": False}
        run = zoo.train(recipe, "ftrl_batch", **options).final
        shuffled = test.sample(frac=1, random_state=seed)
        probabilities = zoo.load(run.run_id, workspace=options["workspace"]).predict(shuffled)
        scores.append(probabilities[shuffled.index.argsort()])
    np.testing.assert_allclose(*scores, rtol=1e-5)
