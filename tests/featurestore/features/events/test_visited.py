"""The `visited` and `favourite` kinds."""

from collections import Counter

import pandas as pd

from tests.featurestore.event_logs import (
    export_pipeline,
    generate_log,
    generate_rows,
    materialize_frame,
    open_event_store,
    select_matching_events,
)
from zoo_featurestore.events import index, queries


def list_top_items(selected, min_count=1):
    counts = Counter(item for item in selected["item"] if item)
    return sorted((item for item in counts if counts[item] >= min_count), key=lambda item: (-counts[item], int(item)))


def test_visited_and_favourite_list_the_most_frequent_earlier_values(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "EVENTS_PER_BLOCK", 200)
    monkeypatch.setattr(queries, "MATCHES_PER_BATCH", 20)
    log = generate_log(1)
    rows = generate_rows(1)
    features = {
        "bought": {"kind": "visited", "by": ["user", "shop"], "of": "item", "action": "buy"},
        "often": {"kind": "visited", "by": "user", "of": "item", "least": 2, "top": 3},
        "best": {"kind": "favourite", "by": "user", "of": "item"},
    }
    store = open_event_store(tmp_path, rows, log, features, {"row_time": "now"})
    actual = materialize_frame(store, features)
    for (_, row), (_, selected) in zip(rows.iterrows(), actual.iterrows(), strict=True):
        user_events = select_matching_events(log, row, ["user"], row["now"])
        assert selected["bought"] == list_top_items(
            user_events[(user_events["shop"] == row["shop"]) & (user_events["did"] == "buy")]
        )
        assert selected["often"] == list_top_items(user_events, min_count=2)[:3]
        assert selected["best"] == [*list_top_items(user_events), ""][0]
    assert actual["bought"].map(len).max() > 1
    pd.testing.assert_frame_equal(export_pipeline(store, features)[0](rows), actual)
