"""Directories of parts: schema evolution, Hive partitions, marker files and table formats."""

import gzip
import json
import resource
import sys

import deltalake
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.featurestore.stores import read_table_columns
from zoo_featurestore.dataset.table import LABEL
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers import locate
from zoo_featurestore.readers.schema import FileSpec


def write_files(directory, files):
    """Write each entry of `files`: text or bytes as they are, and a dict of columns as Parquet."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)


def read_rows(directory, name, columns):
    """Return the sorted values of `columns` in all sources of `name`."""
    batches = (
        batch
        for part in locate.open_sources(name, directory, FileSpec(), columns)
        for batch in part.iter_batches(columns)
    )
    return sorted(row for batch in batches for row in zip(*(batch[key].to_pylist() for key in columns), strict=True))


def test_sources_fill_a_column_that_some_parts_lack(tmp_path):
    write_files(
        tmp_path,
        {
            "log/1.csv": "ad,site,y\na,s,0\n",
            "log/2.parquet": {"ad": ["b"], "site": ["s"], "y": [1], "price": [2.5], "tags": [["p"]], "os": [7]},
            "log/3.jsonl": '{"y": 0, "os": "ios", "site": "t", "ad": "c"}\n',
        },
    )
    table = read_table_columns(tmp_path, train="log", label="y", numeric="price", multi={"tags": "|"})
    assert table["ad"] == ["a", "b", "c"]
    assert table["os"] == ["", "7", "ios"]
    assert table["price"] == [None, 2.5, None]
    assert table["tags"] == [[], [("p", 1)], []]


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        ("id,t,ad,site,y\n2,2024-01-02,b,s,1\n", {"numeric": "price"}, "has no column 'price'"),
        ("id,t,ad,site\n2,2024-01-02,b,s\n", {}, r"2\.csv has no column 'y'"),
        ("id,ad,site,y\n2,b,s,1\n", {"time": "t"}, r"2\.csv has no column 't'"),
        ("id,y\n2,1\n", {"id": "id"}, r"2\.csv and .*1\.csv share too few columns"),
        ("id,y\n2,1\n", {}, "share too few columns"),
        ("site,owner,country,y\ns,o,de,1\n", {}, "share too few columns"),
    ],
)
def test_sources_refuse_an_incomplete_or_unrelated_part(tmp_path, content, keys, message):
    write_files(tmp_path, {"log/1.csv": "id,t,ad,site,y\n1,2024-01-01,a,s,0\n", "log/2.csv": content})
    with pytest.raises(UserError, match=message):
        read_table_columns(tmp_path, train="log", label="y", **keys)


@pytest.mark.parametrize("name", ["log", "log/*", "log/day=*/*/*.parquet", "log/**/*"])
def test_sources_read_partition_keys_as_columns(tmp_path, name):
    columns = {
        "day": ["2024-03-01", "2024-03-01", "2024-03-02"],
        "Country": ["São Tomé/x=1", None, "de"],
        "ad": ["a", "a", "a"],
        "y": [0, 0, 1],
    }
    pq.write_to_dataset(pa.table(columns), tmp_path / "log", partition_cols=["day", "Country"])
    write_files(tmp_path, {"log/_SUCCESS": "", "log/_temporary/0/part.csv": "x\n1\n", "log/.part.crc": "crc"})
    table = read_table_columns(tmp_path, train=name, label="y", time="day")
    assert table["country"] == ["São Tomé/x=1", "", "de"]
    assert table["day"] == [1709251200, 1709251200, 1709337600]


def test_sources_use_an_enclosing_partition_key_only_when_expected(tmp_path):
    write_files(tmp_path, {"y=7/day=3/rows.csv": "ad,y\na,0\nb,1\n"})
    assert read_table_columns(tmp_path, train="y=7/day=3", label="y") == {"ad": ["a", "b"], LABEL: [0, 1]}
    assert read_rows(tmp_path, "y=7/day=3/rows.csv", ["day", "y"]) == [("3", "0"), ("3", "1")]


def test_sources_skip_empty_parts_and_detect_parquet_by_content(tmp_path):
    files = {"out/000000_0": {"ad": ["a", "b"], "y": [0, 1]}, "out/000001_0": "", "out/2.csv.gz": gzip.compress(b"")}
    write_files(tmp_path, files)
    assert read_table_columns(tmp_path, train="out", label="y") == {"ad": ["a", "b"], LABEL: [0, 1]}


def test_sources_read_more_parts_than_the_open_file_limit(tmp_path):
    write_files(tmp_path, {f"many/{index}.parquet": {"ad": [index], "y": [index % 2]} for index in range(150)})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 64, limits[1]))
    try:
        table = read_table_columns(tmp_path, train="many", label="y")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert table["ad"] == [str(index) for index in range(150)]


@pytest.fixture
def delta_table(tmp_path):
    """A partitioned table with one deleted row, one added column, and the files that compaction replaced."""
    path = tmp_path / "table"
    deltalake.write_deltalake(path, pa.table({"ad": ["a", "b"], "city": ["x y/%", "z"]}), partition_by="city")
    appended = pa.table({"ad": ["c", "d"], "city": ["x y/%", None], "os": ["ios", "ios"]})
    deltalake.write_deltalake(path, appended, mode="append", schema_mode="merge")
    deltalake.DeltaTable(path).delete("ad = 'b'")
    deltalake.DeltaTable(path).optimize.compact()
    return path


def test_delta_table_gives_only_its_current_rows(tmp_path, delta_table):
    expected = [("a", "x y/%", None), ("c", "x y/%", "ios"), ("d", "", "ios")]
    assert read_rows(tmp_path, "table", ["ad", "city", "os"]) == expected
    assert len(locate.find_local_files("table", tmp_path)) == 2 < len(list(delta_table.rglob("*.parquet")))


@pytest.mark.parametrize("name", ["table/*/*.parquet", "table/city=z", ".", "*/*/*.parquet", "tab*"])
def test_delta_table_is_not_read_around_its_log(tmp_path, delta_table, name):
    with pytest.raises(UserError, match="table is a Delta table"):
        read_rows(tmp_path, name, ["ad"])


def test_delta_table_is_refused_without_the_library(tmp_path, delta_table, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(UserError, match=r"Delta table.*clickzoo\[delta\]"):
        read_rows(tmp_path, "table", ["ad"])


def test_delta_table_with_deletion_vectors_is_refused(tmp_path, delta_table):
    features = {"readerFeatures": ["deletionVectors"], "writerFeatures": ["deletionVectors"]}
    protocol = {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}}
    version = deltalake.DeltaTable(delta_table).version() + 1
    write_files(delta_table, {f"_delta_log/{version:020}.json": json.dumps(protocol)})
    with pytest.raises(UserError, match=r"Delta table.*deletionVectors"):
        read_rows(tmp_path, "table", ["ad"])


@pytest.mark.parametrize(
    ("marker", "name", "message"),
    [
        (f"_delta_log/{0:020}.json", "table", "Delta table whose _delta_log cannot be read"),
        ("metadata/00001-a.metadata.json", "table", "Iceberg"),
        ("metadata/v1.metadata.json", "table/data", "Iceberg"),
        ("metadata/v1.metadata.json", "table/**/*.parquet", "Iceberg"),
        (".hoodie/hoodie.properties", "table", "Hudi"),
        (".hoodie/hoodie.properties", "table/*/*.parquet", "Hudi"),
        (".hoodie/hoodie.properties", "table/data", "Hudi"),
    ],
)
def test_unreadable_table_format_is_refused_by_name(tmp_path, marker, name, message):
    write_files(tmp_path / "table", {marker: "{}", "data/part.parquet": {"ad": ["a"]}})
    with pytest.raises(UserError, match=message):
        read_rows(tmp_path, name, ["ad"])
