"""The feature contributions of `predict --explain`."""

import numpy as np
import pytest

import zoo
from tests.zoo.logs import generate_click_log
from tests.zoo.scoring.click_runs import NEW, TRAIN, train_run
from zoo.metrics import logit


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_run(tmp_path_factory.mktemp("explain"), {"models": {"lr": {}}}, test=NEW)


def test_contribution_is_change_from_typical_values(run):
    model = zoo.load(run)
    table = zoo.predict(run, NEW[:50], explain=True, top=9).to_pandas()
    assert list(table)[:4] == ["id", "click", "feature_1", "contribution_1"]
    names = table.filter(like="feature_").to_numpy()
    contributions = table.filter(like="contribution_").to_numpy()
    assert names.shape == (50, 4)
    assert (np.diff(np.abs(contributions)) <= 0).all()
    prices = np.sort(TRAIN["price"].to_numpy())[[400, 1200, 2000, 2800, 3600]]
    baseline = np.mean([logit(model.predict(NEW[:50].assign(price=price))) for price in prices], axis=0)
    np.testing.assert_allclose(contributions[names == "price"], logit(table["click"].to_numpy()) - baseline, atol=1e-4)
    single_row = zoo.predict(run, NEW[7:8], explain=True, top=9).to_pandas()
    assert single_row.iloc[0].tolist() == table.iloc[7].tolist()


def test_explain_attributes_event_bag_to_its_keys(tmp_path):
    log = tmp_path / "log.csv"
    generate_click_log(3000, seed=3)[["user", "when", "site"]].to_csv(log, index=False)
    tables = {
        "events": {"log": {"file": log, "time": "when", "cutoff": "end"}},
        "features": {"past": {"kind": "bag", "events": "log", "by": ["user", "site"]}},
        "models": {"mifm": {"features": ["past"]}},
    }
    run = train_run(tmp_path, tables, train=TRAIN[:500])
    table = zoo.predict(run, NEW[:100], explain=True, quiet=True).to_pandas()
    assert {*table["feature_1"], *table["feature_2"]} == {"user", "site"}
    assert table["contribution_1"].nunique() > 20


@pytest.mark.parametrize(
    "models",
    [
        {"models": {"gbrt": {"trees": 50}}},
        {"models": {"ftrl_batch": {"sort_by": "ad"}}},
        {"models": {"ffm": {"epochs": 5}, "ftrl": {}}, "ensemble": {"plugin": "logit"}},
    ],
)
def test_explain_ranks_causal_feature_first(models, tmp_path):
    probability = np.where(TRAIN["site"] == "s3", 0.95, 0.15)
    train = TRAIN.assign(click=(np.random.default_rng(1).random(4000) < probability).astype(int))
    rows = NEW[NEW["site"] == "s3"]
    table = zoo.predict(train_run(tmp_path, models, train=train), rows, explain=True, quiet=True).to_pandas()
    assert ((table["feature_1"] == "site") & (table["contribution_1"] > 0)).mean() > 0.9
