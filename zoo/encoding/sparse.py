"""Builds the `Sparse` input. A number x becomes sign(x) log(1 + |x|), standardized; a missing number is flagged.

With `knots`, a number is also a field whose levels are its quantiles. A row's weight is divided between the two knots
around its value, so a linear model fits a linear spline.
"""

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from zoo.core.inputs import Layout, Sparse
from zoo.core.model import ModelParams
from zoo.encoding.encoder import Encoder, Encoding, check_column_order, group_columns_by_type, sample_training_values
from zoo.encoding.vocabulary import Vocabulary, check_code_counts, count_codes, select_frequent_codes
from zoo_featurestore.columns.ragged import Ragged
from zoo_featurestore.dataset.split import Split
from zoo_featurestore.features.base import Part, Rows
from zoo_featurestore.graph.store import FeatureStore
from zoo_featurestore.runtime.jit import kernel
from zoo_featurestore.storage.array_checks import check_array, require_stored
from zoo_featurestore.storage.array_file import Pack

MISSING_NUMBERS_FIELD = "missing numbers"  # the field with one level for each number that may be missing
MAX_STANDARD_DEVIATIONS = 10  # standardized numbers are clipped to this magnitude
_COLUMNS_PER_BLOCK = 16  # one cache line of float32 values in each row


def compute_signed_log(values: np.ndarray) -> np.ndarray:
    """Return sign(x) log(1 + |x|) for each x of `values`."""
    return np.copysign(np.log1p(np.abs(values)), values)


class SparseEncoder(Encoder):
    """The encoder of `Sparse`. `of` is the categorical columns, then `multi`, then `numbers`."""

    numbers: tuple[str, ...]
    multi: tuple[str, ...]
    min_count: int
    knots: int

    @classmethod
    def from_columns(cls, names: Sequence[str], params: ModelParams, store: FeatureStore, split: Split) -> Self:
        """Return the encoder of the columns `names`, with the `min_count` and `knots` of `params`."""
        groups = group_columns_by_type(names, store, split)
        return cls(
            of=groups.categorical + groups.multi_valued + groups.numeric,
            numbers=groups.numeric,
            multi=groups.multi_valued,
            min_count=params.min_count,
            knots=params.knots,
        )

    @property
    def _coded_columns(self) -> tuple[str, ...]:
        return self.of[: len(self.of) - len(self.numbers)]

    def fit(self, rows: Rows) -> Mapping[str, np.ndarray]:
        """Return the vocabulary of the training rows, and each number's mean, scale and knots, padded with infinity."""
        mean = np.zeros(len(self.numbers))
        scale = np.zeros(len(self.numbers))
        has_missing = np.zeros(len(self.numbers), bool)
        knots = np.full((len(self.numbers), self.knots), np.inf, np.float32)
        for index, name in enumerate(self.numbers):
            sample = compute_signed_log(sample_training_values(rows, name))
            values = sample[~np.isnan(sample)]
            has_missing[index] = len(values) < len(sample)
            if len(values) and np.ptp(values):
                mean[index] = values.mean()
                scale[index] = 1 / values.std()
                quantiles = np.quantile(values, np.linspace(0.02, 0.98, self.knots), method="nearest")
                distinct_knots = np.unique(((quantiles - mean[index]) * scale[index]).astype(np.float32))
                knots[index, : len(distinct_knots)] = distinct_knots
        masks = [
            select_frequent_codes(count_codes(rows, name), self.min_count, rows.state) for name in self._coded_columns
        ]
        vocabulary = Vocabulary.from_masks([*masks, has_missing])
        return vocabulary.to_arrays() | {"mean": mean, "scale": scale, "knots": knots}

    def load_encoding(self, state: Pack, dependency_states: Mapping[str, Pack]) -> Encoding:
        """Return the encoding in `state`. Its fields are the coded columns, the missing flags, then the splines."""
        check_column_order(self.of, self.multi + self.numbers)
        coded_columns = self._coded_columns
        single_valued = coded_columns[: len(coded_columns) - len(self.multi)]
        check_code_counts(state)
        vocabulary = Vocabulary.from_state(state)
        check_array("offsets", vocabulary.offsets, shape=(len(coded_columns) + 2,))
        limit = float(np.finfo(np.float64).max)
        shape = (len(self.numbers),)
        mean = check_array("mean", state["mean"], dtype=np.float64, shape=shape, minimum=-limit, maximum=limit)
        scale = check_array("scale", state["scale"], dtype=np.float64, shape=shape, minimum=0, maximum=limit)
        all_knots = check_array("knots", state["knots"], dtype=np.float32, shape=(len(self.numbers), self.knots))
        is_ascending = (all_knots[:, 1:] > all_knots[:, :-1]) | np.isposinf(all_knots[:, 1:])
        require_stored(is_ascending.all(), "knots", "must be in ascending order")
        knot_counts = np.isfinite(all_knots).sum(axis=1)
        spline_columns = np.flatnonzero(knot_counts > 2)
        knots = all_knots[spline_columns]
        spline_offsets = vocabulary.offsets[-1] + np.r_[0, knot_counts[spline_columns].cumsum()]

        def encode_rows(part: Part) -> Sparse:
            row_count = len(part[self.of[0]])
            numbers = self._standardize_numbers(part, row_count, mean, scale)
            codes = np.array([part[name] for name in single_valued], np.int32).reshape(-1, row_count)
            fields = [Ragged.from_lengths(np.full(row_count, len(single_valued)), vocabulary.map_codes(codes).ravel())]
            is_missing = np.isnan(numbers)
            missing_flags = Ragged.from_lengths(is_missing.sum(axis=1), is_missing.nonzero()[1].astype(np.int32))
            multi_valued = [*(part[name] for name in self.multi), missing_flags]
            for field, values in enumerate(multi_valued, len(single_valued)):
                fields.append(vocabulary.map_ragged(values, field))
            if len(spline_columns):
                fields.append(_interpolate_knots(numbers.take(spline_columns, axis=1), knots, spline_offsets))
            numbers[is_missing] = 0
            return Sparse(_concatenate_fields(fields), numbers)

        sources = {f"curve of {self.numbers[index]}": self.numbers[index] for index in spline_columns}
        names = (*coded_columns, MISSING_NUMBERS_FIELD, *sources)
        sizes = (*vocabulary.sizes, *knot_counts[spline_columns].tolist())
        return Encoding(Layout(names, sizes, len(names) - len(single_valued), self.numbers, sources), encode_rows)

    def _standardize_numbers(self, part: Part, row_count: int, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Return the float32 (rows, numbers) standardized values of `part`, with NaN where they are missing."""
        numbers = np.empty((row_count, len(self.numbers)), np.float32)
        for start in range(0, len(self.numbers), _COLUMNS_PER_BLOCK):
            block = slice(start, start + _COLUMNS_PER_BLOCK)
            values = compute_signed_log(np.array([part[name] for name in self.numbers[block]], np.float64)).T
            standardized = (values - mean[block]) * scale[block]
            numbers[:, block] = standardized.clip(-MAX_STANDARD_DEVIATIONS, MAX_STANDARD_DEVIATIONS)
        return numbers


def _interpolate_knots(numbers: np.ndarray, knots: np.ndarray, offsets: np.ndarray) -> Ragged:
    """Return two weighted levels for each of `numbers`. The levels of column c's `knots` start at `offsets[c]`."""
    levels = np.empty(2 * numbers.size, np.int32)
    weights = np.empty(2 * numbers.size, np.float32)
    compute_knot_weights(numbers, knots, offsets, levels, weights)
    return Ragged.from_lengths(np.full(len(numbers), 2 * len(knots)), levels, weights)


@kernel(allocates=False)
def compute_knot_weights(
    numbers: np.ndarray, knots: np.ndarray, offsets: np.ndarray, levels: np.ndarray, weights: np.ndarray
) -> None:
    """Fill `levels` and `weights`. The spline is constant beyond the outer knots, and a missing value has weight 0."""
    for row in range(len(numbers)):
        for column in range(len(knots)):
            value = numbers[row, column]
            left = 0
            for knot in range(1, offsets[column + 1] - offsets[column] - 1):
                left += knots[column, knot] <= value  # branch-free
            fraction = (value - knots[column, left]) / (knots[column, left + 1] - knots[column, left])
            right_weight = min(max(fraction, 0), 1)
            is_present = value == value
            entry = 2 * (row * len(knots) + column)
            levels[entry] = offsets[column] + left
            levels[entry + 1] = offsets[column] + left + 1
            weights[entry] = 1 - right_weight if is_present else 0
            weights[entry + 1] = right_weight if is_present else 0


def _concatenate_fields(fields: Sequence[Ragged]) -> Ragged:
    """Return the ragged array in which each row has its entries of all `fields`, in order."""
    starts = np.sum([field.starts for field in fields], axis=0)
    result = Ragged(starts, np.empty(starts[-1], np.int32), np.empty(starts[-1], np.float32))
    cursors = starts.copy()
    for field in fields:
        _append_entries(field.starts, field.levels, field.values, cursors, result.levels, result.values)
    return result


@kernel(allocates=False)
def _append_entries(
    starts: np.ndarray,
    levels: np.ndarray,
    values: np.ndarray,
    cursors: np.ndarray,
    out_levels: np.ndarray,
    out_values: np.ndarray,
) -> None:
    for row in range(len(starts) - 1):
        for entry in range(starts[row], starts[row + 1]):
            out_levels[cursors[row]] = levels[entry]
            out_values[cursors[row]] = values[entry]
            cursors[row] += 1
