"""Writes the cells of a request to registers.

A *conversion* fills one register from one text column. It is a row of int64 with the fields below. Its *suspects* are
the sorted fingerprints of the texts that need the batch readers: other spellings of categories, and `data.missing`.
"""

import numpy as np

from zoo.scoring.plan import text_kernels
from zoo.scoring.plan.addresses import find_keys, view_address
from zoo_featurestore.runtime.jit import kernel

# COLUMN is the index among the request's text columns. CODE_REGISTER has the codes of the same column, or is -1.
MODE, COLUMN, REGISTER, CODE_REGISTER, SUSPECTS_ADDRESS, SUSPECT_COUNT, DICTIONARY = range(7)
CONVERSION_LENGTH = DICTIONARY + 7

# Modes that give a code: for exact matches only; also for unseen identifiers; also for unseen ISO dates.
KNOWN_CATEGORY, IDENTIFIER_CATEGORY, DATE_CATEGORY = range(3)
# Modes that give a number. The first recognizes no spelling.
UNRECOGNIZED, INTEGER, LOCAL_TIME, UTC_TIME, EPOCH_TIME = range(3, 8)


@kernel(allocates=False, forceinline=True)
def _is_suspect(conversion: np.ndarray, text: np.ndarray) -> bool:
    count = conversion[SUSPECT_COUNT]
    if not count:
        return False
    suspects = view_address(conversion[SUSPECTS_ADDRESS], count, np.uint32)
    fingerprint = text_kernels.compute_fingerprint(text)
    first = 0
    while count > 1:
        half = count >> 1
        first += half if suspects[np.uint64(first + half)] <= fingerprint else 0
        count -= half
    return suspects[first] == fingerprint


@kernel(allocates=False, forceinline=True)
def _convert_cell(conversion: np.ndarray, text: np.ndarray) -> float:
    """Return the value of a `text` that is not a known category, or NaN if it needs the batch readers."""
    mode = conversion[MODE]
    value = np.nan
    if mode == IDENTIFIER_CATEGORY:
        value = conversion[DICTIONARY] if text_kernels.is_normalized_identifier(text) else np.nan
    elif mode == DATE_CATEGORY:
        value = conversion[DICTIONARY] if text_kernels.is_normalized_date(text) else np.nan
    elif mode == INTEGER:
        value = text_kernels.parse_integer(text)
    elif mode >= LOCAL_TIME:
        value = text_kernels.parse_iso_time(text, mode != LOCAL_TIME)
        if mode == EPOCH_TIME and np.isnan(value):
            value = text_kernels.parse_epoch(text)
    return np.nan if np.isnan(value) or _is_suspect(conversion, text) else value


@kernel(allocates=False)
def _convert_column(
    conversion: np.ndarray,
    data: np.ndarray,
    starts: np.ndarray,
    codes: np.ndarray,
    hashes: np.ndarray,
    registers: np.ndarray,
) -> None:
    out = registers[conversion[REGISTER]]
    gives_codes = conversion[MODE] < UNRECOGNIZED
    if gives_codes:
        find_keys(conversion[DICTIONARY:], data, starts, 0, codes, hashes)
    for row in range(len(codes)):
        if gives_codes and codes[row] < conversion[DICTIONARY]:
            out[row] = codes[row]
        elif conversion[CODE_REGISTER] >= 0 and np.isnan(registers[conversion[CODE_REGISTER], row]):
            out[row] = np.nan
        else:
            out[row] = _convert_cell(conversion, data[starts[row] : starts[row + 1]])
    for row in range(len(codes), len(out)):
        out[row] = out[0]


@kernel
def read_texts(text: bytes, column_count: int, row_count: int, conversions: np.ndarray, registers: np.ndarray) -> int:
    """Apply `conversions` to `text`, which has `column_count` columns of `row_count` cells, each ended by a NUL byte.

    Return the number of results that are NaN because they need the batch readers, or -1 if a cell contains a NUL.
    """
    cell_count = column_count * row_count
    data = np.empty(len(text) + 8, np.uint8)
    starts = np.zeros(cell_count + 2, np.int64)
    cell_index = np.uint64(0)
    size = np.uint64(0)
    for index in range(len(text)):
        byte = text[index]
        data[size] = byte
        size += np.uint64(byte != 0)
        cell_index = min(cell_index + np.uint64(byte == 0), np.uint64(cell_count + 1))
        if not byte:
            starts[cell_index] = size
    if cell_index != cell_count:
        return -1
    codes = np.empty(row_count, np.int32)
    hashes = np.empty(row_count, np.int64)
    return _convert_columns(conversions, data, starts, codes, hashes, registers)


@kernel(allocates=False)
def _convert_columns(
    conversions: np.ndarray,
    data: np.ndarray,
    starts: np.ndarray,
    codes: np.ndarray,
    hashes: np.ndarray,
    registers: np.ndarray,
) -> int:
    unresolved_count = 0
    for index in range(len(conversions)):
        conversion = conversions[index]
        _convert_column(conversion, data, starts[conversion[COLUMN] * len(codes) :], codes, hashes, registers)
        for row in range(len(codes)):
            unresolved_count += int(np.isnan(registers[conversion[REGISTER], row]))
    return unresolved_count


@kernel(allocates=False)
def read_numbers(numbers: np.ndarray, register_rows: np.ndarray, limits: np.ndarray, registers: np.ndarray) -> bool:
    """Write `numbers`, one column after another, to `register_rows` of `registers`. An infinity is missing.

    Return whether a magnitude exceeds its column's entry of `limits`.
    """
    row_count = len(numbers) // len(register_rows)
    exceeds_limit = False
    for column in range(len(register_rows)):
        out = registers[register_rows[column]]
        for row in range(row_count):
            value = numbers[column * row_count + row]
            out[row] = np.nan if np.isinf(value) else value
            exceeds_limit |= abs(out[row]) > limits[column]
        for row in range(row_count, len(out)):
            out[row] = out[0]
    return exceeds_limit


@kernel
def list_unresolved_cells(row_count: int, conversions: np.ndarray, registers: np.ndarray, count: int) -> np.ndarray:
    """Return the flat (conversion, row) index of each of the `count` NaN results of `read_texts`."""
    positions = np.empty(count, np.int64)
    found_count = 0
    for index in range(len(conversions)):
        for row in range(row_count):
            if np.isnan(registers[conversions[index, REGISTER], row]):
                positions[found_count] = index * row_count + row
                found_count += 1
    return positions


def load_cell_kernels() -> None:
    """Load or compile the kernels of this module, by calling them on one placeholder cell."""
    registers = np.zeros((1, 1))
    conversions = np.zeros((0, CONVERSION_LENGTH), np.int64)
    read_texts(b"\0", 1, 1, conversions, registers)
    list_unresolved_cells(1, conversions, registers, 0)
    read_numbers(np.zeros(1), np.zeros(1, np.int64), np.zeros(1), registers)
