"""The `rfm` kind against a pandas reference."""

import numpy as np
import pandas as pd
import pytest

from tests.featurestore import event_logs
from tests.featurestore.event_logs import DAY, generate_log, generate_rows, materialize_frame, open_event_store
from zoo_featurestore.features.events import rfm
from zoo_featurestore.features.events.defaults import build_default_event_features

FEATURE = {"kind": "rfm", "horizon": "8d", "windows": ["5d"], "amount": "paid", "order": "basket", "breadth": ["item"]}


def compute_reference(events, now, lag):
    """Return the statistics of `events` for a row at `now`."""
    end = now - lag
    recent = events[events["at"] >= end - 5 * DAY]
    last_horizon = events[events["at"] >= end - 8 * DAY]
    dates = events["at"].dt.floor("D")
    order_days = dates.drop_duplicates().sort_values()
    intervals = (order_days.diff() / DAY).dropna()
    observed = (end - events["at"].min()) / DAY if len(events) else np.nan
    inactive = (end - events["at"].max()) / DAY if len(events) else np.nan
    recent_days = (events.groupby(dates)["at"].min() >= end - 5 * DAY).sum()
    lapsed = (intervals - 8).clip(lower=0).sum() + max(inactive - 8, 0)
    decayed_exposure = (1 - 0.5 ** ((observed + 1) / 4)) * 4 / np.log(2)
    return {
        "recency": inactive + lag / DAY,
        "tenure": observed + lag / DAY,
        "order_days": len(order_days),
        "orders": events["basket"].nunique(),
        "lines": len(events),
        "spend": events["paid"].sum(),
        "last_spend": events["paid"][dates == dates.max()].sum() if len(events) else np.nan,
        "rate": 8 * len(order_days) / (observed + 1),
        "fast_rate": 8 * (0.5 ** ((end - order_days) / DAY / 4)).sum() / decayed_exposure,
        "mean_interval": intervals.mean(),
        "interval_spread": intervals.std(ddof=0) if len(intervals) > 1 else np.nan,
        "last_interval": intervals.iloc[-1] if len(intervals) else np.nan,
        "longest_interval": intervals.max(),
        "overdue": inactive / intervals.mean(),
        "lapse_share": min(1, lapsed / (observed - 8)) if observed > 8 else np.nan,
        "order_days_5d": recent_days,
        "lines_5d": len(recent),
        "spend_5d": recent["paid"].sum(),
        "trend_5d": recent_days / min(observed + 1, 5) / (len(order_days) / (observed + 1)),
        "distinct_item": events["item"][events["item"] != ""].nunique(),
        "recent_distinct_item": last_horizon["item"][last_horizon["item"] != ""].nunique(),
    }


@pytest.mark.parametrize(("by", "lag_hours"), [(["user"], 0), (["user", "shop"], 30), (["shop"], 0)])
def test_rfm_equals_reference(tmp_path, monkeypatch, by, lag_hours):
    monkeypatch.setattr(rfm, "MIN_CACHED_KEY_EVENTS", 30)  # the shops' totals are cached, and the users' are not
    log = generate_log(3, size=350)
    log["basket"] = log["user"] + log["at"].dt.strftime("-%j-%p")
    rows = generate_rows(3, size=25)
    spec = {"row_time": "now", "lag": f"{lag_hours}h"}
    store = open_event_store(tmp_path, rows, log, {"f": FEATURE | {"by": by}}, spec)
    actual = materialize_frame(store, ["f"])
    lag = pd.Timedelta(hours=lag_hours)
    expected = pd.DataFrame(
        compute_reference(event_logs.select_matching_events(log, row, by, row["now"] - lag), row["now"], lag)
        for _, row in rows.iterrows()
    )
    assert expected["recency"].isna().any() and expected["interval_spread"].notna().any()
    for name in expected:
        np.testing.assert_allclose(actual[f"f_{name}"], expected[name], rtol=1e-5, atol=1e-5, err_msg=name)
    transform_rows, _ = event_logs.export_pipeline(store, ["f"])
    pd.testing.assert_frame_equal(transform_rows(rows), actual)


def test_default_features_ignore_later_events(tmp_path):
    log = generate_log(4)
    log["shipped"] = log["at"] + 3 * DAY
    rows = generate_rows(4).assign(now=event_logs.START + 40 * DAY)
    tables = build_default_event_features(
        "log", ["user", "shop"], "10d", amount="paid", categories=["item"], later_times=["shipped"]
    )
    features = {name: {k: v for k, v in table.items() if k != "events"} for name, table in tables.items()}
    assert {"of_user_shop", "of_user", "of_shop", "top_item", "until_shipped"} == set(features)
    changed = log.copy()
    changed.loc[log["at"] >= rows["now"][0], ["paid", "item"]] = [1.0, "new"]
    changed.loc[log["shipped"] >= rows["now"][0], "shipped"] += DAY
    spec = {"row_time": "now", "later_times": {"shipped": []}}
    frames = [
        materialize_frame(open_event_store(tmp_path / name, rows, events, features, spec), features)
        for name, events in {"original": log, "changed": changed}.items()
    ]
    pd.testing.assert_frame_equal(*frames)
