"""The `activity` kind against a pandas reference."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.featurestore.event_logs import (
    DAY,
    START,
    compute_reference_measures,
    divide_or_zero,
    export_pipeline,
    generate_log,
    generate_rows,
    materialize_frame,
    open_event_store,
    select_matching_events,
)
from zoo_featurestore.errors import UserError
from zoo_featurestore.events import index

CUTOFF = START + 55 * DAY
AS_OF = {"cutoff": {"cutoff": str(CUTOFF)}, "row_time": {"row_time": "now"}}
OVERALL = ["count", "days", "periods", "first", "last", "span", "age", "distinct(item)", "days_over(item, 1)"]
OVERALL += ["days_over(item, 3)", "periods_over(item, 1)", "spread(item)", "filled(paid)", "sum(paid)", "mean(paid)"]
OVERALL += ["max(paid)", "1/last", "count/count@buy", "distinct(item)@buy/days@any"]
ACTIVITY = {
    "overall": OVERALL,
    "each_period": ["count", "days", "distinct(item)", "max(paid)", "count/count@all"],
    "recent": ["count", "new(item)", "mean(paid)", "count/count@all"],
    "windows": ["36h", "20d"],
    "actions": ["any", "buy"],
}


def compute_expected_row(log, row, by, now):
    events = select_matching_events(log, row, by, now)
    values = {}
    totals = {}
    for action in ("buy", "any"):
        selected, full = (part if action == "any" else part[part["did"] == action] for part in (events, log))
        measures = totals[action] = compute_reference_measures(selected, now, full)
        measures |= {
            "one_per_last": divide_or_zero(1, measures["last"]),
            "count_per_buy_count": divide_or_zero(len(selected), totals["buy"]["count"]),
        }
        for month in (1, 2, 3):
            part = selected[selected["at"].dt.month == month]
            measures[f"count_20240{month}"] = len(part)
            measures[f"days_20240{month}"] = part["at"].dt.date.nunique()
            measures[f"distinct_item_20240{month}"] = len(set(part["item"]) - {""})
            measures[f"max_paid_20240{month}"] = np.nan_to_num(part["paid"].max())
            measures[f"count_per_all_count_20240{month}"] = divide_or_zero(len(part), len(selected))
        for window, length in (("36h", 1.5 * DAY), ("20d", 20 * DAY)):
            is_recent = selected["at"] >= now - length
            measures[f"count_{window}"] = is_recent.sum()
            measures[f"count_per_all_count_{window}"] = divide_or_zero(is_recent.sum(), len(selected))
            measures[f"new_item_{window}"] = len(set(selected["item"][is_recent]) - {"", *selected["item"][~is_recent]})
            measures[f"mean_paid_{window}"] = np.nan_to_num(selected["paid"][is_recent].mean())
        values |= {f"f_{action}_{name}": value for name, value in measures.items()}
    return values | {
        "f_buy_distinct_item_per_any_days": divide_or_zero(totals["buy"]["distinct_item"], totals["any"]["days"])
    }


@pytest.mark.parametrize("by", [["user"], ["user", "shop"]])
@pytest.mark.parametrize("as_of", AS_OF)
def test_activity_measures_equal_pandas(tmp_path, monkeypatch, by, as_of):
    monkeypatch.setattr(index, "EVENTS_PER_BLOCK", 150)
    log = generate_log(1)
    rows = generate_rows(1)
    has_cutoff = as_of == "cutoff"
    definition = ACTIVITY | {"by": by, "overall": [*OVERALL, "share(item)"] if has_cutoff else OVERALL}
    actual = materialize_frame(open_event_store(tmp_path, rows, log, {"f": definition}, AS_OF[as_of]), ["f"])
    log = log[log["at"] < CUTOFF] if has_cutoff else log
    expected = pd.DataFrame(
        compute_expected_row(log, row, by, CUTOFF if has_cutoff else row["now"]) for _, row in rows.iterrows()
    )
    omitted_columns = {"f_buy_count_per_buy_count"} | (
        set() if has_cutoff else {"f_any_share_item", "f_buy_share_item"}
    )
    assert set(actual) == set(expected) - omitted_columns
    pd.testing.assert_frame_equal(actual, expected[actual.columns], check_dtype=False, rtol=1e-6)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(seed=st.integers(0, 999), size=st.integers(1, 200), users=st.integers(1, 40))
def test_activity_point_in_time_counts_equal_a_filter(tmp_path_factory, seed, size, users):
    log = generate_log(seed, size, users)
    rows = generate_rows(seed, 12, users)
    log.loc[0, "at"] = START + pd.Timedelta(hours=1)
    log.loc[len(log)] = log.loc[0]
    log.loc[len(log) - 1, ["user", "shop", "at"]] = [*rows.loc[1, ["user", "shop"]], START - 3 * DAY]
    log.loc[len(log)] = log.loc[0]
    log.loc[len(log) - 1, "at"] = START + 70 * DAY  # every row is within the log's span
    features = {"f": {"by": ["shop", "user"], "overall": ["count", "distinct(item)"]}}
    store = open_event_store(tmp_path_factory.mktemp("log"), rows, log, features, {"row_time": "now", "action": None})
    actual = [select_matching_events(log, row, ["user", "shop"], row["now"]) for _, row in rows.iterrows()]
    assert materialize_frame(store, ["f"]).to_numpy().tolist() == [
        [len(part), len(set(part["item"]) - {""})] for part in actual
    ]


@pytest.mark.parametrize("as_of", AS_OF)
def test_event_features_ignore_later_events(tmp_path, as_of):
    log = generate_log(2)
    rows = generate_rows(2)
    rows["now"] = rows["now"].clip(upper=log.loc[log["at"] < CUTOFF, "at"].max())
    features = {
        "a": {"by": "user"},
        "b": {"by": ["user", "shop"]},
        "c": {"kind": "favourite", "by": "user", "of": "item"},
    }
    spec = AS_OF[as_of] | ({"smallest": {"shop": "item"}} if as_of == "cutoff" else {})
    log.loc[log["at"] >= CUTOFF, "shop"] = "0"
    full = materialize_frame(open_event_store(tmp_path / "whole", rows, log, features, spec), features)
    early = materialize_frame(
        open_event_store(tmp_path / "early", rows, log[log["at"] < CUTOFF], features, spec), features
    )
    pd.testing.assert_frame_equal(full, early, check_exact=True)
    assert full["b_any_count"].any()


def test_activity_counts_a_dated_event_after_its_day(tmp_path):
    log = pd.DataFrame({"user": "1", "at": ["2024-03-01", "2024-03-02"]})
    rows = pd.DataFrame({"user": "1", "now": ["2024-03-02 23:00", "2024-03-03 00:00"], "y": [0, 1]})
    spec = {"row_time": "now", "action": None, "numeric": None}
    assert materialize_frame(open_event_store(tmp_path, rows, log, {"f": {"by": "user"}}, spec), ["f"])[
        "f_count"
    ].tolist() == [1, 2]


def test_activity_is_deterministic_across_threads_budgets_and_blocks(tmp_path, monkeypatch):
    log = generate_log(3, 5000, 300)
    rows = generate_rows(3, 200, 300)
    features = {"a": {"by": "user"}, "b": {"by": ["user", "shop"]}}
    log["paid"] /= 3
    baseline = materialize_frame(open_event_store(tmp_path / "plain", rows, log, features), features)
    monkeypatch.setattr(index, "EVENTS_PER_BLOCK", 64)
    parallel = materialize_frame(
        open_event_store(tmp_path / "spread", rows, log, features, threads=3, memory=300 << 20), features
    )
    pd.testing.assert_frame_equal(baseline, parallel, check_exact=True)


@pytest.mark.parametrize("as_of", AS_OF)
def test_activity_states_score_new_rows_without_the_log(tmp_path, as_of):
    log = generate_log(4)
    training_rows = generate_rows(4, 4)
    new_rows = generate_rows(5)
    features = {"a": {"by": "user"}, "b": {"by": ["user", "shop"]}}
    expected = materialize_frame(open_event_store(tmp_path / "all", new_rows, log, features, AS_OF[as_of]), features)
    spec = AS_OF[as_of] | {"file": str(tmp_path / "few" / "log.csv")}
    transform, description = export_pipeline(
        open_event_store(tmp_path / "few", training_rows, log, features, spec), features
    )
    (tmp_path / "few" / "log.csv").unlink()
    pd.testing.assert_frame_equal(transform(new_rows), expected, check_exact=True)
    pd.testing.assert_frame_equal(transform(new_rows[7:8]), expected[7:8].reset_index(drop=True), check_exact=True)
    assert str(tmp_path) not in description
    assert not transform(new_rows[:1].assign(user="nobody")).to_numpy().any()


def test_activity_gives_zeros_for_an_absent_action_and_an_empty_column(tmp_path):
    log = generate_log(5).assign(item="", paid=np.nan)
    spec = {"actions": {"buy": "buy", "cart": "cart"}}
    features = {"f": {"by": "user", "overall": ["count", "distinct(item)/count", "mean(paid)"]}}
    actual = materialize_frame(open_event_store(tmp_path, generate_rows(5), log, features, spec), features)
    assert list(actual.columns[actual.any()]) == ["f_any_count", "f_buy_count"]
    assert "f_cart_mean_paid" in actual and np.isfinite(actual.to_numpy()).all()


def test_activity_joins_on_differently_named_keys(tmp_path):
    log = generate_log(6)
    rows = generate_rows(6)
    expected = materialize_frame(open_event_store(tmp_path / "a", rows, log, {"f": {"by": "user"}}), ["f"])
    renamed = open_event_store(tmp_path / "b", rows, log.rename(columns={"user": "Who"}), {"f": {"by": "user = who"}})
    pd.testing.assert_frame_equal(materialize_frame(renamed, ["f"]), expected)


@pytest.mark.parametrize(
    ("definition", "spec", "message"),
    [
        ({"overall": "cuont"}, {}, "Did you mean 'count'"),
        ({"overall": "count//days"}, {}, "must be a measure"),
        ({"overall": "distinct"}, {}, r"write distinct\(column\)"),
        ({"overall": "days_over(item, 99)"}, {}, "1 to 30"),
        ({"recent": "first"}, {}, "first is valid only in overall"),
        ({"overall": "mean(paid)/count"}, {}, "already a ratio"),
        ({"windows": "1 week"}, {}, "minutes, hours or days"),
        ({"overall": "distinct(itme)"}, {}, "features.f: the events have no column 'itme'. Did you mean 'item'"),
        ({"overall": "sum(item)"}, {}, "'item' must be numeric"),
        ({"overall": "count@bye"}, {}, "no action 'bye'. Did you mean 'buy'"),
        ({"overall": "count/count"}, {}, "give no column"),
        ({"each_period": "count"}, {"time": "at"}, "span 70 periods"),
        ({"overall": "share(item)"}, {"row_time": "now"}, "cannot be combined with row_time"),
        ({"by": "now"}, {}, "the events have no column 'now'"),
    ],
)
def test_activity_refuses_an_invalid_definition(tmp_path, definition, spec, message):
    with pytest.raises(UserError, match=message):
        materialize_frame(
            open_event_store(tmp_path, generate_rows(0), generate_log(0), {"f": {"by": "user"} | definition}, spec),
            ["f"],
        )
