"""The row order and the input of a sorted pass, for a fit with `sort_by` and for the search over sort orders.

Rows are sorted by group. Within a group the training rows come first, then the prediction rows, each in time order.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from zoo.core.inputs import Fields, Partition
from zoo.core.partitioned_input import Input
from zoo.core.spill_cache import SpillCache
from zoo.encoding.sort_keys import rank_levels
from zoo.training.loader import TrainingTotals
from zoo_featurestore.columns.column import PARTITION_ROWS, Column
from zoo_featurestore.columns.sorting import SortKey, build_rank_key, compute_destinations
from zoo_featurestore.errors import UserError
from zoo_featurestore.runtime.context import Runtime


def build_sort_key(column: Column, iter_chunks: Callable[[], Iterable[np.ndarray]], by_value: bool = True) -> SortKey:
    """Return the key that sorts the values of `column` that `iter_chunks` yields.

    Categories are in the order of their values if `by_value`, and otherwise in the order of their codes.
    """
    if column.type == "multi":
        raise UserError("sort_by names a multi-valued column, which has no order. Name a single-valued column.")
    if column.type != "level":
        return build_rank_key(iter_chunks)
    if not by_value:
        return SortKey(column.cardinality, iter_chunks)
    ranks = rank_levels(column)
    return SortKey(len(ranks), lambda: map(ranks.take, iter_chunks()))


def compute_pass_order(
    group_keys: Sequence[SortKey], time_keys: Sequence[SortKey], is_prediction: np.ndarray, chunk_count: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's index in the pass, and the original indexes of the prediction rows in the order of the pass.

    The second array counts prediction rows only. `is_prediction` is read in `chunk_count` chunks, to bound memory.
    """
    role_key = SortKey(2, partial(np.array_split, is_prediction, chunk_count))
    destinations = compute_destinations([*group_keys, role_key, *time_keys], len(is_prediction))
    return destinations, destinations[is_prediction].argsort()


def create_pass_input(
    row_count: int,
    totals: TrainingTotals,
    load_partition: Callable[[int], Partition[Fields]],
    runtime: Runtime,
    cache: SpillCache,
) -> Input[Fields]:
    """Return an uncached input of `row_count` sorted rows, which `load_partition` gives `PARTITION_ROWS` at a time."""
    sizes = tuple(min(PARTITION_ROWS, row_count - start) for start in range(0, row_count, PARTITION_ROWS))
    return Input(sizes, totals.weight, totals.base_rate, load_partition, runtime, cache, False)
