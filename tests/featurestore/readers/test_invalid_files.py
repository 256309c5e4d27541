"""An invalid file raises one error with the location and the correction, and leaves no temporary file."""

import gzip

import pytest

from tests.featurestore.stores import open_store, read_table_columns
from zoo_featurestore.errors import UserError

VALID_CSV = "site,price,y\na,1,0\nb,2,1\n"
LONG_CSV = VALID_CSV + "".join(f"s{row},{row},0\n" for row in range(300_000))
COMPRESSED_CSV = gzip.compress(LONG_CSV.encode(), 1)
WIDE_HEADER = ",".join(f"c{column}" for column in range(5000))
DATES = "t,y\n" + "".join(f"01/02/2024 {row // 60:02}:{row % 60:02},{row % 2}\n" for row in range(300))

CASES = {
    "missing file": (VALID_CSV, {"train": "trian.csv"}, "no file .*trian.csv. Did you mean 'train.csv'"),
    "missing column": (VALID_CSV, {"numeric": "prize"}, "no column 'prize'. Did you mean 'price'"),
    "empty file": ("", {}, "train.csv is empty"),
    "header alone": ("site,price,y", {}, "has no rows"),
    "one class": ("site,y\na,0\nb,0\n", {}, "every label is 0"),
    "label 2": (VALID_CSV + "\nc,3,2\n", {}, "line 5: 'y' holds '2'"),
    "no label": (VALID_CSV + "c,3,\n", {}, "line 4: 'y' holds ''"),
    "three labels": (VALID_CSV + "c,3,-1\n", {}, "-1, 0 and 1"),
    "short row": (VALID_CSV + "c,1\n", {}, "line 4: 2 fields, but the header has 3"),
    "long row, late": (LONG_CSV + "c,1,0,0\n", {}, "line 300004: 4 fields"),
    "open quote": ('y,site\n0,a\n1,"b\n0,c\n1,d\n', {}, "line 3: a quote is never closed"),
    "text for a number": (VALID_CSV + "c,12 kg,0\n", {"numeric": "price"}, "line 4: 'price' holds '12 kg'"),
    "ambiguous comma": (VALID_CSV + 'c,"1,234",0\n', {"numeric": "price"}, "line 4.*Set decimal"),
    "ambiguous point": ("price;y\n1.234;0\n5;1\n", {"numeric": "price"}, "'1.234'.*Set decimal"),
    "negative weight": (VALID_CSV + "c,-1,0\n", {"weight": "price"}, "line 4: the weight"),
    "ambiguous date": (DATES, {"time": "t"}, "line 2: 't' holds '01/02/2024 00:00'.*time.format"),
    "no such date": (
        DATES + "30/02/2024 00:00,1\n",
        {"time": {"column": "t", "format": "%d/%m/%Y %H:%M"}},
        "line 302",
    ),
    "no header": ("a,1,0\nb,2,1\n", {}, r"looks like data.*names = \["),
    "rows above the header": ("c,3,1\n" + VALID_CSV, {}, "looks like data"),
    "short first row, no header": ("a\nb,2,1\nc,3,0\n", {"names": ["site", "price", "y"]}, "line 1: 1 fields"),
    "two columns of one name": ("Site,site,y\na,b,0\n", {}, "two columns named 'site'"),
    "another encoding": ((VALID_CSV + "é,1,0\n").encode("cp1252"), {}, "not utf-8.*encoding"),
    "another encoding, late": ((LONG_CSV + "é,1,0\n").encode("cp1252"), {}, "not utf-8.*encoding"),
    "UTF-16": (VALID_CSV.encode("utf-16"), {}, 'encoding = "utf-16"'),
    "gzip named csv": (COMPRESSED_CSV, {}, r"end its name in \.gz"),
    "truncated gzip": (COMPRESSED_CSV[:-999], {"name": "train.gz"}, "cut short"),
    "gzip with a wrong checksum": (
        COMPRESSED_CSV[:-8] + b"0000" + COMPRESSED_CSV[-4:],
        {"name": "train.gz"},
        "read to its end",
    ),
    "broken Parquet": (b"PAR1 and no more", {"name": "train.parquet"}, "not a valid Parquet file"),
    "workbook": (b"PK", {"name": "a.xlsx", "train": "a.xlsx"}, "Save it as CSV"),
    "nothing passes": (VALID_CSV, {"where": "site = 'z'"}, "no rows that pass data.where"),
    "filter is not a condition": (VALID_CSV, {"where": "site"}, "must be true or false"),
    "too many columns": (f"y,{WIDE_HEADER}\n", {}, "5,001 columns, and the limit is 5,000"),
    "too long a cell": (VALID_CSV + "c" * (1 << 20) + "c,1,0\n", {}, "line 4: longer than the limit"),
    "far too long a cell": (VALID_CSV + "c" * (5 << 20) + ",1,0\n", {}, "line 4: longer than the limit"),
    "unknown key": (VALID_CSV, {"numerics": []}, "Did you mean 'numeric'"),
}


@pytest.mark.parametrize("case", CASES)
def test_reader_refuses_invalid_file_with_location_and_cause(tmp_path, case):
    content, keys, message = CASES[case]
    keys = {"name": "train.csv", "train": "train.csv", "label": "y"} | keys
    (tmp_path / keys.pop("name")).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(UserError, match=message):
        read_table_columns(tmp_path, **keys)
    assert not [path for path in tmp_path.glob("*/*") if path.parent.name != "cache"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"x": [[1], [2]], "y": [0, 1]}, "name it under multi"),
        ({"x": [1, 2, 3], "y": [0, 1]}, "differ in length"),
        ({"x": [1, 2], "y": [0, None]}, "row 2: 'y' holds ''"),
        (42, "got int"),
    ],
)
def test_reader_refuses_invalid_in_memory_table(tmp_path, table, message):
    with pytest.raises(UserError, match=message):
        read_table_columns(tmp_path, train=table, label="y")


def test_table_reports_absent_test_file(tmp_path):
    (tmp_path / "train.csv").write_text(VALID_CSV)
    table = open_store(tmp_path, {"train": "train.csv", "test": "tset.csv", "label": "y"}).table
    assert table.notes == ["There is no file tset.csv to score (data.test)."]
