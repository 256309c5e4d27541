"""Adds the rows of an update to the tables of a fitted windowed feature, in the fitted fixed-point units.

An updated state serves only prediction rows. Its tables hold exactly their window, so a lookup sums all periods.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from zoo_featurestore.columns.column import PARTITION_ROWS
from zoo_featurestore.dataset.negative_sampling import correct_weights
from zoo_featurestore.features import period_sums
from zoo_featurestore.features.base import Feature, Rows
from zoo_featurestore.features.counts import Count, Mean, Since
from zoo_featurestore.features.fixed_point import BAND_PRECISION_BITS, INTEGER_SUM_BITS, Band, to_fixed_point
from zoo_featurestore.features.latest import Latest
from zoo_featurestore.features.period_merging import PeriodCells, merge_period
from zoo_featurestore.features.period_spans import METADATA_KEY, PeriodSpans, Span
from zoo_featurestore.features.rowwise import get_key_name
from zoo_featurestore.features.target_encoding import History, Likelihood
from zoo_featurestore.features.window_metadata import Window, WindowMetadata
from zoo_featurestore.features.windowed import Windowed, get_table_prefix
from zoo_featurestore.storage.array_checks import check_array, require_stored
from zoo_featurestore.storage.array_file import Pack, PackWriter

_APPENDABLE_KINDS = (Count, Mean, Since, Likelihood, History)  # distinct counts, for one, need the earlier rows
_BYTES_PER_MERGED_CELL = 72


def is_appendable(feature: Feature, state: Pack) -> bool:
    """Return whether new rows can be added to the fitted `state` of `feature` without the earlier rows."""
    if type(feature) not in _APPENDABLE_KINDS:
        return False
    return not isinstance(feature, Latest) or WindowMetadata.deserialize(state.meta).window == "past"


def read_spans(feature: Windowed, state: Pack, calendar_periods: Sequence[int], retention: int | None) -> PeriodSpans:
    """Return the spans of `state`, which was trained on `calendar_periods`. `retention` is `data.last_periods`."""
    metadata = WindowMetadata.deserialize(state.meta)
    if METADATA_KEY in state.meta:
        stored = PeriodSpans.deserialize(state.meta[METADATA_KEY])
        require_stored(len(stored.spans) == metadata.period_count, METADATA_KEY, "must have one span per period")
        return stored
    if len(calendar_periods) != metadata.unmerged_period_count:  # the stored periods are folds, which expire together
        empty_spans = [Span(calendar_periods[-1], 0)] * (metadata.period_count - 1)
        return PeriodSpans([*empty_spans, Span(calendar_periods[-1], len(calendar_periods))], retention)
    stored_periods = metadata.merge_periods(np.arange(len(calendar_periods), dtype=np.int16))
    sizes = np.bincount(stored_periods).tolist()
    spans = [Span(calendar_periods[end - 1], size) for end, size in zip(accumulate(sizes), sizes, strict=True)]
    if has_sliding_window(feature, metadata):
        window_length = 1 if metadata.window == "previous_period" else feature.last or 1
        length = window_length * len(calendar_periods) // len(spans)
        retention = min(length, retention or length)
    return PeriodSpans(spans, retention)


def has_sliding_window(feature: Windowed, metadata: WindowMetadata) -> bool:
    """Return whether the window of `feature` in effect in `metadata` has a fixed number of periods."""
    return metadata.window == "previous_period" or (metadata.window == "past" and feature.last is not None)


@dataclass(frozen=True)
class WindowUpdate:
    """The addition of those of `rows` that `masks` selects, by partition, to the fitted `state` of `feature`.

    The stored period p becomes `period_map[p]`, one of `spans`, and the new rows belong to the last of `spans`.
    """

    feature: Windowed
    state: Pack
    rows: Rows
    masks: Sequence[np.ndarray]
    spans: PeriodSpans
    period_map: np.ndarray

    def write_state(self, writer: PackWriter) -> None:
        """Write the updated state to `writer`."""
        feature = self.feature
        metadata = WindowMetadata.deserialize(self.state.meta)
        period_count = len(self.spans.spans)
        bands = self._fit_bands(metadata)
        units = dict(metadata.units)
        for key_index, key_columns in enumerate(feature.get_key_columns()):
            old_totals = self.state.read_chunk("overall", key_index)[:, -1]
            totals = np.zeros(len(old_totals))
            for band_index, band in enumerate(bands or [None]):
                prefix = get_table_prefix(key_index, band_index)
                table = self._load_table(prefix, len(totals), metadata)
                if band and band.unit != metadata.band_units[band_index]:
                    self._rescale_sums(table, band.unit / metadata.band_units[band_index])
                cells = self._aggregate_rows(get_key_name(key_columns), units, band, len(totals))
                if isinstance(feature, History):
                    cells = _continue_patterns(table, cells, feature.length)
                starts, periods, sums = merge_period(
                    table, self.period_map, cells, period_count - 1, isinstance(feature, Latest)
                )
                period_sums.write_cells(starts, periods, sums, writer, prefix)
                band_totals = np.array([column.sum() for column in sums.T], np.float64)
                if band:
                    band_totals[list(feature.linear_sums)] *= band.unit
                totals += band_totals
            writer.add("overall", totals[:, None].repeat(period_count + 1, axis=1))
        if isinstance(feature, Count) and feature.window != "previous_period" and not feature.last and totals[0]:
            # Models compare counts with fixed thresholds, so a longer history must not inflate them.
            units["rows"] = units.get("rows", 1.0) * float(old_totals[0] / totals[0])
        window: Window = "past" if isinstance(feature, Latest) else "other_periods"
        updated = WindowMetadata(window, period_count, period_count, units, tuple(band.unit for band in bands))
        writer.meta |= updated.serialize() | {METADATA_KEY: self.spans.serialize()}

    def _load_table(self, prefix: str, sum_count: int, metadata: WindowMetadata) -> period_sums.PeriodTable:
        cell_count = self.state.get_chunk_info(f"{prefix}periods", 0).shape[0] + sum(map(np.count_nonzero, self.masks))
        self.rows.runtime.memory.check_fits(_BYTES_PER_MERGED_CELL * cell_count, "Updating its sums")
        table = period_sums.load_table(self.state, prefix, sum_count)
        check_array(f"{prefix}periods", table.periods, minimum=0, maximum=metadata.period_count - 1)
        return table

    def _fit_bands(self, metadata: WindowMetadata) -> list[Band]:
        """Return the stored bands, with a coarser unit for any whose sums would otherwise overflow."""
        if not self.feature.linear_sums:
            return []
        if not metadata.band_units:  # format 1 has one unit, with ten spare bits
            return []
        (column,) = self.feature.columns().values()
        lows = [unit * 2**BAND_PRECISION_BITS for unit in metadata.band_units[:-1]]
        bands = []
        for index, (unit, low, high) in enumerate(zip(metadata.band_units, [*lows, 0], [math.inf, *lows], strict=True)):
            band = Band(unit, low, high)
            chunks = self.state.iter_chunks(f"{get_table_prefix(0, index)}sums")
            bound = sum(np.abs(chunk[:, self.feature.linear_sums], dtype=np.float64).sum() for chunk in chunks)
            for partition, mask in enumerate(self.masks):
                values = self.rows.columns[column].read_array(partition)[mask]
                bound += np.nansum(np.abs(values[band.select(values)], dtype=np.float64)) / unit
            bands.append(replace(band, unit=math.ldexp(unit, max(0, math.frexp(bound)[1] - INTEGER_SUM_BITS))))
        return bands

    def _rescale_sums(self, table: period_sums.PeriodTable, factor: float) -> None:
        """Divide the linear sums of each cell of `table` by `factor`, in place."""
        for index in self.feature.linear_sums:
            table.sums[1:, index] = np.rint(np.diff(table.sums[:, index]) / factor).astype(np.int64).cumsum()

    def _aggregate_rows(self, key: str, units: Mapping[str, float], band: Band | None, sum_count: int) -> PeriodCells:
        """Run the feature's SQL for the encoded `key`, over the selected rows whose numeric value is in `band`."""
        rows = self.rows
        split = rows.split
        assert split
        columns = {"key": key, **self.feature.columns()}
        if band:
            (banded_name,) = self.feature.columns()
            units = {**units, banded_name: band.unit}

        def read_batch(index: int) -> dict[str, Any]:
            mask = self.masks[index]
            arrays = {name: rows.columns[column].read_array(index) for name, column in columns.items()}
            arrays["period"] = np.zeros(len(mask), np.int16)
            if isinstance(self.feature, History):
                arrays["position"] = index * PARTITION_ROWS + np.arange(len(mask))
            if self.feature.reads_labels:
                labels = split.read_labels(index)
                arrays["label"] = labels.astype(np.int8)
                arrays["weight"] = correct_weights(split.read_weights(index), labels, split.negative_rate)
            if band:
                mask = mask & band.select(arrays[banded_name])
            batch = {name: values[mask] for name, values in arrays.items()}
            return batch | {name: to_fixed_point(batch[name], unit) for name, unit in units.items() if name in batch}

        partitions = [index for index, mask in enumerate(self.masks) if mask.any()]
        results = list(rows.run_query(self.feature.sql("past"), read_batch, partitions)) if partitions else []
        if not results:
            return PeriodCells(np.empty(0, np.int32), np.empty((0, sum_count), np.int64))
        keys, _, *sums = (column.fill_null(0).to_numpy() for column in pa.Table.from_batches(results).columns)
        order = keys.argsort()
        return PeriodCells(keys[order].astype(np.int32), np.column_stack(sums).astype(np.int64).take(order, axis=0))


def _continue_patterns(table: period_sums.PeriodTable, cells: PeriodCells, length: int) -> PeriodCells:
    """Return the `History` patterns of `cells`, with their unused digits filled from each key's pattern in `table`."""
    ends = table.starts.take(cells.keys + 1, mode="clip")
    has_pattern = ends > table.starts.take(cells.keys, mode="clip")
    earlier_patterns = np.where(has_pattern, table.sums[ends, 0] - table.sums[ends - 1, 0], 0)
    patterns = cells.sums[:, 0]
    powers = 3 ** np.arange(length + 1)
    shifts = powers[powers.searchsorted(patterns, side="right")]
    return PeriodCells(cells.keys, ((earlier_patterns * shifts + patterns) % powers[-1])[:, None])
