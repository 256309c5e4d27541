"""The views of `zoo sql`."""

import numpy as np
import pandas as pd

import zoo


def test_rows_view_keeps_built_in_and_user_columns_of_the_same_name(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({name: rng.integers(0, 4, 400) for name in ("position", "part", "label", "data_part")})
    rows["click"] = rng.integers(0, 2, 400)
    recipe = {"data": {"label": "click"}, "models": {"ftrl": {}}}
    zoo.run(recipe, train=rows, test=rows[:50].drop(columns="click"), workspace=tmp_path, quiet=True)

    query = """
        SELECT r.label, p.label AS held_out_label, data_position, data_label, data_part, data_data_part
        FROM rows r JOIN predictions p USING (position) ORDER BY position
    """
    joined = zoo.sql(query, workspace=tmp_path).to_pandas().astype(int)
    expected = rows[["click", "click", "position", "label", "data_part", "part"]]
    np.testing.assert_array_equal(joined, expected)


def test_rows_view_appends_the_latest_test_rows_with_their_features(tmp_path):
    train = pd.DataFrame({"site": list("abab" * 25), "click": [0, 0, 1, 1] * 25})
    features = {"upper_site": {"kind": "sql", "expr": "upper(site)"}}
    recipe = {"data": {"label": "click"}, "features": features, "models": {"ftrl": {}}}
    for sites in (["a"], ["b", "new"]):
        zoo.run(recipe, train=train, test=pd.DataFrame({"site": sites}), workspace=tmp_path, quiet=True)
    query = "SELECT position, label, site, upper_site FROM rows WHERE part = 'test' ORDER BY position"
    expected = {"position": [100, 101], "label": [None, None], "site": ["b", "new"], "upper_site": ["B", "NEW"]}
    assert zoo.sql(query, workspace=tmp_path).to_pydict() == expected
