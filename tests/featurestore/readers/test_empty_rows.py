"""Empty records in rows to score."""

import pytest

from tests.featurestore.stores import open_store, read_table_columns
from zoo_featurestore.errors import UserError


@pytest.mark.parametrize(
    ("name", "content", "keys", "expected"),
    [
        ("test.csv", "ad,site\n,\na,s\n\n,\nb,s\n,\n", {}, ["", "a", "", "b", ""]),
        ("test.csv", 'ad\na\n\n""\nb\n', {"categorical": ["ad"]}, ["a", "", "", "b"]),
        ("test.csv", "id,ad,site\n1,a,s\n,,\n3,b,s\n,,\n,,\n", {"id": "id"}, ["a", "", "b"]),
        ("test.jsonl", '{"ad": "a", "site": "s"}\n{}\n\n{"ad": "b"}\n', {}, ["a", "", "b"]),
    ],
)
def test_rows_to_score_keep_empty_records(tmp_path, name, content, keys, expected):
    (tmp_path / "train.csv").write_text("id,ad,site,y\n1,p,s,0\n,,,\n2,q,s,1\n")
    (tmp_path / name).write_text(content)
    data = {"train": "train.csv", "test": name, "label": "y", "categorical": ["ad", "site"]} | keys
    assert read_table_columns(tmp_path, **data)["ad"] == ["p", "q", *expected]
    assert "empty rows" in open_store(tmp_path, data).table.notes[0]


def test_empty_record_without_a_time_is_refused_by_line(tmp_path):
    (tmp_path / "train.csv").write_text("t,ad,y\n2024-01-01,a,0\n2024-01-02,b,1\n")
    (tmp_path / "padded.csv").write_text("t,ad\n2024-01-03,c\n,\n,\n")
    (tmp_path / "gap.csv").write_text("t,ad\n2024-01-03,c\n\n,\n2024-01-03,d\n")
    assert read_table_columns(tmp_path, train="train.csv", test="padded.csv", label="y", time="t")["ad"] == [
        "a",
        "b",
        "c",
    ]
    with pytest.raises(UserError, match=r"gap\.csv, line 4: 't'"):
        read_table_columns(tmp_path, train="train.csv", test="gap.csv", label="y", time="t")
