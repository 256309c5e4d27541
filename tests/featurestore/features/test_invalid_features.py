"""Feature definitions that are refused."""

import pytest

from tests.featurestore.features.impressions import generate_impressions
from tests.featurestore.stores import open_store
from zoo_featurestore.dataset.split import create_split
from zoo_featurestore.errors import UserError


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"f": {"kind": "likelihood", "by": "user", "window": "all"}}, "its own label"),
        ({"f": {"kind": "count", "by": "click"}}, "gives the label away"),
        ({"f": {"kind": "sql", "expr": "click || user"}}, "gives the label away"),
        ({"f": {"kind": "count", "by": "usr"}}, "features.f.*Did you mean 'user'"),
        ({"f": {"kind": "count", "by": "g"}, "g": {"kind": "bins", "of": "f"}}, "f -> g -> f is a cycle"),
        ({"f": {"kind": "mean", "by": "user", "of": "site"}}, "features.f.*data.numeric"),
        ({"f": {"kind": "since", "by": "user", "time": "site"}}, "features.f.*time column"),
        ({"f": {"kind": "history", "by": "user", "time": "site"}}, "features.f.*time column"),
        ({"f": {"kind": "since", "by": "user", "time": "when", "last": 2}}, "last = 2 requires"),
        ({"f": {"kind": "likelihood", "by": "user", "jumps": [2]}}, "jumps must increase"),
        ({"f": {"kind": "sql", "expr": "user * 2"}}, "features.f(.|\n)*data.numeric"),
        ({"f": {"kind": "sql", "expr": "max(user)"}}, "aggregates several rows"),
        ({"f": {"kind": "sql", "expr": "lag(user) OVER ()"}}, "columns of one row"),
        ({"f": {"kind": "sql", "expr": "user || current_date"}}, "current_date"),
        ({"f": {"kind": "sql", "expr": "user); SELECT (1"}}, "one SQL expression"),
    ],
)
def test_invalid_feature_is_refused_with_its_cause(tmp_path, features, message):
    with pytest.raises(UserError, match=message):
        store = open_store(tmp_path, {"train": generate_impressions(), "label": "click", "time": "when"}, features)
        store.load_columns(features, create_split(store.table, "final", None, 0))
