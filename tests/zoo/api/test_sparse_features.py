"""Wide and large-valued libsvm and libffm files, in end-to-end runs."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

import zoo
from zoo.encoding.level_selection import compute_level_limit
from zoo_featurestore.errors import UserError

TRAINING_ROWS = 1200
TEST_ROWS = 400


def write_rows(directory, extension, labels, entries):
    lines = [f"{label} {' '.join(row)}\n" for label, row in zip(labels, entries, strict=True)]
    (directory / f"train.{extension}").write_text("".join(lines[:-TEST_ROWS]))
    (directory / f"test.{extension}").write_text("".join(lines[-TEST_ROWS:]))


def predict_test_rows(directory, extension, model, **params):
    data = {name: str(directory / f"{name}.{extension}") for name in ("train", "test")}
    recipe = {"data": data | {"label": "label"}, "validation": {"holdout": 0.2}, "models": {model: params}}
    result = zoo.run(recipe, workspace=directory / "workspace", tracking=False)
    return result.predictions().columns[-1].to_numpy()


def draw_labels(rng, logits):
    return (rng.random(len(logits)) < 1 / (1 + np.exp(-logits))).astype(int)


@pytest.mark.parametrize("model", ["gbrt", "rf"])
def test_trees_use_every_feature_of_a_dense_file(tmp_path, capsys, model):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(TRAINING_ROWS + TEST_ROWS, 140)).round(2)
    logits = 3 * values[:, -1]
    labels = draw_labels(rng, logits)
    write_rows(tmp_path, "svm", labels, [[f"{index}:{value}" for index, value in enumerate(row)] for row in values])
    scores = predict_test_rows(tmp_path, "svm", model, trees=60)
    assert roc_auc_score(labels[-TEST_ROWS:], scores) > roc_auc_score(labels[-TEST_ROWS:], logits[-TEST_ROWS:]) - 0.04
    assert "Trees use" not in capsys.readouterr().err


@pytest.mark.parametrize("signal", ["presence", "value", "magnitude"])
def test_trees_select_a_rare_informative_level_and_report_the_selection(tmp_path, capsys, signal):
    rng = np.random.default_rng(1)
    row_count = TRAINING_ROWS + TEST_ROWS
    is_present = rng.random(row_count) < 0.2
    values = rng.normal(size=row_count).round(2)
    effects = {"presence": 3, "value": 4 * values, "magnitude": 6 * (np.abs(values) - 0.7)}[signal]
    logits = np.where(is_present, effects, 0)
    labels = draw_labels(rng, logits)
    entries = [
        [f"{index}:1" for index in (*rng.choice(60, 25, replace=False), *rng.integers(100, 10**6, 3))]
        + ([f"99:{value}"] if present else [])
        for present, value in zip(is_present, values, strict=True)
    ]
    write_rows(tmp_path, "svm", labels, entries)
    scores = predict_test_rows(tmp_path, "svm", "gbrt", trees=100, learning_rate=0.1, column_sample=1, max_levels=8)
    assert np.corrcoef(scores, 1 / (1 + np.exp(-logits[-TEST_ROWS:])))[0, 1] > 0.5  # about 0 without it
    assert "Trees use 8 of the" in capsys.readouterr().err


def test_level_limit_keeps_dense_data_whole_at_any_row_count():
    assert compute_level_limit(10**8, 5000 * 10**8) >= 5000
    assert compute_level_limit(10**8, 10 * 10**8) == 256


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("model", ["ftrl", "lr", "ffm"])
def test_linear_models_fit_large_values(tmp_path, model):
    rng = np.random.default_rng(2)
    groups = rng.integers(2, size=TRAINING_ROWS + TEST_ROWS)
    labels = draw_labels(rng, 3.0 * groups - 1.5)
    entries = [[f"0:{group}:1", f"1:{rng.integers(5, 9)}:{rng.choice([1, 1e6, 1e15])}"] for group in groups]
    write_rows(tmp_path, "ffm", labels, entries)
    scores = predict_test_rows(tmp_path, "ffm", model)
    assert roc_auc_score(labels[-TEST_ROWS:], scores) > 0.75


def test_sparse_reader_names_an_oversized_value_and_its_line(tmp_path):
    entries = [["1:1", "2:-4e25" if row == 6 else "2:3"] for row in range(500)]
    write_rows(tmp_path, "svm", np.arange(500) % 2, entries)
    with pytest.raises(UserError, match=r"line 7: the value -4e25 is too large"):
        predict_test_rows(tmp_path, "svm", "ftrl")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_models_fit_a_numeric_column_with_extreme_values(tmp_path):
    rng = np.random.default_rng(3)
    amounts = rng.normal(size=1000)
    labels = draw_labels(rng, 3 * amounts)
    amounts[:3] = (1.7e308, -1.7e308, 3e30)
    models = {"ftrl": {}, "lr": {}, "ffm": {}, "gbrt": {"trees": 30}}
    data = {"train": pa.table({"amount": amounts, "label": labels}), "label": "label", "numeric": ["amount"]}
    for model in models:
        recipe = {"data": data, "validation": {"holdout": 0.3}, "models": models}
        assert zoo.train(recipe, model, workspace=tmp_path, quiet=True, tracking=False).final.auc > 0.85
