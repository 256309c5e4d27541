"""The row-wise kinds against pandas."""

import numpy as np
import pytest

from tests.featurestore.features.impressions import FeatureCase, generate_impressions
from tests.featurestore.stores import concatenate_column, decode_column


@pytest.mark.parametrize("members", [["user", "site"], ["price"], ["site", "when", "price"]])
def test_block_has_one_level_for_each_combination(tmp_path, members):
    case = FeatureCase(tmp_path, {"kind": "block", "of": members})
    assert (
        concatenate_column(case.column).tolist()
        == case.rows.groupby(members, sort=False, dropna=False).ngroup().tolist()
    )


def test_bins_have_equal_training_row_counts(tmp_path):
    case = FeatureCase(tmp_path, {"kind": "bins", "of": "price", "bins": 4})
    bins = concatenate_column(case.column)
    price = case.rows.price
    assert ((bins == 0) == price.isna()).all()
    assert np.ptp(np.bincount(bins[:240])[1:]) <= 1
    assert (np.diff(bins[price.dropna().sort_values().index]) >= 0).all()


@pytest.mark.parametrize("part", ["hour", "weekday", "day"])
def test_clock_agrees_with_pandas(tmp_path, part):
    case = FeatureCase(tmp_path, {"kind": "clock", "of": "when", "part": part})
    assert (
        concatenate_column(case.column).tolist()
        == getattr(case.rows.when.dt, part.replace("weekday", "day_of_week")).tolist()
    )


@pytest.mark.parametrize("rows", [240, 3000])  # many rows are evaluated once for each combination of levels
def test_sql_sees_texts_numbers_times_and_nulls(tmp_path, rows):
    def evaluate_sql(expr):
        case = FeatureCase(tmp_path, {"kind": "sql", "expr": expr}, generate_impressions(rows))
        return decode_column(case.column), case.rows

    texts, frame = evaluate_sql("coalesce(Site, 'none') || user")
    assert texts == (frame.site.replace("", "none") + frame.user).tolist()
    assert evaluate_sql('coalesce(price, 0) + hour("when")')[0] == (frame.price.fillna(0) + frame.when.dt.hour).tolist()
    assert evaluate_sql("[user, 'x']")[0] == [[(user, 1), ("x", 1)] for user in frame.user]
