"""Gives a level to each category that reaches `min_count` in an update, and maps the new levels to the old."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from zoo.encoding.encoder import Encoder
from zoo.encoding.fields import FieldEncoder
from zoo.encoding.sparse import SparseEncoder
from zoo.encoding.vocabulary import CODE_COUNTS, Vocabulary, count_codes, select_frequent_codes
from zoo_featurestore.features.base import Rows
from zoo_featurestore.graph.new_columns import copy_arrays
from zoo_featurestore.storage.array_checks import check_array
from zoo_featurestore.storage.array_file import Pack


@dataclass(frozen=True)
class LevelMapping:
    """For each level of a grown layout, the old level of its category, and whether that was its field's rare level."""

    sources: np.ndarray
    is_new: np.ndarray


def has_vocabulary(encoder: object) -> bool:
    """Return whether `encoder` numbers categories by a vocabulary that can grow."""
    return isinstance(encoder, FieldEncoder | SparseEncoder)


def write_grown_vocabulary(encoder: Encoder, state: Pack, rows: Rows) -> None:
    """Write to `rows.state` the fitted `state` of `encoder`, with the levels that `rows` add to its vocabulary.

    A format-1 state has no counts of its rare categories, so those start at 0.
    """
    assert isinstance(encoder, FieldEncoder | SparseEncoder)
    vocabulary = Vocabulary.from_state(state)
    masks = [vocabulary.get_mask(field) for field in range(len(vocabulary.sizes))]
    stored_counts = state.iter_chunks(CODE_COUNTS)
    for field, name in enumerate(encoder.of):
        if name not in encoder.numbers:
            old_counts = check_array(CODE_COUNTS, next(stored_counts, np.empty(0, int)), dtype=np.integer, shape=[None])
            new_counts = count_codes(rows, name)
            counts = np.zeros(max(len(old_counts), len(new_counts), len(masks[field])), np.int64)
            counts[: len(old_counts)] = old_counts
            counts[np.flatnonzero(masks[field])] = encoder.min_count
            counts[: len(new_counts)] += new_counts
            masks[field] = select_frequent_codes(counts, encoder.min_count, rows.state)
    copy_arrays(state, rows.state, Vocabulary.from_masks(masks).to_arrays(), excluded={CODE_COUNTS})
    rows.state.meta |= state.meta


def map_levels(
    old_state: Mapping[str, np.ndarray], new_state: Mapping[str, np.ndarray], level_count: int
) -> LevelMapping:
    """Return the mapping of the `level_count` levels of an encoder's `new_state` to those of its `old_state`."""
    if new_state is old_state:
        return LevelMapping(np.arange(level_count), np.zeros(level_count, bool))
    old = Vocabulary.from_state(old_state)
    new = Vocabulary.from_state(new_state)
    sources = np.arange(level_count) - (new.offsets[-1] - old.offsets[-1])  # for the levels after the vocabulary's
    is_new = np.zeros(level_count, bool)
    for field, rare_level in enumerate(new.offsets[:-1]):
        codes = np.flatnonzero(new.get_mask(field)).astype(np.int32)
        levels = slice(rare_level + 1, new.offsets[field + 1])
        sources[rare_level] = old.offsets[field]
        sources[levels] = old.map_codes(codes[None], field).ravel()
        is_new[levels] = sources[levels] == old.offsets[field]
    return LevelMapping(sources, is_new)
