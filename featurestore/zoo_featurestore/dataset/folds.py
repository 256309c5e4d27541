"""Seeded folds that keep groups, repeated ids and copies of a row together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from zoo_featurestore.columns.column import PARTITION_ROWS, Column
from zoo_featurestore.dataset import duplicates
from zoo_featurestore.dataset.duplicates import KeyCounts, combine_hashes, compute_value_keys, count_keys, hash_rows
from zoo_featurestore.dataset.entities import find_entity_column
from zoo_featurestore.dataset.parsed_files import ID_HASH, LABEL
from zoo_featurestore.dataset.shards import SHARD_KEY
from zoo_featurestore.dataset.table import Table
from zoo_featurestore.errors import UserError
from zoo_featurestore.storage.array_file import Pack, PackWriter
from zoo_featurestore.storage.cache import compute_content_key

PartitionArray = Callable[[int], np.ndarray]  # a value for each row of a training partition
MAX_ID_SHARE = 0.1  # an id on a larger share of the rows is blank or rounded, not an entity
MAX_COPY_SHARE = 0.02
MIN_COLLISION_RATIO = 1.5  # of identical rows, observed to expected under independent columns
MAX_DISAGREEMENT_RATIO = 0.5  # of labels among identical rows, observed to expected under independent labels
RARE_COLLISIONS = 0.2  # identical rows per row, below which keeping them together costs nothing
BUCKET_BITS = 20  # a table above MAX_SAMPLE_ROWS rows hashes its keys into this many bits


@dataclass(frozen=True)
class _GroupMetadata:
    """The summary of a table's inferred groups."""

    group_count: int  # 0 if all rows are independent
    description: str

    def serialize(self) -> dict[str, Any]:
        return {"group_count": self.group_count, "description": self.description}

    @classmethod
    def deserialize(cls, content: Mapping[str, Any]) -> Self:
        return cls(content["group_count"], content["description"])


def assign_folds(table: Table, fold_count: int, seed: int, purpose: str) -> PartitionArray:
    """Return the fold of each training row: seeded by `seed` and `purpose`, with related rows in one fold."""
    entropy = [seed, *purpose.encode()]
    get_groups: PartitionArray
    if column := find_entity_column(table):
        get_groups = table.columns[column].read_array
        group_count = 1 + max(int(get_groups(index).max()) for index in range(table.training_partition_count))
        if group_count < fold_count:
            key = "data.group" if table.spec.group else "data.entity"
            raise UserError(f"{key}: {column!r} has {group_count} values, too few for {fold_count} folds.")
    else:
        groups = _load_inferred_groups(table)
        get_groups = partial(groups.read_chunk, "group")
        group_count = _GroupMetadata.deserialize(groups.meta).group_count
        if group_count < fold_count:  # so few distinct rows or ids are natural repeats, not copies or entities
            sizes = table.partition_sizes
            return lambda index: np.random.default_rng([*entropy, index]).permutation(sizes[index]) % fold_count
    group_folds = (np.random.default_rng(entropy).permutation(group_count) % fold_count).astype(np.int16)
    return lambda index: group_folds[get_groups(index)]


def describe_grouping(table: Table) -> str:
    """Return a clause that says which rows of `table` share a seeded fold, or an empty string."""
    if column := find_entity_column(table):
        return f", grouped by {column}"
    return _GroupMetadata.deserialize(_load_inferred_groups(table).meta).description


def _load_inferred_groups(table: Table) -> Pack:
    key = compute_content_key("fold groups", table.key)
    (file,) = table.cache.get_or_build(key, partial(_write_groups, table), "split")
    return file


def _write_groups(table: Table, writer: PackWriter) -> None:
    get_keys, description = _choose_keys(table)
    group_count = _write_group_codes(table, get_keys, writer) if get_keys else 0
    writer.meta |= _GroupMetadata(group_count, description).serialize()


def _write_group_codes(table: Table, get_keys: PartitionArray, writer: PackWriter) -> int:
    """Write a dense code for each key of `get_keys`, and return the number of codes."""
    partitions = range(table.training_partition_count)
    if _count_rows(table) > duplicates.MAX_SAMPLE_ROWS:
        for index in partitions:
            writer.add("group", (get_keys(index) >> np.uint64(64 - BUCKET_BITS)).astype(np.int32))
        return 1 << BUCKET_BITS
    distinct, groups = np.unique(np.concatenate([get_keys(index) for index in partitions]), return_inverse=True)
    for start in range(0, len(groups), PARTITION_ROWS):
        writer.add("group", groups[start : start + PARTITION_ROWS], narrow=True)
    return len(distinct)


def _choose_keys(table: Table) -> tuple[PartitionArray | None, str]:
    """Return the uint64 keys of rows that must share a fold (None if all are independent), and their description."""

    def hash_ids(index: int) -> np.ndarray:
        return combine_hashes(table.columns[ID_HASH].read_array(index))

    def hash_positions(index: int) -> np.ndarray:
        return combine_hashes(index * PARTITION_ROWS + np.arange(table.partition_sizes[index]))

    get_keys: PartitionArray | None
    if SHARD_KEY in table.columns:
        get_keys = partial(_read_shard_keys, table)
        description = ""
        has_repeated_ids = table.metadata.has_repeated_ids
    else:
        get_keys = _find_copies(table, hash_positions)
        description = ", with repeated rows in one fold" if get_keys else ""
        has_repeated_ids = bool(table.spec.id) and bool((_count_keys(table, hash_ids).rows > 1).any())
    if not has_repeated_ids:
        return get_keys, description
    get_id_keys = _replace_frequent_keys(table, hash_ids, get_keys or hash_positions, MAX_ID_SHARE)
    id_counts = _count_keys(table, get_id_keys)
    if not (id_counts.rows > 1).any():
        return get_keys, description
    if get_keys and SHARD_KEY not in table.columns and len(_count_keys(table, get_keys).rows) < len(id_counts.rows):
        return get_keys, description
    return get_id_keys, f", grouped by {', '.join(table.spec.id)}"


def _read_shard_keys(table: Table, index: int) -> np.ndarray:
    return table.columns[SHARD_KEY].read_array(index).view(np.uint64)


def _count_rows(table: Table) -> int:
    return table.metadata.row_count


def _count_keys(table: Table, get_keys: PartitionArray) -> KeyCounts:
    chunks = (
        (get_keys(index), table.columns[LABEL].read_array(index)) for index in range(table.training_partition_count)
    )
    return count_keys(chunks, _count_rows(table))


def _sample_rows(table: Table, get_values: PartitionArray) -> np.ndarray:
    """Return the values of a seeded sample of about one partition's size."""
    generator = np.random.default_rng(list(b"sample"))
    partitions = np.unique(np.linspace(0, table.training_partition_count - 1, 32).astype(int)).tolist()
    share = PARTITION_ROWS / sum(table.partition_sizes[index] for index in partitions)
    return np.concatenate(
        [get_values(index)[generator.random(table.partition_sizes[index]) < share] for index in partitions]
    )


def _replace_frequent_keys(
    table: Table, get_keys: PartitionArray, get_fallback: PartitionArray, max_share: float
) -> PartitionArray:
    """Return `get_keys`, with `get_fallback` for keys that more than `max_share` of the rows have."""
    distinct, counts = np.unique(_sample_rows(table, get_keys), return_counts=True)
    frequent = distinct[counts > max(max_share * counts.sum(), duplicates.MAX_FILE_COPIES)]

    def get_replaced_keys(index: int) -> np.ndarray:
        keys = get_keys(index)
        return np.where(np.isin(keys, frequent), get_fallback(index), keys)

    return get_replaced_keys if len(frequent) else get_keys


def _find_copies(table: Table, hash_positions: PartitionArray) -> PartitionArray | None:
    """Return keys that copies of a row share, or None. Up to MAX_SAMPLE_ROWS rows, copies may differ in one column."""
    columns = [table.columns[name] for name in table.column_names]
    if _count_rows(table) <= duplicates.MAX_SAMPLE_ROWS:
        ignored = duplicates.find_load_metadata_column(columns, table.columns[LABEL])
        other_columns = [column for column in columns if column is not ignored]
        if ignored is not None and (get_keys := _find_equal_rows(table, other_columns, hash_positions)):
            return get_keys
    return _find_equal_rows(table, columns, hash_positions)


def _find_equal_rows(table: Table, columns: Sequence[Column], hash_positions: PartitionArray) -> PartitionArray | None:
    """Return keys that rows equal in `columns` share, or None if they are equal only as independent trials would be."""
    hash_cells = partial(hash_rows, columns)
    cells = _count_keys(table, hash_cells)
    if not (cells.rows > 1).any():
        return None
    copy_count = cells.count_file_copies()
    collisions = (cells.rows * (cells.rows - 1.0)).sum() / cells.rows.sum()
    can_match_copies = copy_count > 1 and _count_rows(table) <= duplicates.MAX_SAMPLE_ROWS
    if can_match_copies and not _have_equal_labels(cells):
        return _match_file_copies(table, hash_cells, copy_count)
    is_suspect = copy_count > 1 or collisions < RARE_COLLISIONS or _have_equal_labels(cells)
    if is_suspect and collisions > MIN_COLLISION_RATIO * _estimate_chance_collisions(table, columns):
        return _replace_frequent_keys(table, hash_cells, hash_positions, MAX_COPY_SHARE)
    return _match_file_copies(table, hash_cells, copy_count) if can_match_copies else None


def _have_equal_labels(cells: KeyCounts) -> bool:
    """Whether identical rows disagree on the label much less often than any two rows do."""
    is_repeated = cells.rows > 1
    rows = cells.rows[is_repeated]
    disagreement = np.mean(cells.positives[is_repeated] / rows * cells.negatives[is_repeated] / (rows - 1))
    base_rate = cells.positives.sum() / cells.rows.sum()
    return bool(disagreement < MAX_DISAGREEMENT_RATIO * base_rate * (1 - base_rate))


def _estimate_chance_collisions(table: Table, columns: Sequence[Column]) -> float:
    """Return how many other rows would be identical to a row if `columns` were independent."""

    def encode_column(column: Column, index: int) -> np.ndarray:
        return compute_value_keys(column[index])

    collisions = _count_rows(table) - 1.0
    for column in columns:
        counts = np.unique(_sample_rows(table, partial(encode_column, column)), return_counts=True)[1]
        collisions *= (counts * (counts - 1.0)).sum() / (counts.sum() * (counts.sum() - 1.0))
        if collisions < 1e-9:
            break
    return collisions


def _match_file_copies(table: Table, hash_cells: PartitionArray, copy_count: int) -> PartitionArray:
    """Give one key to each `copy_count` rows with equal values and label, which are interchangeable."""
    labels = table.columns[LABEL]
    keys = np.concatenate([combine_hashes(hash_cells(index), labels.read_array(index)) for index in range(len(labels))])
    ranks = np.empty(len(keys), np.int64)
    ranks[np.argsort(keys, kind="stable")] = np.arange(len(keys))
    matched = combine_hashes(ranks // copy_count)
    return lambda index: matched[index * PARTITION_ROWS : (index + 1) * PARTITION_ROWS]
