"""Group AUC: the mean of the AUCs within groups, such as users, each weighted by the group's total row weight.

A group with one class has no AUC and is excluded (Zhou et al., "Deep Interest Network for Click-Through Rate
Prediction", KDD 2018). DuckDB sorts the rows and spills beyond the budget; one sequential pass then sums them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from zoo.evaluation.bootstrap import Candidate
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.runtime.jit import kernel
from zoo_featurestore.runtime.memory import MB
from zoo_featurestore.sql.database import BatchStream, SpillLimits, run_query
from zoo_featurestore.storage.array_file import Pack

MIN_SORT_BYTES = 96 * MB
_COLUMN_NAMES = ["group_key", "score", "label", "weight"]
_SORT_STATEMENT = "SELECT * FROM rows ORDER BY group_key, score, label, weight"  # a total order: sums are repeatable
# The elements of the state that `_accumulate_sorted_rows` carries between batches.
_GROUP, _SCORE, _NEGATIVES, _POSITIVES, _TIED_NEGATIVES, _CONCORDANT, _AUC_SUM, _WEIGHT_SUM, _GROUP_COUNT = range(9)


@dataclass(frozen=True)
class GroupAuc:
    """Each candidate's group AUC by `column`, over the `group_count` groups that have both classes."""

    column: str
    group_count: int
    values: Sequence[float | None]  # None if `group_count` is 0


def compute_group_auc(
    rows: Pack, array_name: str, column: str, candidates: Sequence[Candidate], runtime: Runtime, spill_directory: Path
) -> GroupAuc:
    """Return the group AUC of `candidates` on `rows`, whose array `array_name` identifies the groups of `column`.

    The last candidate is the constant. The sort uses a part of the budget of `runtime`, and then `spill_directory`.
    """
    spill = SpillLimits(spill_directory, max(runtime.memory.budget_bytes // 4, MIN_SORT_BYTES), 1)
    states = [_accumulate_candidate(rows, array_name, candidate, spill) for candidate in candidates[:-1]]
    group_count = int(states[0][_GROUP_COUNT])
    if not group_count:
        return GroupAuc(column, 0, [None] * len(candidates))
    return GroupAuc(column, group_count, [*(float(state[_AUC_SUM] / state[_WEIGHT_SUM]) for state in states), 0.5])


def _accumulate_candidate(rows: Pack, array_name: str, candidate: Candidate, spill: SpillLimits) -> np.ndarray:
    def iter_batches() -> Iterator[pa.RecordBatch]:
        labels = rows.iter_chunks("label")
        weights = rows.iter_chunks("weight")
        for arrays in zip(rows.iter_chunks(array_name), candidate.iter_chunks(), labels, weights, strict=True):
            group_keys, *value_arrays = (array.astype(np.float64) for array in arrays)
            yield pa.record_batch([np.nan_to_num(group_keys, nan=-np.inf), *value_arrays], _COLUMN_NAMES)

    state = np.zeros(_GROUP_COUNT + 1)
    for batch in run_query(_SORT_STATEMENT, {"rows": BatchStream(iter_batches)}, "group AUC", spill):
        _accumulate_sorted_rows(state, np.column_stack([column.to_numpy() for column in batch.columns]))
    _accumulate_sorted_rows(state, np.array([[np.nan, 0, 0, 0]]))  # a row of no group completes the last one
    return state


@kernel(allocates=False)
def _accumulate_sorted_rows(state: np.ndarray, rows: np.ndarray) -> None:
    """Add `rows`, sorted by `_COLUMN_NAMES`, to `state`. Among equal scores the negatives precede the positives."""
    for index in range(len(rows)):
        group_key = rows[index, 0]
        score = rows[index, 1]
        weight = rows[index, 3]
        if group_key != state[_GROUP]:
            pair_weight = state[_NEGATIVES] * state[_POSITIVES]
            if pair_weight > 0:
                group_weight = state[_NEGATIVES] + state[_POSITIVES]
                state[_AUC_SUM] += group_weight * state[_CONCORDANT] / pair_weight
                state[_WEIGHT_SUM] += group_weight
                state[_GROUP_COUNT] += 1
            state[_GROUP] = group_key
            state[_NEGATIVES] = 0
            state[_POSITIVES] = 0
            state[_TIED_NEGATIVES] = 0
            state[_CONCORDANT] = 0
        if score != state[_SCORE]:
            state[_SCORE] = score
            state[_TIED_NEGATIVES] = 0
        if rows[index, 2] > 0:
            state[_POSITIVES] += weight
            state[_CONCORDANT] += weight * (state[_NEGATIVES] - state[_TIED_NEGATIVES] / 2)
        else:
            state[_NEGATIVES] += weight
            state[_TIED_NEGATIVES] += weight
