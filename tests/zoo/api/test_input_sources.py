"""Partitioned and re-saved inputs give the same model through the public API, and each record gets one score."""

import numpy as np
import pandas as pd
import pytest

import zoo

RECIPE = {
    "data": {"train": "rows.csv", "label": "y", "categorical": ["utm=source", "user"]},
    "tables": {"profile": {"file": "users.csv", "key": "user", "columns": ["age", "city"], "numeric": ["age"]}},
    "events": {"log": {"file": "log.csv", "time": "day", "action": "type", "cutoff": "2024-02-01"}},
    "features": {"of_user": {"kind": "activity", "events": "log", "by": "user"}},
    "models": {"ftrl": {}},
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """The training rows, the side table and the event log, each as CSV and in another format."""
    path = tmp_path_factory.mktemp("inputs")
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"user": np.arange(400), "utm=source": random.choice(["ads", "mail"], 400)})
    rows["y"] = (random.random(400) < np.where(rows["utm=source"] == "ads", 0.6, 0.1)).astype(int)
    users = pd.DataFrame({"user": np.arange(400), "age": random.integers(18, 80, 400)})
    users["city"] = random.choice(["Oslo", "Rome"], 400)
    log = pd.DataFrame({"user": random.integers(0, 400, 900), "type": random.choice(["view", "buy"], 900)})
    log["day"] = np.repeat(["2024-01-01", "2024-01-02", "2024-01-03"], 300)
    for name, table in {"rows": rows, "users": users, "log": log}.items():
        table.to_csv(path / f"{name}.csv", index=False)
    rows.to_json(path / "rows.jsonl.gz", orient="records", lines=True)
    users.to_excel(path / "users.xlsx", index=False, engine="xlsxwriter")
    log.to_parquet(path / "partitioned_log", partition_cols=["day"], index=False)
    return path


@pytest.fixture(scope="module")
def options(directory):
    return {"workspace": directory / "workspace", "quiet": True}


@pytest.fixture(scope="module")
def csv_run(directory, options):
    return zoo.run(RECIPE, data=directory, **options).final


def test_run_gives_the_same_model_from_other_formats(directory, options, csv_run):
    overrides = {
        "data.train": "rows.jsonl.gz",
        "tables.profile.file": "users.xlsx",
        "events.log.file": "partitioned_log",
    }
    run = zoo.run(RECIPE, data=directory, set=overrides, **options).final
    assert run.logloss == csv_run.logloss
    assert run.auc > 0.65
    assert "utm=source" in run.importance


@pytest.mark.filterwarnings("ignore")
def test_predict_gives_one_score_per_record(directory, options, csv_run):
    (directory / "gaps.csv").write_text("user,utm=source\n1,ads\n,\n\n2,mail\n,\n")
    records = {"user": ["1", None, "2", None], "utm=source": ["ads", None, "mail", None]}
    scores = zoo.predict(csv_run, directory / "gaps.csv", **options)
    assert scores.num_rows == 4
    assert scores == zoo.predict(csv_run, records, **options)


@pytest.mark.filterwarnings("ignore")
def test_evaluate_skips_empty_rows(directory, options, csv_run):
    lines = (directory / "rows.csv").read_text().splitlines()
    (directory / "padded.csv").write_text("\n".join([*lines[:9], ",,", *lines[9:], ",,"]))
    padded = zoo.evaluate(csv_run, directory / "padded.csv", **options)
    clean = zoo.evaluate(csv_run, directory / "rows.csv", **options)
    assert padded.rows == 400
    assert padded.leaderboard() == clean.leaderboard()
