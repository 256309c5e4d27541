"""The interpreter of a plan's instructions.

A *register* is one row of a float64 (registers, rows) matrix, and holds one column: float64 represents codes, times
and float32 values exactly. A *block* is a range of registers whose memory holds a model's input or a dictionary's keys.
An instruction is a row of int64: the opcode, the output register, two input registers, and the opcode's parameters.

Every operation is exactly rounded, so it gives NumPy's bits. `exp` and `log` are not, and are left to NumPy.
"""

import numpy as np

from zoo.scoring.plan.addresses import find_keys, get_address, view_address
from zoo_featurestore.columns.binning import assign_bins
from zoo_featurestore.runtime.jit import kernel

OPCODE, OUTPUT, LEFT, RIGHT, PARAMETERS = range(5)
INSTRUCTION_LENGTH = 13

COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM, NEGATE, ABSOLUTE, COPY_SIGN = range(10)
CYCLE_INDEX = 10  # parameters: divisor, modulus
GATHER_FLOAT32 = 11  # parameters: the table's address and length
GATHER_FLOAT64 = 12
ASSIGN_BINS = 13  # parameters: a `BinSearchTable`, with an address and a length for each array
FIND_KEY = 14  # the left input is a block, and the right one two scratch registers; parameters: key bytes, dictionary
STORE_UINT8 = 15  # the output is a (columns, rows) block; parameter: column
STORE_INT32 = 16  # the output is a (rows, words) block; parameters: word index, words per row
STORE_INT64 = 17
STORE_FLOAT32 = 18  # floats are stored with one zero and one NaN, since keys are compared by bits
STORE_FLOAT64 = 19


@kernel(allocates=False, forceinline=True)
def _run_arithmetic(opcode: int, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    rows = range(np.uint64(len(out)))
    if opcode == COPY:
        for row in rows:
            out[row] = left[row]
    elif opcode == ADD:
        for row in rows:
            out[row] = left[row] + right[row]
    elif opcode == SUBTRACT:
        for row in rows:
            out[row] = left[row] - right[row]
    elif opcode == MULTIPLY:
        for row in rows:
            out[row] = left[row] * right[row]
    elif opcode == DIVIDE:
        for row in rows:
            out[row] = left[row] / right[row]
    elif opcode == MINIMUM:
        for row in rows:
            out[row] = right[row] if (right[row] < left[row]) | np.isnan(right[row]) else left[row]
    elif opcode == MAXIMUM:
        for row in rows:
            out[row] = right[row] if (right[row] > left[row]) | np.isnan(right[row]) else left[row]
    elif opcode == NEGATE:
        for row in rows:
            out[row] = -left[row]
    elif opcode == ABSOLUTE:
        for row in rows:
            out[row] = abs(left[row])
    else:
        for row in rows:
            out[row] = np.copysign(left[row], right[row])


@kernel(allocates=False, forceinline=True)
def _gather_values(table: np.ndarray, codes: np.ndarray, out: np.ndarray) -> None:
    """The last entry of `table` serves every larger code."""
    for row in range(np.uint64(len(out))):
        out[row] = table[np.uint64(max(min(int(codes[row]), len(table) - 1), 0))]


@kernel(allocates=False, forceinline=True)
def _assign_bins(parameters: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    cuts = view_address(parameters[0], parameters[1], np.float64)
    bin_lookup = view_address(parameters[2], parameters[3], np.uint32)
    origin = np.int64(parameters[4]).view(np.float64)
    min_distance = np.int64(parameters[5]).view(np.float64)
    max_distance = np.int64(parameters[6]).view(np.float64)
    assign_bins(values, (cuts, bin_lookup, origin, min_distance, max_distance, parameters[7], parameters[8]), out)


@kernel(allocates=False, forceinline=True)
def _find_key_codes(parameters: np.ndarray, block: np.ndarray, scratch: np.ndarray, out: np.ndarray) -> None:
    row_count = len(out)
    width = parameters[0]
    keys = view_address(get_address(block), max(row_count * width, 8), np.uint8)
    codes = view_address(get_address(scratch), row_count, np.int32)
    hashes = view_address(get_address(scratch) + 8 * row_count, row_count, np.int64)
    find_keys(parameters[1:], keys, hashes[:0], width, codes, hashes)
    for row in range(np.uint64(row_count)):
        out[row] = codes[row]


@kernel(allocates=False, forceinline=True)
def _store_words(opcode: int, parameters: np.ndarray, values: np.ndarray, block: np.ndarray) -> None:
    stride = np.uint64(parameters[1])
    address = get_address(block) + 4 * parameters[0]
    words = view_address(address, len(values) * parameters[1], np.int32)
    rows = range(np.uint64(len(values)))
    if opcode == STORE_INT32:
        for row in rows:
            words[row * stride] = np.int32(values[row])
        return
    for row in rows:
        value = np.nan if np.isnan(values[row]) else values[row] + 0.0
        if opcode == STORE_FLOAT32:
            words[row * stride] = np.float32(value).view(np.int32)
        else:
            bits = np.int64(value) if opcode == STORE_INT64 else np.float64(value).view(np.int64)
            words[row * stride] = bits
            words[row * stride + np.uint64(1)] = bits >> 32


@kernel(allocates=False)
def run_instructions(instructions: np.ndarray, registers: np.ndarray) -> None:
    """Run `instructions`, int64 (instructions, `INSTRUCTION_LENGTH`), in order on every row of `registers`."""
    row_count = registers.shape[1]
    rows = range(np.uint64(row_count))
    for index in range(len(instructions)):
        instruction = instructions[index]
        opcode = instruction[OPCODE]
        out = registers[instruction[OUTPUT]]
        left = registers[instruction[LEFT]]
        right = registers[instruction[RIGHT]]
        parameters = instruction[PARAMETERS:]
        if opcode < CYCLE_INDEX:
            _run_arithmetic(opcode, left, right, out)
        elif opcode == CYCLE_INDEX:
            for row in rows:
                out[row] = np.int64(left[row]) // parameters[0] % parameters[1]
        elif opcode == GATHER_FLOAT32:
            _gather_values(view_address(parameters[0], parameters[1], np.float32), left, out)
        elif opcode == GATHER_FLOAT64:
            _gather_values(view_address(parameters[0], parameters[1], np.float64), left, out)
        elif opcode == ASSIGN_BINS:
            _assign_bins(parameters, left, out)
        elif opcode == FIND_KEY:
            _find_key_codes(parameters, left, right, out)
        elif opcode == STORE_UINT8:
            column = view_address(get_address(out) + parameters[0] * row_count, row_count, np.uint8)
            for row in rows:
                column[row] = np.int32(left[row])
        else:
            _store_words(opcode, parameters, left, out)
