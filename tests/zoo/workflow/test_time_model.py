"""Maturity and purging: no fit and no feature reads a label that production would not have."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo
from zoo.config.recipe import Recipe
from zoo.workflow.project import Project
from zoo.workspace.session import open_workspace
from zoo_featurestore.dataset.split import PREDICT, TRAIN, create_inner_split

START = pd.Timestamp("2025-01-06")
HORIZON = pd.Timedelta(days=28)
DATA = {
    "label": "churned",
    "time": "as_of",
    "entity": "customer",
    "horizon": "28d",
    "numeric": ["signature"],
    "categorical": ["region", "plan"],
}
LABEL_FEATURES = {
    "region_rate": {"kind": "likelihood", "by": "region"},
    "recent_rate": {"kind": "likelihood", "by": "plan", "window": "past", "last": 3},
    "customer_rate": {"kind": "likelihood", "by": "customer"},
    "labels": {"kind": "history", "by": "customer", "time": "as_of"},
    "inner_score": {"kind": "model", "model": "inner"},
}
MODELS = {
    "inner": {"plugin": "lr", "features": ["region", "signature"], "iterations": 5},
    "gbrt": {"trees": 10, "patience": 0},
}


def generate_snapshots(customer_count=100, week_count=36, seed=0):
    """Return weekly snapshots of a memoryless purchase process. `signature` identifies a customer."""
    generator = np.random.default_rng(seed)
    purchases = generator.random((customer_count, week_count + 4)) < 0.16
    weeks, customers = np.divmod(np.arange(week_count * customer_count), customer_count)
    has_purchase = np.any([purchases[customers, weeks + offset] for offset in range(4)], axis=0)
    return pd.DataFrame({
        "customer": [f"c{customer}" for customer in customers],
        "as_of": START + pd.to_timedelta(7 * weeks, "D"),
        "region": [f"r{customer % 3}" for customer in customers],
        "plan": [f"p{customer % 2}" for customer in customers],
        "signature": generator.random(customer_count)[customers],
        "churned": (~has_purchase).astype(int),
    })  # fmt: skip


@pytest.fixture(scope="module")
def create_project(tmp_path_factory):
    with open_workspace({"workspace": tmp_path_factory.mktemp("workspace"), "quiet": True}) as workspace:
        yield lambda train, data=DATA, **tables: Project(
            Recipe.load({"data": {"train": train, **data}, **tables}), workspace
        )


def read_features(project, split):
    columns = project.store.load_columns(LABEL_FEATURES, split)
    return pd.DataFrame({name: column.read_array(0) for name, column in columns.items()})


@pytest.mark.parametrize(("origin", "week_count"), [(None, 32), ("2025-09-01", 31), ("2025-08-31 23:59", 30)])
def test_table_excludes_and_counts_immature_rows(create_project, origin, week_count):
    table = create_project(generate_snapshots(), DATA | {"origin": origin}).table
    assert table.metadata.row_count == 100 * week_count
    assert f"Excluded {100 * (36 - week_count):,} immature rows" in " ".join(table.notes)


def test_table_allows_empty_labels_only_in_immature_rows(create_project, tmp_path):
    rows = generate_snapshots()
    expected = create_project(rows).table.metadata
    rows["churned"] = rows["churned"].where(rows.index < 3300)
    actual = create_project(rows).table.metadata
    assert (actual.periods, actual.maturity) == (expected.periods, expected.maturity)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    recipe = zoo.init(tmp_path / "rows.csv", label="churned", time="as_of", horizon="28d", quiet=True)
    assert recipe["data"]["entity"] == ["customer"]
    with pytest.raises(zoo.UserError, match="line 3302: the label is empty, but its window ends at 2025-09-22"):
        _ = create_project(tmp_path / "rows.csv", DATA | {"origin": "2025-09-22"}).table.metadata


def test_table_codes_do_not_depend_on_immature_rows(create_project):
    train = generate_snapshots().sample(frac=1, random_state=0)
    is_mature = train["as_of"] + HORIZON <= "2025-08-01"
    train.loc[~is_mature, "region"] = "later"
    data = DATA | {"origin": "2025-08-01"}
    actual = create_project(train, data).table.columns
    expected = create_project(train[is_mature], data | {"origin": None, "horizon": None}).table.columns
    for name, column in expected.items():
        np.testing.assert_array_equal(actual[name].read_array(0), column.read_array(0))
        assert actual[name].cardinality == column.cardinality


def test_table_takes_the_end_of_the_event_log_as_origin(create_project, tmp_path):
    times = pd.date_range("2024-12-01", "2025-09-28")
    events = pd.DataFrame({"customer": [f"c{day % 100}" for day in range(len(times))], "at": times})
    events.to_csv(tmp_path / "orders.csv", index=False)
    project = create_project(
        generate_snapshots(),
        events={"orders": {"file": str(tmp_path / "orders.csv"), "time": "at", "row_time": "as_of"}},
        features={"orders": {"kind": "activity", "events": "orders", "by": "customer"}},
    )
    assert project.table.origin == pd.Timestamp("2025-09-29").timestamp()
    assert project.table.metadata.row_count == 3500


def test_table_refuses_a_horizon_that_leaves_no_row(create_project):
    with pytest.raises(zoo.UserError, match=r"No label is complete.*data\.origin"):
        _ = create_project(generate_snapshots(week_count=3)).table.metadata


@settings(derandomize=True, max_examples=12, deadline=None)
@given(
    horizon_days=st.integers(1, 35),
    validation=st.sampled_from([{}, {"windows": 3}, {"last_periods": 2}, {"spans": 4}]),
    has_exact_times=st.booleans(),
)
def test_validation_purges_overlapping_label_windows(create_project, horizon_days, validation, has_exact_times):
    train = generate_snapshots(30)
    if has_exact_times:
        train["as_of"] += pd.to_timedelta(np.arange(len(train)) % 30 * 5, "h")
    data = DATA | {"horizon": f"{horizon_days}d", "origin": "2026-01-01"}
    project = create_project(train, data, validation=validation)
    days = ((train["as_of"] - START) / pd.Timedelta(days=1)).to_numpy()
    for split in project.validation.splits:
        roles = split.read_roles(0)
        gaps = days[roles == PREDICT, None] - days[roles == TRAIN]
        assert (np.abs(gaps) if "spans" in validation else gaps).min() >= horizon_days - 1e-9


def test_validation_groups_folds_by_entity_on_a_short_history(create_project):
    train = generate_snapshots(week_count=4)
    validation = create_project(train, DATA | {"origin": "2026-01-01"}).validation
    assert "grouped by customer, as the history is too short" in validation.description
    for split in validation.splits:
        assert (
            train.groupby("customer").apply(lambda rows, split=split: np.ptp(split.read_roles(0)[rows.index])).max()
            == 0
        )


def test_validation_refuses_short_snapshots_without_an_entity(create_project):
    data = DATA | {"origin": "2026-01-01", "entity": []}
    with pytest.raises(zoo.UserError, match=r"Set data\.entity"):
        _ = create_project(generate_snapshots(week_count=4), data).validation


def test_inner_splits_purge_both_sides_of_each_fold(create_project):
    train = generate_snapshots(10)
    project = create_project(train, DATA | {"origin": "2026-01-01"})
    times = train["as_of"].to_numpy()
    all_roles = [create_inner_split(project.table, project.final_split, fold, 3).read_roles(0) for fold in range(3)]
    assert (np.equal(all_roles, PREDICT).sum(axis=0) == 1).all()
    for roles in all_roles:
        assert np.abs(times[roles == PREDICT, None] - times[roles == TRAIN]).min() == HORIZON


@pytest.mark.parametrize(
    ("feature", "select_gaps"),
    [
        ({"by": "region"}, lambda gaps: gaps.abs() >= HORIZON),
        ({"by": "customer"}, lambda gaps: gaps >= HORIZON),
        ({"by": "region", "window": "past", "last": 2}, lambda gaps: gaps.between(HORIZON, HORIZON * 1.25)),
    ],
)
def test_target_encoding_matches_a_purged_reference(create_project, feature, select_gaps):
    train = generate_snapshots(90, 16)
    features = {"rate": {"kind": "likelihood", **feature}}
    project = create_project(train, DATA | {"origin": "2026-01-01"}, features=features)
    actual = project.store.load_columns(["rate"], project.final_split)["rate"].read_array(0)
    for index, row in train[::47].iterrows():
        window = train[select_gaps(row["as_of"] - train["as_of"])]
        labels = window.loc[window[feature["by"]] == row[feature["by"]], "churned"]
        expected = (labels.sum() + 10 * window["churned"].mean()) / (len(labels) + 10)
        assert actual[index] == pytest.approx(expected, rel=1e-6, nan_ok=True)


@settings(derandomize=True, max_examples=3, deadline=None)
@given(week=st.integers(0, 31), horizon_days=st.sampled_from([8, 28]))
def test_overlapping_labels_change_no_feature_of_a_row(create_project, week, horizon_days):
    train = generate_snapshots()
    gaps = (train["as_of"] - START).dt.days - 7 * week
    changed = train.assign(churned=train["churned"] ^ (gaps.abs() < horizon_days))
    features = LABEL_FEATURES | {"region_rate": LABEL_FEATURES["region_rate"] | {"spans": 5}}
    data = DATA | {"horizon": f"{horizon_days}d"}
    projects = [create_project(rows, data, features=features, models=MODELS) for rows in (train, changed)]
    before, after = (read_features(project, project.final_split) for project in projects)
    rows = np.flatnonzero(gaps == 0)
    pd.testing.assert_frame_equal(before.iloc[rows], after.iloc[rows], check_exact=True)
    assert not before.equals(after)


@settings(derandomize=True, max_examples=2, deadline=None)
@given(seed=st.integers(0, 1000))
def test_immature_and_purged_labels_change_no_prediction(create_project, seed):
    train = generate_snapshots()
    tables = {
        "features": LABEL_FEATURES | {"cross": {"kind": "crosses", "of": ["region", "plan"]}},
        "models": MODELS,
        "validation": {"last_periods": 3},
    }
    boundary = START + pd.Timedelta(weeks=29)
    is_flipped = (train["as_of"] + HORIZON > boundary) & (np.random.default_rng(seed).random(len(train)) < 0.5)
    results = []
    for rows in (train, train.assign(churned=train["churned"] ^ is_flipped)):
        project = create_project(rows, **tables)
        (split,) = project.validation.splits
        results.append((read_features(project, split), project.fits.fetch_run_scores("gbrt", split)["scores"]))
    pd.testing.assert_frame_equal(results[0][0], results[1][0], check_exact=True)
    np.testing.assert_array_equal(results[0][1], results[1][1])


@pytest.mark.parametrize("week_count", [4, 24])
def test_overlapping_snapshots_of_a_memoryless_process_validate_at_chance(tmp_path, week_count):
    data = DATA | {"train": generate_snapshots(1000, week_count), "origin": "2026-01-01"}
    recipe = {
        "data": data | {"categorical": ["region", "customer"]},
        "features": {"labels": LABEL_FEATURES["labels"]},
        "models": {"gbrt": {"trees": 20, "patience": 0}, "lr": {"iterations": 10, "patience": 0}},
        "ensemble": {"plugin": "logit"},
    }
    for run in zoo.run(recipe, workspace=tmp_path, quiet=True).runs:
        assert run.auc == pytest.approx(0.5, abs=0.04), run.name
    unpurged = zoo.run(recipe, set={"data.horizon": "0d"}, workspace=tmp_path, quiet=True)
    assert unpurged.final.auc > 0.6


def test_window_all_is_refused_with_a_horizon(tmp_path):
    features = {"rows": {"kind": "count", "by": "customer", "window": "all"}}
    recipe = {"data": DATA | {"train": generate_snapshots()}, "features": features, "models": MODELS}
    with pytest.raises(zoo.UserError, match=r"features\.rows: window = 'all'"):
        zoo.run(recipe, workspace=tmp_path, quiet=True)


def test_late_labels_stop_without_a_horizon_and_calibrate_with_one(tmp_path):
    generator = np.random.default_rng(0)
    days = np.sort(generator.uniform(0, 14, 30_000))
    ads = generator.integers(0, 5, len(days))
    probabilities = 0.05 + 0.05 * ads
    is_observed = days + generator.exponential(1.2, len(days)) < 14
    train = pd.DataFrame({
        "shown_at": (START + pd.to_timedelta(days, "D")).floor("s"),
        "ad": ads,
        "converted": (generator.random(len(days)) < probabilities) & is_observed,
    })  # fmt: skip
    recipe = {
        "data": {"train": train, "label": "converted", "time": "shown_at"},
        "models": {"lr": {"iterations": 10}, "gbrt": {"trees": 50}},
        "ensemble": {"plugin": "logit"},
    }
    options = {"workspace": tmp_path, "quiet": True}
    with pytest.raises(zoo.UserError, match=r"--horizon or data\.horizon"):
        zoo.run(recipe, **options)
    model = zoo.load(zoo.run(recipe, set={"data.horizon": "5d"}, **options).final)
    assert model.predict(train[-1000:]).mean() == pytest.approx(probabilities[-1000:].mean(), rel=0.1)
    assert zoo.run(recipe, set={"data.horizon": "0d"}, **options).final.auc > 0.55


def test_refit_scales_the_tree_count_of_a_purged_fit(create_project):
    train = generate_snapshots()
    train["churned"] |= train["signature"] > 0.5
    project = create_project(train, models={"gbrt": {"learning_rate": 0.1}}, validation={"last_periods": 12})
    (split,) = project.validation.splits
    best_step = project.fits.fetch_fit(project.fits.resolve_spec("gbrt", split)).record.best_step
    refit_step_count = project.fits.resolve_spec("gbrt", project.final_split).step_count
    assert best_step < refit_step_count == round(best_step * (32 / 17) ** 0.5)
