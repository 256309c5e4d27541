"""The warnings about drift, units and overlap with the training rows."""

import io
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest

import zoo
from tests.zoo.logs import start_cli
from tests.zoo.scoring.click_runs import DATA, NEW, TRAIN, train_run
from zoo.artifacts.profile import UNSEEN_BIN
from zoo.warning_categories import InputWarning


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_run(tmp_path_factory.mktemp("drift"), {"models": {"lr": {}}}, test=NEW)


def collect_warnings(function, *arguments, **keywords):
    with warnings.catch_warnings(record=True, action="always") as caught:
        function(*arguments, **keywords)
    return " ".join(str(warning.message) for warning in caught if warning.category is InputWarning)


def collect_predict_warnings(run, rows):
    return collect_warnings(zoo.predict, run, rows)


@pytest.mark.parametrize("size", [1, 2, 30, 100, 1500])
def test_predict_does_not_warn_without_drift(run, size):
    assert not any(collect_predict_warnings(run, NEW.sample(size, random_state=seed)) for seed in range(10))


def test_predict_does_not_warn_for_one_unseen_row(run):
    assert not collect_predict_warnings(run, {"id": "x", "user": "new", "site": "new", "ad": None, "price": None})


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"price": np.nan}, "empty cells is far from validation's in 'price' (100%"),
        ({"site": ""}, "empty cells is far from validation's in 'site'"),
        ({"site": "new" + NEW["site"]}, "unseen in training is far from validation's in 'site' (100%, against 0%)"),
        ({"price": NEW["price"] * 1000}, "The mean score is"),
    ],
)
def test_predict_warning_names_drifted_column(run, columns, expected):
    assert expected in collect_predict_warnings(run, NEW.assign(**columns))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (NEW.assign(site="other" + NEW["site"]), "unseen in training"),
        (NEW.assign(site=""), "empty cells"),
        (NEW.assign(price=NEW["price"] * 1000), "The mean score"),
        (TRAIN[500:2000], "were trained on"),
        (NEW, ""),
    ],
)
def test_warnings_are_identical_on_every_scoring_path(rows, expected, tmp_path):
    recipe = {"data": DATA, "validation": {"folds": 2}, "models": {"lr": {}}}
    options = {"workspace": tmp_path / "w", "quiet": True}
    output = tmp_path / "scores.csv"
    result = zoo.run(recipe, train=TRAIN, test=rows, **options)
    export = zoo.export(result.final, tmp_path / "model", **options)
    message = collect_predict_warnings(result.final, rows)
    assert expected in message if expected else not message
    assert collect_warnings(zoo.run, recipe, train=TRAIN, test=rows, output=output, **options) == message
    assert collect_warnings(result.predictions) == message
    assert collect_warnings(zoo.evaluate, export, rows, **options) == message
    for model in (result.final, export):
        assert expected in collect_warnings(zoo.load(model).predict, rows)
    assert expected in collect_warnings(zoo.ensemble, "geometric", ["lr"], output=output, **options)
    assert not collect_warnings(zoo.load(export).predict, rows, check_drift=False)


def test_profile_counts_test_only_categories_as_unseen(tmp_path):
    unseen_rows = NEW.assign(site="new" + NEW["site"])
    run = train_run(tmp_path, {"models": {"ftrl": {}}}, test=unseen_rows)
    assert "unseen in training is far from validation's in 'site'" in collect_predict_warnings(run, unseen_rows)
    test_counts = zoo.load(run).profiles[0].columns["user"].test_counts
    assert test_counts[UNSEEN_BIN] == (~NEW["user"].isin(TRAIN["user"])).sum()


@pytest.mark.parametrize("row_count", [1, 20, 200])
def test_predict_warns_of_percentages_without_their_sign(tmp_path, row_count):
    discounts = [f"{value:.1%}" for value in np.random.default_rng(0).random(500)]
    data = {"label": "click", "numeric": ["discount"], "categorical": ["site"]}
    run = train_run(tmp_path, {"models": {"ftrl": {}}}, data, TRAIN[:500].assign(discount=discounts))
    for predict in (partial(zoo.predict, run), zoo.load(run).predict):
        rows = NEW[:row_count]
        assert "training magnitude in 'discount'" in collect_warnings(predict, rows.assign(discount="12.5"))
        assert "magnitude" not in collect_warnings(predict, rows.assign(discount="12.5%"))


def test_predict_does_not_warn_of_a_minority_of_outliers(run):
    rows = NEW[:20].assign(price=np.where(np.arange(20) < 3, 1e6, NEW["price"][:20]))
    assert not collect_predict_warnings(run, rows)


def test_overlap_check_detects_training_rows(run, tmp_path):
    assert "At least 40 of these rows were trained on" in collect_predict_warnings(
        run, pd.concat([NEW[:400], TRAIN[3000:3040]])
    )
    assert not collect_predict_warnings(run, NEW.assign(id=TRAIN["id"][:1500]))  # ids that start again
    exported = zoo.export(run, tmp_path / "model")
    assert "At least 1,000 of these rows were trained on" in collect_predict_warnings(exported, TRAIN[:1000])
    assert "seem to have been trained on" in collect_predict_warnings(run.model, TRAIN[:1000])
    assert not collect_predict_warnings(exported, NEW)


def test_overlap_check_ignores_chance_matches(tmp_path):
    file = tmp_path / "train.csv"
    TRAIN.to_csv(file, index=False)
    run = train_run(tmp_path, {"models": {"ftrl": {}}}, {"label": "click", "categorical": ["site", "ad"]}, file)
    assert not collect_predict_warnings(run, NEW)
    assert "is a training file" in collect_predict_warnings(zoo.export(run, tmp_path / "model"), file)


def test_strict_fails_and_leaves_no_output(run, tmp_path):
    invalid_path = tmp_path / "invalid_path.csv"
    NEW.assign(price="").to_csv(invalid_path, index=False)
    valid_path = tmp_path / "valid_path.csv"
    NEW.to_csv(valid_path, index=False)
    output_path = tmp_path / "out.csv"
    output_path.write_text("as before")
    with pytest.raises(zoo.UserError, match="'price'"):
        zoo.predict(run, invalid_path, output=output_path, strict=True)
    assert output_path.read_text() == "as before"
    assert len(list(tmp_path.iterdir())) == 3
    failing, passing = (start_cli("predict", run.model, file, "--strict") for file in (invalid_path, valid_path))
    assert (failing.communicate()[0], failing.returncode) == ("", 2)
    printed = pd.read_csv(io.StringIO(passing.communicate()[0]), dtype=str)
    np.testing.assert_array_equal(printed["click"].map(float), zoo.load(run).predict(NEW))
