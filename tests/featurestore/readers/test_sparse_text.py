"""libffm and libsvm text."""

import gzip

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file

from tests.featurestore.stores import open_store, read_table_columns, read_test_ids
from zoo_featurestore.dataset.table import LABEL
from zoo_featurestore.errors import UserError

FFM = "1 0:7:1 1:3:0.5 2:8:1 2:9:2\n\n0\t1:3:-2  0:5:1 \n0 2:9:1\n"
UNIFORM_LINES = "1 0:7:1 1:3:0.5\n0 0:5:1 1:3:2\n" * 2_500  # longer than the lines that determine the fields


@pytest.mark.parametrize("name", ["train.txt", "train.ffm", "train.ffm.gz"])
def test_libffm_fields_become_categorical_numeric_or_multi_valued(tmp_path, name):
    (tmp_path / name).write_bytes(gzip.compress(FFM.encode()) if name.endswith("gz") else FFM.encode())
    assert read_table_columns(tmp_path, train=name, label="click") == {
        "field0": ["7", "5", ""],
        "field1": [0.5, -2, 0],
        "field2": [[("8", 1), ("9", 2)], [], [("9", 1)]],
        LABEL: [1, 0, 0],
    }


def test_libffm_test_file_uses_training_types_without_label(tmp_path):
    (tmp_path / "train.txt").write_text(FFM)
    (tmp_path / "test.txt").write_text("1:3:1 2:4:1\n-1 2:8:1 5:1:1\n")
    data = {"train": "train.txt", "test": "test.txt", "label": "label", "id": "id"}
    table = read_table_columns(tmp_path, **data)
    assert [table[f"field{n}"][3:] for n in range(3)] == [["", ""], [1, 0], [[("4", 1)], [("8", 1)]]]
    assert read_test_ids(open_store(tmp_path, data).table)["id"].to_pylist() == [1, 2]


def test_libsvm_reads_scikit_learn_output(tmp_path):
    rng = np.random.default_rng(0)
    matrix, labels = rng.integers(-8, 8, (50, 6)) / 4 * (rng.random((50, 6)) < 0.3), rng.choice([-1, 1], 50)
    dump_svmlight_file(matrix, labels, str(tmp_path / "a"), comment="a, b", query_id=np.arange(50))
    table = read_table_columns(tmp_path, train="a", label="label")
    assert table["features"] == [[(str(index), value) for index, value in enumerate(row) if value] for row in matrix]
    assert table[LABEL] == (labels > 0).tolist()


@pytest.mark.parametrize(("line", "field"), [("0 0:5:1 0:6:1", 0), ("0 0:5:3", 0), ("0 1:4:1", 1), ("0 9:1:1", 9)])
def test_libffm_refuses_late_type_change_unless_declared_multi(tmp_path, line, field):
    (tmp_path / "a.ffm").write_text(UNIFORM_LINES + line)
    with pytest.raises(UserError, match=f"line 5001: field{field} .*multi = . field{field} = "):
        read_table_columns(tmp_path, train="a.ffm", label="label")
    column = open_store(tmp_path, {"train": "a.ffm", "label": "label", "multi": {f"field{field}": " "}}).table.columns
    assert len(column[f"field{field}"][0][-1:].levels) == line.count(" ")


@pytest.mark.parametrize("line", ["1 0:7", "1 0:7:x", "1 2 0:7:1", "5 0:7:1", "0:7:1", "1 1:3:1e99"])
def test_libffm_reports_invalid_line_number(tmp_path, line):
    (tmp_path / "a.ffm").write_text(f"# made by hand\n{FFM}{line}\n")
    with pytest.raises(UserError, match="line 6: "):
        read_table_columns(tmp_path, train="a.ffm", label="label")
