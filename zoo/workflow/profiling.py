"""Summarizes column distributions for drift checks, reports and explanations: the profile, and typical values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from zoo.artifacts.profile import (
    BIN_COUNT,
    EMPTY_BIN,
    OTHER_BIN,
    UNSEEN_BIN,
    ColumnDistribution,
    MagnitudeRange,
    ProfileRecord,
    count_bins,
)
from zoo_featurestore.columns.column import PARTITION_ROWS, Column, Values, concatenate_values, get_flat_values
from zoo_featurestore.columns.dictionary import Dictionary
from zoo_featurestore.dataset.split import PREDICT, TRAIN, Split
from zoo_featurestore.dataset.table import Table
from zoo_featurestore.runtime.memory import MB
from zoo_featurestore.runtime.threads import map_ordered
from zoo_featurestore.storage.array_file import Pack, PackWriter
from zoo_featurestore.storage.cache import compute_code_version, compute_content_key

MAX_SEGMENT_COLUMNS = 12
MIN_SEGMENT_ENTROPY = 0.1  # in nats
TYPICAL_VALUE_COUNT = 5
TYPICAL_SAMPLE_SIZE = 4096
MIN_BIN_SHARE = 0.01  # of the sample, for a category to have a bin of its own
MIN_BIN_ROWS = 5


def select_evenly(partitions: Sequence[int], max_count: int = 8) -> list[int]:
    """Return up to `max_count` evenly spaced members of `partitions`, in ascending order."""
    if not partitions:
        return []
    return sorted({partitions[(2 * index + 1) * len(partitions) // (2 * max_count)] for index in range(max_count)})


def compute_typical_values(column: Column, partition_count: int) -> list[float | None]:
    """Return evenly spaced quantiles of the values or codes in the first `partition_count` partitions of `column`.

    None stands for a missing number. A multi-valued column has no typical values.
    """
    if column.type == "multi":
        return []
    values = np.sort(_sample_values(column, partition_count, TYPICAL_SAMPLE_SIZE))
    indexes = (2 * np.arange(TYPICAL_VALUE_COUNT) + 1) * len(values) // (2 * TYPICAL_VALUE_COUNT)
    return [None if math.isnan(value) else value for value in values[indexes].tolist()]


def fetch_training_profile(table: Table, split: Split) -> Pack:
    """Return the profile of the training rows of `table`, and of the validation rows of its first `split`."""
    key = compute_content_key("profile", split.key, compute_code_version(__name__))
    return table.cache.get_or_build(key, partial(_write_training_profile, table, split), "profile")[0]


def fetch_profile(table: Table, split: Split) -> Pack:
    """Return `fetch_training_profile(table, split)`, with the bin counts of the test rows if `table` has any."""
    training_profile = fetch_training_profile(table, split)
    if table.test_rows is None:
        return training_profile
    key = compute_content_key("test profile", training_profile.path.name, table.test_rows.key)
    return table.cache.get_or_build(key, partial(_write_test_profile, table, training_profile), "profile")[0]


def _sample_values(column: Column, partition_count: int, max_count: int) -> np.ndarray:
    partitions = select_evenly(range(partition_count), 4)
    values = get_flat_values(concatenate_values([column[index] for index in partitions]))
    if len(values) <= max_count:
        return values
    return values[np.random.default_rng(list(b"sample")).integers(len(values), size=max_count)]


def _iter_sampled_partitions(column: Column, partitions: Sequence[int]) -> Iterator[Values]:
    return (column[index] for index in select_evenly(partitions))


def _write_training_profile(table: Table, split: Split, writer: PackWriter) -> None:
    columns = [table.columns[name] for name in table.column_names if table.columns[name].type != "time"]
    worker_count = table.runtime.executor.get_worker_count(min(len(columns), len(table.partition_sizes) // 4))
    max_cardinality = max((column.cardinality for column in columns), default=0)
    distributions = {}
    with table.runtime.memory.reserve(32 * MB + 64 * max_cardinality):
        results = map_ordered(partial(_profile_column, table, split), columns, min(worker_count, 2))
        for column, (bin_lookup, distribution) in zip(columns, results, strict=True):
            writer.add(column.name, bin_lookup)
            distributions[column.name] = distribution
    entropies = {name: _compute_entropy(distribution.training_counts) for name, distribution in distributions.items()}
    ranked_names = sorted(entropies, key=lambda name: -entropies[name])[:MAX_SEGMENT_COLUMNS]
    writer.meta |= ProfileRecord(
        columns=distributions,
        segment_columns=[name for name in ranked_names if entropies[name] > MIN_SEGMENT_ENTROPY],
        training_digests=table.training_digests,
        training_row_count=sum(table.partition_sizes),
    ).serialize()


def _write_test_profile(table: Table, training_profile: Pack, writer: PackWriter) -> None:
    test_rows = table.test_rows
    assert test_rows
    record = ProfileRecord.deserialize(training_profile.meta)
    distributions = {}
    for name, distribution in record.columns.items():
        column = test_rows.columns[name]
        bin_lookup = training_profile[name]
        writer.add(name, bin_lookup)
        magnitude = None
        if column.type == "number":
            magnitude = MagnitudeRange.from_chunks(
                _iter_sampled_partitions(column, range(table.training_partition_count)),
                _iter_sampled_partitions(column, test_rows.partitions),
            )
        else:  # the test rows may add the empty category
            dictionary = _load_dictionary(column)
            bin_lookup = bin_lookup.take(np.arange(len(dictionary) + 1), mode="clip")
            bin_lookup[_find_empty_codes(dictionary)] = EMPTY_BIN
        test_counts = count_bins(_iter_sampled_partitions(column, test_rows.partitions), bin_lookup)
        distributions[name] = replace(distribution, test_counts=test_counts, magnitude=magnitude)
    writer.meta |= replace(record, columns=distributions).serialize()


def _compute_entropy(counts: Sequence[int]) -> float:
    """Return the part of the entropy of `counts` that lies in the column-specific bins."""
    total = sum(counts)
    return -sum(count / total * np.log(count / total) for count in counts[:OTHER_BIN] if count)


def _profile_column(table: Table, split: Split, column: Column) -> tuple[np.ndarray, ColumnDistribution]:
    """Return the bin lookup of `column`, and its distribution in the training and validation rows."""
    partitions = range(table.training_partition_count)
    sample = _sample_values(column, len(partitions), PARTITION_ROWS)
    if column.type == "number":
        bin_lookup, bin_names = _create_quartile_bins(sample)
        validation_lookup = bin_lookup
        cardinality = 0
        magnitude = MagnitudeRange.from_chunks(_iter_sampled_partitions(column, partitions), ())
    else:
        category_lookup, bin_names = _create_category_bins(column, sample)
        is_in_split, is_in_table = _find_seen_codes(table, split, column, len(category_lookup))
        is_empty = category_lookup == EMPTY_BIN
        bin_lookup = np.where(is_in_table | is_empty, category_lookup, np.uint8(UNSEEN_BIN))
        validation_lookup = np.where(is_in_split | is_empty, category_lookup, np.uint8(UNSEEN_BIN))
        cardinality = int((bin_lookup <= OTHER_BIN).sum())
        magnitude = None
    validation_partitions = select_evenly(np.flatnonzero(split.count_rows(PREDICT)).tolist())
    validation_chunks = (
        column[index][np.flatnonzero(split.read_roles(index) == PREDICT)] for index in validation_partitions
    )
    return bin_lookup, ColumnDistribution(
        bin_names=bin_names,
        cardinality=cardinality,
        training_counts=count_bins(_iter_sampled_partitions(column, partitions), bin_lookup),
        validation_counts=count_bins(validation_chunks, validation_lookup),
        test_counts=[0] * BIN_COUNT,
        magnitude=magnitude,
    )


def _create_quartile_bins(sample: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return the distinct quartiles of `sample` below its maximum, and the name of each bin."""
    values = np.sort(sample[~np.isnan(sample)])
    cuts = np.unique(values[np.arange(1, 4) * len(values) // 4]) if len(values) else values
    cuts = cuts[cuts < values.max(initial=-np.inf)]
    if not len(cuts):
        return cuts, ["any number"]
    bounds = [f"{cut:.6g}" for cut in cuts]
    inner_names = [f"over {low}, to {high}" for low, high in pairwise(bounds)]
    return cuts, [f"up to {bounds[0]}", *inner_names, f"over {bounds[-1]}"]


def _create_category_bins(column: Column, sample: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return the bin of each code of `column`, and the most frequent categories of `sample`, which have their own."""
    dictionary = _load_dictionary(column)
    bin_lookup = np.full(len(dictionary) + 1, OTHER_BIN, np.uint8)
    bin_lookup[_find_empty_codes(dictionary)] = EMPTY_BIN
    codes, counts = np.unique(sample[bin_lookup[sample] != EMPTY_BIN], return_counts=True)
    order = np.argsort(-counts, kind="stable")[:OTHER_BIN]
    frequent_codes = codes[order[counts[order] >= max(MIN_BIN_SHARE * len(sample), MIN_BIN_ROWS)]]
    bin_lookup[frequent_codes] = np.arange(len(frequent_codes))
    return bin_lookup, dictionary.get_texts(frequent_codes).to_pylist()


def _load_dictionary(column: Column) -> Dictionary:
    dictionary = column.load_dictionary()
    assert dictionary is not None
    return dictionary


def _find_empty_codes(dictionary: Dictionary) -> np.ndarray:
    return np.flatnonzero(np.diff(dictionary.to_arrays()["starts"]) == 0)


def _find_seen_codes(table: Table, split: Split, column: Column, code_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of the codes of `column` in the training rows of `split`, and in any row of `table`."""
    is_in_split = np.zeros(code_count, bool)
    is_in_table = np.zeros(code_count, bool)
    for index, training_row_count in enumerate(split.count_rows(TRAIN)):
        table.runtime.progress.check_cancelled()
        values = column[index]
        if training_row_count < len(values):
            is_in_table[get_flat_values(values)] = True
            values = values[np.flatnonzero(split.read_roles(index) == TRAIN)]
        is_in_split[get_flat_values(values)] = True
    return is_in_split, is_in_split | is_in_table
