"""Leakage and staleness refusals of event features, at the level of the feature store."""

import pandas as pd
import pytest

from tests.featurestore.event_logs import export_pipeline, materialize_frame, open_event_store
from zoo_featurestore.errors import UserError
from zoo_featurestore.features.events import TableSpec, create_table_features

COUNT = {"f": {"by": "user", "overall": "count"}}
BARE_LOG = {"action": None, "numeric": None}
ROW_TIME = {"row_time": "now"}
# The longest gap, between two users' events, is 5 hours and 1 second.
LOG = pd.DataFrame(
    {"user": ["a", "b", "a"], "at": ["2024-03-01 15:00:01", "2024-03-01 10:00:00", "2024-03-01 09:00:00"]}
)


def create_rows(*times, users=("a", "b")):
    return pd.DataFrame({"user": users, "now": times * (2 // len(times)), "y": [0, 1]})


def count_events(directory, rows, log, spec, data=()):
    return materialize_frame(open_event_store(directory, rows, log, COUNT, BARE_LOG | spec, data), COUNT)[
        "f_count"
    ].tolist()


def test_lookup_refuses_a_row_one_second_past_the_longest_gap(tmp_path):
    transform, _ = export_pipeline(
        open_event_store(tmp_path, create_rows("2024-03-01 12:00"), LOG, COUNT, BARE_LOG | ROW_TIME), COUNT
    )
    assert transform({"user": "a", "now": "2024-03-01 20:00:02"})["f_count"].tolist() == [2]
    for user in ("a", "new"):
        with pytest.raises(UserError, match=r"2024-03-01 20:00:03, but the event log ends at 2024-03-01 15:00:01"):
            transform({"user": user, "now": "2024-03-01 20:00:03"})


def test_staleness_limit_is_the_time_resolution_if_that_is_larger(tmp_path):
    log = LOG.assign(at="2024-03-01")
    assert count_events(tmp_path / "covered", create_rows("2024-03-02 00:00:00"), log, ROW_TIME) == [2, 1]
    with pytest.raises(UserError, match="the event log ends at 2024-03-01"):
        count_events(tmp_path / "stale", create_rows("2024-03-02 00:00:00", "2024-03-02 00:00:01"), log, ROW_TIME)


@pytest.mark.parametrize(
    ("rows", "spec", "data", "message"),
    [
        (create_rows("2024-03-01 12:00"), {"cutoff": None}, {}, 'the log has no cutoff.*cutoff = "end"'),
        (create_rows("2024-03-01 12:00"), {"cutoff": "end"}, {"time": "now"}, "rows start at 2024-03-01 12:00:00"),
        (create_rows("2024-03-01 10:00"), {"cutoff": "2024-03-01 11:00"}, {"time": "now"}, "would leak"),
        (
            create_rows("2024-03-01 12:00", users=["1", "2"]),
            ROW_TIME,
            {},
            "matches no training row.*'user', such as '1'",
        ),
        (create_rows("2024-03-01 12:00", users=["b", "c"]), {"cutoff": "2024-03-01 09:30"}, {}, "before events.cutoff"),
        (create_rows("2024-03-01 09:00"), ROW_TIME, {}, "no training row sees an event"),
        (create_rows("2024-03-01 12:00"), {"action": "user", "ignore": "user"}, {}, "which events.action uses"),
    ],
)
def test_training_refuses_a_log_that_leaks_or_is_never_seen(tmp_path, rows, spec, data, message):
    with pytest.raises(UserError, match=message):
        count_events(tmp_path, rows, LOG, spec, data)


def test_cutoff_before_the_first_timed_row_is_accepted(tmp_path):
    rows = create_rows("2024-03-01 12:00")
    assert count_events(tmp_path, rows, LOG, {"cutoff": "2024-03-01 12:00"}, {"time": "now"}) == [1, 1]


@pytest.mark.parametrize(
    ("log_offsets", "row_times", "spec"),
    [
        ("+09:00", ["2024-03-01 12:00:00"], ROW_TIME),
        ("", ["2024-03-01 12:00:00+09:00"], ROW_TIME),
        ("Z", ["2024-03-01 12:00:00Z", "2024-03-01 12:00:00"], ROW_TIME),
        (["Z", "", "Z"], ["2024-03-01 12:00:00Z"], ROW_TIME),
        ("+09:00", ["2024-03-01 12:00:00"], {"cutoff": "2024-03-01 12:00:00"}),
    ],
)
def test_utc_offset_on_one_side_is_refused(tmp_path, log_offsets, row_times, spec):
    with pytest.raises(UserError, match=r"UTC offset.*set time\.zone"):
        count_events(tmp_path, create_rows(*row_times), LOG.assign(at=LOG["at"] + log_offsets), spec)


def test_declared_zone_or_offsets_on_both_sides_hide_later_events(tmp_path):
    log = LOG.assign(at=LOG["at"] + "+09:00")
    spec = ROW_TIME | {"time": {"column": "at", "zone": "Asia/Tokyo"}}
    data = {"time": {"column": "now", "zone": "Asia/Tokyo"}}
    assert count_events(tmp_path / "declared", create_rows("2024-03-01 12:00:00"), log, spec, data) == [1, 1]
    assert count_events(tmp_path / "both", create_rows("2024-03-01 03:00:00Z"), log, ROW_TIME) == [1, 1]


def test_removing_an_explicit_utc_zone_is_refused_despite_the_cache(tmp_path):
    log = LOG.assign(at=LOG["at"] + "Z")
    rows = create_rows("2024-03-01 12:00:00")
    assert count_events(tmp_path, rows, log, ROW_TIME | {"time": {"column": "at", "zone": "UTC"}}) == [1, 1]
    with pytest.raises(UserError, match="UTC offset"):
        count_events(tmp_path, rows, log, ROW_TIME | {"time": "at"})


def test_side_table_that_matches_no_training_row_is_refused(tmp_path):
    (tmp_path / "side.csv").write_text("user,city\n1,Rome\n")
    features = create_table_features(
        {"side": TableSpec.parse({"file": "side.csv", "key": "user", "columns": "city"}, "side")}
    )
    with pytest.raises(UserError, match=r"side\.csv matches no training row, such as the one with user = 'a'"):
        materialize_frame(open_event_store(tmp_path, create_rows("2024-03-01"), None, features), ["city"])


def test_log_part_without_the_key_column_is_refused(tmp_path):
    LOG[["at"]].assign(shop="x", item="y").to_csv(tmp_path / "other.csv", index=False)
    with pytest.raises(UserError, match=r"other\.csv has no column 'user'"):
        count_events(
            tmp_path, create_rows("2024-03-01"), LOG.assign(shop="x", item="y"), {"file": ["log.csv", "other.csv"]}
        )


def test_sentinel_number_in_a_log_is_refused_with_its_line(tmp_path):
    with pytest.raises(UserError, match=r"line 3: 'paid' contains 9e\+18"):
        count_events(tmp_path, create_rows("2024-03-01"), LOG.assign(paid=[1, 9e18, 2]), {"numeric": "paid"})


def test_keys_of_logs_and_side_tables_match_across_spellings(tmp_path):
    rows = create_rows("2024-03-01", users=["A", "B"]).assign(shop=["1.50", "2"])
    assert count_events(tmp_path, rows, LOG, {}) == [2, 1]
    (tmp_path / "side.csv").write_text("user,shop,city\na,1.5,Rome\nb,2,Oslo\n")
    for key in ("user", ["user", "shop"]):
        table = TableSpec.parse({"file": "side.csv", "key": key, "columns": "city"}, "side")
        store = open_event_store(tmp_path, rows, None, create_table_features({"side": table}))
        assert materialize_frame(store, ["city"])["city"].tolist() == ["Rome", "Oslo"]
