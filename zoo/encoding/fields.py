"""Builds the `Fields` input: one level per field, with numbers in equal-frequency bins."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from zoo.core.inputs import Fields, Layout
from zoo.core.model import ModelParams
from zoo.encoding.encoder import Encoder, Encoding, check_column_order, group_columns_by_type, sample_training_values
from zoo.encoding.value_scales import fit_value_scales, scale_values
from zoo.encoding.vocabulary import Vocabulary, check_code_counts, count_codes, select_frequent_codes
from zoo_featurestore.columns import binning
from zoo_featurestore.dataset.split import Split
from zoo_featurestore.features.base import Part, Rows
from zoo_featurestore.graph.store import FeatureStore
from zoo_featurestore.storage.array_checks import check_array, require_stored
from zoo_featurestore.storage.array_file import Pack


@dataclass(frozen=True)
class _FieldsMetadata:
    sorts_by_value: bool  # False for a format-1 state, whose groups are in order of first appearance

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored.get("group_order") == "value")

    def serialize(self) -> dict[str, Any]:
        return {"group_order": "value"} if self.sorts_by_value else {}


class FieldEncoder(Encoder):
    """The encoder of `Fields`. `of` is the categorical columns, then `numbers`, then `multi`."""

    numbers: tuple[str, ...]
    multi: tuple[str, ...]
    min_count: int
    bins: int

    @classmethod
    def from_columns(cls, names: Sequence[str], params: ModelParams, store: FeatureStore, split: Split) -> Self:
        """Return the encoder of the columns `names`, with the `min_count` and `bins` of `params`."""
        groups = group_columns_by_type(names, store, split)
        return cls(
            of=groups.categorical + groups.numeric + groups.multi_valued,
            numbers=groups.numeric,
            multi=groups.multi_valued,
            min_count=params.min_count,
            bins=params.bins,
        )

    def fit(self, rows: Rows) -> Mapping[str, np.ndarray]:
        """Write the value scales and bin boundaries to `rows.state`, and return the training rows' vocabulary."""
        rows.state.meta |= _FieldsMetadata(sorts_by_value=True).serialize()
        for name in self.multi:
            rows.state.add("value_scales", fit_value_scales(rows, name))
        return Vocabulary.from_masks(self._fit_fields(rows)).to_arrays()

    def _fit_fields(self, rows: Rows) -> Iterator[np.ndarray]:
        """Yield the mask of each field's codes that get a level, and write each number's bin boundaries."""
        numbers = set(self.numbers)
        for name in self.of:
            if name in numbers:
                cuts = binning.compute_cuts(sample_training_values(rows, name), self.bins)
                rows.state.add("cuts", cuts)
                yield np.arange(len(cuts) + 2) > 0  # a missing value gets the field's first level
            else:
                yield select_frequent_codes(count_codes(rows, name), self.min_count, rows.state)

    def load_encoding(self, state: Pack, dependency_states: Mapping[str, Pack]) -> Encoding:
        """Return the encoding in `state`, with one field for each of `of`."""
        check_column_order(self.of, self.numbers + self.multi)
        check_code_counts(state)
        vocabulary = Vocabulary.from_state(state)
        check_array("offsets", vocabulary.offsets, shape=(len(self.of) + 1,))
        has_all_cuts = state.get_chunk_count("cuts") == len(self.numbers)
        require_stored(has_all_cuts, "cuts", "must have one chunk per numeric column")
        single_valued = self.of[: len(self.of) - len(self.multi)]
        scales = self._read_value_scales(state)
        tables = dict(zip(self.numbers, map(binning.build_search_table, state.iter_chunks("cuts")), strict=True))

        def encode_rows(part: Part) -> Fields:
            codes = np.empty((len(single_valued), len(part[self.of[0]])), np.int32)
            for field, name in enumerate(single_valued):
                if name in tables:
                    binning.assign_bins(part[name].astype(np.float64, copy=False), tables[name], codes[field])
                else:
                    codes[field] = part[name]
            multi_valued = tuple(
                vocabulary.map_ragged(scale_values(part[name], scales[name]), field)
                for field, name in enumerate(self.multi, len(single_valued))
            )
            return Fields(vocabulary.map_codes(codes), multi_valued)

        layout = Layout(self.of, vocabulary.sizes, len(self.multi))
        return Encoding(layout, encode_rows, sorts_by_value=_FieldsMetadata.deserialize(state.meta).sorts_by_value)

    def _read_value_scales(self, state: Pack) -> dict[str, np.ndarray]:
        """Return the validated scales of each multi-valued column. They are empty if `state` has none."""
        scales = list(state.iter_chunks("value_scales")) or [np.empty(0, np.float32)] * len(self.multi)
        require_stored(len(scales) == len(self.multi), "value_scales", "must have one chunk per multi-valued column")
        for factors in scales:
            check_array("value_scales", factors, dtype=np.float32, shape=(None,), minimum=0, maximum=1)
        return dict(zip(self.multi, scales, strict=True))
