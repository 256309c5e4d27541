"""A directory of daily files."""

import gzip
import os

import pytest

from tests.featurestore.stores import read_table_columns
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers.delimited_text import TextFile

DATA_KEYS = {"train": "days", "label": "y", "time": "t", "multi": {"tags": " "}}


def format_rows(day):
    return "".join(f"2024-01-{day:02},s{(row * day) % 7},a{row % day} b,{row % 2}\n" for row in range(10))


def write_days(directory, *days):
    (directory / "days").mkdir(exist_ok=True)
    for day in days:
        (directory / "days" / f"day{day}.csv").write_text("t,site,tags,y\n" + format_rows(day))


def read_as_one_file(directory, *days):
    (directory / "all.csv").write_text("t,site,tags,y\n" + "".join(map(format_rows, days)))
    return read_table_columns(directory, **DATA_KEYS | {"train": "all.csv"})


@pytest.mark.parametrize("train", ["days", "days/day*.csv"])
def test_table_concatenates_files_in_natural_order(tmp_path, train):
    write_days(tmp_path, 10, 2, 9)
    (tmp_path / "days" / "_SUCCESS").touch()
    for day in (3, 4):
        (tmp_path / "days" / f"day{day}.csv").write_text("t,site,tags,y\n")
    assert read_table_columns(tmp_path, **DATA_KEYS | {"train": train}) == read_as_one_file(tmp_path, 2, 9, 10)


def test_table_parses_only_an_added_file(tmp_path, monkeypatch):
    parsed = []
    iter_batches = TextFile.iter_batches

    def record_read(source, requested_columns):
        parsed.append(source.path.name)
        return iter_batches(source, requested_columns)

    write_days(tmp_path, 2, 3)
    read_table_columns(tmp_path, **DATA_KEYS)
    write_days(tmp_path, 1)
    monkeypatch.setattr(TextFile, "iter_batches", record_read)
    table = read_table_columns(tmp_path, **DATA_KEYS, last_periods=3)
    assert parsed == ["day1.csv"]
    assert table == read_as_one_file(tmp_path, 1, 2, 3)


def test_last_periods_keeps_the_latest_days(tmp_path):
    write_days(tmp_path, 1, 2, 5, 6)
    assert read_table_columns(tmp_path, **DATA_KEYS, last_periods=3) == read_as_one_file(tmp_path, 2, 5, 6)


@pytest.mark.parametrize(("name", "compress"), [("day2 copy.csv", bytes), ("day2.csv.gz", gzip.compress)])
def test_table_refuses_a_duplicated_file(tmp_path, name, compress):
    write_days(tmp_path, 1, 2)
    (tmp_path / "days" / name).write_bytes(compress((tmp_path / "days" / "day2.csv").read_bytes()))
    with pytest.raises(UserError, match=r"day2.* is a copy of .*day2"):
        read_table_columns(tmp_path, **DATA_KEYS)


def test_table_detects_a_change_with_equal_size_and_timestamp(tmp_path):
    write_days(tmp_path, 1)
    path = tmp_path / "days" / "day1.csv"
    before = read_table_columns(tmp_path, **DATA_KEYS)
    stat = path.stat()
    path.write_text(path.read_text().replace("s0", "zz"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert (before["site"][0], read_table_columns(tmp_path, **DATA_KEYS)["site"][0]) == ("s0", "zz")
