"""Compiles the steps of one source. A step that has no compiled form becomes a call of its batch lookup."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from zoo.artifacts.model_config import Predictor
from zoo.scoring.plan import interpreter
from zoo.scoring.plan.conversions import ConversionCompiler
from zoo.scoring.plan.members import compile_member
from zoo.scoring.plan.program import Call, ProgramBuilder, Register, Workspace
from zoo.scoring.plan.reader import RawColumns
from zoo.scoring.row_source import RowSource
from zoo_featurestore.columns.column import PARTITION_ROWS, read_column_metadata
from zoo_featurestore.features.base import Lookup, Part, name_outputs
from zoo_featurestore.features.counts import Mean, Unique
from zoo_featurestore.features.crosses import Crosses
from zoo_featurestore.features.parsed_values import Elapsed, Ordinal, ParsingSettings
from zoo_featurestore.features.rowwise import Bins, Block, Clock, get_key_name
from zoo_featurestore.features.segments import Segments
from zoo_featurestore.features.target_encoding import History
from zoo_featurestore.graph.evaluator import Step
from zoo_featurestore.readers.times import SECONDS_PER_DAY

# For each part of the clock: the seconds for which it is constant, and the number of such units after which it repeats.
_CLOCK_CYCLES = {"hour": (3600, 24), "weekday": (SECONDS_PER_DAY, 7), "day": (SECONDS_PER_DAY, 146_097)}
_DTYPES = {"level": np.int32, "number": np.float64, "time": np.int64}
_BLOCK_OPCODES = {
    "level": interpreter.STORE_INT32,
    "number": interpreter.STORE_FLOAT64,
    "time": interpreter.STORE_INT64,
}
_CROSS_OPCODES = {"level": interpreter.STORE_INT32, "number": interpreter.STORE_FLOAT32}
_KEY_ONLY_KINDS = (Mean, Unique, History)  # their other inputs are read only by `fit`


@dataclass
class _Root:
    """A categorical column with `code_count` codes, and the columns that are functions of it, for each code."""

    register: Register
    code_count: int
    tables: dict[str, np.ndarray] = field(default_factory=dict)


class SourceCompiler:
    """Adds the steps of `source` to `builder`. `registers` then has each column that is not multi-valued."""

    def __init__(self, source: RowSource, builder: ProgramBuilder) -> None:
        self.registers: dict[str, Register] = {}
        self.has_batch_steps = False
        self._source = source
        self._pipeline = source.pipeline
        self._builder = builder
        predictors = [name for name, lookup in self._pipeline.lookups.items() if isinstance(lookup, Predictor)]
        self._column_types = dict.fromkeys(predictors, "number") | self._pipeline.column_types
        self._conversions = ConversionCompiler(source, builder)
        self._dtypes: dict[str, Any] = {}
        self._roots: dict[str, _Root] = {}  # of each column that is a root or a function of one
        self._last_batch_block: list[Register] = []
        text_steps = [step for step in self._pipeline.steps if step.feature.reads_text and not self._parses_cells(step)]
        text_inputs = {name for step in text_steps for name in step.input_producers}
        self.decoded_columns = text_inputs & self._pipeline.dictionaries.keys()

    def compile_steps(self, required_columns: Iterable[str]) -> RawColumns:
        """Compile every step, and return how to read the raw columns. The batch also gets `required_columns`."""
        numbers = {}
        batch_columns = set(required_columns)
        for name in self._pipeline.raw_columns:
            column_type = self._column_types[name]
            if column_type == "level":
                self._set_column(name, self._conversions.compile_category(name))
            elif column_type == "time":
                self._set_column(name, self._conversions.compile_time(name))
            elif column_type == "number":
                numbers[name] = self._builder.allocate_registers()
                self._set_column(name, numbers[name])
            if column_type == "multi" or name in self.decoded_columns:
                batch_columns.add(name)
        for step in self._pipeline.steps:
            if lookup := self._pipeline.lookups[step.name]:
                self._compile_step(step, lookup)
        self._roots.clear()
        return RawColumns(self._conversions.conversions, numbers, sorted(batch_columns))

    def _set_column(self, name: str, register: Register, dtype: Any = None) -> None:
        self.registers[name] = register
        self._dtypes[name] = dtype or _DTYPES[self._column_types[name]]
        if name in self._pipeline.dictionaries:
            self._roots[name] = _Root(register, len(self._pipeline.dictionaries[name]) + 1)

    def _parses_cells(self, step: Step) -> bool:
        feature: Any = step.feature
        return type(feature) in (Ordinal, Elapsed) and feature.of in self._pipeline.raw_columns

    def _compile_step(self, step: Step, lookup: Lookup) -> None:
        outputs = list(name_outputs(step.name, read_column_metadata(step.state)))
        if isinstance(lookup, Predictor):
            outputs = [step.name]  # a fit that is not also a feature records no column
        has_inputs = all(name in self.registers for name in step.input_producers)
        if has_inputs and self.decoded_columns.isdisjoint(outputs):
            if isinstance(lookup, Predictor):
                probability = compile_member(lookup, step.dependency_states, self.registers, self._builder)
                if probability is not None:
                    self._set_column(step.name, probability)
                    return
            elif self._compile_row_step(step, lookup) or self._tabulate_step(step, lookup, outputs):
                return
        self._add_batch_step(step, lookup, outputs)

    def _compile_row_step(self, step: Step, lookup: Lookup) -> bool:
        """Compile `step` if it is exactly one of the built-in row-wise kinds, and return whether it is."""
        feature: Any = step.feature
        kind = type(feature)
        if kind is Block:
            self._compile_key(step.name, feature.of, _BLOCK_OPCODES)
        elif kind is Crosses:
            for name, members in name_outputs(step.name, feature.read_crosses(step.state)).items():
                self._compile_key(name, members, _CROSS_OPCODES)
        elif kind is Segments:
            for name, member in name_outputs(step.name, dict(zip(feature.of, feature.of, strict=True))).items():
                self._compile_key(name, [feature.by, member], _CROSS_OPCODES)
        elif kind is Bins:
            self._set_column(step.name, self._builder.assign_bins(self.registers[feature.of], step.state["cuts"]))
            self._roots[step.name] = _Root(self.registers[step.name], len(step.state["cuts"]) + 2)
        elif kind is Clock:
            unit, period = _CLOCK_CYCLES[feature.part]
            table = np.asarray(lookup(Part({feature.of: unit * np.arange(period)}, lambda name: None)))
            index = self._builder.add_instruction(interpreter.CYCLE_INDEX, [self.registers[feature.of]], [unit, period])
            self._set_column(step.name, self._builder.gather_values(table, index), table.dtype)
        elif self._parses_cells(step):
            self._set_column(step.name, self._compile_parsed_value(feature, step))
        else:
            return False
        return True

    def _compile_key(self, name: str, members: Sequence[str], opcodes: Mapping[str, int]) -> None:
        if name in self._pipeline.dictionaries:
            columns = [(opcodes[self._column_types[member]], self.registers[member]) for member in members]
            self._set_column(name, self._builder.find_key(self._pipeline.dictionaries[name], columns))
            return
        (member,) = members  # one categorical column keeps its codes
        self._set_column(name, self.registers[member])
        if root := self._roots.get(member):
            self._roots[name] = root
            if member in root.tables:
                root.tables[name] = root.tables[member]

    def _compile_parsed_value(self, feature: Ordinal | Elapsed, step: Step) -> Register:
        value: Any = self.registers[feature.of]
        if self._column_types[feature.of] != "time":
            value = self._conversions.compile_parsed_value(feature, ParsingSettings.deserialize(step.state.meta))
        if isinstance(feature, Ordinal):
            return value
        seconds = self.registers[feature.until] - value if feature.until else value
        return seconds / SECONDS_PER_DAY

    def _tabulate_step(self, step: Step, lookup: Lookup, outputs: Sequence[str]) -> bool:
        """Evaluate `step` for every code if its inputs are functions of one root, and return whether they are."""
        feature: Any = step.feature
        inputs = [get_key_name(feature.by)] if type(feature) in _KEY_ONLY_KINDS else list(step.input_producers)
        root = self._roots.get(inputs[0]) if inputs else None
        reads_other_state = not step.dependency_states.keys() <= set(step.input_producers.values())
        has_multi_valued_output = any(self._column_types[name] == "multi" for name in outputs)
        if root is None or any(self._roots.get(name) is not root for name in inputs):
            return False
        if feature.reads_text or reads_other_state or has_multi_valued_output:
            return False
        self._builder.reserve_memory(8 * root.code_count * len(outputs))  # `root.tables`, until compilation ends
        chunks = []
        for start in range(0, root.code_count, PARTITION_ROWS):
            codes = np.arange(start, min(start + PARTITION_ROWS, root.code_count), dtype=np.int32)
            values = {name: root.tables[name][codes] if name in root.tables else codes for name in inputs}
            part = Part(values, lambda name: None)
            chunks.append(self._pipeline.evaluator.evaluate_batch(step.name, lookup, part, {}))
        for name in outputs:
            table = np.concatenate([np.asarray(chunk[name]) for chunk in chunks])
            self._set_column(name, self._builder.gather_values(table, root.register), table.dtype)
            root.tables[name] = table
            self._roots[name] = root
        return True

    def _add_batch_step(self, step: Step, lookup: Lookup, outputs: Sequence[str]) -> None:
        self.has_batch_steps = True
        inputs = {name: self.registers[name] for name in step.input_producers if name in self.registers}
        # A multi-valued input has no register, so batch steps run in their order in the pipeline.
        dependencies = [*inputs.values(), *self._last_batch_block]
        single_valued = [name for name in outputs if self._column_types[name] != "multi"]
        block = self._builder.allocate_registers(len(single_valued))
        evaluate = partial(self._pipeline.evaluator.evaluate_batch, step.name, lookup)
        batch_step = _BatchStep(self._source, evaluate, inputs, self._dtypes, single_valued, block)
        block.phase = self._builder.add_calls(dependencies, batch_step.bind_workspace)
        self._last_batch_block = [block]
        for index, name in enumerate(single_valued):
            self._set_column(name, Register(self._builder, block.index + index, block.phase))


@dataclass(frozen=True)
class _BatchStep:
    """Runs `evaluate` on the workspace's `Part` of `source`, and copies `outputs` to the registers from `block`."""

    source: RowSource
    evaluate: Callable[..., Mapping[str, Any]]
    inputs: Mapping[str, Register]
    dtypes: Mapping[str, Any]
    outputs: Sequence[str]
    block: Register

    def bind_workspace(self, workspace: Workspace) -> list[Call]:
        inputs = [(name, workspace.get_values(register), self.dtypes[name]) for name, register in self.inputs.items()]

        def evaluate_step() -> None:
            part, overlays = workspace.parts[self.source]
            for name, values, dtype in inputs:
                if name not in part.values:
                    part.values[name] = values[: workspace.row_count].astype(dtype)
            part.values |= self.evaluate(part, overlays)
            if self.outputs:
                workspace.set_values(self.block, [part[name] for name in self.outputs])

        return [evaluate_step]
