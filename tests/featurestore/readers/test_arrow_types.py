"""Nested, extension and pandas column types."""

import uuid

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.featurestore.readers.sources import read_column
from tests.featurestore.stores import read_table_columns
from zoo_featurestore.dataset.table import LABEL
from zoo_featurestore.errors import UserError

IDENTIFIER = uuid.UUID(int=2**127 + 5)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (pa.array([IDENTIFIER.bytes, None], pa.uuid()), [str(IDENTIFIER), None]),
        (pa.array([b"\xff\x01", "é".encode()]), ["ff01", "é"]),
        (pa.array([1500, None], pa.duration("ms")), [1.5, None]),
        (pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)), [[1, 2], [3, 4]]),
        (pa.array([[{"sku": "a"}], None]), [['{"sku":"a"}'], None]),
        (pa.array([[("k", "v")], []], pa.map_(pa.string(), pa.string())), [['{"key":"k","value":"v"}'], []]),
        (pa.array(["{}", None], pa.json_()), ["{}", None]),
        (pa.array(pd.arrays.IntervalArray.from_breaks([0, 30, 50])), ["(0, 30]", "(30, 50]"]),
        (pa.array(pd.period_range("2024-01", periods=2, freq="M").array), ["2024-01", "2024-02"]),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_arrow_types_are_normalized_in_tables_and_parquet(tmp_path, array, expected):
    table = pa.table({"x": array})
    pq.write_table(table, tmp_path / "a.parquet")
    assert read_column(table, "x") == expected
    assert read_column(tmp_path / "a.parquet", "x") == expected


@pytest.mark.parametrize("row_count", [1, 3, 40])
def test_pandas_cut_gives_the_levels_that_pandas_prints(row_count):
    bands = pd.cut(([20, 200, 40] * 20)[:row_count], [0, 30, 50])
    assert read_column(pd.DataFrame({"band": bands}), "band") == (["(0, 30]", None, "(30, 50]"] * 20)[:row_count]


def test_structs_are_flattened_in_every_container(tmp_path):
    columns = {"geo": [None, {"city": "Oslo", "point": {"x": 2}}] * 10, "y": [0, 1] * 10}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    expected = {"geo.city": ["", "Oslo"] * 10, "geo.point.x": [None, 2] * 10, LABEL: [0, 1] * 10}
    for train in ("a.parquet", columns, pa.table(columns), pd.DataFrame(columns)):
        assert read_table_columns(tmp_path, train=train, label="y", numeric="geo.point.x") == expected
    with pytest.raises(UserError, match=r"'geo' is a struct.*'geo\.city'"):
        read_table_columns(tmp_path, train="a.parquet", label="y", multi={"geo": "|"})
    assert read_column({"geo": {"city": "Oslo"}, "ad": "a"}, "geo.city") == ["Oslo"]
    assert read_column({"geo": None, "ad": "a"}, "geo.city") == [""]


def test_pandas_index_in_parquet_is_not_a_feature(tmp_path):
    pd.DataFrame({"ad": ["a", "b", "c"], "y": [0, 1, 0]}, index=[9, 2, 5]).to_parquet(tmp_path / "a.parquet")
    assert read_table_columns(tmp_path, train="a.parquet", label="y").keys() == {"ad", LABEL}
