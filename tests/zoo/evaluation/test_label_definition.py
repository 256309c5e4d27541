"""Sampling rates, label definitions, several compared_models, and gates on training rows."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import zoo
from tests.zoo.logs import generate_click_log

TRAIN = generate_click_log(3000).assign(w=1.0, bought=lambda rows: rows["click"])
LATER = generate_click_log(2000, seed=5).assign(w=2.0, bought=lambda rows: rows["click"])
pytestmark = pytest.mark.filterwarnings("ignore::zoo.warning_categories.InputWarning")


@pytest.fixture(scope="module")
def train_model(tmp_path_factory):
    workspace = tmp_path_factory.mktemp("evaluation")

    def train(rows=TRAIN, **data):
        data = {"label": "click", "id": "id", "categorical": ["site", "ad"]} | data
        recipe = {"data": data, "validation": {"folds": 2}, "models": {"ftrl": {}}}
        return zoo.run(recipe, train=rows, workspace=workspace, quiet=True).final

    return train


def compute_loss(run, rows, weight=None):
    return pytest.approx(log_loss(rows["click"], zoo.load(run).predict(rows), sample_weight=weight))


def test_evaluate_applies_the_stated_negative_rate_to_every_model(train_model):
    complete = train_model()
    sampled = train_model(TRAIN[(TRAIN["click"] == 1) | (TRAIN.index % 4 == 0)], negative_rate=0.25)
    for run, other_run in ((sampled, None), (complete, sampled)):
        with pytest.raises(zoo.UserError, match="--negative-rate"):
            zoo.evaluate(run, LATER, against=other_run)
    for rate in (1, 0.5):
        standings = zoo.evaluate(sampled, LATER, against=complete, negative_rate=rate).standings
        weight = np.where(LATER["click"], 1, 1 / rate)
        assert standings[0].logloss.value == compute_loss(sampled, LATER, weight)
        assert standings[1].logloss.value == compute_loss(complete, LATER, weight)
    with pytest.raises(zoo.UserError, match="above 0 and at most 1"):
        zoo.evaluate(complete, LATER, negative_rate=0)


@pytest.mark.parametrize(
    ("key", "value", "override"),
    [("where", "site != 's1'", False), ("weight", "w", False), ("label", "bought", "click")],
)
def test_evaluate_requires_one_definition_when_models_differ(train_model, key, value, override):
    default_run = train_model()
    other = train_model(**{key: value})
    for run, other_run in ((default_run, other), (other, default_run)):
        with pytest.raises(zoo.UserError, match=f"--set data.{key}="):
            zoo.evaluate(run, LATER, against=other_run)
        judgement = zoo.evaluate(run, LATER, against=other_run, set={f"data.{key}": override})
        assert judgement.standings[0].logloss.value == compute_loss(run, LATER)


def test_gate_holds_against_every_compared_model(train_model, tmp_path):
    run = train_model()
    weak = train_model(categorical=["ad"])
    oracle = pd.DataFrame({"p": 0.1 + 0.8 * LATER["click"]})
    gate = ["better", "not-worse"]
    assert zoo.evaluate(run, LATER, against=[weak, [{"p": 0.9}] * len(LATER)], gate=gate).passed
    for compared_models in ([weak, oracle], [oracle, weak]):
        judgement = zoo.evaluate(
            run, LATER, against=compared_models, gate=gate, output=tmp_path / "page.html", quiet=True
        )
        assert [check.passed for check in judgement.checks] == [False, False]
        assert judgement.standings[2 if compared_models[1] is weak else 1].logloss.value == compute_loss(weak, LATER)
    assert len(zoo.evaluate(run, LATER, against=oracle.to_dict("records")).standings) == 3


def test_gate_fails_on_training_rows(train_model, tmp_path):
    run = train_model()
    for model in (run, zoo.export(run, tmp_path / "model")):
        (check,) = zoo.evaluate(model, TRAIN[1000:2000], gate="auc>0.5").checks
        assert not check.passed
        assert "trained on" in check.reason
        assert zoo.evaluate(model, LATER, gate="auc>0.5").passed


def test_evaluate_on_aggregated_rows_equals_one_row_per_trial(train_model):
    def aggregate_rows(rows):
        return rows.groupby(["site", "ad"], as_index=False).agg(click=("click", "sum"), shown=("click", "size"))

    run = train_model(aggregate_rows(TRAIN), trials="shown", id=())
    other_run = train_model()
    later = aggregate_rows(LATER)
    judgement = zoo.evaluate(run, later, against=other_run, set={"data.trials": "shown"})
    assert judgement.rows == len(later)
    assert judgement.standings[0].logloss.value == compute_loss(run, LATER)
    assert judgement.standings[1].logloss.value == compute_loss(other_run, LATER)
    assert zoo.evaluate(run, LATER, set={"data.trials": False}).standings[0].logloss.value == compute_loss(run, LATER)
