"""Expands statistics into output columns, and compiles those into an `AggregationPlan` for one log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, product
from typing import NamedTuple

import numpy as np

from zoo_featurestore.errors import UserError
from zoo_featurestore.events import aggregation
from zoo_featurestore.events.aggregation import AggregationPlan
from zoo_featurestore.events.log import ParsedLog
from zoo_featurestore.events.log_schema import EventLogSchema
from zoo_featurestore.events.records import ACTION, EPOCH
from zoo_featurestore.events.schema import ALL, ANY, EventsSpec
from zoo_featurestore.events.statistics import MEASURE_KINDS, Measure, Scope, Statistic, parse_window_seconds
from zoo_featurestore.readers.times import compute_periods, format_period

MAX_PERIODS = 40
MAX_COLUMNS = 2_000


@dataclass(frozen=True)
class AggregationRequest:
    """The `statistics` of each scope, for each of `actions` (by default, all) and, in `recent`, each of `windows`."""

    statistics: Mapping[Scope, Sequence[Statistic]]
    actions: Sequence[str] = ()
    windows: Sequence[str] = ()


class _Read(NamedTuple):
    """A cell of the totals of the scan over `field`. The sort order is that of `AggregationPlan.reads`."""

    field: int
    cardinality: int
    slot: int
    cell: int


class _Operand(NamedTuple):
    window: int
    read: _Read


type _Ratio = tuple[_Operand | None, _Operand | None]  # None is the constant 1


class AggregationPlanner:
    """Resolves `request` against `log`. `column_names` lists the output columns.

    `fitted_names`, those of a trained model for an earlier version of `log`, selects the columns and their order.
    """

    def __init__(self, request: AggregationRequest, log: ParsedLog, fitted_names: Sequence[str] | None = None) -> None:
        self._fitted_names = fitted_names
        self._request = request
        self._log = log
        self._schema = log.load_schema()
        self._periods = _list_periods([self._schema, log.stored_schema or self._schema], log.spec)
        # A window shorter than the time resolution would always be empty.
        self._windows = [
            window for window in request.windows if parse_window_seconds(window) >= self._schema.time_resolution
        ]
        self._has_period_columns = bool(request.statistics.get("each_period"))
        self._ratios = self._expand_columns()
        self.column_names = list(self._ratios)

    def create_plan(self) -> AggregationPlan:
        """Return the plan that computes `column_names`. Each column with a `share` takes one pass over the log."""
        reads = sorted({operand.read for ratio in self._ratios.values() for operand in ratio if operand})
        read_indices = {read: index for index, read in enumerate(reads)}
        slot_count = len(self._schema.actions)
        scans = []
        weights = np.empty((0, slot_count))
        for (field, cardinality), group in groupby(reads, key=lambda read: (read.field, read.cardinality)):
            scan_reads = list(group)
            weight_offset = -1
            if any(read.cell == aggregation.MEAN_SHARE for read in scan_reads):
                weight_offset = len(weights)
                weights = np.concatenate([weights, self._compute_share_weights(field)])
            slot_mask = sum({1 << read.slot for read in scan_reads})
            read_start = read_indices[scan_reads[0]]
            scans.append([field, cardinality, weight_offset, slot_mask, read_start, read_start + len(scan_reads)])
        ratios = [
            [1 + operand.window * len(reads) + read_indices[operand.read] if operand else 0 for operand in ratio]
            for ratio in self._ratios.values()
        ]
        cell_count = aggregation.FIRST_PERIOD_CELL
        if self._has_period_columns:
            cell_count += aggregation.CELLS_PER_PERIOD * len(self._periods)
        period_ends = [self._get_period_start(period) for period in self._periods[1:]]
        return AggregationPlan(
            scans=np.array(scans, np.int64),
            reads=np.array([(read.slot, read.cell) for read in reads], np.int64),
            ratios=np.array(ratios, np.int64),
            window_seconds=np.array([0, *map(parse_window_seconds, self._windows)], np.int64),
            period_ends=np.array([*period_ends, aggregation.LAST_PERIOD_END], np.int64),
            action_slots=self._log.load_codebook().read_action_slots(),
            weights=weights,
            totals_shape=np.array([slot_count, cell_count]),
        )

    def _expand_columns(self) -> dict[str, _Ratio]:
        """Return the ratio of each column, by name. Duplicates and `x / x` are omitted."""
        suffixes = {"overall": [""], "each_period": self._format_periods(), "recent": self._windows}
        has_actions = len(self._schema.actions) > 1
        names: dict[_Ratio, str] = {}
        for scope, statistics in self._request.statistics.items():
            for statistic, action, (span, suffix) in product(
                statistics, self._select_actions(), enumerate(suffixes[scope])
            ):
                numerator = self._locate_operand(statistic.numerator, action, scope, span)
                denominator = self._locate_operand(statistic.denominator, action, scope, span)
                if numerator == denominator:
                    continue
                varies_by_action = has_actions and not all(measure.has_fixed_action for measure in statistic.measures)
                prefix = action if varies_by_action else ""
                names.setdefault((numerator, denominator), "_".join(filter(None, [prefix, statistic.name, suffix])))
        ratios = {name: ratio for ratio, name in names.items()}
        if self._fitted_names is not None:
            if absent_names := [name for name in self._fitted_names if name not in ratios]:
                raise UserError(f"--events lacks the period of the column {absent_names[0]!r}. Give the whole log.")
            return {name: ratios[name] for name in self._fitted_names}
        if not ratios:
            raise UserError("its statistics give no column. Change overall, each_period, recent or windows.")
        if len(ratios) > MAX_COLUMNS:
            raise UserError(f"it gives {len(ratios):,} columns, and the limit is {MAX_COLUMNS:,}. List fewer actions.")
        return ratios

    def _select_actions(self) -> Sequence[str]:
        if self._request.actions:
            return self._request.actions
        has_one_inferred_action = len(self._schema.actions) == 2 and not self._log.spec.actions
        return [ANY] if has_one_inferred_action else self._schema.actions

    def _format_periods(self) -> list[str]:
        if not self._has_period_columns:
            return []
        if len(self._periods) > MAX_PERIODS and self._fitted_names is None:
            raise UserError(
                f"each_period: the events span {len(self._periods):,} periods, and the limit is {MAX_PERIODS}. "
                "Set a longer time.period for the events, or use recent."
            )
        return [format_period(period, self._log.spec.time.period).replace("-", "").lower() for period in self._periods]

    def _locate_operand(self, measure: Measure | None, action: str, scope: Scope, span: int) -> _Operand | None:
        """`span` is the index of the period or of the window, depending on `scope`."""
        if measure is None:
            return None
        if measure.qualifier == ALL:
            scope = "overall"
        kind = MEASURE_KINDS[measure.kind]
        field = -1
        if kind.column_type:
            field = self._schema.get_field(measure.column, numeric=kind.column_type == "numeric")
        cardinality = self._schema.cardinalities[field] if kind.column_type == "categorical" else 0
        cell = kind.cell + measure.threshold
        if scope == "each_period":
            cell += aggregation.FIRST_PERIOD_CELL + span * aggregation.CELLS_PER_PERIOD
        slot = self._schema.get_action_slot(measure.qualifier if measure.has_fixed_action else action)
        window = span + 1 if scope == "recent" else 0
        return _Operand(window, _Read(field, cardinality, slot, cell))

    def _get_period_start(self, period: int) -> int:
        start = np.datetime64(format_period(period, self._log.spec.time.period), "s")
        return int(start.astype(np.int64)) - EPOCH

    def _compute_share_weights(self, field: int) -> np.ndarray:
        """Return float64 (categories, slots): 1 / the number of events of each code of `field` in the whole log."""
        if self._log.spec.row_time:
            raise UserError("share cannot be combined with row_time: it reads the whole log, including later events.")
        slot_count = len(self._schema.actions)
        action_slots = self._log.load_codebook().read_action_slots()
        flat_counts = np.zeros(self._schema.cardinalities[field] * slot_count, np.int64)
        for records in self._log.iter_records():
            np.add.at(flat_counts, records[:, field] * np.int64(slot_count) + action_slots.take(records[:, ACTION]), 1)
        counts = flat_counts.reshape(-1, slot_count)
        counts[:, 0] = counts.sum(axis=1)
        return 1 / np.maximum(counts, 1)


def _list_periods(schemas: Sequence[EventLogSchema], spec: EventsSpec) -> range:
    times = np.array([time for schema in schemas for time in (schema.first_time, schema.last_time)])
    periods = compute_periods(times + EPOCH, spec.time.period)
    return range(periods.min(), periods.max() + 1)
