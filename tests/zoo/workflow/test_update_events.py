"""Updates of models that read an event log, or whose labels come from a log or from a second table."""

import numpy as np
import pandas as pd
import pytest

import zoo
from tests.zoo.logs import generate_click_log
from zoo.datasets import orders

pytestmark = pytest.mark.filterwarnings("ignore::zoo.InputWarning")

LOG = generate_click_log(1800, days=9)
DAY_INDEXES = (LOG["when"] - LOG["when"].min()).dt.days


@pytest.fixture
def options(tmp_path):
    return {"workspace": tmp_path / "workspace", "quiet": True}


def test_update_appends_new_events(options, tmp_path):
    events = LOG[["user", "site", "when"]]
    events[DAY_INDEXES < 6].to_csv(tmp_path / "log.csv", index=False)
    recipe = {
        "data": {"train": LOG[DAY_INDEXES < 6], "label": "click", "time": "when", "categorical": ["user"]},
        "validation": {"last_periods": 1},
        "events": {"log": {"file": str(tmp_path / "log.csv"), "time": "when", "row_time": "when"}},
        "features": {"visits": {"kind": "activity", "events": "log", "by": "user"}},
        "models": {"ftrl": {}},
    }
    parent = zoo.run(recipe, **options).final
    new_rows = LOG[DAY_INDEXES >= 6]
    with pytest.raises(zoo.UserError, match="--events"):
        zoo.update(parent, new_rows, **options)
    updated = zoo.update(parent, new_rows, events=events[DAY_INDEXES >= 6], against=parent, **options).final
    assert np.array_equal(updated.scores()["held out"], zoo.load(parent.model).with_events(events).predict(new_rows))
    model = zoo.load(updated.model)
    assert np.array_equal(model.predict(new_rows), model.with_events(events).predict(new_rows))


def test_update_joins_labels_from_a_second_table(options, tmp_path):
    conversions = LOG[LOG["click"] == 1].assign(at=lambda rows: rows["when"] + pd.Timedelta(hours=2))[["id", "at"]]
    conversions[conversions["at"] < "2024-03-07"].to_csv(tmp_path / "earlier.csv", index=False)
    conversions[conversions["at"] >= "2024-03-05"].to_csv(tmp_path / "later.csv", index=False)
    impressions = LOG[["id", "when", "site"]]
    impressions[DAY_INDEXES < 6].to_csv(tmp_path / "shown.csv", index=False)
    arguments = {"label_from": tmp_path / "earlier.csv", "label_time": "at", "horizon": "1d"}
    recipe = zoo.init(tmp_path / "shown.csv", id="id", time="when", **arguments, **options)
    parent = zoo.train(recipe, "ftrl", set={"data.origin": "2024-03-06 23:00"}, **options).final
    new_rows = impressions[DAY_INDEXES >= 5]
    with pytest.raises(zoo.UserError, match="--label-from"):
        zoo.update(parent, new_rows, **options)
    origin = {"data.origin": "2024-03-09 23:00"}
    updated = zoo.update(parent, new_rows, label_from=tmp_path / "later.csv", set=origin, **options).final
    assert np.array_equal(updated.rows()["label"], LOG["click"][DAY_INDEXES.between(5, 7)])


def test_update_takes_the_newly_mature_snapshots_of_a_log(options, tmp_path):
    orders.generate_dataset(tmp_path, 4000, seed=0)
    log = pd.read_csv(tmp_path / "orders.csv", dtype={"customer": str}, parse_dates=["ordered_at"])
    log = log[["customer", "ordered_at"]].dropna()
    is_new = log["ordered_at"] >= log["ordered_at"].max().normalize() - pd.Timedelta(days=45)
    log[~is_new].to_csv(tmp_path / "earlier.csv", index=False)
    arguments = {"entity": "customer", "time": "ordered_at", "predict": "churn", "horizon": "30d"}
    recipe = zoo.init(tmp_path / "earlier.csv", **arguments, **options)
    parent = zoo.train(recipe, "ftrl", **options).final
    updated = zoo.update(parent, log[is_new], **options).final
    rows = pd.DataFrame({"time": pd.to_datetime(updated.rows()["hour"], unit="h"), "label": updated.rows()["label"]})
    assert rows["time"].nunique() > 1
    for time, labels in rows.groupby("time")["label"]:
        customers = set(log["customer"][log["ordered_at"] < time])
        in_window = log["ordered_at"].between(time, time + pd.Timedelta(days=30), inclusive="left")
        assert (len(labels), labels.sum()) == (len(customers), len(customers - set(log["customer"][in_window])))
    with pytest.raises(zoo.UserError, match="No new label is complete"):
        zoo.update(updated, log, **options)
