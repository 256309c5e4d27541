"""The `similar` kind."""

from fractions import Fraction

import pytest

from tests.featurestore.event_logs import (
    generate_log,
    generate_rows,
    materialize_frame,
    open_event_store,
)
from zoo_featurestore.errors import UserError


def test_similar_selects_the_merchants_with_the_highest_cosine(tmp_path):
    log = generate_log(2, 500, 60).assign(shop=lambda log: log["item"])
    rows = generate_rows(2, 40, 60).assign(shop=[str(shop) for shop in range(40)])
    features = {"f": {"kind": "similar", "by": ["user", "shop"], "action": "buy", "top": 4}}
    actual = materialize_frame(open_event_store(tmp_path, rows, log, features), features)
    log = log[(log["user"] != "") & (log["shop"] != "")]
    buyers = log[log["did"] == "buy"].groupby("shop")["user"].agg(set).to_dict()
    for (_, row), (_, selected) in zip(rows.iterrows(), actual.iterrows(), strict=True):
        user_events = buyers.get(row["shop"], set())
        squared = {
            shop: Fraction(len(user_events & users) ** 2, len(user_events) * len(users))
            for shop, users in buyers.items()
            if user_events & users and shop != row["shop"]
        }
        nearest = sorted(squared, key=lambda shop: (-squared[shop], int(shop)))[:4]
        views = log[(log["user"] == row["user"]) & (log["did"] == "view")]["shop"].tolist()
        assert selected["f_levels"] == nearest
        assert [selected[f"f_{rank}_view_count"] for rank in (1, 2, 3, 4)] == [*map(views.count, nearest), 0, 0, 0, 0][
            :4
        ]
    assert actual["f_1_view_count"].any()


def test_similar_refuses_row_time(tmp_path):
    features = {"f": {"kind": "similar", "by": ["user", "shop"]}}
    with pytest.raises(UserError, match="including later events"):
        open_event_store(tmp_path, generate_rows(0), generate_log(0), features, {"row_time": "now"})
