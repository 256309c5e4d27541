"""Each windowed kind against a row-by-row transcription of its definition, pandas or scikit-learn."""

import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import LeaveOneGroupOut
from sklearn.preprocessing import TargetEncoder

from tests.featurestore.features.impressions import DAYS, WINDOWS, FeatureCase, generate_impressions
from tests.featurestore.stores import concatenate_column, open_store
from zoo_featurestore.dataset.split import PREDICT, TRAIN, create_split
from zoo_featurestore.errors import UserError
from zoo_featurestore.sql import database


def divide_or_nan(numerator, denominator):
    return numerator / denominator if denominator else math.nan


@pytest.mark.parametrize(("window", "last"), [*WINDOWS, ("all", None)])
def test_count_is_scaled_to_the_window_of_a_prediction_row(tmp_path, window, last):
    case = FeatureCase(tmp_path, {"kind": "count", "window": window, "last": last})

    def count_periods(period):
        return len(case.list_window_periods(period, window, last))

    case.assert_matches(
        lambda row, _, key_rows: divide_or_nan(
            len(key_rows) * count_periods(case.period_count), count_periods(row.period)
        ),
        window,
        last,
    )


@pytest.mark.parametrize("window", ["other_periods", "previous_period", "past", "all"])
def test_unique_counts_each_value_once_in_the_window(tmp_path, window):
    case = FeatureCase(tmp_path, {"kind": "unique", "of": ["site"], "window": window})
    case.assert_matches(lambda row, _, key_rows: len({other.site for other in key_rows}), window)


@pytest.mark.parametrize(("window", "last"), [*WINDOWS, ("all", None)])
def test_mean_ignores_missing_numbers(tmp_path, window, last):
    case = FeatureCase(tmp_path, {"kind": "mean", "of": "price", "window": window, "last": last})
    case.assert_matches(
        lambda row, _, key_rows: pd.Series([other.price for other in key_rows], dtype=float).mean(), window, last
    )


def build_smoothed_reference(smoothing, weight=lambda row: 1):
    def compute_reference(row, window_rows, key_rows):
        prior = divide_or_nan(sum(weight(r) * r.click for r in window_rows), sum(map(weight, window_rows)))
        total = sum(map(weight, key_rows)) + smoothing
        return (sum(weight(r) * r.click for r in key_rows) + smoothing * prior) / total if total else prior

    return compute_reference


@pytest.mark.parametrize("smoothing", [0, 3])
@pytest.mark.parametrize(("window", "last"), WINDOWS)
def test_likelihood_shrinks_to_the_prior_of_its_own_window(tmp_path, window, last, smoothing):
    case = FeatureCase(tmp_path, {"kind": "likelihood", "window": window, "last": last, "smoothing": smoothing})
    case.assert_matches(build_smoothed_reference(smoothing), window, last)


@pytest.mark.parametrize(("weight", "rate"), [("w", 1.0), (None, 0.3), ("w", 0.3)])
def test_likelihood_honours_weights_and_restores_sampled_negatives(tmp_path, weight, rate):
    definition = {"kind": "likelihood", "window": "other_periods", "smoothing": 2}
    case = FeatureCase(tmp_path, definition, weight=weight, negative_rate=rate)
    case.assert_matches(
        build_smoothed_reference(2, lambda row: (row.w if weight else 1) / (1 if row.click else rate)), "other_periods"
    )


def test_type_1_likelihood_equals_scikit_learns_target_encoder(tmp_path):
    case = FeatureCase(tmp_path, {"kind": "likelihood", "window": "other_periods", "smoothing": 4})
    train = case.rows[:240]
    test = case.rows[240:]
    encoder = TargetEncoder(smooth=4.0, cv=LeaveOneGroupOut().split(train, groups=train.period))
    expected = np.r_[encoder.fit_transform(train[["user"]], train.click), encoder.transform(test[["user"]])]
    np.testing.assert_allclose(concatenate_column(case.column), expected[:, 0], rtol=1e-6)


@pytest.mark.parametrize("window", ["other_periods", "past"])
def test_type_3_likelihood_follows_algorithm_2(tmp_path, window):
    def apply_algorithm_2(row, window_rows, key_rows):
        rate = divide_or_nan(sum(other.click for other in window_rows), len(window_rows))
        for prefix_rows in (
            [o for o in window_rows if o.site == row.site],
            [o for o in key_rows if o.site == row.site],
        ):
            if prefix_rows:
                blend_weight = 1 / (1 + math.exp(3 - len(prefix_rows)))
                rate = (1 - blend_weight) * rate + blend_weight * sum(other.click for other in prefix_rows) / len(
                    prefix_rows
                )
        return rate

    definition = {"kind": "likelihood", "by": ["site", "user"], "jumps": [1, 2], "alpha": 3, "window": window}
    FeatureCase(tmp_path, definition).assert_matches(apply_algorithm_2, window)


@pytest.mark.parametrize(
    "definition", [{"kind": "likelihood"}, *({"kind": kind, "of": "site"} for kind in ("unique", "seen"))]
)
def test_query_is_retried_on_key_slices_when_out_of_memory(tmp_path_factory, monkeypatch, definition):
    def compute_column():
        values = concatenate_column(
            FeatureCase(tmp_path_factory.mktemp("slices"), definition | {"window": "other_periods"}).column
        )
        return np.r_[values.starts, values.levels] if definition["kind"] == "seen" else values

    def run_query_then_fail(statement, tables, *arguments):
        yield from query(statement, tables, *arguments)
        if pa.table(tables["rows"]).num_rows > max_row_count:
            raise database.OutOfMemoryError("too many rows")

    expected = compute_column()
    query = database.run_query
    max_row_count = 50
    monkeypatch.setattr(database, "run_query", run_query_then_fail)
    np.testing.assert_array_equal(compute_column(), expected)
    max_row_count = 0
    with pytest.raises(UserError, match="too many rows"):
        compute_column()


def test_since_reaches_the_keys_last_row_in_an_earlier_period(tmp_path):
    case = FeatureCase(tmp_path, {"kind": "since", "time": "when", "window": "past"})
    case.assert_matches(
        lambda row, _, key_rows: min(((row.when - o.when).total_seconds() for o in key_rows), default=math.nan), "past"
    )


def test_history_encodes_the_last_labels_of_earlier_periods(tmp_path):
    def compute_pattern(row, _, key_rows):
        latest = sorted(key_rows, key=lambda other: (other.when, other.Index), reverse=True)[:3]
        return sum(3**lag * (other.click + 1) for lag, other in enumerate(latest))

    FeatureCase(tmp_path, {"kind": "history", "time": "when", "length": 3, "window": "past"}).assert_matches(
        compute_pattern, "past"
    )


def test_rare_levels_are_replaced_by_their_count(tmp_path):
    store = open_store(
        tmp_path,
        {"train": generate_impressions(), "label": "click"},
        {"f": {"kind": "rare", "of": "user", "window": "all"}},
    )
    values = concatenate_column(store.load_columns(["f"], create_split(store.table, "final", None, 0))["f"])
    counts = generate_impressions().groupby("user").user.transform("size")
    expected = generate_impressions().user.where(counts >= 10, "count " + counts.astype(str))
    assert pd.factorize(values)[0].tolist() == pd.factorize(expected)[0].tolist()


def test_window_excludes_the_fold_and_group_without_a_time_column(tmp_path):
    definition = {"kind": "likelihood", "by": "site", "window": "past", "smoothing": 0}
    case = FeatureCase(tmp_path, definition, time=None, group="user")
    case.rows["period"] = np.concatenate([case.split.read_periods(0), case.split.read_periods(1)])
    case.period_count = 5
    assert (case.rows[:240].groupby("user").period.nunique() == 1).all()
    case.rows["user"] = case.rows.site
    case.assert_matches(build_smoothed_reference(0), "other_periods")


LABEL_FEATURES = {
    **{window: {"kind": "likelihood", "by": "user", "window": window} for window, _ in WINDOWS},
    "jumps": {"kind": "likelihood", "by": ["site", "user"], "jumps": [1, 2]},
    "history": {"kind": "history", "by": "user", "time": "when"},
}


def compute_with_last_day_held_out(directory, train):
    store = open_store(directory, {"train": train, "label": "click", "time": "when"}, LABEL_FEATURES)
    roles = np.where(train.when >= "2024-03-03", PREDICT, TRAIN)
    columns = store.load_columns(LABEL_FEATURES, create_split(store.table, "last day", lambda _: roles, 0))
    return pd.DataFrame({name: concatenate_column(column) for name, column in columns.items()})


@settings(max_examples=6, derandomize=True, deadline=None)
@given(seed=st.integers(0, 1000), day=st.sampled_from(DAYS))
def test_window_excludes_labels_of_the_same_period_and_of_prediction_rows(tmp_path_factory, seed, day):
    directory = tmp_path_factory.mktemp("hidden")
    train = generate_impressions(seed=seed)
    days = (train.when - pd.Timestamp("2024-02-27")).dt.days
    before = compute_with_last_day_held_out(directory, train)
    after = compute_with_last_day_held_out(directory, train.assign(click=train.click ^ (days == day)))
    assert before[days == day].equals(after[days == day])
    assert before.equals(after) == (day == DAYS[-1])
