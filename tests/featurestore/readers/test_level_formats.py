"""The levels of a cell under each `level_format`. Format 1 is what release 0.1.0 read."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from zoo_featurestore.readers import locate, raw_batch
from zoo_featurestore.readers.schema import FileSpec


def read_levels(location, level_format):
    [source] = locate.open_sources(location, Path(), FileSpec(level_format=level_format), ["x"])
    return next(raw_batch.iter_raw_batches(source, ["x"])).read_typed("x").to_pylist()


@pytest.mark.parametrize(
    ("array", "format_1_levels", "levels"),
    [
        (pa.array([1500, 60_000, None], pa.duration("ms")), ["1500", "60000", ""], ["1.5", "60", ""]),
        (pa.array([2_000_000_000], pa.duration("ns")), ["2000000000"], ["2"]),
        (pa.array(pd.Series(pd.period_range("2024-01", periods=1, freq="M"))), ["648"], ["2024-01"]),
    ],
)
def test_level_format_1_reads_durations_and_periods_as_counts(tmp_path, array, format_1_levels, levels):
    table = pa.table({"x": array})
    pq.write_table(table, tmp_path / "rows.parquet")
    for location in (table, tmp_path / "rows.parquet"):
        assert read_levels(location, 1) == format_1_levels
        assert read_levels(location, 2) == levels


def test_level_format_2_replaces_no_break_spaces():
    table = {"x": ["New York", "New\xa0York"]}
    assert read_levels(table, 2) == ["New York", "New York"]
    assert read_levels(table, 1) == table["x"]
