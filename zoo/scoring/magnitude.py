"""Detects a numeric column in another unit than in training, such as `12.5` for `12.5%`, at any row count."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from zoo.artifacts.profile import MAX_MAGNITUDE_RATIO, ColumnDistribution, Profile, count_out_of_range
from zoo.scoring.batch import ScoredBatch
from zoo.scoring.drift_statistics import join_descriptions
from zoo_featurestore.columns.column import Column, get_flat_values


class MagnitudeCheck:
    """Compares numeric columns with their largest training magnitude in the first of `profiles` that has them."""

    def __init__(self, profiles: Sequence[Profile]) -> None:
        self._source_indexes: dict[str, int] = {}
        self._max_magnitudes: dict[str, float] = {}
        for index, profile in enumerate(profiles):
            for name, column in profile.columns.items():
                if column.magnitude and name not in self._source_indexes:
                    self._source_indexes[name] = index
                    self._max_magnitudes[name] = column.magnitude.max_magnitude
        self._limits = MAX_MAGNITUDE_RATIO * np.array(list(self._max_magnitudes.values()))[:, None]

    def add_counts(self, batch: ScoredBatch, counts: dict[str, np.ndarray]) -> None:
        """Add `count_out_of_range` of each numeric column of `batch` to `counts`."""
        for name, index in self._source_indexes.items():
            batch_counts = count_out_of_range(batch.column_batches[index][name], self._max_magnitudes[name])
            counts[name] = counts.get(name, 0) + batch_counts

    def get_limits(self) -> dict[str, float]:
        """Return the magnitude above which a value of each numeric column is out of range."""
        return dict(zip(self._max_magnitudes, self._limits.ravel().tolist(), strict=True))

    def describe_columns(self, columns: Mapping[str, np.ndarray]) -> Iterator[str]:
        """Yield the warning for the values in `columns`, if there is one."""
        magnitudes = self._max_magnitudes
        return self.describe_counts({name: count_out_of_range(columns[name], magnitudes[name]) for name in magnitudes})

    def describe_stored_columns(self, columns: Mapping[str, Column]) -> Iterator[str]:
        """Yield the warning for the values in the partitioned `columns`, if there is one."""
        counts = {
            name: np.sum([count_out_of_range(get_flat_values(chunk), magnitude) for chunk in columns[name]], axis=0)
            for name, magnitude in self._max_magnitudes.items()
        }
        return self.describe_counts(counts)

    def describe_counts(self, counts: Mapping[str, np.ndarray]) -> Iterator[str]:
        """Yield the warning for the `counts` that `add_counts` accumulated, if there is one."""
        return _describe_magnitudes(self._max_magnitudes, counts)

    def describe_small_batches(self, batches: Sequence[ScoredBatch]) -> list[str]:
        """Return the warning for `batches` of a few rows. One vectorized test keeps single-row scoring fast."""
        if not self._source_indexes or not any(map(self._has_out_of_range_value, batches)):
            return []
        counts: dict[str, np.ndarray] = {}
        for batch in batches:
            self.add_counts(batch, counts)
        return list(self.describe_counts(counts))

    def _has_out_of_range_value(self, batch: ScoredBatch) -> bool:
        matrix = np.array([batch.column_batches[index].values[name] for name, index in self._source_indexes.items()])
        return bool(np.count_nonzero(np.abs(matrix) > self._limits))


def describe_test_magnitudes(columns: Mapping[str, ColumnDistribution]) -> Iterator[str]:
    """Yield the warning for the test rows that the profile's `columns` counted, if there is one."""
    ranges = {name: column.magnitude for name, column in columns.items() if column.magnitude}
    max_magnitudes = {name: magnitude.max_magnitude for name, magnitude in ranges.items()}
    counts = {name: np.array(magnitude.test_counts) for name, magnitude in ranges.items()}
    return _describe_magnitudes(max_magnitudes, counts)


def _describe_magnitudes(max_magnitudes: Mapping[str, float], counts: Mapping[str, np.ndarray]) -> Iterator[str]:
    """A majority is required, because a heavy-tailed column has some values above any training maximum."""
    descriptions = [
        f"{name!r} (at most {max_magnitudes[name]:.4g} in training)"
        for name, (out_of_range_count, nonzero_count) in counts.items()
        if 2 * out_of_range_count > nonzero_count
    ]
    if descriptions:
        yield (
            f"Most values are over {MAX_MAGNITUDE_RATIO} times the largest training magnitude in "
            f"{join_descriptions(descriptions)}. Check the unit, and whether a percent sign is missing."
        )
