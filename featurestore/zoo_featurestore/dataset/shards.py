"""Splits aggregated rows into shuffled shards, so that folds and optimizers see them as they would see single trials.

Each trial of a row goes to one of `shard_count` shards at random (binomial thinning). A cell's positive and negative
shard of one index share a key, and so a fold: the cell's rate in any fold then has exactly binomial noise.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from zoo_featurestore.columns.column import PARTITION_ROWS, Column, ColumnWriter, open_columns, repartition_values
from zoo_featurestore.dataset.duplicates import KeyCounts, combine_hashes, compute_value_keys, count_keys, hash_rows
from zoo_featurestore.dataset.metadata import PeriodCounts, TableMetadata
from zoo_featurestore.dataset.parsed_files import ID_HASH, LABEL, WEIGHT
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.readers import times
from zoo_featurestore.storage.array_file import Pack, PackWriter

SHARD_KEY = "the shard key"
MAX_SHARDED_ROWS = 1 << 15  # exceeded only to give each row MIN_SHARDS shards
MIN_SHARDS = 5
MIN_SHARED_SHARDS = 50  # the most validation folds
MIN_DISTINCT_COUNTS = 10  # importance weights take one value per stratum; counts take many


@dataclass(frozen=True)
class _Shards:
    """The shards of one partition. `row` indexes the partition, and `index` is a shard's number within its row."""

    row: np.ndarray
    index: np.ndarray
    weight: np.ndarray


class _WeightedRows:
    """The rows of a table that has weights."""

    def __init__(self, columns: Mapping[str, Column]) -> None:
        self.columns = columns
        self.partitions = range(len(columns[LABEL]))
        self.features = [column for name, column in columns.items() if name not in (LABEL, WEIGHT, ID_HASH)]
        self.row_count = sum(map(len, columns[LABEL]))

    def read_weights(self) -> Iterator[np.ndarray]:
        return map(self.columns[WEIGHT].read_array, self.partitions)

    def hash_cells(self, partition: int) -> np.ndarray:
        return hash_rows(self.features, partition)

    def hash_counted_cells(self, partition: int) -> np.ndarray:
        return combine_hashes(
            self.hash_cells(partition), compute_value_keys(self.columns[WEIGHT].read_array(partition))
        )

    def hash_ids(self, partition: int) -> np.ndarray:
        return combine_hashes(self.columns[ID_HASH].read_array(partition))

    def count_keys(self, get_keys: Callable[[int], np.ndarray]) -> KeyCounts:
        chunks = ((get_keys(partition), self.columns[LABEL].read_array(partition)) for partition in self.partitions)
        return count_keys(chunks, self.row_count)


def write_weighted_table(
    write_rows: Callable[[PackWriter, PackWriter], None],
    spec: DataSpec,
    temporary_directory: Path,
    state: PackWriter,
    rows: PackWriter,
) -> None:
    """Write to `state` and `rows` the table that `write_rows` writes, sharded if its weights are counts."""
    with PackWriter(temporary_directory) as state_writer, PackWriter(temporary_directory) as rows_writer:
        write_rows(state_writer, rows_writer)
        joined_state = state_writer.open_unpublished()
        joined_rows = rows_writer.open_unpublished()
        source = _WeightedRows(open_columns(joined_state, joined_rows))
        _copy_file(joined_state, state)
        if not (spec.trials or _has_frequency_weights(source)):
            _copy_file(joined_rows, rows)
            return
        _copy_file(joined_rows, rows, tuple(f"{name}/" for name in source.columns))
        with PackWriter(temporary_directory) as plan:
            metadata = _plan_shards(source, spec, TableMetadata.deserialize(joined_state.meta), plan)
            _write_shards(source, plan.open_unpublished(), ColumnWriter(state, rows))
        state.meta |= metadata.serialize()


def _copy_file(file: Pack, writer: PackWriter, excluded_prefixes: tuple[str, ...] = ()) -> None:
    writer.meta |= file.meta
    for name in file:
        if not name.startswith(excluded_prefixes):
            for chunk in file.iter_chunks(name):
                writer.add(name, chunk, narrow=name.endswith(("/codes", "/lengths", "/values")))


def _has_frequency_weights(source: _WeightedRows) -> bool:
    """Whether the table has one row per cell and label, weighted by its count.

    Importance weights must not be sharded: one observation would then be on both sides of a split.
    """
    if any((weight % 1).any() for weight in source.read_weights()):
        return False
    distinct_weights = np.unique(source.columns[WEIGHT].read_array(0))
    if max(weight.max() for weight in source.read_weights()) <= 1:
        return False
    cells = source.count_keys(source.hash_cells)
    pair_count = np.minimum(cells.positives, cells.negatives).sum()
    distinct_count = np.count_nonzero(cells.positives) + np.count_nonzero(cells.negatives)
    if distinct_count * cells.count_file_copies() >= 0.98 * cells.rows.sum():
        return bool(pair_count >= 0.25 * cells.positives.sum() > 0)
    # Cells repeat if the rows were aggregated by a column that is not a feature. The classes still pair up.
    return bool(2 * pair_count >= 0.9 * cells.rows.sum()) and len(distinct_weights) >= MIN_DISTINCT_COUNTS


def _choose_shard_count(source: _WeightedRows) -> int:
    """Return the most shards per row that give at most MAX_SHARDED_ROWS rows, and at least MIN_SHARDS."""
    shard_count = MAX_SHARDED_ROWS
    if source.row_count >= MAX_SHARDED_ROWS:
        return MIN_SHARDS
    counts = np.ceil(np.concatenate(list(source.read_weights())))
    while shard_count > MIN_SHARDS and np.minimum(counts, shard_count).sum() > MAX_SHARDED_ROWS:
        shard_count = max(MIN_SHARDS, shard_count * 7 // 8)
    return shard_count


def _thin_counts(weight: np.ndarray, row_seeds: np.ndarray, shard_count: int, partition: int) -> _Shards:
    """Assign each trial to a shard. A row with at most `shard_count` trials keeps one row for each."""
    counts = np.ceil(weight).astype(np.int64)
    is_large = counts > shard_count
    small_counts = np.where(is_large, 0, counts)
    small_rows = np.repeat(np.arange(len(counts)), small_counts)
    trial_indices = np.arange(len(small_rows)) - (small_counts.cumsum() - small_counts)[small_rows]
    small_indices = combine_hashes(row_seeds[small_rows], trial_indices) % np.uint64(shard_count)
    generator = np.random.default_rng([partition, *b"shards"])
    shard_sizes = generator.multinomial(counts[is_large], np.full(shard_count, 1 / shard_count))
    large_rows, large_indices = np.nonzero(shard_sizes)
    rows = np.concatenate([small_rows, np.flatnonzero(is_large)[large_rows]])
    sizes = np.concatenate([np.ones(len(small_rows)), shard_sizes[large_rows, large_indices]])
    indices = np.concatenate([small_indices.astype(np.int64), large_indices])
    return _Shards(rows, indices, sizes * (weight[rows] / counts[rows]))


def _number_input_rows(cells: np.ndarray, label: np.ndarray) -> np.ndarray:
    """With `data.trials`, an input row is stored as its negatives followed by its positives."""
    continues_row = (cells[1:] == cells[:-1]) & (label[1:] > label[:-1])
    return np.cumsum(np.r_[True, ~continues_row])


def _plan_shards(source: _WeightedRows, spec: DataSpec, metadata: TableMetadata, plan: PackWriter) -> TableMetadata:
    """Write each partition's shards in their final order to `plan`, and return `metadata` updated for them."""
    shard_count = _choose_shard_count(source)
    is_copied = source.count_keys(source.hash_counted_cells).count_file_copies() > 1
    period_counts: dict[int, np.ndarray] = {}
    class_totals = np.zeros(2)
    for partition, weight in enumerate(source.read_weights()):
        label = source.columns[LABEL].read_array(partition).astype(np.int64)
        cells = source.hash_cells(partition)
        offset = partition * PARTITION_ROWS
        if spec.trials and not is_copied:
            cells = combine_hashes(cells, offset + _number_input_rows(cells, label))
        salt = compute_value_keys(weight) if is_copied else offset + np.arange(len(label))
        shards = _thin_counts(weight, combine_hashes(cells, label, salt), shard_count, partition)
        keys = combine_hashes(cells[shards.row], shards.index)
        seconds = np.zeros(len(keys), np.int64)
        if spec.time:
            seconds = source.columns[spec.time.column].read_array(partition)[shards.row]
        class_order = combine_hashes(keys, label[shards.row])  # neither class is always last within a key
        order = np.lexsort((class_order, keys, seconds))
        if shard_count >= MIN_SHARED_SHARDS:  # one index is one fold for all cells, so folds have equal cell shares
            keys = combine_hashes(shards.index)
        plan.update({"row": shards.row[order], WEIGHT: shards.weight[order], SHARD_KEY: keys[order].view(np.int64)})
        periods = times.compute_periods(seconds, spec.time.period if spec.time else "day")
        distinct_periods, inverse = np.unique(periods, return_inverse=True)
        counts = np.column_stack([np.bincount(inverse), np.bincount(inverse, label[shards.row]).astype(np.int64)])
        for period, period_count in zip(distinct_periods.tolist(), counts, strict=True):
            period_counts[period] = period_counts.get(period, 0) + period_count
        class_totals += np.bincount(label, weight, 2)
    shard_periods = tuple(PeriodCounts(period, *period_counts[period].tolist()) for period in sorted(period_counts))
    has_repeated_ids = False
    if spec.id:
        ids = source.count_keys(source.hash_ids)
        has_repeated_ids = bool((np.maximum(ids.positives, ids.negatives) > 1).any())
    return replace(
        metadata,
        row_count=sum(period.row_count for period in shard_periods),
        periods=shard_periods,
        class_totals=tuple(class_totals.tolist()),
        has_repeated_ids=has_repeated_ids,
    )


def _write_shards(source: _WeightedRows, plan: Pack, writer: ColumnWriter) -> None:
    for name, column in source.columns.items():
        if name == WEIGHT:
            continue
        for values in repartition_values(
            column[partition][rows] for partition, rows in enumerate(plan.iter_chunks("row"))
        ):
            writer.add(name, values)
    for name in (WEIGHT, SHARD_KEY):
        for values in repartition_values(plan.iter_chunks(name)):
            writer.add(name, values)
