"""Resolution of a model name to a run."""

import shutil

import pytest

import zoo
from tests.zoo.logs import generate_click_log
from zoo.workspace.session import open_workspace

ROWS = generate_click_log(400)[["site", "ad", "click"]].assign(churn=lambda rows: 1 - rows["click"])
RECIPE = '[data]\nlabel = "click"\ncategorical = ["site"]\n[validation]\nfolds = 2\n[models.ftrl]\n'


def train_model(recipe, workspace, rows=ROWS, **overrides):
    return zoo.run(recipe, train=rows, set=overrides, workspace=workspace, quiet=True).final


def find_run(workspace):
    with open_workspace({"workspace": workspace}) as opened_workspace:
        return opened_workspace.repository.find_run("ftrl")


def write_recipe(path):
    path.parent.mkdir(exist_ok=True)
    path.write_text(RECIPE)
    return path


def test_find_run_returns_the_newest_run_of_an_edited_recipe(tmp_path):
    recipe = write_recipe(tmp_path / "recipe.toml")
    first = train_model(recipe, tmp_path / "w")
    shutil.move(tmp_path / "w", tmp_path / "moved")
    recipe.write_text(RECIPE.replace('["site"]', '["site", "ad"]'))
    second = train_model(recipe, tmp_path / "moved", ROWS[50:].assign(extra=1))
    assert find_run(tmp_path / "moved") == second != first


@pytest.mark.parametrize("other_path", ["other.toml", "other/recipe.toml"])
def test_find_run_refuses_a_name_shared_by_two_recipe_files(tmp_path, other_path):
    first = train_model(write_recipe(tmp_path / "recipe.toml"), tmp_path / "w")
    second = train_model(write_recipe(tmp_path / other_path), tmp_path / "w", ROWS[50:])
    with pytest.raises(zoo.UserError, match=f"{second.run_id[:8]}.*{first.run_id[:8]}"):
        zoo.export("ftrl", tmp_path / "model", workspace=tmp_path / "w")


def test_find_run_prefers_newer_own_recipe_to_built_in_recipe(tmp_path):
    train_model(write_recipe(tmp_path / "avazu-paper.toml"), tmp_path / "w")  # recorded under the demo's name
    own_run = train_model(write_recipe(tmp_path / "recipe.toml"), tmp_path / "w", ROWS[50:])
    assert find_run(tmp_path / "w") == own_run


@pytest.mark.parametrize("has_provenance", [True, False])
def test_find_run_refuses_dict_recipes_with_different_labels(tmp_path, has_provenance):
    for label in ("click", "churn"):
        run = train_model({"data": {"label": label, "categorical": ["site"]}, "models": {"ftrl": {}}}, tmp_path)
        if not has_provenance:
            shutil.rmtree(run.folder / "provenance")
    with pytest.raises(zoo.UserError, match=r"label 'churn'.*label 'click'"):
        find_run(tmp_path)


def test_find_run_refuses_dict_recipes_on_unrelated_tables(tmp_path):
    recipe = {"data": {"label": "click"}, "models": {"ftrl": {}}}
    train_model(recipe, tmp_path, ROWS[["site", "click"]])
    train_model(recipe, tmp_path, ROWS[["ad", "click"]])
    with pytest.raises(zoo.UserError, match="different recipes, labels or tables"):
        find_run(tmp_path)
