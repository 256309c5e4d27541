"""Updates one windowed step, period by period: new rows are looked up first, and added to the state afterwards.

A new row therefore sees only earlier periods, as it would in production, and never its own label.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from zoo_featurestore.columns.column import read_column_metadata, write_column_metadata
from zoo_featurestore.dataset.metadata import PeriodCounts
from zoo_featurestore.features.latest import Latest
from zoo_featurestore.features.period_merging import EXPIRED
from zoo_featurestore.features.period_spans import PeriodSpans, Span
from zoo_featurestore.features.window_update import WindowUpdate, read_spans
from zoo_featurestore.features.windowed import Windowed
from zoo_featurestore.graph.evaluator import Step
from zoo_featurestore.graph.new_columns import NewColumns
from zoo_featurestore.readers.times import compute_periods
from zoo_featurestore.storage.array_file import Pack, PackWriter

MAX_PERIOD_GROUPS = 4  # for a window over all periods, in which a few more or less make little difference


@dataclass(frozen=True)
class WindowStepUpdate:
    """The update of `step` with the rows of `columns`. Its `feature` was trained on `fitted_periods`."""

    step: Step
    feature: Windowed
    columns: NewColumns
    fitted_periods: Sequence[PeriodCounts]
    retention: int | None  # `data.last_periods`

    def append_rows(self) -> tuple[Pack, list[np.ndarray] | None]:
        """Return the updated state, and each partition's values, or None if they are those of the fitted state."""
        new_rows = self.columns.new_rows
        state = self.step.state
        calendar_periods = [counts.period for counts in self.fitted_periods]
        spans = read_spans(self.feature, state, calendar_periods, self.retention)
        groups = self._group_periods(spans)
        horizon = new_rows.table.spec.horizon_seconds if self.feature.reads_labels else 0
        values: dict[int, np.ndarray] = {}
        for group in groups:
            masks = [(periods >= group[0]) & (periods <= group[-1]) for periods in new_rows.periods]
            start_time = min(
                int(times[mask].min()) for times, mask in zip(new_rows.times, masks, strict=True) if mask.any()
            )
            last_final_period = self._find_last_period_before(start_time - horizon) if horizon else group[-1]
            if horizon or len(groups) > 1:
                self._fill_values(self._purge_state(state, spans, last_final_period), masks, values)
            new_period_count = sum(period > spans.spans[-1].last_period for period in group)
            spans, period_map = spans.append_span(Span(group[-1], new_period_count), last_final_period)
            earlier_state = state
            state = self._write_state(state, masks, spans, period_map)
            if earlier_state is not self.step.state:
                earlier_state.path.unlink()
        return state, [values[index] for index in self.columns.partitions] if values else None

    def _group_periods(self, spans: PeriodSpans) -> list[list[int]]:
        periods = [counts.period for counts in self.columns.new_rows.period_counts]
        group_count = len(periods)
        if not spans.retention and not isinstance(self.feature, Latest):
            group_count = min(group_count, MAX_PERIOD_GROUPS)
        return [group.tolist() for group in np.array_split(periods, group_count)]

    def _find_last_period_before(self, last_time: int) -> int:
        """Return the latest calendar period that has no second after `last_time`."""
        time = self.columns.new_rows.table.spec.time
        assert time
        return int(compute_periods(np.array([last_time + 1]), time.period)[0]) - 1

    def _purge_state(self, state: Pack, spans: PeriodSpans, last_period: int) -> Pack:
        """Return `state` without the spans that end after `last_period`, whose label windows overlap the rows'."""
        is_kept = np.array([span.last_period <= last_period for span in spans.spans])
        if is_kept.all():
            return state
        no_rows = [np.zeros(len(labels), bool) for labels in self.columns.new_rows.labels]
        return self._write_state(state, no_rows, spans, np.where(is_kept, np.arange(len(is_kept)), EXPIRED))

    def _fill_values(self, state: Pack, masks: Sequence[np.ndarray], values: dict[int, np.ndarray]) -> None:
        """Look up the rows that `masks` selects in `state`, and write the results to `values`, by partition."""
        lookup = self.feature.lookup(state, self.step.dependency_states)
        with PackWriter(self.columns.directory) as unused_state:
            rows = replace(self.columns.create_rows(self.step, unused_state), split=None)
            for index, mask in enumerate(masks):
                if mask.any():
                    partition_values = np.asarray(lookup(rows.part(index)))
                    np.copyto(values.setdefault(index, partition_values), partition_values, where=mask)

    def _write_state(
        self, state: Pack, masks: Sequence[np.ndarray], spans: PeriodSpans, period_map: np.ndarray
    ) -> Pack:
        def write_tables(writer: PackWriter) -> None:
            write_column_metadata(writer, read_column_metadata(state))
            rows = self.columns.create_rows(self.step, writer)
            WindowUpdate(self.feature, state, rows, masks, spans, period_map).write_state(writer)

        return self.columns.write_file(write_tables)
