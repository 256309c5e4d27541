"""Events that have only a date, among events that have a time of day."""

import pandas as pd
import pytest

from tests.featurestore.event_logs import materialize_frame, open_event_store

FEATURES = {"f": {"by": "user", "overall": ["count", "days"]}}
VIEW_TIMES = ["2024-03-01 10:00:07", "2024-03-02 09:00:00", "2024-03-03 12:00:00"]
ROWS = pd.DataFrame({"user": "a", "now": ["2024-03-02 12:00:00", "2024-03-02 23:59:59", "2024-03-03 00:00:00"]})


def materialize_counts(directory, view_times, buy_times, spec):
    actions = ["view"] * len(view_times) + ["buy"] * len(buy_times)
    log = pd.DataFrame({"user": "a", "at": view_times + buy_times, "did": actions})
    store = open_event_store(directory, ROWS.assign(y=[0, 1, 0]), log, FEATURES, spec | {"numeric": None})
    return materialize_frame(store, FEATURES)


@pytest.mark.parametrize(
    ("view_times", "buy_times"),
    [
        (VIEW_TIMES, ["2024-03-02"]),
        (VIEW_TIMES, ["2 March 2024"]),
        (["2024-03-01 10:00:00", *VIEW_TIMES[1:]], ["2024-03-02"]),  # a resolution of one hour
        (VIEW_TIMES, ["2024-03-02 00:00:00"] * 5),  # dates that were converted to timestamps
    ],
)
def test_dated_event_is_visible_only_after_its_day(tmp_path, view_times, buy_times):
    counts = materialize_counts(tmp_path, view_times, buy_times, {"row_time": "now"})
    assert counts["f_buy_count"].tolist() == [0, 0, len(buy_times)]
    assert counts["f_view_count"].tolist() == [2, 2, 2]
    assert counts["f_any_days"].tolist() == [2, 2, 2]


def test_single_timestamp_at_midnight_is_not_delayed(tmp_path):
    counts = materialize_counts(tmp_path, VIEW_TIMES, ["2024-03-02 00:00:00"], {"row_time": "now"})
    assert counts["f_buy_count"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(("cutoff", "expected"), [("2024-03-02 12:00:00", 1), ("2024-03-03", 2), ("end", 2)])
def test_cutoff_excludes_a_dated_event_until_its_day_is_over(tmp_path, cutoff, expected):
    counts = materialize_counts(tmp_path, VIEW_TIMES, ["2024-03-01", "2024-03-02"], {"cutoff": cutoff})
    assert counts["f_buy_count"].tolist() == [expected] * 3
