"""Side-table joins."""

import numpy as np
import pandas as pd
import pytest

from tests.featurestore.event_logs import (
    export_pipeline,
    materialize_frame,
    open_event_store,
)
from zoo_featurestore.errors import UserError
from zoo_featurestore.features.events import TableSpec, create_table_features

ROWS = pd.DataFrame({"user": ["1", "2", "3", ""], "shop": ["a", "a", "b", "b"], "y": [0, 1, 0, 1]})


def open_side_table_store(directory, text, **spec):
    (directory / "side.csv").write_text(text)
    table = TableSpec.parse({"file": "side.csv", "key": "user", "columns": "city"} | spec, "tables.side")
    return open_event_store(directory, ROWS, None, create_table_features({"side": table}))


def test_side_table_join_preserves_the_rows(tmp_path):
    text = "user,city,age\n3.0,Oslo,30\n1,Rome,\n7,Bern,70\n"
    store = open_side_table_store(tmp_path, text, columns=["city", "age"], numeric="age")
    actual = materialize_frame(store, ["city", "age"])
    assert actual["city"].tolist() == ["Rome", "", "Oslo", ""]
    np.testing.assert_array_equal(actual["age"], [np.nan, np.nan, 30, np.nan])
    transform, _ = export_pipeline(store, ["age"])
    (tmp_path / "side.csv").unlink()
    assert transform({"user": 7})["age"].tolist() == [70]


def test_side_table_joins_on_a_composite_key(tmp_path):
    store = open_side_table_store(tmp_path, "user,shop,city\n1,a,Rome\n1,b,Oslo\n3,b,Bern\n", key=["user", "shop"])
    assert materialize_frame(store, ["city"])["city"].tolist() == ["Rome", "", "Bern", ""]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user,city\n1,Rome\n2,Oslo\n1.0,Bern\n", "line 4: a second line with user = '1'"),
        ("user,city\n1,Rome\n,Oslo\n", "line 3: the key 'user' is empty"),
        ("user,city\n", "has no rows"),
        ("user,town\n1,Rome\n", "has no column 'city'"),
    ],
)
def test_invalid_side_table_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        materialize_frame(open_side_table_store(tmp_path, text), ["city"])
