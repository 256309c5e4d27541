"""A split gives each row a role. Features and models read labels only from a split, which has its training rows'."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from zoo_featurestore.dataset.entities import find_entity_column
from zoo_featurestore.dataset.folds import PartitionArray, assign_folds
from zoo_featurestore.dataset.metadata import PurgeBounds, SplitMetadata
from zoo_featurestore.dataset.parsed_files import LABEL, WEIGHT
from zoo_featurestore.dataset.purging import MIN_VISIBLE_SHARE, TimeRanges
from zoo_featurestore.dataset.table import Table
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers import times
from zoo_featurestore.storage.array_file import Pack, PackWriter
from zoo_featurestore.storage.cache import compute_content_key

TRAIN, PREDICT, UNUSED = range(3)
CROSS_FIT_FOLDS = 5
MIN_PERIODS = 3
MAX_RESERVED_SHARE = 2 / 3  # of the periods, for slice 0 and its purge


@dataclass(frozen=True)
class AppendedPartitions:
    """Partitions of `sizes` prediction rows, numbered from `offset`, that extend the split with the key `base_key`."""

    base_key: str
    offset: int
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class Split:
    """The role, label, weight and cross-fitting period of each row, stored in `file` under the cache key `key`."""

    key: str
    seed: int
    file: Pack = field(compare=False)
    appended: AppendedPartitions | None = field(default=None, compare=False)

    @cached_property
    def metadata(self) -> SplitMetadata:
        """The summary of the split, including its appended partitions."""
        stored = SplitMetadata.deserialize(self.file.meta)
        if self.appended is None:
            return stored
        appended_counts = [[0, size, 0] for size in self.appended.sizes]
        return replace(stored, role_counts=stored.role_counts[: self.appended.offset] + appended_counts)

    @property
    def period_count(self) -> int:
        """The number of cross-fitting periods among the training rows."""
        return self.metadata.period_count

    @property
    def is_time_ordered(self) -> bool:
        """Whether the periods are spans of time rather than seeded folds."""
        return self.metadata.is_time_ordered

    @property
    def negative_rate(self) -> float:
        """The share of negatives that the log retained."""
        return self.metadata.negative_rate

    def append_partitions(self, key: str, offset: int, sizes: Sequence[int]) -> Self:
        """Return a split named `key`: the first `offset` partitions, then partitions of `sizes` prediction rows."""
        return replace(self, key=key, appended=AppendedPartitions(self.key, offset, tuple(sizes)))

    def without_test_rows(self) -> Self:
        """Return this split without its appended partitions."""
        return self if self.appended is None else replace(self, key=self.appended.base_key, appended=None)

    def read_roles(self, partition: int) -> np.ndarray:
        """Return `TRAIN`, `PREDICT` or `UNUSED` for each row of `partition`."""
        return self._read_chunk("role", partition, np.int8(PREDICT))

    def read_labels(self, partition: int) -> np.ndarray:
        """Return the labels of `partition`, with 0 for all but its training rows."""
        return self._read_chunk("label", partition, np.float32(0))

    def read_weights(self, partition: int) -> np.ndarray:
        """Return the weights of `partition`, with 0 for all but its training rows. `negative_rate` is not applied."""
        return self._read_chunk("weight", partition, np.float32(0))

    def read_periods(self, partition: int) -> np.ndarray:
        """Return the period, from 0, of each training row of `partition`, and `period_count` for each other row."""
        return self._read_chunk("period", partition, np.int16(self.period_count))

    def read_disjoint_mask(self, partition: int) -> np.ndarray:
        """Return the mask of those training rows of `partition` among which no entity has overlapping label windows."""
        if "disjoint" not in self.file:
            return self.read_roles(partition) == TRAIN
        return self._read_chunk("disjoint", partition, np.int8(0)) > 0

    def _read_chunk(self, name: str, partition: int, appended_value: np.generic) -> np.ndarray:
        if self.appended is None or partition < self.appended.offset:
            return self.file.read_chunk(name, partition)
        return np.full(self.appended.sizes[partition - self.appended.offset], appended_value)

    def count_rows(self, role: int) -> list[int]:
        """Return the number of rows with `role` in each partition."""
        return [counts[role] for counts in self.metadata.role_counts]

    def has_only_training_rows(self, partition: int) -> bool:
        """Return whether every row of `partition` has the role `TRAIN`."""
        counts = self.metadata.role_counts[partition]
        return counts[TRAIN] == sum(counts)


def read_period_numbers(table: Table, partition: int) -> np.ndarray:
    """Return the calendar period of each row in `partition` of `table`, which must have a time column."""
    assert table.spec.time
    return times.compute_periods(table.columns[table.spec.time.column].read_array(partition), table.spec.time.period)


def create_split(table: Table, identity: object, roles: Callable[[int], np.ndarray] | None, seed: int) -> Split:
    """Return the cached split of the training rows of `table`, with cross-fitting folds drawn from `seed`.

    `roles` returns the roles of a partition, and the JSON `identity` identifies them. With None, every row is `TRAIN`.
    """
    key = compute_content_key("split", table.key, identity, seed, table.spec.negative_rate)
    (file,) = table.cache.get_or_build(key, partial(_write_split, table, roles, seed), "split")
    return Split(key, seed, file)


def attach_test_rows(table: Table, split: Split) -> Split:
    """Return `split` followed by the test rows of `table` as prediction rows, or `split` itself if there are none."""
    test_rows = table.test_rows
    if test_rows is None or split.appended:
        return split
    key = compute_content_key("split with test rows", split.key, test_rows.key)
    return split.append_partitions(key, table.training_partition_count, test_rows.partition_sizes)


def create_inner_split(table: Table, outer: Split, fold: int, folds: int) -> Split:
    """Return the split that predicts `fold`, one of `folds` of the training rows of `outer`, and trains on the rest."""
    period_roles = _assign_purged_period_roles(outer, folds)
    get_folds = assign_folds(table, folds, outer.seed, "inner")

    def get_roles(partition: int) -> np.ndarray:
        if period_roles is not None:
            return period_roles[fold].take(outer.read_periods(partition))
        inner_roles = np.where(get_folds(partition) == fold, PREDICT, TRAIN)
        return np.where(outer.read_roles(partition) == TRAIN, inner_roles, UNUSED)

    return create_split(table, [outer.without_test_rows().key, fold, folds], get_roles, outer.seed + 1)


def _assign_purged_period_roles(outer: Split, fold_count: int) -> np.ndarray | None:
    """Return the (folds, periods + 1) roles when each of `fold_count` runs of the periods of `outer` is predicted.

    Return None if `outer` is not purged, or if a fold would train on less than `MIN_VISIBLE_SHARE` of its rows.
    """
    purge = outer.metadata.purge
    if purge is None or outer.period_count < fold_count:
        return None
    row_counts = outer.file["period rows"]
    roles = np.full((fold_count, outer.period_count + 1), UNUSED)
    for fold_roles, periods in zip(roles, np.array_split(np.arange(outer.period_count), fold_count), strict=True):
        fold_roles[: purge.earlier_stops[periods[0]]] = TRAIN
        fold_roles[purge.later_starts[periods[-1]] : -1] = TRAIN
        fold_roles[periods] = PREDICT
        if row_counts[fold_roles[:-1] == TRAIN].sum() < MIN_VISIBLE_SHARE * row_counts.sum():
            return None
    return roles


def assign_slices(table: Table, split: Split, slice_count: int) -> PartitionArray:
    """Return the slice of each training row of `split`: slice 0 trains a model whose output the others receive.

    If `split` is purged and long enough, slice 0 is the earliest of `slice_count` runs of periods, and the rows whose
    label windows overlap it have -1. Otherwise the slices are seeded folds.
    """
    if purge := split.metadata.purge:
        stop = math.ceil(split.period_count / slice_count)
        later_start = purge.later_starts[stop - 1]
        if later_start <= split.period_count * MAX_RESERVED_SHARE:
            periods = np.arange(split.period_count + 1)
            slices = np.select([periods < stop, periods < later_start], [0, -1], 1)
            return lambda partition: slices.take(split.read_periods(partition))
    return assign_folds(table, slice_count, split.seed, "slices")


def compute_weight_scale(table: Table, roles: Sequence[np.ndarray]) -> float:
    """Penalties and priors treat a weight as a row count. Weights far below 1 are shares, and are scaled up."""
    weights = (table.columns[WEIGHT].read_array(index)[role == TRAIN] for index, role in enumerate(roles))
    total, row_count = np.sum([(weight.sum(), np.count_nonzero(weight)) for weight in weights], axis=0)
    return 2.0 ** math.floor(math.log2(row_count / total)) if 0 < 2 * total < row_count else 1.0


def _find_training_periods(table: Table, roles: Sequence[np.ndarray]) -> np.ndarray:
    """Return the sorted calendar periods of the training rows, or none if `table` has too few to cross-fit by."""
    if len(table.periods) < MIN_PERIODS:
        return np.empty(0, np.int64)
    periods = [np.unique(read_period_numbers(table, index)[role == TRAIN]) for index, role in enumerate(roles)]
    return np.unique(np.concatenate(periods))


def _write_purged_periods(
    table: Table, roles: Sequence[np.ndarray], calendar_periods: np.ndarray, writer: PackWriter
) -> PurgeBounds | None:
    """Write the row count of each of `calendar_periods` and the disjoint rows, and return the purge bounds, if any."""

    def get_periods(partition: int) -> np.ndarray:
        periods = calendar_periods.searchsorted(read_period_numbers(table, partition))
        return np.where(roles[partition] == TRAIN, periods, len(calendar_periods))

    ranges = TimeRanges.from_table(table, get_periods, len(calendar_periods))
    writer.add("period rows", ranges.row_counts)
    if find_entity_column(table):
        is_disjoint = np.r_[ranges.select_disjoint_ranges(table.spec.horizon_seconds), False]
        for partition in range(len(roles)):
            writer.add("disjoint", is_disjoint.take(get_periods(partition)).astype(np.int8), narrow=True)
    return ranges.find_purge_bounds(table.spec.horizon_seconds)


def _write_split(table: Table, get_roles: Callable[[int], np.ndarray] | None, seed: int, writer: PackWriter) -> None:
    roles = [
        (get_roles(index) if get_roles else np.full(size, TRAIN)).astype(np.int8)
        for index, size in enumerate(table.partition_sizes)
    ]
    calendar_periods = _find_training_periods(table, roles)
    is_time_ordered = len(calendar_periods) > 1
    purge = None
    if is_time_ordered and table.spec.horizon_seconds:
        purge = _write_purged_periods(table, roles, calendar_periods, writer)
        is_time_ordered = purge is not None
    entity_column = find_entity_column(table) if table.spec.horizon_seconds else None
    period_count = len(calendar_periods) if is_time_ordered else CROSS_FIT_FOLDS
    get_folds = None if is_time_ordered else assign_folds(table, period_count, seed, "windows")
    has_weights = WEIGHT in table.columns
    weight_scale = compute_weight_scale(table, roles) if has_weights else 1.0
    class_weights = np.zeros(2)
    for index, role in enumerate(roles):
        is_training = role == TRAIN
        label = np.zeros(len(role), np.float32)
        weight = is_training.astype(np.float32)
        period = np.full(len(role), period_count)
        if is_training.any():
            label = table.columns[LABEL].read_array(index) * is_training
            if has_weights:
                weight *= weight_scale * table.columns[WEIGHT].read_array(index)
            if get_folds:
                training_periods = get_folds(index)
            else:
                training_periods = calendar_periods.searchsorted(read_period_numbers(table, index))
            period = np.where(is_training, training_periods, period)
        class_weights += np.bincount(label.astype(np.intp), weight, 2)
        for name, values in {"role": role, "label": label, "weight": weight, "period": period.astype(np.int16)}.items():
            writer.add(name, values, narrow=True)
    negative_weight, positive_weight = class_weights.tolist()
    if not negative_weight or not positive_weight:
        remedy = f", or remove data.group = {table.spec.group!r}" if table.spec.group else ""
        raise UserError(
            f"The training rows of one split have no label {int(negative_weight > 0)}: the data is too small for this "
            f"validation. Add rows, or change validation.last_periods or validation.folds{remedy}."
        )
    metadata = SplitMetadata(
        seed=seed,
        period_count=period_count,
        is_time_ordered=is_time_ordered,
        negative_rate=table.spec.negative_rate,
        role_counts=[np.bincount(role, minlength=3).tolist() for role in roles],
        class_weights=(negative_weight, positive_weight),
        is_weighted=has_weights or table.spec.negative_rate < 1,
        purge=purge,
        entity_count=table.columns[entity_column].cardinality if entity_column else 0,
    )
    writer.meta |= metadata.serialize()
