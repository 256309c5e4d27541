"""Labels from a second table, against a pandas reference."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from zoo_featurestore.errors import UserError
from zoo_featurestore.labels.joined import JoinedLabels, JoinSummary, UnlabelledRows
from zoo_featurestore.labels.schema import JoinedLabelSpec
from zoo_featurestore.readers.schema import FileSpec
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.storage.cache import Cache

START = pd.Timestamp("2025-01-01")
ROW_SPEC = FileSpec(time="shown_at")


def join_labels(directory, impressions, conversions):
    """Join `conversions` as CSV to `impressions` as two Parquet parts, with a horizon of one day."""
    (directory / "impressions").mkdir()
    middle = len(impressions) // 2
    impressions[:middle].to_parquet(directory / "impressions/0.parquet", index=False)
    impressions[middle:].to_parquet(directory / "impressions/1.parquet", index=False)
    conversions.to_csv(directory / "conversions.csv", index=False)
    spec = JoinedLabelSpec(file="conversions.csv", time="at")
    rows = UnlabelledRows("impressions", ROW_SPEC, ["id"], "converted", 86_400, has_origin=False)
    return JoinedLabels(spec, rows, directory, Cache(directory, directory, print), Runtime.from_limits(1, 1 << 30))


def read_labels(labels):
    sources = labels.open_sources(ROW_SPEC, ["id"])
    return pa.concat_arrays(
        [batch["converted"] for s in sources for batch in s.iter_batches(["converted"])]
    ).to_pylist()


def test_joined_labels_equal_pandas_reference(tmp_path):
    generator = np.random.default_rng(0)
    row_count = 140_000  # several batches in each part
    shown_at = START + pd.to_timedelta(generator.integers(240, size=row_count), "h")
    impressions = pd.DataFrame({"id": generator.permutation(row_count), "shown_at": shown_at})
    converted = impressions.sample(5000, replace=True, random_state=0)
    delays = pd.to_timedelta(generator.integers(-3, 30, len(converted)), "h")
    conversions = pd.DataFrame({"id": converted.id.to_numpy(float), "at": converted.shown_at.to_numpy() + delays})
    conversions.loc[:9, "id"] = [np.nan, *range(-9, 0)]
    labels = join_labels(tmp_path, impressions, conversions)

    pairs = conversions.merge(impressions, on="id")
    hours = (pairs["at"] - pairs.shown_at) / pd.Timedelta(hours=1)
    matched = pairs.id[(hours >= 0) & (hours < 24)]
    assert read_labels(labels) == impressions.id.isin(matched).astype(int).tolist()
    assert labels.load_summary() == JoinSummary(
        end_time=int(conversions["at"].max().timestamp()) + 1,
        matched_count=matched.nunique(),
        duplicate_count=matched.duplicated().sum(),
        early_count=(hours < 0).sum(),
        late_count=(hours >= 24).sum(),
        unmatched_count=10,
    )
    assert "10 match no row's id" in labels.list_notes()[0]


@pytest.mark.parametrize(
    ("row_ids", "outcome_ids", "expected"),
    [
        (["0042", "0043", "1000"], ["42", "1000"], [1, 0, 1]),
        (["42", "43", "1000"], ["0042", "1000"], [1, 0, 1]),
        (["042", "42", "1000"], ["42", "1000"], [0, 1, 1]),
    ],
)
def test_joined_labels_ignore_padding_that_distinguishes_no_rows(tmp_path, row_ids, outcome_ids, expected):
    impressions = pd.DataFrame({"id": row_ids, "shown_at": START})
    conversions = pd.DataFrame({"id": outcome_ids, "at": "2025-01-01 01:00"})
    assert read_labels(join_labels(tmp_path, impressions, conversions)) == expected


def test_dated_outcome_follows_a_row_of_its_day(tmp_path):
    impressions = pd.DataFrame({"id": [1, 2, 3], "shown_at": START + pd.Timedelta(hours=15)})
    conversions = pd.DataFrame({"id": [1, 2], "at": ["2025-01-01", "2024-12-31"]})
    assert read_labels(join_labels(tmp_path, impressions, conversions)) == [1, 0, 0]


@pytest.mark.parametrize(
    ("conversion", "message"),
    [({"id": "x", "at": "2025-01-01 01:00"}, "1 match no id"), ({"id": 1, "at": "2025-01-01 01:00Z"}, "UTC offset")],
)
def test_joined_labels_refuse_tables_that_do_not_match(tmp_path, conversion, message):
    impressions = pd.DataFrame({"id": [1, 2], "shown_at": START})
    with pytest.raises(UserError, match=message):
        join_labels(tmp_path, impressions, pd.DataFrame([conversion])).load_summary()
