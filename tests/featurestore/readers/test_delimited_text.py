"""Headers and quoting in delimited text."""

import gzip
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.featurestore.readers.sources import read_column
from tests.featurestore.stores import read_table_columns
from zoo_featurestore.dataset.table import LABEL
from zoo_featurestore.errors import UserError


def test_header_may_contain_line_breaks(tmp_path):
    (tmp_path / "a.csv").write_text('Report\nutm=source,"home\r\ncity","y"\nads,Oslo,0\nmail,Rome,1\n', newline="")
    table = read_table_columns(tmp_path, train="a.csv", label="y")
    assert table == {"utm=source": ["ads", "mail"], "home_city": ["Oslo", "Rome"], LABEL: [0, 1]}


@pytest.mark.parametrize("preceding_rows", [0, 9000])
@pytest.mark.parametrize(
    ("separator", "written", "expected"),
    [
        ("\t", ['"red shoes', "lamp", '"quoted"', 'tv 32"'], ['"red shoes', "lamp", "quoted", 'tv 32"']),
        ("\t", ['"red shoes', 'tv 32"'], ['"red shoes', 'tv 32"']),
        ("\t", ['"a\tb"', '"c\nd"'], ["a\tb", "c\nd"]),
        (",", [r'"tv 32\", black"', r"\N", r'"C:\\x,y"', '""'], ['tv 32", black', r"\N", r"C:\x,y", ""]),
        (",", [r'"say \"hi\""', '"a\n\\"b"'], ['say "hi"', 'a\n"b']),
        (",", [r'"C:\dir\"', r'"{""a"": ""\""b\""""}"'], ["C:\\dir\\", r'{"a": "\"b\""}']),
    ],
)
def test_quoting_convention_is_detected_at_any_line(tmp_path, preceding_rows, separator, written, expected):
    preceding = [f"{index:0500}" for index in range(preceding_rows)]
    lines = [f"text{separator}y", *(f"{cell}{separator}1" for cell in (*preceding, *written))]
    (tmp_path / "a.txt").write_text("\n".join(lines) + "\n")
    assert read_column(tmp_path / "a.txt", "text", ["y"]) == preceding + expected


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text('ab,"\\ \n', max_size=6), min_size=1, max_size=6))
def test_backslash_escaped_cells_round_trip(tmp_path_factory, cells):
    cells = ['5" tv', *cells]
    escaped = (cell.replace("\\", "\\\\").replace('"', '\\"') for cell in cells)
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    path.write_text("text,a,b,c,d,e,y\n" + "".join(f'"{cell}",1,1,1,1,1,1\n' for cell in escaped))
    assert read_column(path, "text", ["y"]) == cells


def test_open_quote_is_refused_in_bounded_memory(tmp_path):
    with gzip.open(tmp_path / "a.csv.gz", "wt", compresslevel=1) as file:
        file.write('a,y\nx,1\n"open,1\n')
        file.writelines(["z" * 1000 + ",1\n"] * 50_000)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"line 3: .*quote left open"):
            read_column(tmp_path / "a.csv.gz", "a", ["y"])
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 40 << 20
