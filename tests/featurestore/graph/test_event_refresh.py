"""A pipeline with newer events gives the features of a store that has those events."""

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.featurestore.event_logs import (
    DAY,
    KINDS,
    START,
    generate_log,
    generate_rows,
    materialize_frame,
    open_event_store,
)
from zoo_featurestore.dataset.split import create_split
from zoo_featurestore.errors import UserError
from zoo_featurestore.graph.event_refresh import EventUpdate, refresh_event_states
from zoo_featurestore.graph.export import describe_pipeline
from zoo_featurestore.graph.pipeline import Pipeline
from zoo_featurestore.readers.raw_batch import iter_raw_batches
from zoo_featurestore.readers.schema import FileSpec
from zoo_featurestore.readers.typed_sources import FrameSource
from zoo_featurestore.storage.array_file import Pack

FEATURES = {
    "a": {"by": "user"},
    "b": {"by": ["shop", "user"], "each_period": "count", "overall": "periods"},
    "r": {"kind": "rfm", "by": "user", "horizon": "8d", "amount": "paid", "breadth": "item"},
}
END = START + 35 * DAY
LOG = generate_log(0, size=900)
LOG["at"] = LOG["at"].dt.floor("D")
LOG.loc[(LOG["at"] >= END) & (LOG.index % 7 == 0), ["item", "did"]] = ["new item", "return"]
LOG = pd.concat([LOG, LOG[::9]], ignore_index=True)  # identical lines are repeated events
ROWS = generate_rows(0).assign(now=START + 68 * DAY)


def fit_pipeline(directory, log, features, spec):
    store = open_event_store(directory, ROWS.assign(now=START + 30 * DAY), log, features, spec)
    stored = describe_pipeline(store, features, create_split(store.table, None, None, 0), KINDS)
    return store, Pipeline(stored, KINDS.__getitem__, lambda name: Pack.open(store.cache.directory / name))


def transform_rows(store, pipeline, update):
    pipeline = pipeline.with_states(refresh_event_states(pipeline, update, store.cache, store.runtime).states)
    part = pipeline.transform_batch(
        next(iter_raw_batches(FrameSource(ROWS, FileSpec(time=store.time)), pipeline.raw_columns))
    )
    return pd.DataFrame({name: part[name] for name, type_ in pipeline.column_types.items() if type_ == "number"})


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    return fit_pipeline(tmp_path_factory.mktemp("fitted"), LOG[LOG["at"] < END], FEATURES, {"row_time": "now"})


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    store = open_event_store(tmp_path_factory.mktemp("whole"), ROWS, LOG, FEATURES, {"row_time": "now"})
    return materialize_frame(store, FEATURES)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(first_day=st.integers(0, 35), repeated_stride=st.sampled_from([3, 50, 5000]))
def test_refresh_equals_whole_log_for_any_overlap(fitted, expected, first_day, repeated_stride):
    newer = LOG[
        (LOG["at"] >= START + first_day * DAY) | ((LOG.index % repeated_stride == 1) & (LOG["at"] > START + 5 * DAY))
    ]
    actual = transform_rows(*fitted, EventUpdate(newer.sample(frac=1, random_state=0).assign(extra=1)))
    assert "a_buy_count" in actual and "b_any_count_202401" in actual
    assert "a_return_count" not in actual and "b_any_count_202403" not in actual
    pd.testing.assert_frame_equal(actual, expected[actual.columns])


def test_refresh_applies_corrections_and_late_events(fitted):
    corrected = LOG.drop(LOG.index[LOG["at"] == START + 25 * DAY][:1])
    corrected.loc[corrected["at"] > START + 22 * DAY, "item"] = "recoded"
    whole = transform_rows(*fitted, EventUpdate(corrected))
    pd.testing.assert_frame_equal(
        transform_rows(*fitted, EventUpdate(corrected[corrected["at"] > START + 20 * DAY])), whole
    )
    late = LOG.iloc[:1].assign(at=START, item="late")
    whole = transform_rows(*fitted, EventUpdate(pd.concat([LOG, late])))
    pd.testing.assert_frame_equal(transform_rows(*fitted, EventUpdate([LOG[LOG["at"] >= END], late])), whole)


def test_refresh_replaces_the_log_by_another(fitted, tmp_path):
    other = generate_log(5, size=400).assign(at=lambda log: log["at"].dt.floor("D"))
    expected = materialize_frame(open_event_store(tmp_path, ROWS, other, FEATURES, {"row_time": "now"}), FEATURES)
    actual = transform_rows(*fitted, EventUpdate(other))
    pd.testing.assert_frame_equal(actual, expected[actual.columns])


def test_refresh_requires_the_events_that_awaited_a_later_time(tmp_path):
    log = LOG.assign(arrived=LOG["at"] + (LOG.index % 4) * DAY)
    old = log[log["at"] < END].assign(arrived=log["arrived"].where(log["arrived"] < END))
    features = {"d": {"by": "user", "time": "arrived", "overall": ["count", "mean(arrived)"]}}
    fitted = fit_pipeline(tmp_path, old, features, {"row_time": "now", "later_times": {"arrived": []}})
    with pytest.raises(UserError, match="since 2024-02-21 00:00:00 had no 'arrived'"):
        transform_rows(*fitted, EventUpdate(log[log["at"] >= END]))
    actual = transform_rows(*fitted, EventUpdate(log[log["at"] >= END - 3 * DAY]))
    pd.testing.assert_frame_equal(actual, transform_rows(*fitted, EventUpdate(log)))


def test_refresh_refuses_missing_events_and_columns(fitted):
    with pytest.raises(UserError, match="events between them are missing"):
        transform_rows(*fitted, EventUpdate(LOG[LOG["at"] >= END + 7 * DAY]))
    with pytest.raises(UserError, match="no column 'paid'"):
        transform_rows(*fitted, EventUpdate(LOG.drop(columns="paid")))


def test_refresh_warns_of_a_missing_week(fitted):
    store, pipeline = fitted
    update = EventUpdate(LOG[~LOG["at"].between(END + 7 * DAY, END + 13 * DAY)])
    (note,) = refresh_event_states(pipeline, update, store.cache, store.runtime).notes
    assert "gap of 8.0 days, against 1.0" in note


def test_refresh_moves_a_cutoff_only_with_as_of(tmp_path):
    features = {"a": {"by": "user"}, "s": {"kind": "similar", "by": ["user", "shop"], "top": 2}}
    fitted = fit_pipeline(tmp_path / "a", LOG, features, {"cutoff": str(END)})
    with pytest.raises(UserError, match="Set --as-of"):
        transform_rows(*fitted, EventUpdate(LOG))
    with pytest.raises(UserError, match="give the whole log"):
        transform_rows(*fitted, EventUpdate(LOG[LOG["at"] >= END], as_of="2024-03-20"))
    actual = transform_rows(*fitted, EventUpdate(LOG, as_of="2024-03-20"))
    expected = materialize_frame(
        open_event_store(tmp_path / "b", ROWS, LOG, features, {"cutoff": "2024-03-20"}), features
    )
    pd.testing.assert_frame_equal(actual, expected[actual.columns])
