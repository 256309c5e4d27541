"""An update's feature tables against pandas, and the values that its new rows are trained on."""

import numpy as np
import pandas as pd
import pytest

import zoo
from tests.zoo.logs import generate_click_log
from zoo.workflow.update.source_update import SourceUpdate

pytestmark = pytest.mark.filterwarnings("ignore::zoo.InputWarning")

LOG = generate_click_log(1800, days=9).assign(weight=lambda rows: 1 + rows["ad"] / 4)
LOG["day"] = (LOG["when"] - LOG["when"].min()).dt.days
LOG.loc[LOG["day"] == 6, "price"] *= 1000  # overflows the fitted fixed-point unit
FEATURES = {
    "rows": {"kind": "count", "by": ["user", "ad"], "spans": 2},
    "recent": {"kind": "count", "by": "user", "window": "past", "last": 3},
    "yesterday": {"kind": "count", "by": "site", "window": "previous_period"},
    "spend": {"kind": "mean", "by": "user", "of": "price"},
    "rate": {"kind": "likelihood", "by": "user"},
    "idle": {"kind": "since", "by": "user", "time": "when"},
    "labels": {"kind": "history", "by": "user", "time": "when", "length": 3},
}


def train_model(options, features, **data):
    data = {"train": LOG[LOG["day"] < 5], "label": "click", "time": "when", "numeric": ["price"], **data}
    models = {"ftrl": {"features": list(features)}}
    recipe = {"data": data, "validation": {"last_periods": 1}, "features": features, "models": models}
    return zoo.run(recipe, **options).final


def compute_features(run, rows):
    (batch,) = zoo.load(run.model).score_batches(rows, include_ids=False)
    return batch.column_batches[0]


def compute_rates(history, rows):
    sums = history.assign(positive=history["weight"] * history["click"]).groupby("user")[["positive", "weight"]].sum()
    prior = sums["positive"].sum() / sums["weight"].sum()
    return rows["user"].map((sums["positive"] + 10 * prior) / (sums["weight"] + 10)).fillna(prior)


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return {"workspace": tmp_path_factory.mktemp("update-features") / "workspace", "quiet": True}


@pytest.fixture
def training_values(monkeypatch):
    """The column `rate` as each update has passed it to its model."""
    values = []
    update_model = SourceUpdate._update_model

    def record_values(self, model):
        values.append(np.concatenate(list(self.columns.columns["rate"])))
        update_model(self, model)

    monkeypatch.setattr(SourceUpdate, "_update_model", record_values)
    return values


def test_updated_tables_match_pandas(options):
    model = train_model(options, FEATURES, weight="weight")
    noon = pd.Timestamp("2024-03-08 12:00")
    for rows in (LOG[(LOG["day"] >= 5) & (LOG["when"] < noon)], LOG[(LOG["when"] >= noon) & (LOG["day"] < 8)]):
        model = zoo.update(model, rows, **options).final
    history = LOG[LOG["day"] < 8]
    rows = LOG[LOG["day"] == 8]
    by_user = history.groupby("user")
    pair_counts = history.groupby(["user", "ad"]).size().reindex(pd.MultiIndex.from_frame(rows[["user", "ad"]]))
    patterns = by_user["click"].agg(lambda labels: (labels[::-1][:3].to_numpy() + 1) @ [1, 3, 9][: len(labels)])
    expected = {
        "rows": pair_counts.fillna(0) * (LOG["day"] < 5).sum() / len(history),
        "recent": rows["user"].map(history[history["day"] >= 5]["user"].value_counts()).fillna(0),
        "yesterday": rows["site"].map(history[history["day"] == 7]["site"].value_counts()).fillna(0),
        "spend": rows["user"].map(by_user["price"].mean()),
        "rate": compute_rates(history, rows),
        "idle": (rows["when"] - rows["user"].map(by_user["when"].max())).dt.total_seconds(),
        "labels": rows["user"].map(patterns).fillna(0),
    }
    features = compute_features(model, rows)
    for name, values in expected.items():
        np.testing.assert_allclose(features[name], values, rtol=1e-5, err_msg=name)


def test_update_drops_the_periods_beyond_last_periods(options):
    model = train_model(options, {"rate": FEATURES["rate"]}, last_periods=4)
    model = zoo.update(model, LOG[LOG["day"].between(5, 6)], **options).final
    expected = compute_rates(LOG[LOG["day"].between(3, 6)].assign(weight=1), LOG)
    np.testing.assert_allclose(compute_features(model, LOG)["rate"], expected, rtol=1e-5)


@pytest.mark.parametrize(("data", "gap"), [({}, 0), ({"horizon": "1d", "origin": "2024-03-07"}, 1)])
def test_new_rows_are_trained_on_earlier_labels_only(options, training_values, data, gap):
    model = train_model(options, {"rate": FEATURES["rate"]}, **data)
    zoo.update(model, LOG[LOG["day"].between(5, 7)], set={"data.origin": "2024-04-01"}, **options)
    expected = [
        compute_rates(LOG[LOG["day"] < day - gap].assign(weight=1), LOG[LOG["day"] == day]) for day in (5, 6, 7)
    ]
    np.testing.assert_allclose(training_values[0], np.concatenate(expected), rtol=1e-5)
