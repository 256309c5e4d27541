"""Seeded folds keep copies of a row together, and leave other rows independent."""

import numpy as np
import pandas as pd
import pytest

from tests.featurestore.stores import open_store
from zoo_featurestore.dataset.folds import assign_folds, describe_grouping


def open_table(directory, rows, **data):
    return open_store(directory, {"train": rows, "label": "y"} | data).table


def test_assign_folds_uses_row_folds_for_fewer_distinct_rows_than_folds(tmp_path):
    rows = pd.DataFrame({"a": list("ppqq") * 5, "b": list("rsrs") * 5, "y": [0, 0, 1, 1] * 5})
    rows["c"] = rows["a"] + rows["b"]
    assert np.bincount(assign_folds(open_table(tmp_path, rows), 5, 0, "test")(0)).tolist() == [4] * 5


def generate_rows(generator, row_count=700):
    columns = {"zip": 400, "agent": 300, "price": 1000, "y": 2}
    return pd.DataFrame({name: generator.integers(0, limit, row_count) for name, limit in columns.items()})


@pytest.mark.parametrize("metadata", ["one value per load", "distinct", "random"])
def test_assign_folds_groups_copies_that_differ_in_one_column(tmp_path, metadata):
    generator = np.random.default_rng(0)
    rows = generate_rows(generator)
    values = {"one value per load": np.arange(1400) // 700, "distinct": np.arange(1400)}
    copies = pd.concat([rows, rows]).assign(source=values.get(metadata, generator.integers(0, 2, 1400)))
    folds = assign_folds(open_table(tmp_path, copies), 5, 0, "test")(0)
    assert np.array_equal(folds[:700], folds[700:])
    assert len(set(folds)) == 5


def test_assign_folds_does_not_group_repeated_entities_with_their_own_labels(tmp_path):
    generator = np.random.default_rng(0)
    rows = generate_rows(generator)
    repeats = pd.concat([rows, rows]).assign(offer=np.arange(1400) // 700, y=generator.integers(0, 2, 1400))
    assert describe_grouping(open_table(tmp_path, repeats)) == ""
