"""Matches a text that a dictionary lacks to the level that has the same value in another spelling.

An exact match always wins, so a level that training saw keeps its code. See docs/values.md for the rules.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo_featurestore.columns.dictionary import Dictionary, get_key_buffers
from zoo_featurestore.readers.canonical_levels import (
    YEAR_FIRST_DATE,
    YEAR_LAST_DATE,
    DateOrder,
    fold_case,
    infer_date_order,
    move_year_first,
    normalize_levels,
    remove_leading_zeros,
    remove_point_grouping,
)
from zoo_featurestore.readers.cells import CellError, is_one_of
from zoo_featurestore.readers.cells import read_texts as read_texts

MAX_INDEXED_LEVELS = 1 << 16  # a larger dictionary is probed for a few spellings, and nothing is stored per level
# The texts that `pandas.read_csv` turns into NaN, and the null markers of SQL dumps and of pandas' own output.
NULL_SPELLINGS = (
    *("NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "-NaN", "-nan", "NULL", "null", "None"),
    *("\\N", "NaT"),
)
_SAMPLE_LEVELS = 4096
_TRUE_SPELLINGS = ("true", "yes", "1", "t", "y")
_FALSE_SPELLINGS = ("false", "no", "0", "f", "n")
_PLAIN_BYTES = b"abcdefghijklmnopqrstuvwxyz0123456789_"
_MAX_PLAIN_NULL_LENGTH = len("null")
# A word that is neither lower case, upper case nor capitalized. No change of letter case produces one.
_IRREGULAR_CASE = r"[a-z][0-9]*[A-Z]|[A-Z][0-9]*[A-Z][0-9]*[a-z]"
_CAMEL_CASE = r"^[A-Z]*[a-z]*([A-Z][a-z]{2,})+[0-9]*$"


def _is_plain(texts: pa.Array) -> bool:
    """Return whether `texts` hold only `_PLAIN_BYTES`, in which case each is its own canonical spelling."""
    data, starts, _ = get_key_buffers(texts)
    return not data[starts[0] : starts[-1]].tobytes().translate(None, _PLAIN_BYTES)


def _match_pattern(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def _is_case_sensitive(levels: pa.Array) -> bool:
    """Return whether `levels` look like base64 or base62 identifiers."""
    is_identifier = _match_pattern(levels, _IRREGULAR_CASE) & ~_match_pattern(levels, _CAMEL_CASE + "| ")
    return bool(is_identifier.sum() > max(10, len(levels) // 4))


def _find_padded_width(levels: list[str]) -> int:
    """Return the width of `levels` if all are zero-padded numbers of one width, such as postal codes, and else 0."""
    widths = set(map(len, levels))
    if len(widths) != 1 or not "".join(levels).isdecimal():
        return 0
    width = widths.pop()
    return width if width > 1 and any(level.startswith("0") for level in levels) else 0


def _find_flag_codes(codes_by_level: dict[str, int]) -> dict[str, int]:
    """Return the code of each spelling of true and false if the non-null levels are those of a flag column."""
    if len(codes_by_level) > 4:
        return {}
    true_levels = [level for level in codes_by_level if level.lower() in _TRUE_SPELLINGS]
    false_levels = [level for level in codes_by_level if level.lower() in _FALSE_SPELLINGS]
    if len(true_levels) > 1 or len(false_levels) > 1:
        return {}
    flag_levels = true_levels + false_levels
    # Beside a third level, 0 and 1 are numbers and F and T are initials. Only whole words are still truth values.
    has_both_words = sum(len(level) > 1 for level in flag_levels) == 2
    if len(flag_levels) < len(codes_by_level) and not has_both_words:
        return {}
    true_codes = {spelling: codes_by_level[level] for level in true_levels for spelling in _TRUE_SPELLINGS}
    return true_codes | {spelling: codes_by_level[level] for level in false_levels for spelling in _FALSE_SPELLINGS}


@dataclass(frozen=True)
class _ColumnTraits:
    """What the levels show about a column. For a large dictionary they come from an evenly spaced sample."""

    is_plain: bool  # a plain text can match no level but itself
    is_case_sensitive: bool
    has_only_integers: bool
    padded_width: int
    date_order: DateOrder | None
    flag_codes: dict[str, int]
    case_conversions: list[Callable[[pa.Array], pa.Array]]  # those that leave some level unchanged


class LevelMatcher:
    """Finds levels of a text `dictionary` under any spelling. It may be called from several threads.

    Inexact matches consider only the first `level_count` levels, by default all present ones. `match_nulls` lets null
    spellings match the only one among the levels; pass False for join keys, where an empty key matches nothing
    and `007` matches the level `7` of a column of integers.
    Nothing is computed until a text has no exact match.
    """

    def __init__(self, dictionary: Dictionary, level_count: int | None = None, match_nulls: bool = True) -> None:
        self.dictionary = dictionary
        self._level_count = len(dictionary) if level_count is None else level_count
        self._match_nulls = match_nulls

    def find(self, texts: pa.Array) -> np.ndarray:
        """Return the code of each of `texts`, or -1."""
        return self.fill_unseen(texts, self.dictionary.find(texts), -1)

    def find_or_next(self, texts: pa.Array) -> np.ndarray:
        """Return the code of each of `texts`, or the first code that no level has."""
        return self.fill_unseen(texts, self.dictionary.find_or_next(texts), len(self.dictionary))

    def add(self, texts: pa.Array) -> np.ndarray:
        """Return the code of each of `texts`, adding to the dictionary those that match no level."""
        codes = self.find(texts)
        rows = np.flatnonzero(codes < 0)
        if len(rows):
            codes[rows] = self.dictionary.add(texts.take(rows))
        return codes

    def canonicalize_texts(self, texts: pa.Array) -> pa.Array:
        """Return `texts` with each that matches a level replaced by that level's own spelling."""
        codes = self.find(texts)
        is_found = codes >= 0
        return pc.replace_with_mask(
            texts, pa.array(is_found), self.dictionary.get_texts(codes[is_found]).cast(texts.type)
        )

    def fill_unseen(self, texts: pa.Array, codes: np.ndarray, absent: int) -> np.ndarray:
        """Overwrite each of `codes` that equals `absent` with the code of an equivalent level, and return `codes`."""
        rows = np.flatnonzero(codes == absent)
        if not len(rows) or not self._level_count:
            return codes
        if not self._match_nulls and self._traits.has_only_integers:
            rows = self._fill_padded_keys(texts, codes, rows)
            if not len(rows):
                return codes
        if self._traits.is_plain and _is_plain(texts):
            if self._null_code < 0:
                return codes
            starts = get_key_buffers(texts)[1]
            rows = rows[starts[rows + 1] - starts[rows] <= _MAX_PLAIN_NULL_LENGTH]
            if not len(rows):
                return codes
        matched = self._find_equivalent(texts if len(rows) == len(texts) else texts.take(rows))
        codes[rows] = np.where(matched < 0, absent, matched)
        return codes

    def _fill_padded_keys(self, texts: pa.Array, codes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Set the `codes` of those `rows` of `texts` that are a level with added leading zeros. Return the others."""
        data, starts, _ = get_key_buffers(texts)
        is_padded = data.take(starts[rows], mode="clip") == ord("0")
        if self._traits.padded_width or not is_padded.any():
            return rows
        matched = np.full(len(rows), -1, np.int32)
        matched[is_padded] = self._find_known(remove_leading_zeros(texts.take(rows[is_padded])))
        codes[rows[matched >= 0]] = matched[matched >= 0]
        return rows[matched < 0]

    def refuse_ambiguous_nulls(self, cells: pa.Array) -> None:
        """Raise `CellError` if a null among `cells`, a pandas column, may have been any of several levels."""
        if not cells.null_count or len(self.null_levels) < 2:
            return
        if is_one_of(read_texts(cells), NULL_SPELLINGS).any():  # pandas did not convert these, so the nulls are real
            return
        raise CellError(
            pc.index(cells.is_null(), True).as_py(),
            f"is NaN, which pandas gives for each of the training levels {', '.join(map(repr, self.null_levels))}. "
            "Read the file with keep_default_na=False, or pass an empty string for an empty cell. "
            "To an MLflow server, send JSON rather than CSV",
        )

    def may_hold_dates(self) -> bool:
        """Return whether one of the first levels is a date. It is cheap, and False rules out a column of dates."""
        levels = self.dictionary.get_texts()[: min(self._level_count, 4)].to_pylist()
        return any(re.match(f"{YEAR_FIRST_DATE}|{YEAR_LAST_DATE}", level) for level in levels)

    def refuse_ambiguous_dates(self, cells: pa.Array) -> None:
        """Raise `CellError` if a date among `cells` cannot be compared with the levels without guessing its month."""
        order = self._traits.date_order
        if order not in ("year first", "unknown"):
            return
        texts = read_texts(cells)
        is_ambiguous = _match_pattern(texts, YEAR_LAST_DATE if order == "year first" else YEAR_FIRST_DATE)
        if not is_ambiguous.any():
            return
        is_ambiguous = is_ambiguous & (self._find_known(texts) < 0)
        if is_ambiguous.any():
            row = int(is_ambiguous.argmax())
            example = next(
                level for level in self.dictionary.get_texts()[:32].to_pylist() if level not in self.null_levels
            )
            raise CellError(
                row,
                f"holds {texts[row].as_py()[:60]!r}, and training had dates like {example!r}. "
                "The order of day and month is never guessed: write the dates as in training",
            )

    @cached_property
    def null_levels(self) -> dict[str, int]:
        """The code of each level that is empty or one of `NULL_SPELLINGS`."""
        spellings = ("", *NULL_SPELLINGS)
        codes = self._find_known(pa.array(spellings)).tolist()
        return {spelling: code for spelling, code in zip(spellings, codes, strict=True) if code >= 0}

    @cached_property
    def _null_code(self) -> int:
        return next(iter(self.null_levels.values())) if self._match_nulls and len(self.null_levels) == 1 else -1

    @cached_property
    def _traits(self) -> _ColumnTraits:
        step = max(1, self._level_count // _SAMPLE_LEVELS)
        codes = np.arange(0, self._level_count, step)
        codes = codes[~np.isin(codes, list(self.null_levels.values()))]
        sample = self.dictionary.get_texts(codes)
        levels = sample.to_pylist()
        padded_width = _find_padded_width(levels)
        flag_codes = _find_flag_codes(dict(zip(levels, codes.tolist(), strict=True)))
        is_indexed = self._level_count <= MAX_INDEXED_LEVELS
        inspected = self.dictionary.get_texts()[: self._level_count] if is_indexed else sample
        conversions = (pc.utf8_lower, pc.utf8_upper, pc.utf8_title)
        return _ColumnTraits(
            is_plain=_is_plain(inspected) and not padded_width and not flag_codes,
            is_case_sensitive=_is_case_sensitive(sample),
            has_only_integers=pc.match_substring_regex(sample, r"^-?\p{Nd}+$").false_count == 0,
            padded_width=padded_width,
            date_order=infer_date_order(levels),
            flag_codes=flag_codes,
            case_conversions=[convert for convert in conversions if pc.equal(convert(sample), sample).true_count],
        )

    @cached_property
    def _index(self) -> tuple[Dictionary, np.ndarray]:
        """The levels' canonical spellings, and the level of each: -1 where several share one, and as the last entry."""
        normalized = normalize_levels(
            move_year_first(self.dictionary.get_texts()[: self._level_count], self._traits.date_order)
        )
        spellings = Dictionary()
        indices = spellings.add(normalized if self._traits.is_case_sensitive else fold_case(normalized))
        level_codes = np.full(len(spellings) + 1, -1, np.int32)
        level_codes[indices] = np.arange(self._level_count)
        level_codes[np.flatnonzero(np.bincount(indices) > 1)] = -1
        return spellings, level_codes

    def _find_known(self, texts: pa.Array) -> np.ndarray:
        codes = self.dictionary.find(texts)
        codes[codes >= self._level_count] = -1
        return codes

    def _find_equivalent(self, texts: pa.Array) -> np.ndarray:
        traits = self._traits
        if traits.has_only_integers:
            texts = remove_point_grouping(texts)
        normalized = normalize_levels(move_year_first(texts, traits.date_order))
        if traits.padded_width:
            padded = pc.utf8_lpad(normalized, traits.padded_width, "0")
            normalized = pc.if_else(pc.ascii_is_decimal(normalized), padded, normalized)
        codes = (
            self._find_by_index(normalized)
            if self._level_count <= MAX_INDEXED_LEVELS
            else self._probe_case_variants(normalized)
        )
        exact = self._find_known(normalized)
        codes = np.where(exact < 0, codes, exact)
        if traits.flag_codes:
            indices = pc.index_in(pc.utf8_lower(normalized), pa.array([*traits.flag_codes], texts.type)).fill_null(-1)
            flag_codes = np.array([*traits.flag_codes.values(), -1])[indices.to_numpy()]
            codes = np.where(codes < 0, flag_codes, codes)
        if self._null_code >= 0:
            is_null = is_one_of(normalized, ("", *NULL_SPELLINGS))
            codes[is_null & (codes < 0)] = self._null_code
        return codes

    def _find_by_index(self, normalized: pa.Array) -> np.ndarray:
        spellings, level_codes = self._index
        if self._traits.is_case_sensitive:
            return level_codes[spellings.find(normalized)]
        codes = level_codes[spellings.find(fold_case(normalized))]
        rows = np.flatnonzero(codes >= 0)
        if len(rows):  # `aB3x` and `Ab3X` are two identifiers, even in a column with few of them
            rows = rows[_match_pattern(normalized.take(rows), _IRREGULAR_CASE)]
        if len(rows):
            levels = normalize_levels(self.dictionary.get_texts(codes[rows]))
            differs = pc.not_equal(levels, normalized.take(rows).cast(levels.type)).to_numpy(zero_copy_only=False)
            codes[rows[differs & _match_pattern(levels, _IRREGULAR_CASE)]] = -1
        return codes

    def _probe_case_variants(self, normalized: pa.Array) -> np.ndarray:
        """Return the code of the only level that is a text in lower, upper or title case, or -1."""
        codes = np.full(len(normalized), -1, np.int32)
        is_ambiguous = np.zeros(len(normalized), bool)
        for convert in () if self._traits.is_case_sensitive else self._traits.case_conversions:
            converted = convert(normalized)
            if converted.equals(normalized):
                continue
            matched_codes = self._find_known(converted)
            is_ambiguous |= (matched_codes >= 0) & (codes >= 0) & (matched_codes != codes)
            codes = np.maximum(codes, matched_codes)
        codes[is_ambiguous] = -1
        return codes
