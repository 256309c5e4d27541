"""Maps the codes that are frequent in the training rows to consecutive levels, using two bits per code.

One 64-bit word covers 32 codes of a field. Its low half marks the selected codes, and its high half is the level of
the first of them, so a level is that plus a population count. Every other code gets the field's first level.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numba
import numpy as np
from numba.extending import intrinsic

from zoo.encoding.encoder import iter_training_values
from zoo_featurestore.columns.column import get_flat_values
from zoo_featurestore.columns.ragged import Ragged
from zoo_featurestore.errors import UserError
from zoo_featurestore.features.base import Rows
from zoo_featurestore.runtime.jit import kernel
from zoo_featurestore.storage.array_checks import check_array, check_offsets, require_stored
from zoo_featurestore.storage.array_file import Pack, PackWriter

CODE_COUNTS = "code_counts"  # in an encoder's state: one chunk for each field that `min_count` applies to
MAX_LEVELS = 2**31 - 1
_ROWS_PER_BLOCK = 256


@intrinsic
def _count_set_bits(context: Any, word: Any) -> Any:
    return numba.uint64(numba.uint64), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


@kernel(allocates=False)
def _increment_counts(codes: np.ndarray, counts: np.ndarray) -> None:
    for code in codes:
        counts[np.uint64(code)] += 1


@kernel(allocates=False)
def _map_codes(codes: np.ndarray, words: np.ndarray, starts: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    """Write the levels of `codes` (fields, rows) to `out` (rows, fields), in blocks of rows that fit the CPU cache."""
    field_count, row_count = codes.shape
    for block_start in range(0, row_count, _ROWS_PER_BLOCK):
        for field in range(field_count):
            first_word = np.uint64(starts[field])
            last_word = np.uint64(starts[field + 1] - 1)
            rare_level = np.uint64(offsets[field])
            for row in range(np.uint64(block_start), np.uint64(min(block_start + _ROWS_PER_BLOCK, row_count))):
                code = np.uint64(codes[field, row])
                word = words[min(first_word + (code >> np.uint64(5)), last_word)]
                bit = np.uint64(1) << (code & np.uint64(31))
                level = (word >> np.uint64(32)) + _count_set_bits(word & (bit - np.uint64(1)))
                out[row, field] = level if word & bit else rare_level


def count_codes(rows: Rows, name: str) -> np.ndarray:
    """Return the number of occurrences of each code of the column `name` in the training rows."""
    counts = np.zeros(rows.columns[name].cardinality, np.int32)
    for values in iter_training_values(rows, name):
        _increment_counts(get_flat_values(values), counts)
    return counts


def select_frequent_codes(counts: np.ndarray, min_count: int, state: PackWriter) -> np.ndarray:
    """Return the mask of the `counts` that reach `min_count`, and record them in `state` for an update to add to."""
    if min_count > 1:
        state.add(CODE_COUNTS, np.minimum(counts, min_count).astype(np.min_scalar_type(min_count)))
    return counts >= min_count


def check_code_counts(state: Pack) -> None:
    """Raise `CorruptFileError` unless the counts in `state` are integer vectors. Only their headers are read."""
    for index in range(state.get_chunk_count(CODE_COUNTS)):
        chunk = state.get_chunk_info(CODE_COUNTS, index)
        is_valid = len(chunk.shape) == 1 and np.issubdtype(chunk.dtype, np.integer)
        require_stored(is_valid, CODE_COUNTS, "must be one-dimensional integer arrays")


@dataclass(frozen=True)
class Vocabulary:
    """The mapping from codes to levels, for all fields of an input."""

    words: np.ndarray  # uint64; each field ends with an empty word, which covers all larger codes
    starts: np.ndarray  # int64 (fields + 1,): each field's first word
    offsets: np.ndarray  # int64 (fields + 1,): each field's first level

    @classmethod
    def from_masks(cls, masks: Iterable[np.ndarray]) -> Self:
        """Return the vocabulary that gives a level to each selected code. `masks` has one mask per field."""
        words = [np.empty(0, np.uint64)]
        offsets = [0]
        for mask in masks:
            bits = np.packbits(np.pad(mask, (0, 64 - len(mask) % 32)), bitorder="little").view("<u4")
            counts = np.bitwise_count(bits).astype(np.uint64)
            first_levels = counts.cumsum() - counts + np.uint64(offsets[-1] + 1)
            words.append(first_levels << np.uint64(32) | bits)
            offsets.append(offsets[-1] + 1 + int(counts.sum()))
        if offsets[-1] > MAX_LEVELS:
            raise UserError(f"it has {offsets[-1]:,} levels, and the limit is {MAX_LEVELS:,}. Increase min_count.")
        return cls(np.concatenate(words), np.cumsum([len(field) for field in words]), np.array(offsets))

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays to store, under their keys in the stored format."""
        return {"words": self.words, "starts": self.starts, "offsets": self.offsets}

    @classmethod
    def from_state(cls, state: Mapping[str, np.ndarray]) -> Self:
        """Return the vocabulary in `state`, or raise `CorruptFileError` if it could give a level outside its field."""
        words = check_array("words", state["words"], dtype=np.uint64, shape=(None,))
        starts = check_offsets("starts", check_array("starts", state["starts"], dtype=np.int64), len(words))
        offsets = check_array(
            "offsets", state["offsets"], dtype=np.int64, shape=starts.shape, minimum=0, maximum=MAX_LEVELS
        )
        word_counts = np.diff(starts)
        require_stored((word_counts > 0).all(), "starts", "must give each field a word")
        require_stored(offsets[0] == 0 and (np.diff(offsets) > 0).all(), "offsets", "must increase from 0")
        first_levels = (words >> np.uint64(32)).astype(np.int64)
        end_levels = first_levels + np.bitwise_count(words & np.uint64(0xFFFFFFFF))
        in_field = (first_levels > offsets[:-1].repeat(word_counts)) & (end_levels <= offsets[1:].repeat(word_counts))
        require_stored(in_field.all(), "words", "holds a level outside its field")
        return cls(words, starts, offsets)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of levels of each field."""
        return tuple(np.diff(self.offsets).tolist())

    def get_mask(self, field: int) -> np.ndarray:
        """Return the mask of the codes of `field` that have a level. It ends with the last of them."""
        bits = self.words[self.starts[field] : self.starts[field + 1]].astype("<u4")
        return np.trim_zeros(np.unpackbits(bits.view(np.uint8), bitorder="little").view(bool), "b")

    def map_codes(self, codes: np.ndarray, first_field: int = 0) -> np.ndarray:
        """Return int32 (rows, fields) levels for the (fields, rows) `codes` of the fields from `first_field` on."""
        out = np.empty(codes.shape[::-1], np.int32)
        _map_codes(codes, self.words, self.starts[first_field:], self.offsets[first_field:], out)
        return out

    def map_ragged(self, values: Ragged, field: int) -> Ragged:
        """Return `values` with their codes replaced by the levels of `field`."""
        return replace(values, levels=self.map_codes(values.levels[None], field).ravel())
