"""Each column's distribution in training, as a few bins. A profile holds no row, and is exported with the model.

A categorical column has a bin for each of its most frequent categories, and a numeric one for each quartile. The same
bins are the segments of a report. A multi-valued cell counts as its first value.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from zoo_featurestore.columns.column import Values
from zoo_featurestore.columns.ragged import Ragged
from zoo_featurestore.storage.array_file import Pack

OTHER_BIN = 8  # lower bins are specific to a column
UNSEEN_BIN = 9
EMPTY_BIN = 10
BIN_COUNT = 11
MAX_MAGNITUDE_RATIO = 5  # a number is out of range above this multiple of the largest magnitude in training
SHARED_BIN_NAMES = {OTHER_BIN: "(other)", UNSEEN_BIN: "(unseen)", EMPTY_BIN: "(empty)"}


def assign_profile_bins(values: Values, bin_lookup: np.ndarray) -> np.ndarray:
    """Return the uint8 bin of each of `values`.

    `bin_lookup` holds a numeric column's cuts, or else each code's bin, the last of which applies to all later codes.
    """
    if isinstance(values, Ragged):
        bins = np.full(len(values), EMPTY_BIN, np.uint8)
        is_filled = np.diff(values.starts) > 0
        bins[is_filled] = bin_lookup.take(values.levels[values.starts[:-1][is_filled]], mode="clip")
        return bins
    if bin_lookup.dtype == np.uint8:
        return bin_lookup.take(values, mode="clip")
    bins = np.isnan(values) * np.uint8(EMPTY_BIN)
    for cut in bin_lookup:
        bins += values > cut
    return bins


def count_bins(chunks: Iterable[Values], bin_lookup: np.ndarray) -> list[int]:
    """Return the number of values of `chunks` in each bin of `bin_lookup`."""
    counts = (np.bincount(assign_profile_bins(values, bin_lookup), minlength=BIN_COUNT) for values in chunks)
    return sum(counts, np.zeros(BIN_COUNT, np.int64)).tolist()


def count_out_of_range(values: np.ndarray, max_magnitude: float) -> np.ndarray:
    """Return the number of `values` that are out of range for `max_magnitude`, and the number that are nonzero."""
    magnitudes = np.abs(values)
    is_out_of_range = magnitudes > np.float64(MAX_MAGNITUDE_RATIO * max_magnitude)
    return np.array([np.count_nonzero(is_out_of_range), np.count_nonzero(magnitudes > 0)])


@dataclass(frozen=True)
class MagnitudeRange:
    """The largest absolute value of a numeric column in training, and `count_out_of_range` of its test rows."""

    max_magnitude: float
    test_counts: list[int]

    @classmethod
    def from_chunks(cls, training_chunks: Iterable[Values], test_chunks: Iterable[Values]) -> Self | None:
        """Measure `training_chunks` and `test_chunks`. Return None if training has no finite nonzero value."""
        max_magnitude = 0.0
        for chunk in training_chunks:
            magnitudes = np.abs(np.asarray(chunk))
            max_magnitude = max(max_magnitude, float(magnitudes.max(initial=0, where=np.isfinite(magnitudes))))
        if not max_magnitude:
            return None
        counts = (count_out_of_range(np.asarray(chunk), max_magnitude) for chunk in test_chunks)
        return cls(max_magnitude, sum(counts, np.zeros(2, np.int64)).tolist())

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> Self:
        """Return the record that `serialize` gave as `stored`."""
        out_of_range_count, nonzero_count = stored["test"]
        return cls(float(stored["max"]), [int(out_of_range_count), int(nonzero_count)])

    def serialize(self) -> dict[str, Any]:
        """Return the record under the stored keys."""
        return {"max": self.max_magnitude, "test": self.test_counts}


@dataclass(frozen=True)
class ColumnDistribution:
    """One column's bin counts in the training, validation and test rows."""

    bin_names: list[str]  # of the bins below `OTHER_BIN`
    cardinality: int  # 0 for a numeric column
    training_counts: list[int]
    validation_counts: list[int]
    test_counts: list[int]
    magnitude: MagnitudeRange | None = None  # only for a numeric column, and absent from format 1

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> Self:
        """Return the record that `serialize` gave as `stored`."""
        return cls(
            bin_names=stored["names"],
            cardinality=stored["levels"],
            training_counts=stored["training"],
            validation_counts=stored["validation"],
            test_counts=stored["test"],
            magnitude=MagnitudeRange.deserialize(stored["magnitude"]) if stored.get("magnitude") else None,
        )

    def serialize(self) -> dict[str, Any]:
        """Return the record under the stored keys."""
        return {
            "names": self.bin_names,
            "levels": self.cardinality,
            "training": self.training_counts,
            "validation": self.validation_counts,
            "test": self.test_counts,
            "magnitude": self.magnitude.serialize() if self.magnitude else None,
        }


@dataclass(frozen=True)
class ProfileRecord:
    """The metadata of a profile file, whose arrays are the columns' bin lookups."""

    columns: dict[str, ColumnDistribution]
    segment_columns: list[str]  # the columns by which a report groups rows
    training_digests: list[str]  # of the training files
    training_row_count: int

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> Self:
        """Return the record that `serialize` gave as `stored`."""
        return cls(
            columns={name: ColumnDistribution.deserialize(column) for name, column in stored["bins"].items()},
            segment_columns=stored["segments"],
            training_digests=stored["digests"],
            training_row_count=stored["rows"],
        )

    def serialize(self) -> dict[str, Any]:
        """Return the file's metadata under the stored keys."""
        return {
            "bins": {name: column.serialize() for name, column in self.columns.items()},
            "segments": self.segment_columns,
            "digests": self.training_digests,
            "rows": self.training_row_count,
        }


class Profile:
    """The profile in `file`, with `columns` and `bin_lookups` restricted to `requested_columns`."""

    def __init__(self, file: Pack, requested_columns: Iterable[str]) -> None:
        self.record = ProfileRecord.deserialize(file.meta)
        self.columns = {name: self.record.columns[name] for name in requested_columns if name in self.record.columns}
        self.bin_lookups = {name: file[name] for name in self.columns}
