"""Builds the `Binned` input. A categorical column is represented by its rate of positives and by its frequency.

They are an out-of-fold target encoding and count, or for a low-cardinality column, two orders of its levels.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import Field

from zoo.core.inputs import Binned, Layout
from zoo.core.model import ModelParams
from zoo.encoding.encoder import (
    Encoder,
    Encoding,
    check_column_order,
    group_columns_by_type,
    iter_training_values,
    sample_training_values,
)
from zoo.encoding.level_order import LevelOrder, has_stable_levels
from zoo.encoding.level_selection import BYTES_PER_LEVEL, select_levels
from zoo.encoding.vocabulary import count_codes
from zoo_featurestore.columns import binning
from zoo_featurestore.dataset.split import Split
from zoo_featurestore.features.base import Feature, Part, Rows
from zoo_featurestore.features.counts import Count
from zoo_featurestore.features.target_encoding import Likelihood
from zoo_featurestore.graph.store import FeatureStore
from zoo_featurestore.runtime.jit import kernel
from zoo_featurestore.storage.array_checks import check_array, require_stored
from zoo_featurestore.storage.array_file import Pack

# Excluding one of many periods is close to leave-one-out encoding, from which trees can infer the row's label.
MAX_PERIOD_SPANS = 5
SAMPLE_ENTRIES = 1 << 21  # of a multi-valued column, divided among its levels to compute their cuts
MIN_SAMPLE_SIZE = 512
DEFAULT_SMOOTHING = 10.0


@dataclass(frozen=True)
class _BinnedMetadata:
    feature_names: tuple[str, ...]

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> Self:
        return cls(tuple(stored["names"]))

    def serialize(self) -> dict[str, Any]:
        return {"names": list(self.feature_names)}


class BinEncoder(Encoder):
    """The encoder of `Binned`. `of` is the numeric columns, then `multi`.

    Each selected level of a multi-valued column is a feature: the level's value in the row, or missing. `sources` maps
    each count and target encoding that the encoder added to its categorical column; it is empty in format 1.
    """

    multi: tuple[str, ...]
    bins: int = Field(ge=2, le=255)
    max_levels: int | None = None
    sources: tuple[tuple[str, str], ...] = ()

    @classmethod
    def from_columns(cls, names: Sequence[str], params: ModelParams, store: FeatureStore, split: Split) -> Self:
        """Return the encoder of `names`, adding to `store` the encodings of categorical columns that `names` lacks."""
        groups = group_columns_by_type(names, store, split)
        declared_features = [store.features.get(name) for name in groups.numeric]
        sources = {}
        smoothing = getattr(params, "smoothing", DEFAULT_SMOOTHING)
        columns = store.load_columns(groups.categorical, split)
        assert params.bins, "resolve_defaults sets bins"
        encodings: dict[str, Feature]
        for name in groups.categorical:
            if has_stable_levels(columns[name], split, params.bins, MAX_PERIOD_SPANS):
                encodings = {f"{key} order of {name}": LevelOrder(of=name, by=key) for key in ("rate", "weight")}
            else:
                encodings = _create_out_of_fold_encodings(name, smoothing, declared_features)
            for feature_name, feature in encodings.items():
                sources[store.add_internal_feature(feature_name, feature)] = name
        return cls(
            of=(*groups.numeric, *sources, *groups.multi_valued),
            multi=groups.multi_valued,
            bins=params.bins,
            max_levels=params.get_max_levels(),
            sources=tuple(sources.items()),
        )

    @property
    def _numbers(self) -> tuple[str, ...]:
        return self.of[: len(self.of) - len(self.multi)]

    def estimate_memory(self, rows: Rows) -> int:
        """Return the bytes needed to score the levels of the largest multi-valued column."""
        level_count = max((rows.columns[name].cardinality for name in self.multi), default=0)
        return BYTES_PER_LEVEL * level_count

    def fit(self, rows: Rows) -> Mapping[str, np.ndarray]:
        """Write the selected levels, and each feature's name and bin boundaries, to `rows.state`."""
        names = list(self._numbers)
        for name in self._numbers:
            rows.state.add("cuts", binning.compute_cuts(sample_training_values(rows, name), self.bins))
        for name in self.multi:
            counts = count_codes(rows, name)
            levels = select_levels(rows, name, counts, self.max_levels)
            rows.state.add("common", levels)
            for values in _sample_values(rows, name, levels, counts):
                rows.state.add("cuts", binning.compute_cuts(values, self.bins))
            dictionary = rows.get_dictionary(name)
            level_names = levels.tolist()
            if dictionary is not None and not dictionary.width:
                level_names = dictionary.get_texts(levels).to_pylist()
            names += [f"{name}={level}" for level in level_names]
        rows.state.meta |= _BinnedMetadata(tuple(names)).serialize()
        return {}

    def load_encoding(self, state: Pack, dependency_states: Mapping[str, Pack]) -> Encoding:
        """Return the encoding in `state`. Its features are the numbers, then the selected levels."""
        numbers = self._numbers
        names = _BinnedMetadata.deserialize(state.meta).feature_names
        cuts, selected_levels = self._read_arrays(state, len(names))
        tables = [binning.build_search_table(column) for column in cuts[: len(numbers)]]
        all_cuts = np.concatenate([np.empty(0), *cuts])
        cut_starts = np.cumsum([0, *map(len, cuts)])

        def encode_rows(part: Part) -> Binned:
            bins = np.empty((len(cuts), len(part[self.of[0]])), np.uint8)
            for name, table, out in zip(numbers, tables, bins, strict=False):
                binning.assign_bins(part[name].astype(np.float64, copy=False), table, out)
            first = len(numbers)
            bins[first:] = 0
            for name, levels in zip(self.multi, selected_levels, strict=True):
                column = part[name]
                entries = (column.starts, column.levels, column.values)
                _bin_entries(*entries, levels, all_cuts, cut_starts[first:], bins[first:])
                first += len(levels)
            return Binned(bins)

        level_columns = [name for name, levels in zip(self.multi, selected_levels, strict=True) for _ in levels]
        sources = dict(self.sources) | dict(zip(names[len(numbers) :], level_columns, strict=True))
        return Encoding(Layout(names, tuple(len(column) + 2 for column in cuts), sources=sources), encode_rows)

    def _read_arrays(self, state: Pack, name_count: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return the validated cuts of each feature, and the selected levels of each multi-valued column."""
        check_column_order(self.of, self.multi)
        cuts = [binning.check_cuts(column) for column in state.iter_chunks("cuts")]
        require_stored(all(len(column) < self.bins for column in cuts), "cuts", f"must give at most {self.bins} bins")
        selected_levels = list(state.iter_chunks("common"))
        require_stored(len(selected_levels) == len(self.multi), "common", "must have one chunk per multi-valued column")
        for levels in selected_levels:
            check_array("common", levels, dtype=np.int64, shape=(None,), minimum=0)
            require_stored((levels[1:] > levels[:-1]).all(), "common", "must be in ascending order")
        feature_count = len(self._numbers) + sum(map(len, selected_levels))
        matches = len(cuts) == name_count == feature_count
        require_stored(matches, "cuts", f"must have a chunk and a name for each of {feature_count} features")
        return cuts, selected_levels


def _create_out_of_fold_encodings(
    name: str, smoothing: float, declared_features: Sequence[Feature | None]
) -> dict[str, Feature]:
    """Return the target encoding and the count of the column `name`, except those among `declared_features`."""
    encodings: dict[str, Feature] = {}
    if Likelihood(by=(name,)) not in declared_features:
        prefix = "likelihood" if smoothing == DEFAULT_SMOOTHING else f"likelihood with smoothing {smoothing}"
        encodings[f"{prefix} of {name}"] = Likelihood(by=(name,), smoothing=smoothing, spans=MAX_PERIOD_SPANS)
    if Count(by=(name,)) not in declared_features:
        encodings[f"count of {name}"] = Count(by=(name,), spans=MAX_PERIOD_SPANS)
    return encodings


def _sample_values(rows: Rows, name: str, levels: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
    """Return a seeded sample of each of the sorted `levels`' values, from all training rows of the column `name`."""
    if not len(levels):
        return []
    sample_size = min(binning.SAMPLE_ROWS, max(MIN_SAMPLE_SIZE, SAMPLE_ENTRIES // len(levels)))
    rates = np.zeros(len(counts), np.float32)
    rates[levels] = sample_size / counts[levels]
    random = np.random.default_rng(0)
    sampled_codes = []
    sampled_values = []
    for column in iter_training_values(rows, name):
        is_sampled = random.random(len(column.levels), np.float32) < rates[column.levels]
        sampled_codes.append(column.levels[is_sampled])
        sampled_values.append(column.values[is_sampled])
    codes = np.concatenate(sampled_codes)
    order = codes.argsort()
    return np.split(np.concatenate(sampled_values)[order], codes[order].searchsorted(levels[1:]))


@kernel(allocates=False, forceinline=True)
def _search_sorted(values: np.ndarray, low: int, high: int, target: float) -> int:
    """Return the first index from `low` to `high` whose value is not below `target`."""
    while low < high:
        middle = (low + high) >> 1
        if values[middle] < target:
            low = middle + 1
        else:
            high = middle
    return low


@kernel(allocates=False)
def _bin_entries(
    starts: np.ndarray,
    codes: np.ndarray,
    values: np.ndarray,
    levels: np.ndarray,
    cuts: np.ndarray,
    cut_starts: np.ndarray,
    bins: np.ndarray,
) -> None:
    """Write the bin of each entry whose code is `levels[i]` to `bins[i, row]`. Its cuts start at `cut_starts[i]`."""
    for row in range(len(starts) - 1):
        for entry in range(starts[row], starts[row + 1]):
            index = _search_sorted(levels, 0, len(levels), codes[entry])
            if index < len(levels) and levels[index] == codes[entry] and not np.isnan(values[entry]):
                first = cut_starts[index]
                bins[index, row] = 1 + _search_sorted(cuts, first, cut_starts[index + 1], values[entry]) - first
