"""Infers each sampled column's type from its cells and its name, tolerating a few invalid cells."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo.autoconfig.column_names import ColumnName
from zoo.autoconfig.integer_encoding import LOW_CARDINALITY, IntegerEncoding, select_integer_encoding
from zoo.autoconfig.sampling import Sample
from zoo.autoconfig.time_formats import InferredTimes, infer_times, select_probe
from zoo_featurestore.columns.column import ColumnType
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers import cells, dialect
from zoo_featurestore.readers.cells import ParsedCells
from zoo_featurestore.readers.schema import FileSpec, TimeSpec

MAX_INVALID_FRACTION = 0.02
MAX_PLACEHOLDERS = 3  # distinct words, such as `unknown`, that may stand for a missing value in any number of rows

_CODE_SPELLING = r"^(0\d+|\d{16,}|\d+e\d{3,})$"  # leading zeros, more digits than float64 holds, or hexadecimal


@dataclass(frozen=True, eq=False)
class ColumnProfile:
    """The sampled `cells` of one column, and the statistics derived from them."""

    name: str  # normalized by `normalize_name`
    header: str
    cells: pa.Array
    spec: FileSpec  # holds the types that the user has declared
    decimal: str | None
    time_hint: TimeSpec  # the zone, and the format that the user has given, if any

    @cached_property
    def naming(self) -> ColumnName:
        """What the header suggests."""
        return ColumnName(self.header)

    @cached_property
    def texts(self) -> pa.Array:
        """The canonical text of each cell. Nested cells are not compared: each counts as distinct."""
        is_nested = pa.types.is_nested(self.cells.type)
        return cells.read_texts(pa.array(np.arange(len(self.cells))) if is_nested else self.cells)

    @cached_property
    def probe(self) -> pa.Array:
        """A few evenly spaced `texts` that are not missing."""
        return select_probe(self.texts)

    @cached_property
    def _dictionary_array(self) -> pa.DictionaryArray:
        return self.texts.dictionary_encode()

    @property
    def codes(self) -> np.ndarray:
        """Each row's index into `distinct_texts`."""
        return self._dictionary_array.indices.to_numpy()

    @property
    def distinct_texts(self) -> pa.Array:
        """The distinct `texts`, in order of first occurrence."""
        return self._dictionary_array.dictionary

    @property
    def cardinality(self) -> int:
        """The number of distinct `texts`."""
        return len(self.distinct_texts)

    @cached_property
    def is_missing(self) -> np.ndarray:
        """A mask of the rows whose cell is empty or a spelling of a missing value."""
        spellings = (*cells.MISSING_SPELLINGS, *cells.SPREADSHEET_ERRORS)
        return cells.is_one_of(pc.utf8_lower(self.distinct_texts), spellings)[self.codes]

    @cached_property
    def numbers(self) -> np.ndarray | None:
        """The cells as float64, with NaN where missing or invalid. None if too many cells are invalid."""
        if pa.types.is_nested(self.cells.type) or pa.types.is_temporal(self.cells.type):
            return None
        decimal = self.decimal if is_text(self.cells) else "."
        if not is_mostly_numeric(self.probe):
            return None
        parsed = self._parse_numbers(decimal)
        if decimal is None and parsed.invalid.any():
            self._check_decimal_mark(parsed)
        return parsed.values if self.tolerates_invalid_cells(parsed) else None

    def _parse_numbers(self, decimal: str | None) -> ParsedCells:
        parsed = cells.parse_numbers(self.distinct_texts, decimal)
        return ParsedCells(parsed.values[self.codes], parsed.invalid[self.codes], parsed.spreadsheet_error[self.codes])

    def _check_decimal_mark(self, parsed: ParsedCells) -> None:
        """Refuse a column of numbers that has cells like `1,234`, when no cell of the file shows the decimal mark."""
        for mark in ".,":
            with_mark = self._parse_numbers(mark)
            is_ambiguous = parsed.invalid & ~with_mark.invalid
            if is_ambiguous.any() and self.tolerates_invalid_cells(with_mark):
                raise UserError(
                    f"Column {self.header!r} holds {self.texts[int(is_ambiguous.argmax())].as_py()!r}, whose "
                    "separator may be the decimal mark or group thousands. Name the decimal mark: "
                    "--set data.decimal=, or --set data.decimal=."
                )

    def tolerates_invalid_cells(self, parsed: ParsedCells) -> bool:
        """Return whether the invalid cells of `parsed` are errors in a column of its type, and not categories."""
        is_valid = ~np.isnan(parsed.values)
        valid_count = np.count_nonzero(is_valid)
        invalid_count = np.count_nonzero(parsed.invalid)
        if not invalid_count:
            return bool(valid_count)
        invalid_texts = self.texts.filter(parsed.invalid).unique()
        has_digits = pc.any(pc.match_substring_regex(invalid_texts, r"\d")).as_py()
        is_rare = invalid_count <= max(2, MAX_INVALID_FRACTION * valid_count) and 4 * invalid_count < valid_count
        if len(np.unique(parsed.values[is_valid])) <= LOW_CARDINALITY:
            return bool(is_rare and invalid_count <= 2)  # a recurring `5+` beside 1 to 4 is a category
        are_placeholders = len(invalid_texts) <= MAX_PLACEHOLDERS and not has_digits and invalid_count < valid_count
        return bool(is_rare or are_placeholders)

    @property
    def has_invalid_numbers(self) -> bool:
        """Whether any cell is neither missing nor a number."""
        return self.numbers is None or bool((np.isnan(self.numbers) & ~self.is_missing).any())

    @cached_property
    def is_integer(self) -> bool:
        """Whether every valid cell is a whole number."""
        return self.numbers is not None and not (np.nan_to_num(self.numbers) % 1).any()

    @cached_property
    def is_formatted_amount(self) -> bool:
        """Whether the numbers have a currency sign, a percent sign or thousands separators."""
        return pc.any(pc.match_substring_regex(self.probe, r"\p{Sc}|%|\d,\d{3}")).as_py()

    @cached_property
    def times(self) -> InferredTimes | None:
        """The cells as times, or None if the column holds something else."""
        has_full_years = pc.all(pc.match_substring_regex(self.probe, r"\d{4}")).as_py()
        if self.naming.is_code and not self.naming.is_time and not has_full_years:
            return None  # a version such as 1.2.10 also reads as a date
        column = self.cells if pa.types.is_temporal(self.cells.type) else self.texts
        inferred = infer_times(column, self.time_hint, self.naming.is_time)
        if inferred is None or not inferred.valid_count:
            return None
        # Dates that fail in bulk remain dates, so that they are refused by line instead of becoming categories.
        is_time = self.naming.is_time or has_full_years or self.tolerates_invalid_cells(inferred.parsed)
        return inferred if is_time else None

    @cached_property
    def list_separator(self) -> str | None:
        """The separator of a multi-valued column, which has fewer distinct tokens than distinct cells."""
        if self.name in self.spec.multi or pa.types.is_nested(self.cells.type):
            return self.spec.multi.get(self.name, " ")
        for separator in "|;, ":
            lists = pc.split_pattern(self.distinct_texts, separator)
            tokens = lists.flatten()
            min_mean_length = 3 if separator == " " else 1.5
            is_long = len(tokens) > min_mean_length * self.cardinality
            is_ragged = np.ptp(lists.value_lengths()) > 0
            if is_long and is_ragged and len(tokens.unique()) < 0.8 * self.cardinality:
                return separator
        return None

    @property
    def is_declared(self) -> bool:
        """Whether the user has listed the column under `numeric`, `multi` or `categorical`."""
        return self.name in (*self.spec.numeric, *self.spec.multi, *(getattr(self.spec, "categorical", None) or ()))

    @cached_property
    def integer_encoding(self) -> IntegerEncoding | None:
        """How models receive a column of whole numbers, or None for any other column."""
        if self.numbers is None or not self.is_integer:
            return None
        if self.is_formatted_amount:
            return IntegerEncoding.NUMBER
        return select_integer_encoding(self.numbers[~np.isnan(self.numbers)], self.naming)

    @cached_property
    def column_type(self) -> ColumnType:
        """The declared type, or else the inferred one."""
        if self.is_declared:
            return self.spec.get_column_type(self.name)
        if pa.types.is_nested(self.cells.type):
            return "multi"
        if self.times:
            return "time"
        if self.numbers is None:
            return "multi" if self.list_separator else "level"
        if pc.any(pc.match_substring_regex(self.distinct_texts, _CODE_SPELLING)).as_py():
            return "level"
        return "level" if self.integer_encoding is IntegerEncoding.CATEGORY else "number"


def profile_columns(sample: Sample, get_time_hint: Callable[[str], TimeSpec]) -> dict[str, ColumnProfile]:
    """Return a profile of each column of `sample`, by normalized name. `get_time_hint` takes that name."""
    spec = sample.sources[0].spec
    decimal = spec.decimal or _infer_decimal_mark(sample)
    return {
        name: ColumnProfile(name, sample.get_header(name), column, spec, decimal, get_time_hint(name))
        for name, column in sample.columns.items()
    }


def is_text(column: pa.Array) -> bool:
    """Return whether `column` has a string type."""
    return column.type in (pa.string(), pa.large_string())


def is_mostly_numeric(probe: pa.Array) -> bool:
    """Return whether over a third of the cells of `probe` are numbers, under either decimal mark."""
    is_invalid = cells.parse_numbers(probe, ".").invalid
    if is_invalid.any():
        is_invalid = is_invalid & cells.parse_numbers(probe, ",").invalid
    return 3 * int(np.count_nonzero(~is_invalid)) > len(probe)


def _infer_decimal_mark(sample: Sample) -> str | None:
    """Return the decimal mark that the numeric columns of `sample` show, if any does."""
    numerals = []
    for column in filter(is_text, sample.columns.values()):
        if not is_mostly_numeric(select_probe(column.drop_null())):
            continue
        distinct = column.drop_null().unique()
        if not len(separated := distinct.filter(pc.match_substring_regex(distinct, r"\d[.,]\d"))[:200]):
            continue
        is_valid = [~cells.parse_numbers(separated, mark).invalid for mark in ".,"]
        is_numeral = is_valid[0] | is_valid[1]
        if is_numeral.mean() > 0.9:
            numerals += [re.sub(r"[^\d.,]", "", text).strip(".,") for text in separated.filter(is_numeral).to_pylist()]
    return dialect.detect_decimal_mark(numerals)
