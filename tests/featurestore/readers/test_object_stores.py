"""`s3://` URLs, against a mock server on the loopback interface."""

import gzip
import os

import deltalake
import pandas as pd
import pyarrow as pa
import pytest
import s3fs
from moto.server import ThreadedMotoServer

from tests.featurestore.stores import read_table_columns
from zoo_featurestore.dataset.table import LABEL
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers import locate
from zoo_featurestore.readers.schema import FileSpec

ROWS = pd.DataFrame({"ad": ["a", "b", "c"], "y": [0, 1, 0]})
EXPECTED = {"ad": ["a", "b", "c"], LABEL: [0, 1, 0]}


@pytest.fixture(scope="module")
def store():
    """A client of a mock S3 server with the bucket `logs`. The environment allows no other endpoint or credentials."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("AWS_ACCESS_KEY_ID", "testing")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("no_proxy", "127.0.0.1")
        server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
        server.start()
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        s3fs.S3FileSystem.clear_instance_cache()
        client = s3fs.S3FileSystem(skip_instance_cache=True)
        client.mkdir("logs")
        yield client
        s3fs.S3FileSystem.clear_instance_cache()
        server.stop()


@pytest.mark.parametrize("name", ["rows.csv.gz", "rows.parquet", "rows.jsonl", "rows.xlsx"])
def test_remote_file_gives_the_same_columns_in_each_format(tmp_path, store, name):
    path = tmp_path / name
    ROWS.to_csv(tmp_path / "rows.csv.gz", index=False)
    ROWS.to_parquet(tmp_path / "rows.parquet")
    ROWS.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    ROWS.to_excel(tmp_path / "rows.xlsx", index=False, engine="xlsxwriter")
    store.pipe(f"logs/formats/{name}", path.read_bytes())
    assert read_table_columns(tmp_path, train=f"s3://logs/formats/{name}", label="y") == EXPECTED


@pytest.mark.parametrize("url", ["s3://logs/hive", "s3a://logs/hive/", "s3://logs/hive/day=*/*.gz", "s3://logs/hive/*"])
def test_remote_directory_gives_partition_keys(tmp_path, store, url):
    store.pipe("logs/hive/day=10/part.csv.gz", gzip.compress(b"ad,y\nc,0\n"))
    store.pipe("logs/hive/day=9/part.csv.gz", gzip.compress(b"ad,y\na,0\nb,1\n"))
    store.pipe("logs/hive/_SUCCESS", b"")
    assert read_table_columns(tmp_path, train=url, label="y") == EXPECTED | {"day": ["9", "9", "10"]}


def test_remote_file_is_read_again_after_a_change(tmp_path, store):
    for level in ("a", "z"):
        store.pipe("logs/changing.csv", f"ad,y\n{level},0\nb,1\n".encode())
        assert read_table_columns(tmp_path, train="s3://logs/changing.csv", label="y")["ad"] == [level, "b"]


def test_remote_delta_table_gives_only_its_current_rows(tmp_path, store):
    deltalake.write_deltalake(tmp_path / "table", pa.table({"ad": ["old"], "y": [1]}))
    deltalake.DeltaTable(tmp_path / "table").create_checkpoint()
    deltalake.write_deltalake(tmp_path / "table", pa.table(ROWS.to_dict("list")), mode="overwrite")
    store.put(str(tmp_path / "table"), "logs/table", recursive=True)
    assert read_table_columns(tmp_path, train="s3://logs/table", label="y") == EXPECTED


def test_remote_data_directory_resolves_relative_names(store):
    store.pipe("logs/data/train.tsv", b"ad\ty\na\t0\nb\t2\n")
    (source,) = locate.open_sources("train.csv", "s3://logs/data", FileSpec(), ["y"], "data.train")
    assert source.locate_row(1) == "s3://logs/data/train.tsv, line 3"


@pytest.mark.parametrize("url", ["s3://logs/absent.csv", "s3://absent/rows.csv"])
def test_remote_file_that_is_absent_is_named(tmp_path, store, url):
    with pytest.raises(UserError, match=url):
        read_table_columns(tmp_path, train=url, label="y")


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hunter2@logs/a.csv",
        "s3://key:hunter2/more@logs/a.csv",
        "s3://logs/a.csv?X-Amz-Signature=hunter2",
        "https://hunter2@127.0.0.1/a.csv",
        "simplecache::s3://key:hunter2@logs/a.csv",
    ],
)
def test_resolve_location_refuses_credentials_without_printing_them(url):
    with pytest.raises(UserError, match="must not contain credentials") as raised:
        locate.resolve_location(url)
    assert "hunter2" not in str(raised.value)


def test_resolve_location_keeps_urls_and_makes_paths_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert locate.resolve_location("s3://logs/day=0?/hour=1") == "s3://logs/day=0?/hour=1"
    assert locate.resolve_location("rows.csv") == tmp_path / "rows.csv"
