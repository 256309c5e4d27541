"""The compiled plan gives the bits, the errors and the warnings of batch scoring."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo
from tests.zoo.logs import generate_click_log
from zoo.scoring.plan_loader import REQUESTS_BEFORE_COMPILATION
from zoo.scoring.request import MAX_PLAN_ROWS
from zoo_featurestore.errors import UserError

COMPILED_FEATURES = {
    "hour": {"kind": "clock", "of": "when", "part": "hour"},
    "day": {"kind": "clock", "of": "when", "part": "day"},
    "pair": {"kind": "block", "of": ["site", "ad"]},
    "priced": {"kind": "block", "of": ["hour", "ad"]},
    "cross": {"kind": "crosses", "of": ["site", "ad", "hour"], "evidence": 0.01},
    "price_bin": {"kind": "bins", "of": "price", "bins": 8},
    "zip_order": {"kind": "ordinal", "of": "zip", "non_numeric": "missing"},
    "age": {"kind": "elapsed", "of": "joined", "until": "when"},
    "site_price": {"kind": "mean", "by": "site", "of": "price"},
    "rare_user": {"kind": "rare", "of": "user"},
}
UNCOMPILED_FEATURES = {
    "prefix": {"kind": "sql", "expr": "left(user, 2)"},
    "prefix_ad": {"kind": "block", "of": ["prefix", "ad"]},
    "gap": {"kind": "since", "by": "user", "time": "when"},
}
CELLS = {
    "when": st.datetimes(datetime(2023, 12, 1), datetime(2025, 3, 1)).flatmap(
        lambda moment: st.sampled_from([moment, str(moment), f"{moment.isoformat()}Z", str(moment.date())])
    )
    | st.sampled_from(["2024-02-30 10:00:00", "2024-03-05T10:00:00+02:00", None]),
    "user": st.from_regex(r" ?[uU][0-9]{1,4}", fullmatch=True) | st.sampled_from([None, "NULL", "ü1", "u\0"]),
    "site": st.from_regex(r"(Site|site|SITE)[- ]{1,2}[0-9]{1,2}", fullmatch=True) | st.sampled_from(["?", ""]),
    "ad": st.integers(-1, 9) | st.sampled_from([1.0, 2.5, "3.0", True, None, np.nan]),
    "zip": st.integers(0, 99) | st.from_regex(r"0{0,4}[0-9A]{1,2}", fullmatch=True),
    "joined": st.dates(datetime(2020, 1, 1).date(), datetime(2020, 3, 1).date()).flatmap(
        lambda day: st.sampled_from([day, str(day), f"{day} 00:00:00", f"{day}T10:00:00", day.strftime("%d %b %Y")])
    ),
    "price": st.floats() | st.integers(-999, 9) | st.sampled_from([None, -999, "$1.50", "x", True]),
}


def generate_rows(row_count, seed=0):
    frame = generate_click_log(row_count, seed).drop(columns="id")
    numbers = np.random.default_rng(seed).integers(0, 50, row_count)
    return frame.assign(
        when=frame["when"].astype(str),
        site=frame["site"].str.replace("s", "Site-"),
        zip=[f"{number:05d}" for number in numbers],
        joined=(np.datetime64("2020-01-01") + numbers).astype(str),
    )


def train_model(directory, features, models, **data):
    generate_rows(1500).to_csv(directory / "train.csv", index=False)
    data = {"train": str(directory / "train.csv"), "label": "click", "time": "when", "numeric": ["price"], **data}
    recipe = {"data": data, "validation": {"last_periods": 1}, "features": features, "models": models}
    return zoo.run(recipe | {"ensemble": {"plugin": "logit"}}, workspace=directory / "workspace", quiet=True).final


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    models = {
        "gbrt": {"trees": 20, "seeds": 2},
        "ffm": {"epochs": 2, "keep_negatives": 0.5},
        "lr": {"iterations": 10, "knots": 5, "l2": 1.0},
    }
    missing = {"site": "?", "price": "-999"}
    return train_model(tmp_path_factory.mktemp("plan"), COMPILED_FEATURES, models, ignore=["tags"], missing=missing)


@pytest.fixture(scope="module")
def model(run):
    scorer = zoo.load(run)
    scorer.warm_up()
    return scorer


@pytest.fixture(scope="module")
def records():
    return generate_rows(200, seed=3).to_dict("records")


def score_in_batches(model, rows):
    return np.concatenate([batch.probability for batch in model.score_batches(rows, include_ids=False)])


def score_with_plan(model, rows, context=None):
    """Return the probabilities of the plan alone, or None if it leaves the request to the batch path."""
    scores = model._plan_loader.load_plan().score_request(rows, context, MAX_PLAN_ROWS, count_unseen=False)
    return scores and scores.probability


@settings(max_examples=80, deadline=None, derandomize=True)
@given(data=st.data())
def test_plan_equals_the_batch_path_for_any_cells(model, records, data):
    rows = []
    for record in data.draw(st.lists(st.sampled_from(records), min_size=1, max_size=3)):
        names = data.draw(st.lists(st.sampled_from(sorted(CELLS)), max_size=3))
        rows.append(record | {name: data.draw(CELLS[name]) for name in names})
    actual = score_with_plan(model, rows)
    try:
        expected = score_in_batches(model, rows)
    except UserError:
        assert actual is None
    else:
        assert actual is None or actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("row_count", [1, 3, 17, 100])
def test_plan_scores_every_input_form(model, records, row_count):
    rows = records[:row_count]
    frame = pd.DataFrame(rows)
    expected = score_in_batches(model, rows)
    typed_frame = frame.assign(when=pd.to_datetime(frame["when"]))
    for table in (rows, frame.to_dict("list"), typed_frame, pl.from_dicts(rows), pa.Table.from_pylist(rows)):
        np.testing.assert_array_equal(score_with_plan(model, table), expected)


def test_plan_reads_unseen_identifiers_without_the_batch_readers(model, records, monkeypatch):
    row = records[0] | {"user": "u987654", "site": "Site-77", "zip": "98765", "joined": "2021-05-05"}
    expected = score_in_batches(model, row)
    monkeypatch.setattr("zoo.scoring.plan.conversions.read_raw_batch", None)
    scores = model.score_request(row)
    np.testing.assert_array_equal(scores.probability, expected)
    assert scores.unseen_counts == {"user": 1, "site": 1, "zip": 1, "joined": 1}


def test_context_equals_repeating_its_columns(run, model, records):
    context = {"User": "u1", "when": "2024-03-08 12:00:00", "price": 1.5}
    candidates = [{name: row[name] for name in ("site", "ad", "zip", "joined")} for row in records[:70]]
    expected = score_in_batches(model, [context | candidate for candidate in candidates])
    np.testing.assert_array_equal(score_with_plan(model, candidates, context), expected)
    np.testing.assert_array_equal(zoo.load(run).predict(pd.DataFrame(candidates), context=context), expected)
    assert len(model.predict([], context=context)) == 0


def test_context_names_a_repeated_or_absent_column(model, records):
    with pytest.raises(UserError, match="'user' is in both the context and the candidates"):
        model.predict(records[:2], context={"user": "u1"})
    with pytest.raises(UserError, match="'joined' is in neither"):
        model.predict([{"ad": 1}], context={"user": "u1"})


def test_plan_reports_as_the_batch_path_does(run, model, records):
    rows = [row | {"price": 1e6, "user": "new"} for row in records[:3]]
    expected = zoo.load(run).score_request(rows)
    actual = model.score_request(rows)
    assert actual.warnings == expected.warnings != []
    assert actual.unseen_counts == expected.unseen_counts
    with pytest.raises(UserError, match="row 2: 'price' holds 'x'"):
        model.predict([records[0], records[1] | {"price": "x"}])


def test_plan_is_built_after_a_few_requests_and_shared_by_threads(run, records):
    model = zoo.load(run)
    expected = score_in_batches(model, records)
    for row in records[:REQUESTS_BEFORE_COMPILATION]:
        model.predict(row)
    assert model._plan_loader._plan is None
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(np.concatenate(list(pool.map(model.predict, records))), expected)
    assert model._plan_loader._plan is not None


def test_plan_memory_does_not_grow_with_new_identifiers(model, records):
    tracemalloc.start()
    for index in range(1000):
        model.predict(records[0] | {"user": f"new{index}"})
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert allocated_bytes < 20_000


def test_plan_runs_uncompiled_steps_and_fixed_values(tmp_path, records):
    models = {"ftrl": {"exclude": ["tags"]}, "lr": {"iterations": 10, "l2": 1.0}}
    data = {"multi": {"tags": " "}, "ignore": ["zip", "joined"], "fixed": {"ad": 1}}
    generate_rows(20, seed=3).drop(columns=["ad", "click"]).to_csv(tmp_path / "test.csv", index=False)
    run = train_model(tmp_path, UNCOMPILED_FEATURES, models, test=str(tmp_path / "test.csv"), **data)
    model = zoo.load(run)
    assert model.input_schema == {"price": "number", "site": "level", "tags": "multi", "user": "level", "when": "time"}
    rows = [*records[:20], records[0] | {"user": "x1"}]
    expected = score_in_batches(model, [row | {"ad": 1} for row in rows])
    np.testing.assert_array_equal(score_with_plan(model, rows), expected)
    np.testing.assert_array_equal(score_in_batches(model, rows), expected)
    test_predictions = np.concatenate([batch["click"] for batch in run.iter_test_predictions()])
    np.testing.assert_array_equal(score_in_batches(model, tmp_path / "test.csv"), test_predictions)
    assert model.get_feature_times() == {"training": pd.Timestamp("2024-03-06 23:00").timestamp()}
