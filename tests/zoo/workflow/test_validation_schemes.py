"""The choice of validation splits."""

import pytest

from tests.zoo.logs import generate_click_log
from zoo.config.recipe import Recipe
from zoo.workflow.project import Project
from zoo.workspace.session import open_workspace

DATA = {"label": "click", "id": "id", "time": "when", "numeric": ["price"], "multi": {"tags": " "}}


@pytest.fixture
def create_project(tmp_path):
    with open_workspace({"workspace": tmp_path, "quiet": True}) as workspace:
        yield lambda train, data=DATA, **tables: Project(
            Recipe.load({"data": {"train": train, **data}, **tables}), workspace
        )


@pytest.mark.parametrize(
    ("rows", "days", "validation", "expected"),
    [
        (20_000, 6, {}, "the last day"),
        (6000, 8, {}, "the last 3 days"),
        (600, 9, {}, "4 expanding windows over the last 6 days"),
        (600, 2, {"last_periods": 1}, "4 expanding windows over the rows from"),
        (600, 9, {"holdout": 0.25}, "a seeded 1/4 of the rows"),
    ],
)
def test_validation_widens_to_enough_positives_and_describes_it(create_project, rows, days, validation, expected):
    assert create_project(generate_click_log(rows, days=days), validation=validation).validation.description.startswith(
        expected
    )


def test_folds_keep_groups_whole_and_hold_out_each_row_once(create_project):
    train = generate_click_log(2000)
    rows = create_project(train, DATA | {"group": "user"}, validation={"folds": 4}).validation.rows
    assert sorted(rows["position"]) == list(range(2000))
    assert train.iloc[rows["position"]].assign(fold=rows["cross"]).groupby("user")["fold"].nunique().max() == 1
