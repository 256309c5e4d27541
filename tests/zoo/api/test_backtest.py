"""`zoo backtest` against pandas, scikit-learn and separate runs."""

import json
import re
import sqlite3
from contextlib import closing
from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score
from typer.testing import CliRunner

import zoo
from zoo.cli.application import app

START = pd.Timestamp("2025-01-01")
DAY_COUNT = 150
HORIZON = pd.Timedelta(days=20)
CHURN_ORIGINS = ["2025-05-01", "2025-05-11"]


@cache
def generate_orders():
    generator = np.random.default_rng(0)
    rates = generator.gamma(2, 0.04, 200)
    customers, days = np.nonzero(generator.random((len(rates), DAY_COUNT)) < rates[:, None])
    spend = generator.gamma(2, 10, len(days)).round(2)
    return pd.DataFrame({"customer": customers, "at": START + pd.to_timedelta(days, "D"), "spend": spend})


@cache
def generate_impressions():
    generator = np.random.default_rng(1)
    days = generator.integers(12, size=3000)
    position = generator.normal(size=len(days)).round(3)
    click = generator.random(len(days)) < 1 / (1 + np.exp(1 - position))
    times = START + pd.to_timedelta(days, "D")
    return pd.DataFrame({"at": times, "day": days, "position": position, "click": click.astype(int)})


def create_churn_recipe(directory):
    generate_orders().to_csv(directory / "orders.csv", index=False)
    feature = {"kind": "rfm", "events": "log", "by": "customer", "horizon": "20d", "statistics": ["rate", "recency"]}
    return {
        "data": {"horizon": "20d"},
        "events": {"log": {"file": str(directory / "orders.csv"), "time": "at", "numeric": ["spend"]}},
        "labels": {"predict": "churn", "entity": "customer", "every": "10d"},
        "features": {"history": feature},
        "models": {"lr": {"l2": 1}},
    }


def create_click_recipe(**data_keys):
    data = {"train": generate_impressions(), "label": "click", "time": "at", "numeric": ["position"], "categorical": []}
    return {"data": data | data_keys, "models": {"lr": {"l2": 1}}}


def build_reference_labels(origin):
    orders = generate_orders()
    eligible = np.unique(orders["customer"][orders["at"] < origin])
    returning = orders["customer"][orders["at"].between(origin, origin + HORIZON, inclusive="left")]
    return pd.Series(~np.isin(eligible, returning), eligible)


@pytest.fixture
def options(tmp_path):
    return {"workspace": tmp_path / "workspace", "quiet": True}


def test_backtest_equals_a_run_on_the_log_truncated_at_the_origin(tmp_path, options):
    recipe = create_churn_recipe(tmp_path)
    result = zoo.backtest(recipe, origins=2, output=tmp_path / "page.html", **options)
    assert [metrics.origin for metrics in result.origins] == CHURN_ORIGINS
    assert [model.name for model in result.mean.models] == ["recipe", "rfm", "(constant)"]
    assert result.mean.models[0].logloss.value == pytest.approx(
        np.mean([metrics.models[0].logloss.value for metrics in result.origins])
    )
    assert result.mean.models[-1].logloss_difference.low > 0
    assert len(zoo.runs(**options)) == 0

    origin = pd.Timestamp(CHURN_ORIGINS[0])
    orders = generate_orders()
    orders[orders["at"] < origin].to_csv(tmp_path / "orders.csv", index=False)
    run = zoo.run(recipe, **options)
    predictions = run.predictions().to_pandas()
    labels = build_reference_labels(origin)[predictions["customer"].astype(int)]
    metrics = result.origins[0]
    assert (metrics.row_count, metrics.positive_count) == (len(labels), labels.sum())
    assert metrics.models[0].logloss.value == pytest.approx(log_loss(labels, predictions["churn"]))
    assert metrics.models[0].auc.value == pytest.approx(roc_auc_score(labels, predictions["churn"]))
    assert metrics.validation_aucs[0] == run.final.auc

    page = (tmp_path / "page.html").read_text()
    assert "Predicts churn: no event within 20 days, for each customer" in page.partition("<h2>")[0]
    assert "days since last order" in page
    assert all(text in page for text in [*CHURN_ORIGINS, "Validation AUC", "True positives", "groups of customer"])
    assert not re.search(r"<script|https?:|\bnan\b", page)


@pytest.mark.parametrize(
    ("data_keys", "step", "expected_days", "horizon_days"),
    [
        ({}, None, [range(10, 11), range(11, 12)], 1),
        ({"time": {"column": "day", "format": "days"}}, "2d", [range(8, 10), range(10, 12)], 1),
        ({"horizon": "2d"}, "2d", [range(6, 8), range(8, 10)], 2),
    ],
)
def test_backtest_trains_on_mature_rows_and_scores_the_next_period(
    options, data_keys, step, expected_days, horizon_days
):
    rows = generate_impressions()
    result = zoo.backtest(create_click_recipe(**data_keys), origins=2, step=step, output=None, **options)
    for metrics, days in zip(result.origins, expected_days, strict=True):
        training_labels = rows["click"][rows["day"] + horizon_days <= days.start]
        labels = rows["click"][rows["day"].isin(days)]
        model, constant = metrics.models
        assert (metrics.training_row_count, metrics.row_count) == (len(training_labels), len(labels))
        assert constant.logloss.value == pytest.approx(log_loss(labels, np.full(len(labels), training_labels.mean())))
        assert model.auc.value == pytest.approx(roc_auc_score(labels, rows["position"][labels.index]))


def test_backtest_command_prints_json_and_keeps_the_newest_run(tmp_path, options):
    generate_impressions().to_csv(tmp_path / "rows.csv", index=False)
    recipe_path = tmp_path / "clicks.toml"
    recipe_path.write_text(
        '[data]\ntrain = "rows.csv"\nlabel = "click"\ntime = "at"\nnumeric = ["position"]\ncategorical = []\n'
        '[models.lr]\nl2 = 1\n[ensemble]\nplugin = "logit"\n'
    )
    run_ids = [run.run_id for run in zoo.run(recipe_path, **options).runs]
    arguments = ["--origins", "1", "--against", "lr", "-o", tmp_path / "page.html", "--workspace", options["workspace"]]
    output = CliRunner().invoke(app, list(map(str, ["backtest", recipe_path, *arguments, "--json", "--quiet"])))
    summary = json.loads(output.stdout)
    assert [model["name"] for model in summary["mean"]["models"]] == ["clicks", "lr", "(constant)"]
    assert summary["origins"][0]["origin"] == "2025-01-12"
    assert [run.run_id for run in zoo.runs(**options)] == run_ids


@pytest.mark.parametrize(
    ("data_keys", "arguments", "message"),
    [
        ({}, {"origins": 12}, "at most 11 origins"),
        ({"horizon": "3d"}, {"origins": 4, "step": "2d"}, "at most 3 origins"),
        ({}, {"origins": 0}, "--origins must be from 1"),
        ({}, {"step": "month"}, "--step: 'month' is not a duration"),
        ({}, {"step": "6h"}, "No labelled row lies within --step 6h"),
        ({}, {"against": "rfm"}, "--against rfm needs an event log"),
        ({}, {"against": "rmf"}, "--against must be"),
        ({"time": None}, {}, "needs the time of each row"),
    ],
)
def test_backtest_refuses_invalid_requests(options, data_keys, arguments, message):
    with pytest.raises(zoo.UserError, match=message):
        zoo.backtest(create_click_recipe(**data_keys), output=None, **arguments, **options)


def test_backtest_refuses_more_origins_than_the_event_log_allows(tmp_path, options):
    with pytest.raises(zoo.UserError, match=r"--origins 5 with --step 30d needs more history: .* at most 4 origins"):
        zoo.backtest(create_churn_recipe(tmp_path), origins=5, step="30d", output=None, **options)


def test_backtest_joins_late_labels_at_each_origin(tmp_path, options):
    rows = generate_impressions().rename_axis("id").reset_index()
    conversions = rows[rows["click"] == 1]
    conversions = conversions.assign(at=conversions["at"] + pd.to_timedelta(conversions["id"] % 3, "D"))
    conversions.loc[conversions["at"] <= rows["at"].max(), ["id", "at"]].to_csv(tmp_path / "outcomes.csv", index=False)
    recipe = create_click_recipe(train=rows.drop(columns="click"), id="id", horizon="3d")
    recipe["labels"] = {"file": str(tmp_path / "outcomes.csv"), "time": "at"}
    (metrics,) = zoo.backtest(recipe, origins=1, output=None, **options).origins
    assert metrics.origin == "2025-01-10"
    assert metrics.positive_count == rows["click"][rows["day"] == 9].sum()
    assert metrics.training_row_count == (rows["day"] <= 6).sum()


def test_backtest_compares_user_built_snapshots_with_rfm(tmp_path, options):
    labels = {time: build_reference_labels(time) for time in pd.date_range("2025-02-01", "2025-05-11", freq="14D")}
    rows = pd.concat(labels, names=["as_of", "customer"]).rename("lapsed").reset_index()
    recipe = create_churn_recipe(tmp_path)
    del recipe["labels"]
    recipe["data"] |= {"train": rows, "label": "lapsed", "time": "as_of", "entity": "customer"}
    result = zoo.backtest(recipe, origins=1, against="rfm", output=None, **options)
    (metrics,) = result.origins
    assert (metrics.origin, metrics.positive_count) == ("2025-05-10", labels[pd.Timestamp("2025-05-10")].sum())
    assert metrics.models[1].name == "rfm"
    assert metrics.models[1].auc.low > 0.6
    assert result.target == "Predicts the probability of lapsed within 20 days, for each customer."


def test_backtest_logs_one_mlflow_run_with_its_page(options):
    result = zoo.backtest(create_click_recipe(), origins=2, output=None, tracking=True, **options)
    with closing(sqlite3.connect(options["workspace"] / "mlflow.db")) as database:
        assert database.execute("SELECT name FROM runs").fetchall() == [("backtest",)]
        losses = database.execute("SELECT value FROM metrics WHERE key = 'origin_logloss' ORDER BY step").fetchall()
    assert losses == [(metrics.models[0].logloss.value,) for metrics in result.origins]
    assert len(list(options["workspace"].glob("mlruns/**/backtest.html"))) == 1
