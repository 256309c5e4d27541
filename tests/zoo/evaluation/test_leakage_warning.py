"""The warning about a near-perfect validation score."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import zoo
from tests.zoo.logs import generate_click_log
from zoo.cli import app
from zoo.warning_categories import LeakageWarning

ROWS = generate_click_log(1500)[["user", "site", "ad", "price", "click"]]
LEAKY_ROWS = ROWS.assign(outcome=np.where(ROWS["click"], "paid", "left"))
RECIPE = '[data]\ntrain = "train.csv"\nlabel = "click"\nnumeric = ["price"]\n[validation]\nfolds = 2\n'


@pytest.fixture
def recipe(tmp_path):
    LEAKY_ROWS.to_csv(tmp_path / "train.csv", index=False)
    (tmp_path / "recipe.toml").write_text(RECIPE)
    return tmp_path / "recipe.toml"


@pytest.mark.parametrize("plugin", ["ftrl", "lr", "gbrt", "ffm"])
def test_train_names_the_leaking_feature(recipe, plugin, tmp_path):
    with pytest.warns(LeakageWarning):
        result = zoo.train(recipe, plugin, workspace=tmp_path, quiet=True)
    assert "features responsible: 'outcome'" in result.warnings[0]


def test_train_has_no_warning_without_leakage(recipe, tmp_path):
    assert not zoo.train(recipe, "ftrl", train=ROWS, workspace=tmp_path, quiet=True).warnings


def test_cli_prints_the_warning_first_even_when_quiet(recipe, tmp_path):
    def invoke_cli(*arguments):
        return CliRunner().invoke(app, [*map(str, arguments), "--quiet", "--workspace", str(tmp_path)]).stdout

    expected = "The validation score is near-perfect"
    assert invoke_cli("train", recipe, "ftrl").startswith(f"Warning: {expected}")
    assert json.loads(invoke_cli("train", recipe, "ftrl", "--json"))["warnings"][0].startswith(expected)
    assert invoke_cli("report", "ftrl", "-o", tmp_path / "page.html").startswith(f"Warning: {expected}")
    page = (tmp_path / "page.html").read_text()
    assert page.index(expected) < page.index('class="tiles"')
