"""The compiled plan of a loaded model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from zoo.scoring.ensemble_step import EnsembleStep
from zoo.scoring.magnitude import MagnitudeCheck
from zoo.scoring.plan.cell_formats import UnsupportedRequestError
from zoo.scoring.plan.cell_kernels import load_cell_kernels
from zoo.scoring.plan.features import SourceCompiler
from zoo.scoring.plan.members import compile_ensemble
from zoo.scoring.plan.program import ProgramBuilder, Register, Workspace
from zoo.scoring.plan.reader import RequestReader
from zoo.scoring.plan.request_rows import RequestRows, wrap_rows
from zoo.scoring.request import MAX_PLAN_ROWS, RequestScores, count_rows
from zoo.scoring.row_source import RowSource
from zoo_featurestore.errors import UserError
from zoo_featurestore.features.base import Part
from zoo_featurestore.graph.event_checks import EventInputMonitor
from zoo_featurestore.readers.raw_batch import RawBatch

# A request is padded to the next of these row counts. From 64 on, trees are evaluated for 64 rows at once.
CAPACITIES = (1, 2, 4, 8, 16, 32, 64, 80, 100, 128, 192, 256, 384, 512, 768, MAX_PLAN_ROWS)
_CAPACITY_BY_ROW_COUNT = [min(size for size in CAPACITIES if size >= count) for count in range(MAX_PLAN_ROWS + 1)]
# The batch path reports these with the row and the column, or can read the request. A lone surrogate in a text is a
# ValueError, and an integer beyond float64 an OverflowError.
_BATCH_PATH_ERRORS = (UnsupportedRequestError, UserError, ValueError, OverflowError, pa.ArrowException)


@dataclass(frozen=True, slots=True)
class _CompiledSource:
    source: RowSource
    reader: RequestReader
    has_batch_steps: bool
    decoded_columns: set[str]


class ScoringPlan:
    """Scores small in-memory requests with `sources`, then `ensembles`, and returns their `output`. It is thread-safe.

    The constructor raises `PlanMemoryError` if the plan needs more than `max_bytes`.
    """

    def __init__(
        self,
        sources: Sequence[RowSource],
        ensembles: Sequence[EnsembleStep],
        output: str,
        magnitude_check: MagnitudeCheck,
        max_bytes: int,
    ) -> None:
        builder = ProgramBuilder(max_bytes)
        compilers = [SourceCompiler(source, builder) for source in sources]
        all_raw_columns = []
        outputs: dict[str, Register] = {}
        input_registers: dict[str, tuple[RowSource, Register]] = {}
        for source, compiler in zip(sources, compilers, strict=True):
            time_columns = [name for name in source.pipeline.raw_columns if source.spec.get_column_type(name) == "time"]
            all_raw_columns.append(compiler.compile_steps(time_columns if source.key_coverages else ()))
            outputs |= {name: compiler.registers[column] for name, column in source.outputs.items()}
            for name in filter(compiler.registers.__contains__, source.input_columns):
                input_registers.setdefault(name, (source, compiler.registers[name]))
        for step in ensembles:
            outputs[step.record.output] = compile_ensemble(step, outputs, builder)
        builder.reserve_memory(8 * builder.register_count * sum(CAPACITIES))
        self._program = builder.build_program(outputs[output])
        self._output_row = self._get_row(outputs[output])
        self._magnitude_check = magnitude_check
        self._sources = []
        for source, compiler, raw_columns in zip(sources, compilers, all_raw_columns, strict=True):
            reader = RequestReader(source, raw_columns, self._program, magnitude_check.get_limits())
            self._sources.append(_CompiledSource(source, reader, compiler.has_batch_steps, compiler.decoded_columns))
        self._input_rows = {name: self._get_row(register) for name, (_, register) in input_registers.items()}
        unseen_codes = {
            name: len(source.pipeline.dictionaries[name])
            for name, (source, _) in input_registers.items()
            if name in source.pipeline.dictionaries
        }
        self._category_names = list(unseen_codes)
        self._category_rows = np.array([self._input_rows[name] for name in unseen_codes], np.int64)
        self._unseen_codes = np.array(list(unseen_codes.values()), np.float64)[:, None]
        self._idle_workspaces: dict[int, list[Workspace]] = {capacity: [] for capacity in CAPACITIES}

    def _get_row(self, register: Register) -> int:
        return int(self._program.register_rows[register.index])

    def load_kernels(self) -> None:
        """Run the compiled calls on placeholder values, so that no request waits for a kernel to load or compile."""
        load_cell_kernels()
        if any(item.has_batch_steps for item in self._sources):
            return
        for capacity in (1, 64):
            workspace = Workspace(self._program, capacity)
            for call in workspace.calls:
                call()
            self._idle_workspaces[capacity].append(workspace)

    def score_request(
        self, data: Any, context: Mapping[str, Any] | None, max_row_count: int, count_unseen: bool
    ) -> RequestScores | None:
        """Return the scores of `data` and `context`, or None if the request must take the batch path.

        That is so for more than `max_row_count` rows, and for invalid input, which only the batch path reports.
        """
        try:
            rows = wrap_rows(data, max_row_count)
            if rows is not None:
                all_rows = [rows] * len(self._sources)
            elif 0 < (count_rows(data) or 0) <= max_row_count:
                all_rows = [item.reader.convert_table(data) for item in self._sources]
            else:
                return None
            row_count = all_rows[0].row_count
            if not 0 < row_count <= max_row_count or (context is not None and type(context) is not dict):
                return None
            capacity = _CAPACITY_BY_ROW_COUNT[row_count]
            idle_workspaces = self._idle_workspaces[capacity]
            try:
                workspace = idle_workspaces.pop()
            except IndexError:
                workspace = Workspace(self._program, capacity)
            try:
                workspace.row_count = row_count
                return self._run_request(all_rows, RequestRows(context) if context else None, workspace, count_unseen)
            finally:
                workspace.parts.clear()
                idle_workspaces.append(workspace)
        except _BATCH_PATH_ERRORS:
            return None

    def _run_request(
        self, all_rows: Sequence[RequestRows], context: RequestRows | None, workspace: Workspace, count_unseen: bool
    ) -> RequestScores | None:
        has_large_number = False
        event_batches = []
        for index, item in enumerate(self._sources):
            exceeds_limit, batch = item.reader.read_request(all_rows[index], context, workspace)
            has_large_number |= exceeds_limit
            if item.has_batch_steps:
                _start_part(item, batch, workspace)
            if batch and item.source.key_coverages:
                event_batches.append((item.source, batch))
        for call in workspace.calls:
            call()
        probability = workspace.registers[self._output_row, : workspace.row_count].copy()
        if math.isnan(sum(probability.tolist())):
            return None
        warnings = []
        for source, batch in event_batches:
            monitor = EventInputMonitor(source.key_coverages)
            monitor.update(batch, workspace.parts[source][0])
            monitor.finish()
            warnings += [text for text in monitor.get_warnings() if text not in warnings]
        if has_large_number:
            columns = {name: workspace.registers[row, : workspace.row_count] for name, row in self._input_rows.items()}
            warnings += self._magnitude_check.describe_columns(columns)
        return RequestScores(probability, self._count_unseen(workspace) if count_unseen else {}, warnings)

    def _count_unseen(self, workspace: Workspace) -> dict[str, int]:
        codes = workspace.registers.take(self._category_rows, axis=0)[:, : workspace.row_count]
        counts = (codes >= self._unseen_codes).sum(axis=1).tolist()
        return {name: count for name, count in zip(self._category_names, counts, strict=True) if count}


def _start_part(item: _CompiledSource, batch: RawBatch | None, workspace: Workspace) -> None:
    """Give `workspace` the raw columns of `batch` that the uncompiled steps of `item` read."""
    pipeline = item.source.pipeline
    overlays = pipeline.create_overlays(item.decoded_columns)
    values = {}
    if batch:
        for name in batch.batch:
            if pipeline.column_types[name] != "time":
                values[name] = pipeline.evaluator.encode_column(name, batch.read_typed(name), overlays)
    workspace.parts[item.source] = Part(values, overlays.get), overlays
