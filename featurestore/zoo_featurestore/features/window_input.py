"""The table `rows` that the SQL of a windowed feature aggregates, with its numbers in fixed point."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from zoo_featurestore.columns.column import PARTITION_ROWS
from zoo_featurestore.dataset.negative_sampling import correct_weights
from zoo_featurestore.dataset.split import Split
from zoo_featurestore.features.base import Rows
from zoo_featurestore.features.fixed_point import Band, find_single_unit, measure_magnitudes, to_fixed_point
from zoo_featurestore.features.window_metadata import WindowMetadata


@dataclass(frozen=True)
class WindowInput:
    """The training rows of `split`, or all of `rows` without one, in the periods and units of `metadata`."""

    rows: Rows
    split: Split | None
    columns: Mapping[str, str]  # from the name in the SQL to the name in the recipe
    metadata: WindowMetadata
    reads_labels: bool

    def run_query(self, statement: str, band: Band | None, banded_name: str) -> Iterator[pa.RecordBatch]:
        """Run `statement`. With `band`, it reads only the rows whose column `banded_name` is in that band."""
        units = {**self.metadata.units, banded_name: band.unit} if band else self.metadata.units

        def read_batch(index: int) -> dict[str, Any]:
            arrays = self._read_partition(index)
            row_count = len(arrays["key"])
            if "position" in statement:
                arrays["position"] = index * PARTITION_ROWS + np.arange(row_count)
            selection = self.rows.learn(index) if self.split else slice(None)
            if band and band != Band(band.unit):
                indexes = np.arange(row_count)[selection]
                selection = indexes[band.select(arrays[banded_name][indexes])]
            batch = {name: values[selection] for name, values in arrays.items()}
            for name, unit in units.items():
                if batch[name].dtype.kind == "f":
                    batch[name] = to_fixed_point(batch[name], unit)
            return batch

        partitions = self.rows.learn_partitions if self.split else self.rows.partitions
        return self.rows.run_query(statement, read_batch, partitions)

    def _read_partition(self, index: int) -> dict[str, np.ndarray]:
        split = self.split
        arrays = {name: self.rows.columns[column].read_array(index) for name, column in self.columns.items()}
        row_count = len(arrays["key"])
        if not split:
            return arrays | {"period": np.zeros(row_count, np.int16)}
        arrays["period"] = self.metadata.merge_periods(split.read_periods(index))
        if self.reads_labels:
            arrays["label"] = split.read_labels(index).astype(np.int8)
            is_weighted = split.metadata.is_weighted
            arrays["weight"] = _read_weights(split, index) if is_weighted else np.ones(row_count, np.int64)
        return arrays


def find_weight_unit(split: Split, partitions: Sequence[int]) -> float:
    """Return the fixed-point unit of the corrected training weights in `partitions`."""
    if not split.metadata.is_weighted:
        return 1.0
    return find_single_unit(measure_magnitudes(_read_weights(split, index) for index in partitions), "data.weight")


def _read_weights(split: Split, index: int) -> np.ndarray:
    return correct_weights(split.read_weights(index), split.read_labels(index), split.negative_rate)
