"""No feature or model that predicts a validation row has read its label."""

import numpy as np
import pandas as pd
import pytest

import zoo
from tests.zoo.logs import generate_click_log, write_click_dataset
from zoo.artifacts.held_out_rows import HeldOutMetadata
from zoo.datasets import avazu

NO_EARLY_STOPPING = {f"models.{model}.patience": 0 for model in ("ffm", "gbrt", "lr")}


MODEL_FEATURES = {
    "features.prediction": {"kind": "model", "model": "inner"},
    "features.recent": {"kind": "history", "by": "user", "time": "when"},
    "models.inner": {"plugin": "ffm", "epochs": 2},
    "models.chosen": {"plugin": "rf", "trees": 10, "patience": 0, "select": {"by": "gbrt", "top": 3}},
}


DERIVED_FEATURE_RECIPE = {
    "features": {
        "pairs": {"kind": "crosses", "of": ["user", "site", "ad"]},
        "sites": {"kind": "seen", "by": "user", "of": "site"},
        "segment": {"kind": "segments", "by": "ad", "of": ["site", "user"]},
        "ad_number": {"kind": "ordinal", "of": "ad"},
        "leaf": {"kind": "leaves", "model": "forest", "folds": 3},
    },
    "models": {
        "forest": {"plugin": "gbrt", "trees": 10},
        "ffm": {"epochs": 3, "patience": 0},
        "lr": {"iterations": 20, "patience": 0, "knots": 5},
    },
}


def read_first_split(run):
    rows = run.rows()
    chunk_index = HeldOutMetadata.deserialize(rows.meta).split_indexes.index(0)
    return rows.read_chunk("position", chunk_index), run.scores().read_chunk("held out", chunk_index)


def assert_validation_labels_hidden(tmp_path, recipe, train, changes):
    # Without a horizon, the flipped labels of the last period would be refused as incomplete.
    options = {"set": changes | {"data.horizon": "0d"}, "workspace": tmp_path / "w", "quiet": True}
    before = zoo.run(recipe, tmp_path, train=train, **options)
    flipped = train.copy()
    flipped.loc[read_first_split(before.final)[0], "click"] ^= 1
    after = zoo.run(recipe, tmp_path, train=flipped, **options)
    for original, changed in zip(before.runs[:-1], after.runs[:-1], strict=True):
        assert original.run_id != changed.run_id and original.auc > 0.52
        np.testing.assert_array_equal(read_first_split(original)[1], read_first_split(changed)[1], original.name)


@pytest.mark.parametrize("validation", [{"last_periods": 2}, {"folds": 3}, {"holdout": 0.3}, {"windows": 2}])
def test_flipped_validation_labels_change_no_prediction(tmp_path, validation):
    assert_validation_labels_hidden(
        tmp_path,
        write_click_dataset(tmp_path),
        generate_click_log(3000),
        NO_EARLY_STOPPING | MODEL_FEATURES | {"validation": validation},
    )


def test_flipped_validation_labels_change_nothing_in_the_avazu_recipe(tmp_path):
    avazu.generate_dataset(tmp_path, 6000)
    train = pd.read_csv(tmp_path / "train.csv", dtype=str).astype({"click": int})
    assert_validation_labels_hidden(
        tmp_path, "avazu-paper", train, {"models.fm.k": 4, "models.fm.epochs": 3, "models.fm.patience": 0}
    )


def test_flipped_validation_labels_change_no_derived_feature(tmp_path):
    assert_validation_labels_hidden(
        tmp_path, write_click_dataset(tmp_path), generate_click_log(3000), DERIVED_FEATURE_RECIPE
    )


def test_derived_features_score_a_single_row_as_in_the_run(tmp_path):
    result = zoo.run(write_click_dataset(tmp_path), set=DERIVED_FEATURE_RECIPE, workspace=tmp_path / "w", quiet=True)
    model = zoo.load(result.final)
    rows = pd.read_csv(tmp_path / "test.csv", dtype=str)
    assert {"leaf_1", "pairs_site+ad"} <= set(result.runs[1].importance)
    expected = result.predictions()["click"].to_numpy()
    np.testing.assert_allclose(model.predict(rows), expected, 1e-6)
    np.testing.assert_allclose([model.predict(rows[row : row + 1])[0] for row in range(20)], expected[:20], 1e-6)


def test_leaves_do_not_leak_training_labels(tmp_path):
    """A deep forest overfits its training rows. A model trained on their leaves would validate badly."""
    train = generate_click_log(3000).assign(click=np.random.default_rng(0).integers(2, size=3000))
    forest = {"plugin": "gbrt", "trees": 30, "leaves": 128, "min_leaf": 1, "l2": 0.1, "learning_rate": 0.5}
    changes = {
        "features": {"leaf": DERIVED_FEATURE_RECIPE["features"]["leaf"]},
        "models": {"forest": forest, "lr": {"features": "leaf"}},
    }
    run = zoo.run(write_click_dataset(tmp_path), train=train, set=changes, workspace=tmp_path / "w", quiet=True).runs[0]
    assert run.logloss < run.constant_logloss + 0.02


def test_shuffled_labels_validate_at_chance(tmp_path):
    train = generate_click_log(6000)
    train["click"] = np.random.default_rng(0).permutation(train["click"])
    changes = NO_EARLY_STOPPING | MODEL_FEATURES | {"validation": {"folds": 3}, "ensemble.plugin": "stacking"}
    result = zoo.run(write_click_dataset(tmp_path), train=train, set=changes, workspace=tmp_path / "w", quiet=True)
    assert {run.name: run.auc for run in result.runs} == {run.name: pytest.approx(0.5, abs=0.03) for run in result.runs}


@pytest.mark.parametrize(
    "changes",
    [
        {"features.x": {"kind": "sql", "expr": "click"}},
        {"models.lr.features": "click"},
        {"models.batch.sort_by": "click"},
    ],
)
def test_label_is_refused_as_an_input(tmp_path, changes):
    with pytest.raises(zoo.UserError, match="gives the label away"):
        zoo.run(write_click_dataset(tmp_path, 100), set=changes, workspace=tmp_path / "w")
