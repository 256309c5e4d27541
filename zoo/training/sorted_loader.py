"""Loads the training and prediction rows of a split together, in the order of a sorted pass, spilling as needed."""

import threading
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from zoo.core.inputs import Fields, Partition
from zoo.core.partitioned_input import Input
from zoo.core.spill_cache import SpillCache
from zoo.training.loader import PartitionLoader
from zoo.training.sorted_pass import build_sort_key, compute_pass_order, create_pass_input
from zoo_featurestore.columns.column import PARTITION_ROWS, Column, concatenate_values
from zoo_featurestore.columns.ragged import Ragged
from zoo_featurestore.columns.sorting import ReorderedRows, SortKey
from zoo_featurestore.dataset.split import PREDICT
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.runtime.threads import map_ordered
from zoo_featurestore.storage.array_file import PackWriter

# The columns of the float32 matrix that is sorted with each row's levels. The last holds the bits of an int32.
_LABEL, _WEIGHT, _SOURCE_INDEX = range(3)


def estimate_resident_row_bytes(loader: PartitionLoader) -> int:
    """Return the bytes of one unspilled row of `loader`: levels, label, weight, and index before and after sorting."""
    return 4 * len(loader.encoding.layout.names) + 16


class SortedLoader:
    """A context manager that sorts the rows of `loader` by `sort_columns`.

    Rows that exceed `available_bytes` spill to a file in `temporary_directory`.
    """

    def __init__(
        self,
        loader: PartitionLoader,
        sort_columns: Sequence[Column],
        available_bytes: int,
        runtime: Runtime,
        temporary_directory: Path,
    ) -> None:
        self._loader = loader
        self._runtime = runtime
        self._spill_writer = PackWriter(temporary_directory)
        self._partitions = sorted({*loader.training_row_counts, *loader.prediction_partitions})
        destinations, self._prediction_order = self._compute_order(sort_columns)

        row_bytes = estimate_resident_row_bytes(loader)
        bucket_row_count = len(destinations)
        if bucket_row_count * row_bytes > available_bytes:
            bucket_row_count = max(1, available_bytes // (3 * row_bytes * PARTITION_ROWS)) * PARTITION_ROWS
        self._multi_valued_chunks: list[tuple[Ragged, ...]] = []
        self._rows = ReorderedRows(self._iter_encoded_chunks(), destinations, bucket_row_count, self._spill_writer)
        self._multi_valued_fields = [
            concatenate_values(chunks) for chunks in zip(*self._multi_valued_chunks, strict=True)
        ]
        self._multi_valued_chunks.clear()
        self._bucket_index = -1
        self._bucket: tuple[np.ndarray, ...] = ()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._spill_writer.__exit__()
        del self._rows, self._bucket

    def create_input(self, cache: SpillCache) -> Input[Fields]:
        """Return the sorted rows as a model's input. `cache` holds the layouts that the model derives from it."""
        return create_pass_input(self._rows.row_count, self._loader.totals, self._load_partition, self._runtime, cache)

    def restore_row_order(self, probabilities: np.ndarray) -> list[np.ndarray]:
        """Return the `probabilities` of one pass in the original row order, a chunk for each prediction partition."""
        restored = np.empty(len(self._prediction_order))
        restored[self._prediction_order] = probabilities
        counts = [count for count in self._loader.split.count_rows(PREDICT) if count]
        return np.split(restored, np.cumsum(counts)[:-1]) if counts else []

    def _compute_order(self, sort_columns: Sequence[Column]) -> tuple[np.ndarray, np.ndarray]:
        is_prediction = np.concatenate(
            [self._loader.get_training_weights(index)[self._get_pass_mask(index)] == 0 for index in self._partitions]
        )
        group_keys = [self._build_key(column) for column in sort_columns if column.type != "time"]
        time_keys = [self._build_key(column) for column in sort_columns if column.type == "time"]
        return compute_pass_order(group_keys, time_keys, is_prediction, len(self._partitions))

    def _get_pass_mask(self, index: int) -> np.ndarray:
        return (self._loader.get_training_weights(index) > 0) | (self._loader.split.read_roles(index) == PREDICT)

    def _build_key(self, column: Column) -> SortKey:
        return build_sort_key(column, partial(self._iter_key_values, column), self._loader.encoding.sorts_by_value)

    def _iter_key_values(self, column: Column) -> Iterator[np.ndarray]:
        prediction_counts = self._loader.split.count_rows(PREDICT)
        for index in self._partitions:
            self._runtime.progress.check_cancelled()
            row_count = self._loader.training_row_counts.get(index, 0) + prediction_counts[index]
            values = column.read_array(index)
            yield values if row_count == len(values) else values[self._get_pass_mask(index)]

    def _encode_partition(self, index: int) -> tuple[Fields, np.ndarray]:
        self._runtime.progress.check_cancelled()
        mask = self._get_pass_mask(index)
        attributes = np.empty((np.count_nonzero(mask), 3), np.float32)
        attributes[:, _LABEL] = self._loader.split.read_labels(index)[mask]
        attributes[:, _WEIGHT] = self._loader.get_training_weights(index)[mask]
        return self._loader.encode_rows(index, mask), attributes

    def _iter_encoded_chunks(self) -> Iterator[tuple[np.ndarray, ...]]:
        """Yield the levels and the attribute matrix of each partition, and collect its multi-valued fields."""
        start = 0
        buffer_size = 1 if self._runtime.executor.threads_per_task > 1 else 0
        for fields, attributes in map_ordered(self._encode_partition, self._partitions, buffer_size):
            stop = start + len(attributes)
            attributes.view(np.int32)[:, _SOURCE_INDEX] = np.arange(start, stop)
            start = stop
            self._multi_valued_chunks.append(fields.multi)
            yield fields.levels, attributes

    def _load_partition(self, index: int) -> Partition[Fields]:
        bucket_index, start = divmod(index * PARTITION_ROWS, self._rows.bucket_rows)
        with self._lock:
            if self._bucket_index != bucket_index:
                # Release the previous bucket first, so that only one is in memory.
                self._bucket_index = -1
                self._bucket = ()
                self._bucket = self._rows[bucket_index]
                self._bucket_index = bucket_index
            levels, attributes = (array[start : start + PARTITION_ROWS] for array in self._bucket)
        source_indexes = attributes.view(np.int32)[:, _SOURCE_INDEX]
        multi_valued = tuple(field[source_indexes] for field in self._multi_valued_fields)
        fields = Fields(levels, multi_valued)  # type: ignore[arg-type]
        return Partition(fields, attributes[:, _LABEL].copy(), attributes[:, _WEIGHT].copy())
