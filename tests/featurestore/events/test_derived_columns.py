"""Computed columns, side tables joined to events, the lag, and columns that are hidden until a later time."""

import numpy as np
import pandas as pd
import pytest

from tests.featurestore.event_logs import DAY, START, generate_log, generate_rows, materialize_frame, open_event_store
from zoo_featurestore.errors import UserError

ITEMS = {"file": "items.csv", "key": "item", "columns": ["aisle", "weight"], "numeric": ["weight"]}
BY_USER = {"by": "user", "actions": "any"}


def test_joined_and_computed_columns_equal_a_prepared_log(tmp_path):
    log = generate_log(0)
    items = pd.DataFrame(
        {"item": np.arange(5, 22).astype(str), "aisle": np.arange(17) % 3, "weight": np.arange(17) / 2}
    )
    rows = generate_rows(0).assign(aisle=np.arange(30) % 3)
    features = {"f": BY_USER | {"by": ["user", "aisle"], "overall": ["count", "sum(cost)", "distinct(band)"]}}
    spec = {
        "row_time": "now",
        "numeric": ["paid", "cost"],
        "tables": {"items": ITEMS},
        "computed": {"band": "cost > 100", "cost": "paid * weight"},
        "where": "weight IS DISTINCT FROM 1",
    }
    items.to_csv(tmp_path / "items.csv", index=False)
    store = open_event_store(tmp_path, rows, log, features, spec)
    prepared = log.merge(items, how="left", on="item").query("weight != 1").eval("cost = paid * weight")
    prepared["band"] = (prepared["cost"] > 100).where(prepared["cost"].notna())
    prepared_spec = {"row_time": "now", "numeric": ["paid", "cost"]}
    expected = materialize_frame(
        open_event_store(tmp_path / "prepared", rows, prepared, features, prepared_spec), ["f"]
    )
    pd.testing.assert_frame_equal(materialize_frame(store, ["f"]), expected)
    counts = store.features["f"].open_log(store).load_counts()
    assert counts.unmatched_counts == {"items": (~log["item"].isin(items["item"])).sum()}
    assert counts.filtered_count == len(log) - len(prepared)


def test_lag_equals_earlier_rows_and_extends_the_log(tmp_path):
    log = generate_log(1)
    rows = generate_rows(1)
    later_rows = rows.assign(now=rows["now"] + 20 * DAY)
    features = {"f": BY_USER}
    expected = materialize_frame(open_event_store(tmp_path / "a", rows, log, features, {"row_time": "now"}), ["f"])
    store = open_event_store(tmp_path / "b", later_rows, log, features, {"row_time": "now", "lag": "20d"})
    pd.testing.assert_frame_equal(materialize_frame(store, ["f"]), expected)
    with pytest.raises(UserError, match=r"recent events are missing.*--events"):
        materialize_frame(open_event_store(tmp_path / "c", later_rows, log, features, {"row_time": "now"}), ["f"])


def test_later_time_hides_its_columns_until_then(tmp_path):
    log = pd.DataFrame({"user": "a", "did": "buy", "at": START + pd.to_timedelta([1, 30, 31, 120], "h")})
    log["arrived"] = ["2024-01-22 10:00", "2024-01-23", "", ""]
    log["paid"] = [1, 2, 4, 8]
    times = ["2024-01-22 10:00", "2024-01-22 11:00", "2024-01-23 12:00", "2024-01-24 00:00"]
    rows = pd.DataFrame({"user": "a", "now": times, "y": [0, 1, 0, 1]})
    spec = {
        "row_time": "now",
        "numeric": ["paid", "double"],
        "later_times": {"arrived": ["paid"]},
        "computed": {"double": "2 * paid"},
    }
    features = {"f": BY_USER | {"time": "arrived", "overall": ["sum(double)", "max(arrived)"]}, "g": BY_USER}
    frame = materialize_frame(open_event_store(tmp_path / "a", rows, log, features, spec), ["f", "g"])
    assert frame["f_any_sum_double"].tolist() == [0, 2, 2, 6]
    assert frame["f_any_max_arrived"][1] == pytest.approx(57 / 24)
    assert not frame.filter(regex="^g_.*(paid|double|arrived)").columns.size
    with pytest.raises(UserError, match="'double' is unknown until 'arrived'"):
        leaking = {"f": BY_USER | {"overall": "sum(double)"}}
        materialize_frame(open_event_store(tmp_path / "b", rows, log, leaking, spec), ["f"])
    with pytest.raises(UserError, match="where reads 'double'"):
        open_event_store(tmp_path / "c", rows, log, features, spec | {"where": "double > 0"})
