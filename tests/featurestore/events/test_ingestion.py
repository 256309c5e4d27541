"""Parsing, cleaning and validation of event logs."""

import pandas as pd
import pytest

from tests.featurestore.event_logs import (
    generate_log,
    generate_rows,
    materialize_frame,
    open_event_store,
)
from zoo_featurestore.errors import UserError
from zoo_featurestore.events import index

ROWS = pd.DataFrame({"user": ["1", "2", "3", ""], "shop": ["a", "a", "b", "b"], "y": [0, 1, 0, 1]})
MINIMAL_LOG = {"action": None, "numeric": None, "time": {"column": "at", "format": "%m%d"}}
NESTED_LOG = MINIMAL_LOG | {"nested": {"column": "log", "fields": ["item", "at"]}}
COUNT = {"f": {"by": "user", "overall": "count"}}


def materialize_log_text(directory, text, features=COUNT, spec=MINIMAL_LOG, **options):
    (directory / "log.csv").write_text(text)
    return materialize_frame(open_event_store(directory, ROWS, None, features, spec, **options), features)


def test_retime_applies_before_the_cutoff(tmp_path):
    spec = MINIMAL_LOG | {"retime": {"1112": "1111"}, "cutoff": "1112"}
    features = {"f": {"by": "user", "overall": ["count", "days", "last"]}}
    actual = materialize_log_text(tmp_path, "user,at\n1,1111\n1,1112\n1,1113\n2,512\n", features, spec)
    assert actual.to_numpy().tolist() == [[2, 1, 1], [1, 1, 184], [0, 0, 0], [0, 0, 0]]


def test_smallest_gives_an_item_its_smallest_brand(tmp_path):
    text = "user,item,brand,at\n1,x,10,101\n9,x,9.0,101\n2,x,,101\n2,y,,101\n3,,12,101\n9,,3,101\n"
    features = {"f": {"kind": "visited", "by": "user", "of": "brand"}}
    actual = materialize_log_text(tmp_path, text, features, MINIMAL_LOG | {"smallest": {"brand": "item"}})
    assert actual["f"].tolist() == [["9"], ["9"], ["12"], []]


def test_log_keeps_duplicate_events_and_applies_where(tmp_path):
    text = "user,bot,at\n1,no,101\n1,no,101\n1,yes,101\n,no,101\n"
    spec = MINIMAL_LOG | {"where": "bot = 'no'", "ignore": "bot"}
    assert materialize_log_text(tmp_path, text, spec=spec)["f_count"].tolist() == [2, 0, 0, 0]


def test_actions_are_case_insensitive(tmp_path):
    text = "user,did,at\n1,Buy,101\n1,buy ,101\n1,ALL,101\n"
    actual = materialize_log_text(tmp_path, text, spec=MINIMAL_LOG | {"action": "did"})
    assert actual.loc[0].to_dict() == {"f_any_count": 3, "f_all__count": 1, "f_buy_count": 2}


def test_nested_cell_holds_any_number_of_events(tmp_path):
    text = "user,log\n1,x:101#:102#y:103\n2,\n3,x:101#\n"
    actual = materialize_log_text(
        tmp_path, text, {"f": {"by": "user", "overall": ["count", "distinct(item)"]}}, NESTED_LOG
    )
    assert actual.to_numpy().tolist() == [[3, 2], [0, 0], [1, 1], [0, 0]]


def test_spilled_csv_and_parquet_parts_equal_one_file(tmp_path, monkeypatch):
    log = generate_log(1)
    rows = generate_rows(1)
    features = {"f": {"by": "user"}}
    full = materialize_frame(open_event_store(tmp_path, rows, log, features), features)
    log[:200].to_csv(tmp_path / "first.csv.gz", index=False)
    log[200:].to_parquet(tmp_path / "second.parquet")
    monkeypatch.setattr(index, "SPILL_RUN_WORDS", 1)
    monkeypatch.setattr(index, "EVENTS_PER_BLOCK", 150)
    parts = open_event_store(
        tmp_path, rows, None, features, {"file": ["second.parquet", "first.csv"]}, memory=100 << 20
    )
    pd.testing.assert_frame_equal(materialize_frame(parts, features), full)


def test_changed_log_invalidates_the_cache(tmp_path):
    assert materialize_log_text(tmp_path, "user,at\n1,101\n")["f_count"].tolist() == [1, 0, 0, 0]
    assert materialize_log_text(tmp_path, "user,at\n2,101\n")["f_count"].tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("text", "spec", "message"),
    [
        ("user,at\n1,101\n1,1340\n", MINIMAL_LOG, "line 3: 'at' holds '1340'"),
        ("user,at\n1,9999-12-31\n", MINIMAL_LOG, "line 2: 'at' must lie in the years"),
        ("user,when\n1,101\n", MINIMAL_LOG, "has no column 'at'"),
        ("user,at\n", MINIMAL_LOG, "has no events"),
        ("user,at\n1,601\n", MINIMAL_LOG | {"cutoff": "0501"}, "no events that pass cutoff"),
        ("user,at\n1,601\n", MINIMAL_LOG | {"cutoff": "soon"}, "events.cutoff holds 'soon'"),
        ("user,at\n1,601\n", MINIMAL_LOG | {"file": ["log.csv", "log.csv"]}, "is a copy of"),
        ("user,log\n1,x:101\n2,x:101#y\n", NESTED_LOG, "line 3: the event 'y' must have the 2 fields item:at"),
        ("user,log\n1,x:101#x:102\n2,x:99\n", NESTED_LOG, "line 3: 'at' holds '99'"),
        ("user,did,at\n1,view,101\n", MINIMAL_LOG | {"action": "did", "actions": {"buy": 2}}, "'did' contains 'view'"),
        (
            "user,did,at\n" + "".join(f"1,{n},101\n" for n in range(17)),
            MINIMAL_LOG | {"action": "did"},
            "has 17 values",
        ),
    ],
)
def test_invalid_log_is_refused_with_its_location(tmp_path, text, spec, message):
    with pytest.raises(UserError, match=message):
        materialize_log_text(tmp_path, text, spec=spec)


@pytest.mark.parametrize(
    ("spec", "time", "message"),
    [
        ({"cutoff": None}, "now", "later events would leak"),
        ({"row_time": "now"}, {"column": "now", "zone": "Asia/Tokyo"}, "zone"),
        ({"row_time": "now", "smallest": {"shop": "item"}}, "now", "later events would change earlier ones"),
    ],
)
def test_settings_that_leak_later_events_are_refused(tmp_path, spec, time, message):
    with pytest.raises(UserError, match=message):
        materialize_frame(
            open_event_store(tmp_path, generate_rows(0), generate_log(0), COUNT, spec, {"time": time}), COUNT
        )


def test_index_refuses_a_key_that_exceeds_the_memory_budget(tmp_path):
    with pytest.raises(UserError, match="most frequent user needs --memory"):
        materialize_log_text(tmp_path, "user,at\n1,101\n", memory=50 << 20)
