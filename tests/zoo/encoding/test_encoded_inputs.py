"""The vocabulary, and the encoded and sorted inputs, against literal references."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.zoo.logs import generate_click_log
from zoo.config.recipe import Recipe
from zoo.core.spill_cache import SpillCache
from zoo.encoding.vocabulary import Vocabulary
from zoo.training.sorted_loader import SortedLoader
from zoo.training.spec import FitSpec
from zoo.workflow.project import Project
from zoo.workspace.session import open_workspace
from zoo_featurestore.dataset.split import PREDICT

DATA = {"label": "click", "id": "id", "time": "when", "numeric": ["price"], "multi": {"tags": " "}}


@pytest.fixture
def create_project(tmp_path):
    with open_workspace({"workspace": tmp_path, "quiet": True}) as workspace:
        yield lambda train, data=DATA, **tables: Project(
            Recipe.load({"data": {"train": train, **data}, **tables}), workspace
        )


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.lists(st.booleans(), max_size=100), min_size=1, max_size=4))
def test_vocabulary_numbers_selected_codes_in_order_and_merges_the_rest(masks):
    vocabulary = Vocabulary.from_masks(np.array(mask, bool) for mask in masks)
    first = 0
    levels = vocabulary.map_codes(np.tile(np.arange(300, dtype=np.int32), (len(masks), 1)))
    for field, mask in enumerate(masks):
        expected = [first + sum(mask[: code + 1]) if code < len(mask) and mask[code] else first for code in range(300)]
        assert levels[:, field].tolist() == expected
        first += 1 + sum(mask)


def test_levels_are_counted_on_training_rows_only(create_project):
    train = generate_click_log(3000)
    project = create_project(
        train, validation={"last_periods": 1}, models={"ftrl": {"features": "user", "min_count": 4}}
    )
    loader = project.fits.create_loader(FitSpec("ftrl", project.validation.splits[0]))
    is_training = train["when"].dt.day < 6
    counts = train.loc[is_training, "user"].value_counts()
    merged = train["user"].where(train["user"].map(counts) >= 4, "rare")
    levels = np.concatenate([loader.load_training_rows(0).x.levels, loader.load_prediction_rows(0).levels]).ravel()
    assert pd.factorize(levels)[0].tolist() == pd.factorize(merged)[0].tolist()
    assert ((levels == 0) == (merged == "rare")).all()


@pytest.mark.parametrize("available_bytes", [0, 1 << 30])
def test_sorted_input_is_grouped_with_training_rows_first(create_project, available_bytes):
    train = generate_click_log(140_000).sample(frac=1, random_state=0, ignore_index=True)
    train["w"] = 1.0 + train.index
    project = create_project(
        train, DATA | {"weight": "w"}, validation={"holdout": 0.2}, models={"ftrl_batch": {"sort_by": "site"}}
    )
    split = project.validation.splits[0]
    loader = project.fits.create_loader(FitSpec("ftrl_batch", split))
    keys = [project.table.columns[name] for name in ("site", "when")]
    train["scored"] = np.concatenate([split.read_roles(index) == PREDICT for index in range(3)])
    expected = train.sort_values(["site", "scored", "when"], kind="stable")
    with SortedLoader(
        loader, keys, available_bytes, project.runtime, project.workspace.temporary_directory
    ) as sorted_loader:
        parts = list(sorted_loader.create_input(SpillCache(0)))
        restored = np.concatenate(sorted_loader.restore_row_order(expected.index[expected["scored"]].to_numpy()))
    for name, column in {"weight": "w", "label": "click"}.items():
        np.testing.assert_array_equal(
            np.concatenate([getattr(p, name) for p in parts]), expected[column] * ~expected["scored"]
        )
    np.testing.assert_array_equal(
        np.concatenate([np.diff(p.x.multi[0].starts) for p in parts]), 2 * (expected["tags"] != "")
    )
    np.testing.assert_array_equal(restored, train.index[train["scored"]])
