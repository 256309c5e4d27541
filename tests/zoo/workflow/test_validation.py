"""Validation splits: repeated rows, time order and groups."""

import numpy as np
import pandas as pd
import pytest

import zoo
from tests.zoo.logs import generate_click_log, write_click_dataset
from zoo.config.recipe import Recipe
from zoo.workflow.project import Project
from zoo.workspace.session import open_workspace
from zoo_featurestore.dataset import duplicates
from zoo_featurestore.dataset.folds import assign_folds
from zoo_featurestore.dataset.split import PREDICT, TRAIN
from zoo_featurestore.errors import UserError


@pytest.fixture
def open_project(tmp_path):
    with open_workspace({"workspace": tmp_path, "quiet": True}) as workspace:

        def open_frame(frame, validation=None, **data):
            tables = {"data": {"train": frame, "label": "y", **data}, "validation": validation or {}}
            return Project(Recipe.load(tables), workspace)

        yield open_frame


def generate_customers(row_count, seed=0):
    generator = np.random.default_rng(seed)
    return pd.DataFrame({
        "customer": np.arange(row_count),
        "spend": generator.lognormal(3, 1, row_count).round(2),
        "score": generator.random(row_count).round(3),
        "plan": generator.choice(list("abcde"), row_count),
        "y": (generator.random(row_count) < 0.3).astype(int),
    })  # fmt: skip


def generate_timed_rows(row_count, hour_count):
    generator = np.random.default_rng(1)
    hours = pd.to_timedelta(generator.integers(0, hour_count, row_count), "h")
    return generate_customers(row_count).assign(
        customer=generator.integers(0, 90, row_count), at=hours + pd.Timestamp("2024-03-01")
    )


def count_folds_per_key(project, keys, purpose="validation"):
    folds = assign_folds(project.table, 5, 0, purpose)(0)
    return pd.Series(folds).groupby(np.asarray(keys)).nunique()


def assert_trains_on_earlier_rows(project, frame):
    for split in project.validation.splits:
        roles = split.read_roles(0)
        assert frame["at"][roles == TRAIN].max() < frame["at"][roles == PREDICT].min()


@pytest.mark.parametrize("copied_count", [40, 300, 600])
@pytest.mark.parametrize("max_sample_rows", [200, 1 << 20])
def test_folds_keep_copies_with_new_ids_together(open_project, monkeypatch, copied_count, max_sample_rows):
    monkeypatch.setattr(duplicates, "MAX_SAMPLE_ROWS", max_sample_rows)
    customers = generate_customers(600)
    frame = pd.concat([customers, customers[:copied_count]], ignore_index=True)
    project = open_project(frame.assign(customer=frame.index), id="customer", numeric=["spend", "score"])
    for purpose in ("validation", "windows", "ensemble"):
        assert count_folds_per_key(project, frame.customer, purpose).max() == 1


def test_folds_keep_a_repeated_id_together(open_project):
    frame = generate_customers(900).assign(customer=np.arange(900) % 300)
    project = open_project(frame, id="customer")
    assert count_folds_per_key(project, frame.customer).max() == 1
    assert project.validation.description == "5 seeded folds, grouped by customer"


def test_folds_ignore_collapsed_ids(open_project):
    project = open_project(generate_customers(500).assign(customer="1.00E+19"), id="customer")
    assert [split.count_rows(PREDICT) for split in project.validation.splits] == [[100]] * 5


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_folds_spread_naturally_identical_rows(open_project, is_deterministic):
    generator = np.random.default_rng(0)
    site = generator.integers(0, 60, 6000)
    label = site % 3 == 0 if is_deterministic else generator.random(6000) < site / 100
    frame = pd.DataFrame({"site": site, "y": label.astype(int)})
    assert count_folds_per_key(open_project(frame), site).min() == 5


def test_folds_pair_the_copies_of_a_low_cardinality_file(open_project):
    generator = np.random.default_rng(0)
    original = pd.DataFrame({"site": generator.integers(0, 60, 1200), "y": generator.integers(0, 2, 1200)})
    frame = pd.concat([original, original], ignore_index=True)
    folds = assign_folds(open_project(frame).table, 5, 0, "validation")(0)
    assert (frame.assign(fold=folds).value_counts() % 2 == 0).all()
    assert pd.Series(folds).groupby(frame.site).nunique().min() > 2


def test_validation_of_duplicated_noise_is_at_chance(tmp_path):
    frame = pd.concat([generate_customers(700).drop(columns="customer")] * 2)
    data = {"train": frame, "label": "y", "numeric": ["spend", "score"]}
    recipe = {"data": data, "models": {"gbrt": {"trees": 60, "patience": 0}}}
    assert zoo.run(recipe, workspace=tmp_path, quiet=True).final.auc == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(
    ("row_count", "hour_count", "validation", "split_count"),
    [
        (900, 24 * 30, {}, 4),
        (900, 24 * 30, {"windows": 7}, 7),
        (9000, 24 * 8, {}, 1),
        (900, 30, {}, 4),
        (9000, 20, {}, 1),
        (900, 2, {}, 1),
    ],
)
def test_timed_validation_never_trains_on_later_rows(open_project, row_count, hour_count, validation, split_count):
    frame = generate_timed_rows(row_count, hour_count)
    project = open_project(frame, validation, time="at")
    assert len(project.validation.splits) == split_count
    assert_trains_on_earlier_rows(project, frame)
    times_scored = sum(split.read_roles(0) == PREDICT for split in project.validation.splits)
    assert times_scored.max() == 1
    assert times_scored[frame["at"].argmax()] == 1


def test_one_timestamp_falls_back_to_entity_folds(open_project):
    frame = generate_timed_rows(900, 1)
    description = open_project(frame, time="at", id="customer").validation.description
    assert description == "5 seeded folds, grouped by customer, as the history is too short for a split by time"
    with pytest.raises(UserError, match="too few distinct times for 3 windows"):
        _ = open_project(frame, {"windows": 3}, time="at").validation


@pytest.mark.parametrize("validation", [{}, {"last_periods": 5}, {"spans": 3}])
def test_group_with_time_is_never_on_both_sides(open_project, validation):
    frame = generate_timed_rows(2000, 24 * 20)
    project = open_project(frame, validation, time="at", group="customer")
    for split in project.validation.splits:
        roles = split.read_roles(0)
        assert set(frame.customer[roles == TRAIN]).isdisjoint(frame.customer[roles == PREDICT])
        assert (roles == PREDICT).sum() > 50
    if "spans" not in validation:
        assert_trains_on_earlier_rows(project, frame)


def test_group_with_too_few_values_is_refused(open_project):
    frame = generate_timed_rows(900, 24 * 20).assign(customer=np.arange(900) % 2)
    with pytest.raises(UserError, match="'customer' has 2 values"):
        _ = open_project(frame, time="at", group="customer").validation


def test_validation_spans_hold_out_each_run_of_days_once(tmp_path):
    changes = {"validation.last_periods": False, "validation.spans": 3}
    rows = zoo.train(
        write_click_dataset(tmp_path), "ftrl", set=changes, workspace=tmp_path / "w", quiet=True
    ).final.rows()
    day = generate_click_log(3000).when.dt.day
    assert [list(chunk) for chunk in rows.iter_chunks("position")] == [
        list(day.index[(day - 1) // 2 == i]) for i in range(3)
    ]
