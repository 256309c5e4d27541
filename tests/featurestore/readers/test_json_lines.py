"""JSON lines files."""

import gzip
import json

import pytest

from tests.featurestore.stores import read_table_columns
from zoo_featurestore.dataset.table import LABEL
from zoo_featurestore.errors import UserError


def test_json_lines_give_the_union_of_keys_with_exact_numbers(tmp_path):
    records = [
        {"user": 2**64 + 1, "y": True, "geo": None, "tags": ["a", "b"], "price": 1.234},
        {},
        {"user": "007", "y": 0, "geo": {"city": "Oslo"}, "tags": None, "price": "1.234,5"},
    ]
    (tmp_path / "rows.json.gz").write_bytes(gzip.compress("\r\n\n".join(map(json.dumps, records)).encode()))
    assert read_table_columns(
        tmp_path, train="rows.json.gz", label="y", numeric="price", decimal=",", multi={"tags": "|"}
    ) == {
        "user": [str(2**64 + 1), "007"],
        "geo.city": ["", "Oslo"],
        "tags": [[("a", 1), ("b", 1)], []],
        "price": [1.234, 1234.5],
        LABEL: [1, 0],
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1, "y": 0}\n{"a": 1, "y"\n', "line 2: invalid JSON lines"),
        ('[{"a": 1, "y": 0}]', "line 1: invalid JSON lines.*one object per line"),
        ('{"a": 1, "y": 0}\n\n{}\n{"a": 2, "y": 5}\n', "line 4: 'y' holds '5'"),
    ],
)
def test_json_lines_errors_name_the_line(tmp_path, content, message):
    (tmp_path / "rows.jsonl").write_text(content)
    with pytest.raises(UserError, match=message):
        read_table_columns(tmp_path, train="rows.jsonl", label="y")
