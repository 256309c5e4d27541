"""Named positive classes and aggregated rows."""

import numpy as np
import pandas as pd
import pytest

import zoo
from zoo.config.recipe import Recipe
from zoo.workflow.project import Project
from zoo.workspace.session import open_workspace
from zoo_featurestore.dataset import shards
from zoo_featurestore.dataset.parsed_files import LABEL, WEIGHT
from zoo_featurestore.errors import UserError

CELLS = pd.MultiIndex.from_product([range(6), range(4)], names=["site", "slot"]).to_frame(index=False)
RATES = (1 / (1 + np.exp(2 - 0.3 * CELLS.site - 0.8 * (CELLS.slot == 1)))).to_numpy()


def read_columns(tmp_path, frame, **data):
    with open_workspace({"workspace": tmp_path, "quiet": True}) as workspace:
        table = Project(Recipe.load({"data": {"train": frame, **data}}), workspace).table
        return pd.DataFrame({name: np.concatenate(list(column)) for name, column in table.columns.items()})


def aggregate_cells(min_trials, max_trials):
    generator = np.random.default_rng(0)
    trials = generator.integers(min_trials, max_trials, len(CELLS))
    return CELLS.assign(clicks=generator.binomial(trials, RATES), shown=trials)


def stack_classes(cells):
    return pd.concat([CELLS.assign(y=1, count=cells.clicks), CELLS.assign(y=0, count=cells.shown - cells.clicks)])


@pytest.mark.parametrize(("values", "positive"), [(["Stayed", " churned", "Churned"], "Churned"), ([1.0, 2.0, 2.0], 2)])
def test_positive_names_the_positive_class(tmp_path, values, positive):
    frame = pd.DataFrame({"plan": list("abc"), "status": values})
    assert read_columns(tmp_path, frame, label="status", positive=positive)[LABEL].tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("values", "data", "message"),
    [
        (["Stayed", "Left", "Left"], {}, "'Stayed', 'Left'.*--positive VALUE"),
        (["Stayed", "Left", "Left"], {"positive": "Churned"}, "but not 'Churned'"),
        (["Stayed", "Left", "Unknown"], {"positive": "Left"}, "one value besides 'Left'"),
        (["Stayed", "Left", None], {"positive": "Left"}, "is empty"),
        ([1, 5, 0], {"trials": "shown"}, "'status' is 5 and 'shown' is 4"),
    ],
)
def test_invalid_labels_are_refused(tmp_path, values, data, message):
    frame = pd.DataFrame({"plan": list("abc"), "status": values, "shown": 4})
    with pytest.raises(UserError, match=message):
        read_columns(tmp_path, frame, label="status", **data)


@pytest.mark.parametrize(("min_trials", "max_trials"), [(1, 9), (500, 5000), (10**8, 10**9)])
def test_shards_preserve_each_cells_counts_at_bounded_cost(tmp_path, min_trials, max_trials):
    cells = aggregate_cells(min_trials, max_trials)
    stored = read_columns(tmp_path, cells, label="clicks", trials="shown", numeric=["site", "slot"])
    assert len(stored) <= shards.MAX_SHARDED_ROWS
    assert {"clicks", "shown"}.isdisjoint(stored.columns)
    sums = stored.assign(clicks=stored[LABEL] * stored[WEIGHT]).groupby(["site", "slot"]).sum()
    assert sums[WEIGHT].tolist() == cells.shown.tolist()
    assert sums.clicks.tolist() == cells.clicks.tolist()


@pytest.mark.parametrize("level_count", [20, 1500, 10**6])
def test_importance_weights_are_not_sharded(tmp_path, level_count):
    generator = np.random.default_rng(0)
    label = generator.integers(0, 2, 2000)
    frame = pd.DataFrame({"site": generator.integers(0, level_count, 2000), "y": label, "weight": 10 - 9 * label})
    assert len(read_columns(tmp_path, frame, label="y", weight="weight")) == len(frame)


@pytest.mark.parametrize("has_trials", [True, False])
def test_aggregated_rows_give_the_cells_rates(tmp_path, monkeypatch, has_trials):
    monkeypatch.setattr(shards, "MAX_SHARDED_ROWS", 8000)
    cells = aggregate_cells(20_000, 50_000)
    data = {"train": cells, "label": "clicks", "trials": "shown"}
    if not has_trials:
        data = {"train": stack_classes(cells), "label": "y", "weight": "count"}
    recipe = {"data": data, "models": {"gbrt": {}, "ffm": {}, "lr": {}}, "ensemble": {"plugin": "logit"}}
    run = zoo.run(recipe, workspace=tmp_path, quiet=True).final
    probabilities = zoo.load(run.run_id, workspace=tmp_path).predict(CELLS)
    np.testing.assert_allclose(probabilities, RATES, rtol=0.05)
