"""Builds a program: instructions for the interpreter, and the Python calls between them.

A *phase* is one call of the interpreter, followed by the Python calls whose inputs are then ready. Each operation is
put in the earliest possible phase, so the number of calls depends on the depth of the model and not on its width.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from zoo.scoring.plan import interpreter
from zoo_featurestore.columns.binning import build_search_table, compute_bins
from zoo_featurestore.columns.dictionary import Dictionary
from zoo_featurestore.features.base import Part
from zoo_featurestore.storage.array_checks import require_stored

_OPCODES = {
    np.add: interpreter.ADD,
    np.subtract: interpreter.SUBTRACT,
    np.multiply: interpreter.MULTIPLY,
    np.divide: interpreter.DIVIDE,
    np.minimum: interpreter.MINIMUM,
    np.maximum: interpreter.MAXIMUM,
    np.negative: interpreter.NEGATE,
    np.absolute: interpreter.ABSOLUTE,
    np.copysign: interpreter.COPY_SIGN,
}

type Call = Callable[[], object]
type Binder = Callable[[Workspace], list[Call]]  # returns calls on the arrays of one workspace


class PlanMemoryError(Exception):
    """The tables of a plan exceed its share of the memory budget."""


class Register(NDArrayOperatorsMixin):
    """A symbolic column, or the start of a block, which is ready in `phase`.

    Arithmetic, `clip` and NumPy ufuncs on it add operations to `builder`, so batch formulas compile as they are.
    """

    def __init__(self, builder: ProgramBuilder, index: int, phase: int) -> None:
        self.builder = builder
        self.index = index
        self.phase = phase

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Register:
        if method != "__call__" or keywords not in ({}, {"dtype": np.float64}):
            raise TypeError(f"{ufunc.__name__}.{method} with the keywords {list(keywords)} cannot be compiled")
        return self.builder.apply_ufunc(ufunc, inputs)

    def __bool__(self) -> bool:
        raise TypeError("a branch on a column's value cannot be compiled")

    def clip(self, minimum: float, maximum: float) -> Register:
        """Return the values limited to the interval from `minimum` to `maximum`."""
        bounded_below = self.builder.apply_ufunc(np.maximum, [self, minimum])
        return self.builder.apply_ufunc(np.minimum, [bounded_below, maximum])


class Workspace:
    """The registers of one request of at most `capacity` rows. Rows after `row_count` repeat the first row."""

    def __init__(self, program: Program, capacity: int) -> None:
        self.capacity = capacity
        self.row_count = 0
        # For each source, the columns that its uncompiled steps use, and the overlays of their dictionaries.
        self.parts: dict[object, tuple[Part, dict[str, Dictionary]]] = {}
        self.registers = np.zeros((len(program.register_rows), capacity))
        self._register_rows = program.register_rows
        for value, register in program.constants.items():
            self.get_values(register)[:] = value
        self.calls = [call for bind in program.binders for call in bind(self)]

    def get_values(self, register: Register) -> np.ndarray:
        """Return a view of `register`."""
        return self.registers[self._register_rows[register.index]]

    def get_block(self, block: Register, dtype: type[np.generic], shape: tuple[int, ...]) -> np.ndarray:
        """Return a view of `block` with `dtype` and `shape`."""
        return np.ndarray(shape, dtype, self.registers[self._register_rows[block.index] :].data)

    def set_values(self, block: Register, columns: Sequence[np.ndarray]) -> None:
        """Write `columns`, which have `row_count` rows, to consecutive registers from `block`."""
        values = self.get_block(block, np.float64, (len(columns), self.capacity))
        values[:, : self.row_count] = columns
        values[:, self.row_count :] = values[:, :1]


@dataclass(frozen=True)
class Program:
    """The calls of a plan, which each of `binders` binds to a workspace."""

    binders: Sequence[Binder]
    register_rows: np.ndarray  # the row of each register in the workspace's matrix
    constants: dict[float, Register]
    retained_arrays: Sequence[np.ndarray]  # those whose addresses are in instructions


class ProgramBuilder:
    """Collects operations whose tables take at most `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self.register_count = 0
        self._available_bytes = max_bytes
        self._constants: dict[float, Register] = {}
        self._retained_arrays: list[np.ndarray] = []
        self._gathers: dict[int, tuple[np.ndarray, Register]] = {}  # each look-up's table and codes, by its output
        self._read_indices: set[int] = set()
        self._instructions: dict[int, list[list[int]]] = defaultdict(list)
        self._binders: dict[int, list[Binder]] = defaultdict(list)
        self._ufunc_registers: dict[tuple[int, np.ufunc], list[int]] = defaultdict(list)

    def reserve_memory(self, byte_count: int) -> None:
        """Count `byte_count` against `max_bytes`, or raise `PlanMemoryError`."""
        self._available_bytes -= byte_count
        if self._available_bytes < 0:
            raise PlanMemoryError

    def retain_array(self, array: np.ndarray) -> tuple[int, int]:
        """Return the address and the length of the contiguous vector `array`, which the program keeps alive."""
        assert array.ndim == 1 and array.flags.c_contiguous
        self._retained_arrays.append(array)
        return array.ctypes.data, len(array)

    def retain_dictionary(self, dictionary: Dictionary) -> list[int]:
        """Return the key count of `dictionary`, then `retain_array` of each array of its hash table."""
        return [len(dictionary), *(item for array in dictionary.get_hash_table() for item in self.retain_array(array))]

    def allocate_registers(self, count: int = 1, phase: int = 0) -> Register:
        """Return the first of `count` new consecutive registers, which are ready in `phase`."""
        register = Register(self, self.register_count, phase)
        self.register_count += max(count, 1)
        return register

    def add_instruction(self, opcode: int, inputs: Sequence[Register], parameters: Sequence[int] = ()) -> Register:
        """Add an instruction on one or two `inputs`, and return its output."""
        self._read_indices.update(register.index for register in inputs)
        out = self.allocate_registers(phase=max(register.phase for register in inputs))
        self._instructions[out.phase].append([opcode, out.index, inputs[0].index, inputs[-1].index, *parameters])
        return out

    def add_calls(self, inputs: Sequence[Register], bind: Binder) -> int:
        """Add the Python calls that `bind` returns, after `inputs` are ready. Return the phase of their outputs."""
        phase = max((register.phase for register in inputs), default=0)
        self._read_indices.update(register.index for register in inputs)
        self._binders[phase].append(bind)
        return phase + 1

    def apply_ufunc(self, ufunc: np.ufunc, inputs: Sequence[Any]) -> Register:
        """Return `ufunc` of `inputs`, which are registers, numbers, or arrays of one number."""
        registers = [item if isinstance(item, Register) else self._get_constant(item) for item in inputs]
        if ufunc in _OPCODES:
            return self.add_instruction(_OPCODES[ufunc], registers)
        if "d->d" not in ufunc.types:
            raise TypeError(f"{ufunc.__name__} cannot be compiled")
        out = self.add_instruction(interpreter.COPY, registers)
        self._ufunc_registers[out.phase, ufunc].append(out.index)
        out.phase += 1
        return out

    def _get_constant(self, number: Any) -> Register:
        value = float(np.asarray(number).item())
        if value not in self._constants:
            self._constants[value] = self.allocate_registers()
        return self._constants[value]

    def gather_values(self, table: np.ndarray, codes: Register) -> Register:
        """Return `table[codes]`. The last entry serves every larger code. Consecutive look-ups become one."""
        if codes.index in self._gathers:
            code_table, codes = self._gathers[codes.index]
            table = table.take(code_table.astype(np.int64), mode="clip")
        with np.errstate(over="ignore"):
            narrow_table = table.astype(np.float32, copy=False)
        is_exact = np.array_equal(narrow_table, table, equal_nan=True)
        table = narrow_table if is_exact else table.astype(np.float64, copy=False)
        self.reserve_memory(table.nbytes)
        opcode = interpreter.GATHER_FLOAT32 if is_exact else interpreter.GATHER_FLOAT64
        out = self.add_instruction(opcode, [codes], [table.ctypes.data, len(table)])
        self._gathers[out.index] = table, codes
        return out

    def assign_bins(self, values: Register, cuts: np.ndarray) -> Register:
        """Return the bins of `values` under `cuts`, as `binning.assign_bins` gives them."""
        search_table = build_search_table(cuts)
        if values.index in self._gathers:
            table, codes = self._gathers[values.index]
            return self.gather_values(compute_bins(table, search_table), codes)
        padded_cuts, bin_lookup, *distances, shift, step_count = search_table
        arrays = [*self.retain_array(padded_cuts), *self.retain_array(bin_lookup)]
        parameters = [*arrays, *np.array(distances, np.float64).view(np.int64).tolist(), shift, step_count]
        return self.add_instruction(interpreter.ASSIGN_BINS, [values], parameters)

    def store_bytes(self, columns: Sequence[Register]) -> Register:
        """Return a block that holds `columns` as uint8 (columns, rows)."""
        block = self.allocate_registers(-(-len(columns) // 8))
        for index, column in enumerate(columns):
            self._add_store(interpreter.STORE_UINT8, column, block, index)
        return block

    def store_words(self, columns: Sequence[tuple[int, Register]]) -> tuple[Register, int]:
        """Return a (rows, words) block of `columns`, which are store opcodes with registers, and its words per row."""
        sizes = [2 if opcode in (interpreter.STORE_INT64, interpreter.STORE_FLOAT64) else 1 for opcode, _ in columns]
        word_count = sum(sizes)
        block = self.allocate_registers(-(-word_count // 2))
        word_index = 0
        for (opcode, column), size in zip(columns, sizes, strict=True):
            self._add_store(opcode, column, block, word_index, word_count)
            word_index += size
        return block, word_count

    def _add_store(self, opcode: int, column: Register, block: Register, *parameters: int) -> None:
        self._read_indices.add(column.index)
        block.phase = max(block.phase, column.phase)
        self._instructions[column.phase].append([opcode, block.index, column.index, column.index, *parameters])

    def find_key(self, dictionary: Dictionary, columns: Sequence[tuple[int, Register]]) -> Register:
        """Return `dictionary.find_or_next` of the keys that `store_words` builds from `columns`."""
        block, word_count = self.store_words(columns)
        require_stored(dictionary.width == 4 * word_count, "dictionary", f"must have keys of {4 * word_count} bytes")
        parameters = [dictionary.width, *self.retain_dictionary(dictionary)]
        return self.add_instruction(interpreter.FIND_KEY, [block, self.allocate_registers(2)], parameters)

    def build_program(self, output: Register) -> Program:
        """Return the program that computes `output`, without the look-ups that nothing reads.

        The operands of one ufunc in one phase move to adjacent rows, so that they share one call.
        """
        unused_indices = self._gathers.keys() - self._read_indices - {output.index}
        tables = [table for index, (table, _) in self._gathers.items() if index not in unused_indices]
        moved_indices = [index for indices in self._ufunc_registers.values() for index in indices]
        order = [*sorted(set(range(self.register_count)).difference(moved_indices)), *moved_indices]
        register_rows = np.argsort(order)
        calls = {phase: list(binders) for phase, binders in self._binders.items()}
        for (phase, ufunc), indices in self._ufunc_registers.items():
            rows = slice(register_rows[indices[0]], register_rows[indices[-1]] + 1)
            calls.setdefault(phase, []).append(partial(_bind_ufunc, ufunc, rows))
        binders: list[Binder] = []
        for phase in sorted({*self._instructions, *calls}):
            instructions = [
                item for item in self._instructions[phase] if item[interpreter.OUTPUT] not in unused_indices
            ]
            if instructions:
                binders.append(partial(_bind_instructions, _assemble_phase(instructions, register_rows)))
            binders += calls.get(phase, [])
        return Program(binders, register_rows, self._constants, [*self._retained_arrays, *tables])


def _assemble_phase(instructions: Sequence[Sequence[int]], register_rows: np.ndarray) -> np.ndarray:
    matrix = np.zeros((len(instructions), interpreter.INSTRUCTION_LENGTH), np.int64)
    for row, instruction in zip(matrix, instructions, strict=True):
        row[: len(instruction)] = instruction
    operands = matrix[:, interpreter.OUTPUT : interpreter.PARAMETERS]
    operands[:] = register_rows[operands]
    return matrix


def _bind_instructions(instructions: np.ndarray, workspace: Workspace) -> list[Call]:
    return [partial(interpreter.run_instructions, instructions, workspace.registers)]


def _bind_ufunc(ufunc: np.ufunc, rows: slice, workspace: Workspace) -> list[Call]:
    values = workspace.registers[rows].reshape(-1)
    return [partial(ufunc, values, values)]
