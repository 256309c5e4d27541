"""The base of counts, means and target encodings: GROUP BY key and period, then sum over a window of periods."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from zoo_featurestore.columns.column import PARTITION_ROWS
from zoo_featurestore.errors import UserError
from zoo_featurestore.features import period_sums
from zoo_featurestore.features.base import Feature, Lookup, Part, Rows
from zoo_featurestore.features.fixed_point import Band, find_bands, find_single_unit, measure_magnitudes
from zoo_featurestore.features.purged_windows import PurgedWindows, choose_period_count, has_entity_key
from zoo_featurestore.features.rowwise import build_key_feature, get_key_name
from zoo_featurestore.features.window_input import WindowInput, find_weight_unit
from zoo_featurestore.features.window_metadata import Window, WindowMetadata
from zoo_featurestore.settings import Names
from zoo_featurestore.storage.array_checks import check_array
from zoo_featurestore.storage.array_file import Pack

_BYTES_PER_CELL = 22  # of a table with two sums


@dataclass(slots=True)
class Sums:
    """The sums that a kind's SQL selects, totalled over each row's window, as floats.

    Attributes:
        own: (sums, rows), for each row's key. Zeros for a key that is absent from the window.
        overall: (sums, rows or 1), for all keys together.
        coverage: (rows or 1,), the window's period count divided by a prediction row's. NaN for an empty window.
        units: The value of one fixed-point unit of `weight` and of each numeric column.
        part: The rows being looked up.
    """

    own: np.ndarray
    overall: np.ndarray
    coverage: np.ndarray
    units: Mapping[str, float]
    part: Part


class Windowed(Feature):
    """A statistic of the rows that share the key `by`, over a `window` of periods. Implement `sql` and `value`.

    The SQL reads `rows(key, period, position)`, extended by `columns`, and by `label` and `weight` if `reads_labels`.
    It contains only training rows, unless the window is `all`. Weights and numbers are in fixed point.

    Attributes:
        reads_labels: Whether the SQL reads `label` and `weight`. The window then excludes the row's period.
        linear_sums: For a kind with one numeric column, whose sums are all additive over rows, the indexes of the sums
            that are proportional to the column. They are then precise for any range of magnitudes, and have the unit 1.
            Other kinds refuse a column whose values do not fit one unit.
        sum_count: The number of sums that `sql` selects. If it is set, a stored table must match it.
    """

    reads_text: ClassVar[bool] = False
    has_refreshable_state: ClassVar[bool] = True
    reads_labels: ClassVar[bool] = False
    linear_sums: ClassVar[tuple[int, ...]] = ()
    sum_count: ClassVar[int | None] = None
    _reads_latest_period: ClassVar[bool] = False

    by: Names = Field(min_length=1)
    window: Window = "other_periods"
    last: int | None = Field(None, ge=1, description="With window 'past', the number of periods in the window.")
    spans: int | None = Field(None, ge=2, description="Merge adjacent periods into at most this many.")

    @model_validator(mode="after")
    def _validate_window(self) -> Self:
        if self.window == "all" and self.reads_labels:
            raise ValueError("window = 'all' would leak to each row its own label. Use 'other_periods' or 'past'")
        if self.last and (self.window != "past" or self._reads_latest_period):
            raise ValueError(f"last = {self.last} requires window = 'past' and the kind count, mean or likelihood")
        return self

    @abstractmethod
    def sql(self, window: Window) -> str:
        """Return `SELECT key, period, <integer sums> FROM rows GROUP BY ALL` for `window`.

        Each key's sums must depend only on its rows. Period -1 is part of every `other_periods` window.
        """

    @abstractmethod
    def value(self, *sums: Sums) -> Any:
        """Return the feature's values from `sums`, which has one element for each of `get_key_columns`."""

    def get_key_columns(self) -> Sequence[Sequence[str]]:
        """Return the columns of each key that the SQL is grouped by. By default there is one key, `by`."""
        return [self.by]

    def columns(self) -> Mapping[str, str]:
        """Return the additional columns of `rows`, as a mapping from the name in the SQL to the name in the recipe."""
        return {}

    def get_dependencies(self) -> Mapping[str, Feature]:
        """Return the feature that encodes each key."""
        return dict(map(build_key_feature, self.get_key_columns()))

    def inputs(self) -> Sequence[str]:
        """Return the encoded keys, followed by the additional `columns`."""
        return [*self._get_key_names(), *self.columns().values()]

    def _get_key_names(self) -> list[str]:
        return [get_key_name(columns) for columns in self.get_key_columns()]

    @property
    def per_split(self) -> bool:
        """Every window except `all` contains only a split's training rows."""
        return self.window != "all"

    @property
    def requires_history(self) -> bool:
        """The window `all` includes the rows being scored."""
        return self.window == "all"

    def estimate_memory(self, rows: Rows) -> int:
        """Return the bytes of the tables of all keys but one, since a lookup holds them all at once."""
        period_count = rows.split.period_count if rows.split else 1
        max_cell_count = len(rows.partitions) * PARTITION_ROWS
        cell_counts = (rows.columns[key].cardinality * period_count for key in self._get_key_names()[:-1])
        return _BYTES_PER_CELL * sum(min(count, max_cell_count) for count in cell_counts)

    def fit(self, rows: Rows) -> Mapping[str, np.ndarray]:
        """Write a table of sums per period for each key and magnitude band to `rows.state`."""
        units, bands = self._choose_units(rows)
        metadata = self._build_metadata(rows, units, bands)
        rows.state.meta |= metadata.serialize()
        purged = self._open_purged_windows(metadata)
        table_bytes = 0
        for key_index, key in enumerate(self._get_key_names()):
            overall_by_band = []
            purged_by_band = []
            for band_index, band in enumerate(bands or [None]):
                batches = self._run_aggregation(rows, key, metadata, band)
                prefix = get_table_prefix(key_index, band_index)
                key_count = rows.columns[key].cardinality
                summary = period_sums.store_table(batches, key_count, metadata.period_count, rows.state, prefix)
                overall_by_band.append(self._sum_windows(summary.period_totals, metadata.window).astype(np.float64))
                if purged:
                    purged_by_band.append(purged.sum_totals(summary.period_totals).astype(np.float64))
                table_bytes += summary.nbytes
                rows.runtime.memory.check_fits(table_bytes, "Looking up its sums", "use a key with fewer levels")
            rows.state.add("overall", self._combine_bands(overall_by_band, metadata.band_units))
            if purged:
                rows.state.add("purged overall", self._combine_bands(purged_by_band, metadata.band_units))
        return {}

    def _build_metadata(self, rows: Rows, units: Mapping[str, float], bands: Sequence[Band]) -> WindowMetadata:
        band_units = tuple(band.unit for band in bands)
        split = rows.split if self.per_split else None
        if not split:
            return WindowMetadata("all", 1, 1, units, band_units)
        if self.reads_labels:
            units = {**units, "weight": find_weight_unit(split, rows.learn_partitions)}
        window = self.window if split.is_time_ordered else "other_periods"
        period_count = min(split.period_count, self.spans or split.period_count)
        if purge := split.metadata.purge:
            period_count = choose_period_count(purge, period_count)
            is_additive = self.sql("past") == self.sql("other_periods")
            keys = [rows.columns[key] for key in self._get_key_names()]
            if window == "other_periods" and (not is_additive or has_entity_key(keys, split)):
                window = "past"
        return WindowMetadata(window, period_count, split.period_count, units, band_units, purge)

    def _open_purged_windows(self, metadata: WindowMetadata) -> PurgedWindows | None:
        if metadata.purge is None:
            return None
        return PurgedWindows(metadata.merge_purge_bounds(), metadata.period_count, *self._get_lookup_mode(metadata))

    def _get_numeric_columns(self, rows: Rows) -> dict[str, str]:
        return {name: column for name, column in self.columns().items() if rows.columns[column].type == "number"}

    def _choose_units(self, rows: Rows) -> tuple[dict[str, float], list[Band]]:
        """Return the unit of each numeric column as `value` sees it, and the bands if the kind has `linear_sums`."""
        columns = self._get_numeric_columns(rows)
        if self.linear_sums and len(columns) != 1:
            raise UserError(f"linear_sums requires exactly one numeric column, and the feature reads {len(columns)}.")
        units = {}
        for name, column in columns.items():
            magnitudes = measure_magnitudes(map(rows.columns[column].read_array, rows.partitions))
            if self.linear_sums:
                return {name: 1.0}, find_bands(magnitudes)
            units[name] = find_single_unit(magnitudes, repr(column))
        return units, []

    def _combine_bands(self, sums_by_band: Sequence[np.ndarray], band_units: Sequence[float]) -> np.ndarray:
        """Return the total of the bands' (sums, rows) arrays, which it overwrites. Without bands, there is one."""
        if not band_units:
            return sums_by_band[0]
        with np.errstate(over="ignore"):
            for sums, unit in zip(sums_by_band, band_units, strict=True):
                for index in self.linear_sums:
                    sums[index] *= unit
            return sum(sums_by_band[1:], sums_by_band[0])

    def _run_aggregation(
        self, rows: Rows, key: str, metadata: WindowMetadata, band: Band | None
    ) -> Iterator[pa.RecordBatch]:
        """Run `sql` for the encoded `key`, over the rows whose numeric value is in `band`."""
        split = rows.split if self.per_split else None
        banded_name = next(iter(self._get_numeric_columns(rows)), "")
        query_input = WindowInput(rows, split, {"key": key, **self.columns()}, metadata, self.reads_labels)
        return query_input.run_query(self.sql(metadata.window), band, banded_name)

    def _get_window_length(self, period_count: int) -> int:
        return 1 if self.window == "previous_period" else min(self.last or period_count, period_count)

    def _sum_windows(self, period_totals: np.ndarray, window: Window) -> np.ndarray:
        """From totals for the periods -1, 0, 1..., return those in the windows of 0, 1... and of prediction rows."""
        cumulative = period_totals.cumsum(axis=1)
        period_count = period_totals.shape[1] - 1
        if window == "all":
            return cumulative[:, -1:].repeat(period_count + 1, axis=1)
        if window == "other_periods":
            return cumulative[:, -1:] - np.pad(period_totals[:, 1:], ((0, 0), (0, 1)))
        window_starts = (np.arange(period_count + 1) - self._get_window_length(period_count)).clip(0)
        return cumulative - cumulative[:, window_starts]

    def _get_lookup_mode(self, metadata: WindowMetadata) -> tuple[int, int]:
        """Return the `mode` and `window_length` arguments of `period_sums.compute_window_sums`."""
        mode = period_sums.WINDOW_MODES.get(metadata.window, period_sums.EARLIER_PERIODS)
        return mode, self._get_window_length(metadata.period_count)

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> Lookup:
        """Return the function that sums the tables in `state` over each row's window and applies `value`."""
        metadata = WindowMetadata.deserialize(state.meta)
        band_count = max(1, len(metadata.band_units))
        tables = []
        for key_index, key in enumerate(self._get_key_names()):
            overall = state.read_chunk("overall", key_index)
            check_array("overall", overall, dtype=np.float64, shape=(self.sum_count, metadata.period_count + 1))
            prefixes = (get_table_prefix(key_index, band_index) for band_index in range(band_count))
            tables.append((key, [period_sums.load_table(state, prefix, len(overall)) for prefix in prefixes], overall))
        mode, window_length = self._get_lookup_mode(metadata)
        prediction_period = np.array([metadata.period_count], np.int16)
        window_sizes = self._sum_windows(np.r_[0.0, np.ones(metadata.period_count)][None], metadata.window)[0]
        coverage_by_period = np.where(window_sizes > 0, window_sizes / window_sizes[-1], np.nan)
        purged = self._open_purged_windows(metadata)

        def compute_purged_values(part: Part, windows: PurgedWindows, periods: np.ndarray) -> Any:
            coverage = windows.compute_coverage().take(periods)
            sums = []
            for key_index, (key, band_tables, _) in enumerate(tables):
                overall = state.read_chunk("purged overall", key_index)
                sums_by_band = [windows.compute_sums(part[key], periods, table) for table in band_tables]
                key_sums = self._combine_bands(sums_by_band, metadata.band_units)
                sums.append(Sums(key_sums, overall.take(periods, axis=1), coverage, metadata.units, part))
            return self.value(*sums)

        def compute_values(part: Part) -> Any:
            if purged and part.period is not None:
                return compute_purged_values(part, purged, part.period)
            periods = prediction_period
            if part.period is not None and metadata.window != "all":
                periods = metadata.merge_periods(part.period)
                if len(periods) > 1 and periods.min() == periods.max():
                    periods = periods[:1]
            coverage = coverage_by_period.take(periods)
            sums = []
            for key, band_tables, overall in tables:
                sums_by_band = [np.empty((len(overall), len(part[key]))) for _ in band_tables]
                for table, band_sums in zip(band_tables, sums_by_band, strict=True):
                    period_sums.compute_window_sums(part[key], periods, *table, mode, window_length, band_sums)
                key_sums = self._combine_bands(sums_by_band, metadata.band_units)
                sums.append(Sums(key_sums, overall.take(periods, axis=1), coverage, metadata.units, part))
            return self.value(*sums)

        return compute_values


def get_table_prefix(key_index: int, band_index: int) -> str:
    """Return the prefix of the stored arrays of the table for key `key_index` and magnitude band `band_index`."""
    return f"{key_index}/band{band_index}/" if band_index else f"{key_index}/"
