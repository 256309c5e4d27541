"""Date parts whose later values no training row has are left to the trees."""

import numpy as np
import pandas as pd
import pytest

import zoo


@pytest.mark.parametrize(
    ("day_count", "expected"),
    [(280, {"season", "part_a", "part_b", "part_c"}), (700, {"part_c"})],
)
def test_init_hides_uncovered_date_parts_from_linear_models_and_crosses(tmp_path, day_count, expected):
    generator = np.random.default_rng(0)
    local_times = pd.Timestamp("2023-06-01") + pd.to_timedelta(generator.integers(24 * day_count, size=3000), "h")
    train = pd.DataFrame({
        "timestamp": local_times + pd.Timedelta(hours=5),
        "season": local_times.quarter,
        "part_a": local_times.month_name(),
        "part_b": local_times.isocalendar().week.to_numpy(int),
        "part_c": local_times.year,
        "day": local_times.day,
        "is_new_policy": local_times > "2023-09-20",
        "site": generator.choice(list("abcdefghij"), 3000),
        "y": generator.integers(2, size=3000),
    })  # fmt: skip
    recipe = zoo.init(train, label="y", time="timestamp", workspace=tmp_path, quiet=True)
    for model in ("lr", "ffm"):
        assert set(recipe["models"][model]["exclude"]) & set(train) == expected
    assert "exclude" not in recipe["models"]["gbrt"]
    assert expected.isdisjoint(recipe["features"]["cross"]["of"])
