"""Orders the levels of a low-cardinality column, so that a tree's threshold is a categorical split.

An out-of-fold target encoding gives a level one value per fold, and a sixth value when scoring. Levels with similar
rates interleave, and no threshold separates them. An order gives each level one bin. Like the cuts of a number, it is
a parameter of the model: it tells a tree which level a row has, and nothing else about the row.
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

import numpy as np

from zoo_featurestore.columns.column import Column
from zoo_featurestore.dataset.split import TRAIN, Split
from zoo_featurestore.features.base import Feature, Lookup, Rows
from zoo_featurestore.settings import Name
from zoo_featurestore.storage.array_checks import check_array, require_stored
from zoo_featurestore.storage.array_file import Pack

SMOOTHING = 10.0  # in rows at the base rate
MIN_INFORMATION_PER_LEVEL = 20.0  # rows x rate x (1 - rate); with less, the order itself would overfit
# A level is transient if one span of cross-fitting periods has most of its rows, as for a campaign or a group's
# attribute. Its rate then says little about other spans, which only an out-of-fold encoding shows to the trees.
MAX_SPAN_SHARE = 0.6
MAX_TRANSIENT_SHARE = 0.1  # of the rows


class LevelOrder(Feature):
    """The rank of each level of `of` among the training rows' levels, `by` its rate of positives or its weight.

    An unseen level ranks as a level with the base rate and no weight.
    """

    reads_text: ClassVar[bool] = False
    of: Name
    by: Literal["rate", "weight"]

    def inputs(self) -> Sequence[str]:
        """Return `of`."""
        return [self.of]

    @property
    def per_split(self) -> bool:
        """The order is fitted on a split's training rows."""
        return True

    def fit(self, rows: Rows) -> Mapping[str, np.ndarray]:
        """Return the rank of each code in `rows`, followed by that of an unseen code."""
        split = rows.split
        assert split
        column = rows.columns[self.of]
        weights = np.zeros(column.cardinality + 1)
        positive_weights = np.zeros(column.cardinality + 1)
        for index in rows.learn_partitions:
            codes = column.read_array(index)
            row_weights = split.read_weights(index)
            weights += np.bincount(codes, row_weights, len(weights))
            positive_weights += np.bincount(codes, row_weights * split.read_labels(index), len(weights))
        sort_keys = weights
        if self.by == "rate":
            base_rate = positive_weights.sum() / weights.sum()
            sort_keys = (positive_weights - base_rate * weights) / (weights + SMOOTHING)
        return {"ranks": np.unique(sort_keys, return_inverse=True)[1].astype(np.float32)}

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> Lookup:
        """Return the function that gives the rank in `state` of each row's level."""
        ranks = check_array("ranks", state["ranks"], dtype=np.float32, shape=(None,))
        require_stored(len(ranks) > 0, "ranks", "must end with the rank of an unseen level")
        return lambda part: ranks.take(part.of_type(self.of, "level"), mode="clip")


def has_stable_levels(column: Column, split: Split, bin_count: int, span_count: int) -> bool:
    """Return whether the levels of `column` fit `bin_count` bins, and are frequent in several of `span_count` spans.

    The spans are runs of the cross-fitting periods of `split`.
    """
    negative_weight, positive_weight = split.metadata.class_weights
    information = negative_weight * positive_weight / (negative_weight + positive_weight)
    if column.cardinality > min(bin_count, information / MIN_INFORMATION_PER_LEVEL):
        return False
    weights = np.zeros(column.cardinality * span_count)
    for index in np.flatnonzero(split.count_rows(TRAIN)).tolist():
        spans = split.read_periods(index).astype(np.int64) * span_count // split.period_count
        cells = column.read_array(index) * span_count + spans.clip(0, span_count - 1)
        weights += np.bincount(cells, split.read_weights(index), len(weights))
    span_weights = weights.reshape(-1, span_count)
    level_weights = span_weights.sum(axis=1)
    is_transient = span_weights.max(axis=1) > MAX_SPAN_SHARE * level_weights
    return bool(level_weights[is_transient].sum() <= MAX_TRANSIENT_SHARE * level_weights.sum())
