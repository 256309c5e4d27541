"""The cache of fits: what a new test file recomputes, and the importances in a fit's record."""

import pandas as pd
import pytest

import zoo
from tests.zoo.logs import generate_click_log, get_prediction_bytes
from zoo.artifacts.fit_record import read_column_importance
from zoo.artifacts.format1_importance import parse_column_importance
from zoo.training.trainer import Trainer


@pytest.fixture
def trained_tasks(monkeypatch):
    """The task name of each call of the training loop."""
    task_names = []
    train_model = Trainer.train_model

    def record_task(self, reserved_bytes, task_name, *arguments):
        task_names.append(task_name)
        return train_model(self, reserved_bytes, task_name, *arguments)

    monkeypatch.setattr(Trainer, "train_model", record_task)
    return task_names


def run_recipe(workspace, test_seed, models, features):
    data = {"train": generate_click_log(1500), "label": "click", "id": "id", "time": "when", "numeric": ["price"]}
    if test_seed is not None:
        test = generate_click_log(200, seed=test_seed, days=1).drop(columns="click")
        data["test"] = test.assign(when=test["when"] + pd.Timedelta(days=6))
    recipe = {"data": data, "validation": {"last_periods": 1}, "features": features, "models": models}
    return zoo.run(recipe, workspace=workspace, quiet=True)


def test_new_test_file_retrains_nothing_and_scores_as_a_fresh_workspace(tmp_path, trained_tasks):
    models = {"inner": {"plugin": "ftrl"}, "ftrl": {"epochs": 3}}
    features = {"rate": {"kind": "likelihood", "by": "site"}, "prediction": {"kind": "model", "model": "inner"}}
    run_recipe(tmp_path / "shared", None, models, features)
    assert trained_tasks
    trained_tasks.clear()
    first = run_recipe(tmp_path / "shared", 7, models, features)
    second = run_recipe(tmp_path / "shared", 8, models, features)
    assert trained_tasks == []
    assert first.predictions()["id"] != second.predictions()["id"]

    fresh = run_recipe(tmp_path / "fresh", 8, models, features)
    assert second.final.run_id == fresh.final.run_id
    assert second.predictions() == fresh.predictions()
    assert get_prediction_bytes(second) == get_prediction_bytes(fresh)


@pytest.mark.parametrize(
    ("model", "features", "expected_tasks"),
    [
        ({"plugin": "ftrl_batch", "sort_by": "site"}, {}, ["fitting m"]),
        (
            {"plugin": "ftrl"},
            {"visits": {"kind": "count", "by": "user", "window": "all"}},
            ["fitting m", "validating m, split 1"],
        ),
    ],
)
def test_new_test_file_retrains_the_fits_that_read_it(tmp_path, trained_tasks, model, features, expected_tasks):
    run_recipe(tmp_path, 7, {"m": model}, features)
    trained_tasks.clear()
    run_recipe(tmp_path, 8, {"m": model}, features)
    assert sorted(trained_tasks) == expected_tasks


def test_column_importance_attributes_derived_inputs_to_their_columns(tmp_path):
    train = generate_click_log(1500)[["site", "user", "tags", "click"]].rename(columns={"user": "site=a"})
    recipe = {"data": {"train": train, "label": "click", "multi": {"tags": " "}}, "validation": {"holdout": 0.3}}
    run = zoo.train(recipe, "gbrt", set={"trees": 10}, workspace=tmp_path, quiet=True).final
    importance = read_column_importance(run)
    assert importance.keys() == {"site", "site=a", "tags"}
    assert importance["site=a"] == run.importance["likelihood of site=a"] + run.importance["count of site=a"] > 0
    assert importance.total() == pytest.approx(sum(run.importance.values()))
    assert parse_column_importance(run.importance, ["count of site", "count of site=a", "tags"]) == importance
