"""The bounded selection of the highest rows, and their workbook."""

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st
from python_calamine import CalamineWorkbook

from zoo.scoring.ranking import TopRows
from zoo.workspace.output import write_table
from zoo_featurestore.runtime.memory import MB, MemoryBudget


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    scores=st.lists(st.sampled_from([np.nan, -1.0, 0.0, 0.5, 2.0]), min_size=1, max_size=60),
    limit=st.none() | st.integers(1, 70),
    batch_size=st.integers(1, 20),
)
def test_top_rows_equal_a_stable_sort_for_any_batch_size(scores, limit, batch_size):
    top_rows = TopRows(limit, MemoryBudget(MB, 0))
    for start in range(0, len(scores), batch_size):
        batch_scores = np.array(scores[start : start + batch_size])
        indices = top_rows.select_candidates(batch_scores)
        top_rows.add_rows({"row": start + indices}, batch_scores[indices])
    expected = sorted(range(len(scores)), key=lambda row: np.inf if np.isnan(scores[row]) else -scores[row])
    assert top_rows.sort_rows()["row"].to_pylist() == expected[:limit]


def test_workbook_keeps_ids_and_texts(tmp_path):
    texts = ["=1+1", "007", "https://example.com", "<r>a&b</r>"]
    columns = {"id": pa.array([1, 2, 3, 2**62 + 1]), "=text": pa.array(texts), "score": np.array([0.5, np.nan, 1, 0])}
    write_table([columns], tmp_path / "list.xlsx", ["id"])
    header, *rows = (
        CalamineWorkbook.from_path(tmp_path / "list.xlsx").get_sheet_by_index(0, load_merged_cells=False).to_python()
    )
    assert header == list(columns)
    assert list(zip(*rows, strict=True)) == [("1", "2", "3", str(2**62 + 1)), tuple(texts), (0.5, "", 1, 0)]
