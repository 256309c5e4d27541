"""The four forms in which a model may request its rows. Arrays are C-contiguous and read-only."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from zoo_featurestore.columns.ragged import Ragged

RowSelector = np.ndarray | slice
PAIR_SEPARATOR = " x "  # between the two features of a pair, in the keys of `Model.importance`


@dataclass(frozen=True)
class Layout:
    """The shape of an input, determined by the training rows.

    Levels are numbered in one sequence: feature f has the levels `offsets[f]` up to `offsets[f + 1]`, the first of
    which is shared by its rare and unseen values.

    Attributes:
        names: The features that have levels or bins.
        sizes: The number of levels of each of `names`. In a binned input it counts bins, including the missing bin.
        multi: How many of `names`, at the end, are multi-valued.
        numbers: The features that are floats, in sparse and bags inputs.
        sources: The source column of each feature that the encoder derives, such as a column's target encoding.
    """

    names: tuple[str, ...] = ()
    sizes: tuple[int, ...] = ()
    multi: int = 0
    numbers: tuple[str, ...] = ()
    sources: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def offsets(self) -> np.ndarray:
        """The first level of each feature, followed by the total number of levels, as int64."""
        return np.cumsum((0, *self.sizes), dtype=np.int64)

    @property
    def levels(self) -> int:
        """The total number of levels."""
        return sum(self.sizes)

    def get_source_column(self, name: str) -> str:
        """Return the column from which the feature `name` is derived, or `name` if it is not derived."""
        return self.sources.get(name, name)

    def sum_by_source_column(self, importance: Mapping[str, float]) -> Counter[str]:
        """Return the total `importance` of each source column. A pair's importance counts for both of its features."""
        feature_names = {*self.names, *self.numbers}
        totals: Counter[str] = Counter()
        for key, value in importance.items():
            for name in _resolve_importance_key(key, feature_names):
                totals.update({self.get_source_column(name): value})
        return totals


def _resolve_importance_key(key: str, feature_names: Collection[str]) -> tuple[str, ...]:
    """Return the two `feature_names` that `key` joins, or `key` itself if it is not a pair."""
    if key not in feature_names:
        first, _, second = key.partition(PAIR_SEPARATOR)
        if first in feature_names and second in feature_names:
            return first, second
    return (key,)


@dataclass(frozen=True)
class Fields:
    """One level per field, with numbers binned. Indexing selects rows.

    Attributes:
        levels: int32 (rows, single-valued fields).
        multi: One ragged array per multi-valued field. A row may have no level in it.
    """

    levels: np.ndarray
    multi: tuple[Ragged, ...] = ()

    def __len__(self) -> int:
        return len(self.levels)

    def __getitem__(self, rows: RowSelector) -> Self:
        return replace(self, levels=self.levels[rows], multi=tuple(values[rows] for values in self.multi))


@dataclass(frozen=True)
class Binned:
    """One byte per feature. Indexing selects rows.

    Attributes:
        bins: uint8 (features, rows). Bin 0 means missing; the bins from 1 are in the order of the values.
    """

    bins: np.ndarray

    def __len__(self) -> int:
        return self.bins.shape[1]

    def __getitem__(self, rows: RowSelector) -> Self:
        return replace(self, bins=np.ascontiguousarray(self.bins[:, rows]))


@dataclass(frozen=True)
class Sparse:
    """One-hot and multi-valued features as sparse rows, and standardized numbers. Indexing selects rows.

    Attributes:
        hot: The sparse entries, in the columns 0 up to `layout.levels`.
        numbers: float32 (rows, numeric features), finite and of about unit variance.
    """

    hot: Ragged
    numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: RowSelector) -> Self:
        return replace(self, hot=self.hot[rows], numbers=self.numbers[rows])


@dataclass(frozen=True)
class Bags:
    """Each entity's events, stored once. The bag of row i is the events `first[i]` up to `last[i]`.

    Attributes:
        first: int64 (rows,).
        last: int64 (rows,), equal to `first` for an empty bag.
        match: int32 (rows,). An event is flagged for a row, for example as "at this merchant", when its level in
            field 0 equals the row's `match`. The value -1 flags no event.
        levels: int32 (events, categorical fields).
        numbers: float32 (events, numeric features), finite and standardized.
    """

    first: np.ndarray
    last: np.ndarray
    match: np.ndarray
    levels: np.ndarray
    numbers: np.ndarray

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, rows: RowSelector) -> Self:
        return replace(self, first=self.first[rows], last=self.last[rows], match=self.match[rows])


@dataclass(frozen=True)
class Partition[X]:
    """At most 65,536 rows. A prediction row, which only a sorted input contains, has label 0 and weight 0.

    Attributes:
        x: The features, in the form that the model's `input` names.
        label: float32 (rows,), 0 or 1.
        weight: float32 (rows,).
    """

    x: X
    label: np.ndarray
    weight: np.ndarray

    def __len__(self) -> int:
        return len(self.label)
