"""Each common serialization of the same rows gives the same columns."""

import bz2
import csv
import gzip
import io
import os
import unicodedata
from datetime import datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.featurestore.stores import open_store, read_table_columns, read_test_ids
from zoo_featurestore.dataset.table import LABEL
from zoo_featurestore.errors import UserError

KEYS = {"label": "click", "id": "id", "time": "when", "numeric": "price", "multi": {"tags": "|"}}
CLEAN = """id,click,when,site,brand,price,tags,mobile
18446744073709551615,1,2024-03-05 10:00:00,café,7069,1234.5,a|b,true
2,0,2024-03-06 11:30:00,00123456,,0.25,,false
3,0,2024-03-07 23:59:59,1e234567,12,,b,true
"""
HEADER, ROWS = CLEAN.split("\n", 1)
SEMICOLONS = CLEAN.replace(",", ";")


def write_and_read(directory, content, name="train.csv", **keys):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table_columns(directory, **KEYS | {"train": name} | keys)


def replace_column(column, *cells):
    rows = [line.split(",") for line in CLEAN.splitlines()]
    for row, cell in zip(rows[1:], cells, strict=True):
        row[rows[0].index(column)] = cell
    return "\n".join(map(",".join, rows))


def transform_lines(transform):
    return "".join(transform(line) + "\n" for line in CLEAN.splitlines())


@pytest.fixture(scope="module")
def expected_columns(tmp_path_factory):
    return write_and_read(tmp_path_factory.mktemp("clean"), CLEAN)


def test_reader_gives_literal_cell_values(expected_columns):
    assert expected_columns["site"] == ["café", "00123456", "1e234567"]
    assert expected_columns["brand"] == ["7069", "", "12"]
    assert expected_columns["price"] == [1234.5, 0.25, None]
    assert expected_columns["tags"] == [[("a", 1), ("b", 1)], [], [("b", 1)]]
    assert expected_columns["when"] == [1709632800, 1709724600, 1709855999]
    assert expected_columns[LABEL] == [1, 0, 0]


VARIANTS = {
    "semicolons": (SEMICOLONS, {}),
    "tabs": (CLEAN.replace(",", "\t"), {}),
    "another separator": (CLEAN.replace(",", "\x01"), {"separator": "\x01"}),
    "decimal commas": (SEMICOLONS.replace("1234.5", "1.234,5").replace("0.25", "0,25"), {}),
    "thousands commas": (replace_column("price", '"1,234.5"', "2.5e-1", "NA"), {}),
    "thousands spaces": (replace_column("price", "1\xa0234.5", "0.25", "-"), {}),
    "byte order mark": ("\ufeff" + CLEAN, {}),
    "CRLF": (CLEAN.replace("\n", "\r\n"), {}),
    "CR": (CLEAN.replace("\n", "\r"), {}),
    "cp1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "UTF-16": (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    "separate accents": (unicodedata.normalize("NFD", CLEAN), {}),
    "gzip": (gzip.compress(CLEAN.encode()), {"name": "TRAIN.CSV.GZ"}),
    "gzip in place of the named file": (gzip.compress(CLEAN.encode()), {"name": "train.gz", "train": "train.csv"}),
    "zstd": (pa.compress(CLEAN.encode(), "zstd", asbytes=True), {"name": "train.csv.zst"}),
    "bzip2": (bz2.compress(CLEAN.encode()), {"name": "train.csv.bz2"}),
    "brackets in the name": (CLEAN, {"name": "a[1].csv"}),
    "no header": (ROWS, {"names": HEADER.split(",")}),
    "names and a header": (CLEAN, {"names": HEADER.split(",")}),
    "another header": (CLEAN.replace("site", "Web Site"), {"aliases": {"web site": "site"}}),
    "header case and spaces": (HEADER.upper().replace(",", " , ") + "\n" + ROWS, {}),
    "spaces after separators": (CLEAN.replace(",", ", "), {}),
    "title rows": ("Clicks by day\nExported,2024-03-08,,,,,,\n\n" + CLEAN, {}),
    "blank lines": (CLEAN.replace("\n2,", "\n\n  \n,,,,,,,\n2,") + "\n\n", {}),
    "reversed columns": (transform_lines(lambda line: ",".join(line.split(",")[::-1])), {}),
    "quotes": (transform_lines(lambda line: '"' + line.replace(",", '","') + '"'), {}),
    "pandas index": (transform_lines(lambda line: ("," if line == HEADER else f"{len(line)},") + line), {}),
    "float codes": (replace_column("brand", "7069.0", "", "12.00"), {}),
    "capital truth": (replace_column("mobile", "TRUE", "False", "True"), {}),
    **{
        f"labels {yes}/{no}": (replace_column("click", yes, no, no), {})
        for yes, no in [("1", "-1"), ("1.0", "0.0"), ("True", "FALSE"), ("Yes", "no"), ("1.00e+00", "0.00e+00")]
    },
    "ISO with offsets": (
        replace_column("when", "2024-03-05T11:00+01:00", "2024-03-06T11:30Z", "2024/03/07 23:59:59"),
        {},
    ),
    "epoch": (
        replace_column("when", "1709632800", "1709724600000", "1709855999.5"),
        {"time": {"column": "when", "format": "epoch"}},
    ),
    "a given format": (
        replace_column("when", "5.3.24 10:00:00", "06.03.24 11:30:00", "07.03.24 23:59:59"),
        {"time": {"column": "when", "format": "%d.%m.%y %H:%M:%S"}},
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_reader_gives_same_columns_for_each_file_variant(tmp_path, expected_columns, variant):
    content, keys = VARIANTS[variant]
    assert write_and_read(tmp_path, content, **keys) == expected_columns


def build_frame():
    return pd.read_csv(io.StringIO(CLEAN), dtype={"site": str}, parse_dates=["when"])


TABLES = {
    "pandas": build_frame,
    "pandas, nullable": lambda: build_frame().convert_dtypes(),
    "pandas, Arrow types": lambda: build_frame().convert_dtypes(dtype_backend="pyarrow"),
    "pandas, objects": lambda: build_frame().astype(object).assign(brand=[7069, pd.NA, "12"]),
    "pandas, categories": lambda: build_frame().astype("category"),
    "pandas, zoned": lambda: build_frame().assign(
        when=build_frame().when.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    ),
    "Polars": lambda: pl.from_pandas(build_frame()),
    "Polars, categories": lambda: pl.from_pandas(build_frame()).cast({pl.String: pl.Categorical}),
    "Polars, lists": lambda: pl.from_pandas(build_frame()).with_columns(pl.col("tags").str.split("|")),
    "Arrow": lambda: pa.Table.from_pandas(build_frame()),
    "Arrow, in chunks": lambda: pa.concat_tables([(table := pa.Table.from_pandas(build_frame()))[:1], table[1:]]),
    "rows": lambda: build_frame().to_dict("records"),
    "columns": lambda: build_frame().to_dict("list"),
}


@pytest.mark.parametrize("variant", TABLES)
def test_reader_gives_same_columns_for_each_table_type(tmp_path, expected_columns, variant):
    table = TABLES[variant]()
    assert read_table_columns(tmp_path, train=table, **KEYS) == expected_columns
    if isinstance(table, pd.DataFrame):  # longer frames are converted in another way
        longer = read_table_columns(tmp_path, train=pd.concat([table] * 30), **KEYS)
        assert longer == {name: cells * 30 for name, cells in expected_columns.items()}


def test_reader_gives_same_columns_for_parquet(tmp_path, expected_columns):
    pq.write_table(pa.Table.from_pandas(build_frame()), tmp_path / "train.parquet")
    assert read_table_columns(tmp_path, train="train.csv", **KEYS) == expected_columns


def test_digest_distinguishes_dictionary_values(tmp_path):
    for levels in (["a", "b"], ["c", "d"]):
        table = pa.table({"x": pa.array(levels).dictionary_encode(), "y": [0, 1]})
        assert read_table_columns(tmp_path, train=table, label="y")["x"] == levels


def test_table_preserves_test_ids(tmp_path):
    (tmp_path / "train.csv").write_text(CLEAN)
    (tmp_path / "test.csv").write_text("x;y;when;ID\n1;a;2024-01-01;007\n2;a;2024-01-01;1.0\n3;a;2024-01-01;1.0\n")
    data = {"train": "train.csv", "test": "test.csv", "label": "click", "id": "id", "time": "when", "categorical": []}
    table = open_store(tmp_path, data).table
    assert read_test_ids(table)["id"].to_pylist() == ["007", "1.0", "1.0"]
    assert "1 of the first 3 test ids repeat" in table.notes[0]


def test_dialect_keeps_headerless_row_that_holds_column_name(tmp_path):
    (tmp_path / "a.csv").write_text("view,a,0\nclick,b,1\n")
    assert read_table_columns(tmp_path, train="a.csv", names=["action", "site", "click"], label="click")["site"] == [
        "a",
        "b",
    ]


def test_read_texts_keeps_comma_zero_in_lists_and_thousands(tmp_path):
    (tmp_path / "a.csv").write_text("tags;size;y\n5,0;1,000;0\n5;1,0;1\n")
    table = read_table_columns(tmp_path, train="a.csv", label="y", multi={"tags": ","})
    assert (table["tags"], table["size"]) == ([[("5", 1), ("0", 1)], [("5", 1)]], ["1,000", "1"])


def test_expressions_read_quoted_column_names(tmp_path):
    (tmp_path / "a.csv").write_text('"a""; drop table rows; --",n clicks\nx,2\ny,0\nbot,5\n')
    where, label = '"a""; drop table rows; --" != \'bot\'', {"expr": '"N Clicks" > 0'}
    table = open_store(tmp_path, {"train": "a.csv", "label": label, "where": where, "numeric": "n clicks"}).table
    assert (len(table.column_names), table.periods, table.notes) == (
        1,
        {0: (2, 1)},
        ["Left out 1 rows, by data.where."],
    )


@pytest.mark.parametrize("format", [None, "epoch", "%d/%m/%Y %H:%M:%S", "%d %b %Y %H:%M:%S"])
def test_time_column_converts_to_recipe_zone(tmp_path, format):
    zone = ZoneInfo("Europe/Paris")
    moments = [datetime.fromtimestamp(1711800000 + 997 * step, zone) for step in range(400)]  # the clocks change
    formatters = {None: datetime.isoformat, "epoch": lambda moment: f"{moment.timestamp() * 1000:.0f}"}
    cells = [formatters[format](moment) if format in formatters else moment.strftime(format) for moment in moments]
    time = {"column": "t", "format": format, "zone": zone.key}
    table = read_table_columns(tmp_path, train={"t": cells, "y": [0, 1] * 200}, label="y", time=time)
    assert table["t"] == [(m.replace(tzinfo=None) - datetime(1970, 1, 1)) // timedelta(seconds=1) for m in moments]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    rows=st.lists(
        st.tuples(st.text("ab,;\t\"'#\\é| ", max_size=6).map(str.strip), st.floats(allow_infinity=False)),
        min_size=2,
        max_size=8,
    ),
    separator=st.sampled_from(",;\t"),
    line_ending=st.sampled_from(["\n", "\r\n"]),
)
def test_reader_round_trips_csv_module_output(tmp_path_factory, rows, separator, line_ending):
    directory, text = tmp_path_factory.mktemp("csv"), io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=line_ending)
    writer.writerows([("text", "x", "y"), *((*row, index % 2) for index, row in enumerate(rows))])
    (directory / "a.csv").write_bytes(text.getvalue().encode())
    table = read_table_columns(directory, train="a.csv", label="y", numeric="x", decimal=".")
    assert table["text"] == [cell for cell, _ in rows]
    assert table["x"] == [None if np.isnan(number) else number for _, number in rows]


@pytest.mark.skipif("ZOO_REAL_DATA" not in os.environ, reason="needs the real samples")
def test_reader_handles_irregular_real_files(tmp_path):
    irregular_directory = Path(os.environ["ZOO_REAL_DATA"]) / "odd"
    avazu = {"label": "click", "id": "id", "time": {"column": "hour", "format": "%y%m%d%H"}}
    assert (
        read_table_columns(tmp_path, train=irregular_directory / "avazu_datetime_hour.csv", **avazu)["hour"][0]
        == 1413849600
    )
    files = {
        "train": irregular_directory / "avazu_excel.csv",
        "test": irregular_directory / "avazu_test_index_column.csv",
    }
    assert "training ids repeat" in open_store(tmp_path, avazu | files).table.notes[0]
    assert read_table_columns(tmp_path, **avazu, **files)["app_id"][299] == "9c13b419"
    with pytest.raises(UserError, match=r"first line looks like data.*names"):
        read_table_columns(tmp_path, train=irregular_directory / "avazu_no_header.csv", **avazu)
    with pytest.raises(UserError, match="line 2: 25 fields, but the header has 24"):
        read_table_columns(tmp_path, train=irregular_directory / "avazu_unnamed_extra_field.txt", **avazu)
    tmall = read_table_columns(
        tmp_path, train=irregular_directory / "tmall_log_float_brand.csv", label={"expr": "action_type = '2'"}
    )
    assert tmall["brand_id"][:2] == ["7069", "7500"]
    names = ["label", *(f"i{n}" for n in range(1, 14)), *(f"c{n}" for n in range(1, 27))]
    criteo = read_table_columns(
        tmp_path,
        train=irregular_directory / "criteo_train.tsv",
        names=names,
        numeric=names[1:14],
        label="label",
        id="id",
    )
    assert (criteo["i5"][:2], criteo["c1"][0], len(criteo[LABEL])) == ([1382, 102], "68fd1e64", 300)


def test_reader_keeps_cell_order_across_blocks_of_wide_file(tmp_path):
    values = np.random.default_rng(0).normal(size=(1200, 300))
    table = pl.DataFrame(values).with_columns(y=np.arange(1200) % 2)
    table.write_csv(tmp_path / "wide.csv")
    columns = read_table_columns(tmp_path, train="wide.csv", label="y", numeric=table.columns[:-1])
    assert [columns[name] for name in table.columns[:-1]] == values.T.tolist()
