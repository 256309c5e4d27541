"""The Tmall generator and recipes."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import zoo
from tests.benchmarks import jobs_events
from tests.featurestore.event_logs import generate_log, generate_rows, materialize_frame
from zoo.config.recipe import Recipe
from zoo.datasets.tmall import generate_dataset
from zoo.workflow.project import Project
from zoo.workspace.session import open_workspace

ROWS = 30_000
TREES = ("gbrt", "gbrt276", "gbrt254", "rf")
FAST_OVERRIDES = {
    f"models.{model}.{key}": value for model in TREES for key, value in {"trees": 10, "patience": 0}.items()
}
FAST_OVERRIDES |= {"models.lr.iterations": 10, "models.mifm.iterations": 0, "features.mfm.folds": 2}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tmall")
    generate_dataset(directory / "1", ROWS)
    generate_dataset(directory / "2", ROWS, nested=True)
    return directory


@pytest.fixture(scope="module")
def paper_result(data):
    return zoo.run(
        "tmall-paper", data / "1", set=FAST_OVERRIDES, output=data / "out.csv", workspace=data / "w", quiet=True
    )


def materialize_recipe_features(recipe, directory, workspace, names=None):
    with open_workspace({"workspace": workspace, "quiet": True}) as session:
        project = Project(Recipe.load(recipe, directory), session)
        names = names or [
            name for name in project.selector.default_sources if name not in ("mfm", "age_range", "gender")
        ]
        return materialize_frame(project.store, names, project.final_split).sort_index(axis=1)


def test_generator_pairs_first_buy_on_the_sale_day(data):
    log = pd.read_csv(data / "1" / "user_log_format1.csv").rename(columns={"seller_id": "merchant_id"})
    train, test = (pd.read_csv(data / "1" / name) for name in ("train_format1.csv", "answers.csv"))
    first_buy = log[log["action_type"] == 2].groupby(["user_id", "merchant_id"], as_index=False)["time_stamp"].min()
    pairs = pd.concat([train, test]).merge(first_buy, how="left")
    assert len(log) == ROWS and (pairs["time_stamp"] == 1111).all()
    assert not set(train["user_id"]) & set(test["user_id"])
    assert pairs["label"].mean() == pytest.approx(0.0612, abs=0.02)


def test_paper_features_equal_polars(data, tmp_path):
    pytest.importorskip("polars")
    jobs_events.compare(data / "1", tmp_path)


@pytest.mark.parametrize("recipe", ["tmall-paper", "tmall"])
def test_flat_and_nested_logs_give_identical_features(data, recipe):
    flat_features, nested_features = (
        materialize_recipe_features(recipe, data / log_format, data / "w") for log_format in "12"
    )
    pd.testing.assert_frame_equal(flat_features, nested_features, check_exact=True)
    assert flat_features.shape[1] > 100


def test_paper_recipe_export_reproduces_the_submission(data, paper_result, tmp_path):
    submission = pd.read_csv(data / "out.csv")
    pairs = pd.read_csv(data / "1" / "test_format1.csv")[["user_id", "merchant_id"]]
    assert list(submission) == ["user_id", "merchant_id", "prob"] and submission[list(pairs)].equals(pairs)
    zoo.export(paper_result.final.run_id, tmp_path / "model", workspace=data / "w", quiet=True)
    model = zoo.load(tmp_path / "model")
    np.testing.assert_allclose(model.predict(pairs), submission["prob"], rtol=1e-5)
    unseen_predictions = model.predict({"user_id": ["new", "1", "new", ""], "merchant_id": ["1", "new", "new", ""]})
    assert ((unseen_predictions > 0) & (unseen_predictions < 1)).all()


def test_paper_recipe_predictions_ignore_held_out_labels(data, paper_result):
    flipped = shutil.copytree(data / "1", data / "flipped")
    train = pd.read_csv(flipped / "train_format1.csv")
    train.loc[paper_result.final.rows()["position"], "label"] ^= 1
    train.to_csv(flipped / "train_format1.csv", index=False)
    flipped_result = zoo.run("tmall-paper", flipped, set=FAST_OVERRIDES, workspace=data / "w", quiet=True)
    before, after = (
        {run.name: run for run in result.runs if not run.members} for result in (paper_result, flipped_result)
    )
    assert set(before) == {*TREES, "lr"}
    for name, run in before.items():
        np.testing.assert_array_equal(run.scores()["held out"], after[name].scores()["held out"], name)
        assert after[name].auc == pytest.approx(1 - run.auc, abs=1e-3)


def test_events_row_time_defaults_to_data_time(tmp_path):
    log = generate_log(0).assign(user="1")
    rows = generate_rows(0).assign(user="1")
    log.to_csv(tmp_path / "log.csv", index=False)
    recipe = {
        "data": {"train": rows, "label": "y", "time": "now"},
        "events": {"log": {"file": "log.csv", "time": "at"}},
    }
    recipe["features"] = {"f": {"kind": "activity", "events": "log", "by": "user", "overall": "count"}}
    counts = materialize_recipe_features(recipe, tmp_path, tmp_path / "w", ["f"])["f_count"]
    assert counts.tolist() == [(log["at"] < now).sum() for now in rows["now"]]


@pytest.mark.skipif("ZOO_REAL_DATA" not in os.environ, reason="needs the real samples")
def test_paper_trees_rank_a_real_purchase_log(tmp_path):
    directory = Path(os.environ["ZOO_REAL_DATA"], "repeat_journey")
    overrides = {"features.mfm": False, "models": {"gbrt": {"features": ["pair", "user", "merchant"], "trees": 100}}}
    result = zoo.run("tmall-paper", directory, set=overrides | {"ensemble": False}, workspace=tmp_path, quiet=True)
    answers = pd.read_csv(directory / "answers.csv.gz")
    assert roc_auc_score(answers["label"], result.predictions()["prob"].to_numpy()) > 0.72
