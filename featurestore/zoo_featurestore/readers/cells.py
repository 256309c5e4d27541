"""Converts raw cells to categories, numbers and labels."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo_featurestore.columns.column import Tokens
from zoo_featurestore.columns.dictionary import get_key_buffers
from zoo_featurestore.readers.amounts import convert_to_literals
from zoo_featurestore.runtime.jit import kernel

MISSING_SPELLINGS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "-", "?", "<na>")
SPREADSHEET_ERRORS = (
    *("#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!", "#error!", "#field!"),
    *("#wert!", "#bezug!", "#zahl!", "#nv", "#valeur!", "#nombre!", "#nom?", "#¡div/0!", "#¡valor!", "#¡ref!", "#n/d"),
)
_LABELS = {"1": 1, "+1": 1, "true": 1, "t": 1, "yes": 1, "y": 1, "0": 0, "false": 0, "f": 0, "no": 0, "n": 0, "-1": -1}
_ZERO_EXPONENT = re.compile(r"(?<=\d)(\.0*)?[eE][-+]?0+$")  # NumPy writes 1 as `1.0e+00`
_MIN_DEDUPLICATED_ROWS = 64
_SPACE, _POINT, _ZERO, _UPPER_F, _UPPER_T, _LOWER_E = b" .0FTe"
_TEXT_TYPES = (pa.string(), pa.large_string())


class CellError(Exception):
    """The cell with index `row` has a `problem`. The caller adds the file and the column to the message."""

    def __init__(self, row: int, problem: str) -> None:
        self.row = row
        self.problem = problem


@dataclass(frozen=True)
class ParsedCells:
    """The result of parsing a column without raising for any cell."""

    values: np.ndarray  # float64, NaN where missing or invalid; seconds since 1970 for times
    invalid: np.ndarray  # bool: the cell is not missing, and cannot be read
    spreadsheet_error: np.ndarray  # bool: the cell is `#DIV/0!` or the like, which is missing and not invalid

    @classmethod
    def from_values(cls, values: np.ndarray) -> ParsedCells:
        """Wrap `values`, all of which are valid or missing."""
        return cls(values, np.zeros(len(values), bool), np.zeros(len(values), bool))

    @classmethod
    def from_wrong_type(cls, cells: pa.Array) -> ParsedCells:
        """Mark every non-null cell of `cells` as invalid."""
        invalid = cells.is_valid().to_numpy(zero_copy_only=False)
        return cls(np.full(len(cells), np.nan), invalid, np.zeros(len(cells), bool))


def parse_distinct(cells: pa.Array, parse: Callable[[pa.Array], ParsedCells]) -> ParsedCells:
    """Return `parse(cells)`, parsing each distinct cell once. `cells` has no nulls."""
    if len(cells) < _MIN_DEDUPLICATED_ROWS:
        return parse(cells)
    encoded = cells.dictionary_encode()
    codes = encoded.indices.to_numpy()
    parsed = parse(encoded.dictionary)
    if not parsed.invalid.any() and not parsed.spreadsheet_error.any():
        return ParsedCells.from_values(parsed.values[codes])
    return ParsedCells(parsed.values[codes], parsed.invalid[codes], parsed.spreadsheet_error[codes])


def is_one_of(cells: pa.Array, spellings: tuple[str, ...]) -> np.ndarray:
    """Return a mask of the text `cells` that equal one of `spellings`."""
    return pc.is_in(cells, pa.array(spellings, cells.type)).to_numpy(zero_copy_only=False)


def convert_distinct(cells: pa.Array, convert: Callable[[pa.Array], np.ndarray]) -> np.ndarray:
    """Return `convert(cells)`, converting each distinct cell once."""
    if len(cells) < _MIN_DEDUPLICATED_ROWS:
        return convert(cells)
    encoded = cells.dictionary_encode()
    codes = encoded.indices.to_numpy()
    try:
        return convert(encoded.dictionary)[codes]
    except CellError as error:
        raise CellError(int(np.argmax(codes == error.row)), error.problem) from None


@kernel(allocates=False)
def _is_canonical(data: np.ndarray, starts: np.ndarray) -> bool:
    """Return False if a string may have accents or outer whitespace, end in `.0` or `,0`, or be `True` or `FALSE`."""
    has_mark = False
    max_byte = np.uint8(0)
    for offset in range(np.uint64(starts[0]), np.uint64(starts[-1])):
        has_mark |= data[offset] | 2 == _POINT  # a comma differs from a point only in bit 1
        max_byte = max(max_byte, data[offset])
    if max_byte > 127:
        return False
    for row in range(len(starts) - 1):
        first = starts[row]
        last = starts[row + 1] - 1
        if last < first:
            continue
        first_byte = data[np.uint64(first)]
        last_byte = data[np.uint64(last)]
        may_be_boolean = ((first_byte == _UPPER_T) | (first_byte == _UPPER_F)) & (last_byte | 32 == _LOWER_E)
        if (first_byte <= _SPACE) | (last_byte <= _SPACE) | may_be_boolean:
            return False
        while has_mark and last > first and data[np.uint64(last)] == _ZERO:
            last -= 1
        if has_mark & (last_byte == _ZERO) & (data[np.uint64(last)] | 2 == _POINT):
            return False
    return True


def _format_decimals(cells: pa.Array) -> pa.Array:
    """Return decimals as text without trailing zeros or an exponent. Arrow's cast writes zero as `0E-10`."""
    digits = cells.cast(pa.string())
    has_exponent = pc.match_substring(digits, "E").fill_null(False)
    if has_exponent.true_count:
        encoded = digits.filter(has_exponent).dictionary_encode()
        expanded = pa.array([format(Decimal(text), "f") for text in encoded.dictionary.to_pylist()])
        digits = pc.replace_with_mask(digits, has_exponent, expanded.take(encoded.indices))
    return pc.replace_substring_regex(digits, r"\.0+$|(\.\d*[1-9])0+$", r"\1")


def _format_cells(cells: pa.Array) -> pa.Array:
    """Return `cells` of any type as the strings of a CSV export."""
    if pa.types.is_dictionary(cells.type):
        cells = _format_cells(cells.dictionary).take(cells.indices)
    elif pa.types.is_floating(cells.type):
        values = cells.to_numpy(zero_copy_only=False)
        is_integer = (values == np.floor(values)) & (np.abs(values) < np.float64(2**63))
        digits = pa.array(np.where(is_integer, values, 0).astype(np.int64)).cast(pa.string())
        cells = pc.if_else(is_integer, digits, pa.array(values, from_pandas=True).cast(pa.string()))
    elif pa.types.is_decimal(cells.type):
        cells = _format_decimals(cells)
    elif pa.types.is_timestamp(cells.type) or pa.types.is_time(cells.type):
        cells = pc.replace_substring_regex(cells.cast(pa.string()), r"\.0+($|[-+Z])", r"\1")
    elif pa.types.is_nested(cells.type):
        raise CellError(0, "holds lists; name it under multi in the recipe")
    elif cells.type not in _TEXT_TYPES:
        cells = cells.cast(pa.string())
    return cells.fill_null("") if cells.null_count else cells


def read_texts(cells: pa.Array, replace_no_break_spaces: bool = False) -> pa.Array:
    """Return the category of each of `cells`. `7069`, `7069.0` and ` 7069` are equal; `007` and `7` differ.

    With `replace_no_break_spaces`, a no-break space inside a cell becomes an ordinary one.
    """
    if cells.type not in _TEXT_TYPES or cells.null_count:
        cells = _format_cells(cells)
    if _is_canonical(*get_key_buffers(cells)[:2]):
        return cells
    encoded = cells.dictionary_encode()
    canonical = pc.utf8_trim_whitespace(pc.utf8_normalize(encoded.dictionary, "NFC"))
    if replace_no_break_spaces:
        canonical = pc.replace_substring_regex(canonical, r"[\x{a0}\x{202f}\x{2007}]", " ")
    canonical = pc.replace_substring_regex(canonical, r"^(-?\d+)(\.0+|,00?)$", r"\1")  # `1,000` may be a thousand
    is_boolean = pc.match_substring_regex(canonical, "^(True|TRUE|False|FALSE)$")
    return pc.if_else(is_boolean, pc.utf8_lower(canonical), canonical).take(encoded.indices)


def nullify_cells(cells: pa.Array, missing: Sequence[str]) -> pa.Array:
    """Return `cells` with null wherever the text of a cell is one of `missing`."""
    if not missing or pa.types.is_nested(cells.type) or pa.types.is_null(cells.type):
        return cells
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if cells.type == pa.string_view():
        cells = cells.cast(pa.large_string())
    is_listed = is_one_of(read_texts(cells), tuple(read_texts(pa.array(missing)).to_pylist()))
    return pc.if_else(is_listed, None, cells) if is_listed.any() else cells


def read_tokens(cells: pa.Array, separator: str) -> Tokens:
    """Return the tokens of multi-valued `cells`, which are lists, or strings to split at `separator`."""
    if not pa.types.is_nested(cells.type):
        cells = pc.split_pattern(_format_cells(cells), separator)
    items = cells.flatten()
    values = None
    if pa.types.is_struct(items.type):
        values = items.field(1).to_numpy().astype(np.float32)
        items = items.field(0)
    items = read_texts(items)
    is_filled = np.diff(get_key_buffers(items)[1]) > 0
    rows = np.repeat(np.arange(len(cells)), pc.list_value_length(cells).fill_null(0).to_numpy())[is_filled]
    return Tokens(
        np.bincount(rows, minlength=len(cells)),
        items.filter(is_filled),
        values if values is None else values[is_filled],
    )


def parse_numbers(cells: pa.Array, decimal: str | None) -> ParsedCells:
    """Parse `cells` as numbers, amounts or percentages. `decimal` is the decimal mark, or None if it is unknown.

    Infinities and spreadsheet errors are missing values.
    """
    if pa.types.is_temporal(cells.type) or pa.types.is_nested(cells.type):
        return ParsedCells.from_wrong_type(cells)
    if pa.types.is_dictionary(cells.type):
        return parse_numbers(cells.dictionary_decode(), decimal)
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        parsed = ParsedCells.from_values(cells.to_numpy(zero_copy_only=False).astype(np.float64))
    elif cells.type in _TEXT_TYPES:
        parsed = _parse_number_texts(cells, decimal)
    elif pa.types.is_decimal(cells.type):  # Arrow's direct cast to float64 is not correctly rounded
        parsed = _parse_number_texts(cells.cast(pa.string()), ".")
    else:
        parsed = _parse_number_texts(_format_cells(cells), decimal)
    parsed.values[np.isinf(parsed.values)] = np.nan
    return parsed


def read_numbers(cells: pa.Array, decimal: str | None) -> np.ndarray:
    """Return the float64 values of `parse_numbers`, or raise `CellError` for the first invalid cell."""
    parsed = parse_numbers(cells, decimal)
    if not parsed.invalid.any():
        return parsed.values
    row = int(parsed.invalid.argmax())
    if pa.types.is_temporal(cells.type) or pa.types.is_nested(cells.type):
        raise CellError(row, f"holds {cells.type}, not numbers")
    cell = str(cells[row].as_py())
    single_cell = pa.array([cell])
    if any(not parse_numbers(single_cell, mark).invalid[0] for mark in ".,"):
        advice = 'Set decimal = "," or "." in the recipe'
    else:
        advice = "Correct the cell, list its text under missing, or take the column out of numeric"
    raise CellError(row, f"holds {cell[:60]!r}, which is not clearly a number. {advice}")


def read_counts(cells: pa.Array, decimal: str | None) -> np.ndarray:
    """Return `read_numbers` of `cells` that count something. Without a `decimal` mark, `1,424` is 1424."""
    if decimal is None and cells.type in _TEXT_TYPES and pc.match_substring(cells, ",").true_count:
        is_grouped = pc.match_substring_regex(cells, r"^\s*[1-9]\d{0,2}(,\d{3})+\s*$")
        cells = pc.if_else(is_grouped, pc.replace_substring(cells, ",", ""), cells)
    return read_numbers(cells, decimal)


def _nullify_empty(cells: pa.Array) -> pa.Array:
    if cells.null_count or cells.offset:
        return pc.if_else(pc.equal(pc.binary_length(cells), 0), None, cells)
    starts = get_key_buffers(cells)[1]
    is_filled = pa.py_buffer(np.packbits(starts[1:] > starts[:-1], bitorder="little"))
    return pa.Array.from_buffers(cells.type, len(cells), [is_filled, *cells.buffers()[1:]])


def _parse_number_texts(cells: pa.Array, decimal: str | None) -> ParsedCells:
    if decimal != ",":
        with suppress(pa.ArrowInvalid):  # nearly every file holds plain numbers and empty cells
            values = _nullify_empty(cells).cast(pa.float64())
            return ParsedCells.from_values(values.to_numpy(zero_copy_only=False, writable=True))
    return parse_distinct(_format_cells(cells), lambda distinct: _parse_formatted_numbers(distinct, decimal))


def _parse_formatted_numbers(cells: pa.Array, decimal: str | None) -> ParsedCells:
    lowered = pc.utf8_lower(pc.utf8_trim_whitespace(cells))
    spreadsheet_error = is_one_of(lowered, SPREADSHEET_ERRORS)
    is_missing = is_one_of(lowered, MISSING_SPELLINGS) | spreadsheet_error
    literals = convert_to_literals(pc.if_else(is_missing, None, lowered), decimal)
    invalid = literals.is_null().to_numpy(zero_copy_only=False) & ~is_missing
    values = literals.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
    return ParsedCells(values, invalid, spreadsheet_error)


def read_labels(cells: pa.Array) -> np.ndarray:
    """Return `cells` as int8 labels: 1, 0, or -1 where the file has that for the negative class."""

    def parse_labels(distinct: pa.Array) -> np.ndarray:
        spellings = [_ZERO_EXPONENT.sub("", spelling) for spelling in distinct.to_pylist()]
        for row, spelling in enumerate(spellings):
            if spelling.lower() not in _LABELS:
                raise CellError(
                    row,
                    f"holds {spelling[:60]!r}, and a label is 0/1, -1/1, true/false or yes/no. "
                    "Correct it, exclude such rows with where, or write label = { expr = ... }",
                )
        return np.array([_LABELS[spelling.lower()] for spelling in spellings], np.int8)

    return convert_distinct(read_texts(cells), parse_labels)
