"""Snapshot rows and their labels, against a pandas reference."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zoo_featurestore.columns.column import PARTITION_ROWS
from zoo_featurestore.errors import UserError
from zoo_featurestore.events.log import EventLog
from zoo_featurestore.events.schema import EventsSpec
from zoo_featurestore.labels.schema import EventLabelSpec
from zoo_featurestore.labels.snapshots import Snapshots, get_log_end, list_eligible_rows
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.storage.cache import Cache

START = pd.Timestamp("2025-01-01")


def open_log(directory, events, threads=1, memory=1 << 30):
    directory = Path(tempfile.mkdtemp(dir=directory))
    events.to_csv(directory / "orders.csv", index=False)
    spec = EventsSpec.parse({"file": "orders.csv", "time": "at", "row_time": "as_of"}, "events")
    return EventLog(spec, directory, Cache(directory, directory, print), Runtime.from_limits(threads, memory))


def open_snapshots(log, **keys):
    spec = EventLabelSpec.parse({"predict": "churn", "entity": "customer", "horizon": "14d"} | keys, "labels")
    return Snapshots(spec, log, get_log_end(log), is_end_inferred=True)


def read_rows(snapshots):
    return pa.concat_tables(map(pa.table, snapshots.iter_rows())).to_pandas()


def make_events(seed, unit="s", event_count=400, customer_count=30, day_count=120):
    generator = np.random.default_rng(seed)
    offsets = pd.to_timedelta(generator.integers(day_count * 86_400, size=event_count), "s")
    return pd.DataFrame({
        "customer": generator.choice([None, *(f"{index:03}" for index in range(customer_count))], event_count),
        "category": generator.choice(["tea", "toys", None], event_count, p=[0.6, 0.35, 0.05]),
        "at": (START + offsets).floor(unit),
    })  # fmt: skip


def compute_reference(events, spec, time, unit):
    """Return the sorted (entity..., label) rows at `time`."""
    entity = list(spec.entity)
    events = events.dropna(subset=entity)
    visible = events[events["at"] < (time - pd.Timedelta(seconds=spec.lag_seconds)).floor(unit)]
    times = visible.groupby(entity)["at"].agg("min" if spec.new_within else "max")
    if spec.span_seconds:
        times = times[times >= time - pd.Timedelta(seconds=spec.span_seconds)]
    window = events[events["at"].between(time, time + pd.Timedelta(seconds=spec.horizon_seconds), "left")]
    buyers = set(window[entity].itertuples(index=False, name=None))
    keys = times.reset_index()[entity].itertuples(index=False, name=None)
    return sorted((*key, int((key in buyers) == (spec.predict == "repeat"))) for key in keys)


def list_tuples(rows):
    return sorted(rows.drop(columns="as_of").itertuples(index=False, name=None))


@pytest.mark.parametrize(
    ("unit", "population"), [("s", {}), ("h", {"active": "10d"}), ("D", {"new_within": "7d", "history": "0d"})]
)
@settings(max_examples=2, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 99),
    predict=st.sampled_from(["churn", "repeat"]),
    entity=st.sampled_from([["customer", "category"], ["customer"]]),
    schedule=st.sampled_from([{"horizon": "3d", "every": "1d", "lag": "30h"}, {}, {"every": "5d"}]),
)
def test_snapshots_equal_pandas_reference(tmp_path_factory, seed, unit, predict, entity, population, schedule):
    events = make_events(seed, unit)
    log = open_log(tmp_path_factory.mktemp("log"), events)
    snapshots = open_snapshots(log, predict=predict, entity=entity, **population, **schedule)
    spec = snapshots.spec
    rows = read_rows(snapshots)
    summary = snapshots.load_summary()
    assert summary.row_count == len(rows)
    assert summary.missing_entity_count == events[entity].isna().any(axis=1).sum()
    assert 0 <= get_log_end(log) - (summary.times[-1] + spec.horizon_seconds) < 86_400
    for seconds in (*summary.times[:: 1 + len(summary.times) // 3], summary.times[-1]):
        time = pd.Timestamp(seconds, unit="s")
        assert list_tuples(rows[rows.as_of == time]) == compute_reference(events, spec, time, unit)
    eligible = list_eligible_rows(spec, log, summary.times[0], with_labels=True).to_pandas()
    assert list_tuples(eligible) == compute_reference(events, spec, pd.Timestamp(summary.times[0], unit="s"), unit)


def test_dated_event_is_in_the_label_window_of_its_day(tmp_path):
    events = pd.DataFrame({
        "customer": ["old", "old", "new", "timed", "late", "late"],
        "at": ["2025-01-01", "2025-02-01", "2025-02-01", "2025-01-31 23:59:59", "2025-01-05", "2025-02-15"],
    })  # fmt: skip
    for selected in (events, events[events.customer != "timed"]):
        log = open_log(tmp_path, selected)
        spec = open_snapshots(log, predict="repeat").spec
        rows = list_eligible_rows(spec, log, int(pd.Timestamp("2025-02-01").timestamp()), with_labels=True)
        expected = [("late", 0), ("old", 1), ("timed", 0)]
        assert list_tuples(rows.to_pandas()) == expected[: len(selected) - 3]


def test_sampled_rows_do_not_depend_on_file_order_or_resources(tmp_path):
    events = make_events(0, event_count=3000, customer_count=300)
    all_rows = read_rows(open_snapshots(open_log(tmp_path, events)))
    sampled = read_rows(open_snapshots(open_log(tmp_path, events), max_rows=500))
    reordered = read_rows(open_snapshots(open_log(tmp_path, events[::-1], 2, 128 << 20), max_rows=500))
    pd.testing.assert_frame_equal(sampled, reordered)
    assert 430 < len(sampled) < 570
    assert len(sampled.merge(all_rows)) == len(sampled)
    assert sampled.as_of.nunique() == all_rows.as_of.nunique()


def test_partitions_hold_consecutive_entities_in_time_order(tmp_path):
    events = make_events(0, "D", event_count=9000, customer_count=3000)
    snapshots = open_snapshots(open_log(tmp_path, events), every="2d")
    first, second = (pa.table(rows).to_pandas() for rows in snapshots.iter_rows())
    assert len(first) == PARTITION_ROWS
    assert len(first) + len(second) == snapshots.load_summary().row_count
    assert first.as_of.is_monotonic_increasing
    assert len(set(first.customer) & set(second.customer)) <= 1


def test_new_entities_exclude_those_older_than_the_log(tmp_path):
    existing = make_events(0, event_count=6000, customer_count=300, day_count=240)
    joining = make_events(1, event_count=200, day_count=240).assign(customer=[f"new{index}" for index in range(200)])
    snapshots = open_snapshots(open_log(tmp_path, pd.concat([existing, joining])), new_within="7d")
    is_new = read_rows(snapshots).customer.str.startswith("new")
    assert is_new.sum() > 150
    assert is_new.mean() > 0.7  # of all first events, 0.4 are those of new customers
    assert "may be older than the log" in snapshots.list_notes()[-1]


def test_new_entities_of_a_cohort_log_all_count(tmp_path):
    first_orders = pd.DataFrame({"customer": np.arange(400), "at": START + pd.to_timedelta(np.arange(400) // 10, "D")})
    later_orders = first_orders.assign(at=first_orders["at"] + pd.to_timedelta(np.arange(400) % 90, "D"))
    snapshots = open_snapshots(open_log(tmp_path, pd.concat([first_orders, later_orders])), new_within="7d")
    assert sorted(read_rows(snapshots).customer.astype(int)) == list(range(400))


def test_wrongly_dated_events_do_not_extend_the_log(tmp_path):
    events = make_events(0)
    expected = read_rows(open_snapshots(open_log(tmp_path, events))).as_of.unique()
    early = pd.concat([events, events.dropna()[:1].assign(at=pd.Timestamp("1970-01-01"))])
    assert list(read_rows(open_snapshots(open_log(tmp_path, early))).as_of.unique()) == list(expected)
    late = pd.concat([events, events.dropna()[:1].assign(at=pd.Timestamp("2035-01-01"))])
    with pytest.raises(UserError, match=r"1 isolated ones follow, up to 2035-01-01.*data\.origin=2025-05-01"):
        open_snapshots(open_log(tmp_path, late)).load_summary()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"horizon": "200d"}, "leaves no snapshot"),
        ({"horizon": "36h"}, "resolution of 1 day"),
        ({"active": "1d", "lag": "1d"}, "active must be longer than the lag"),
        ({"active": "9d", "new_within": "7d"}, "set one"),
        ({"entity": "costumer"}, "no column 'costumer'"),
    ],
)
def test_snapshots_refuse_impossible_settings(tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        open_snapshots(open_log(tmp_path, make_events(0, "D")), **keys).load_summary()
