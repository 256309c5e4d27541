"""Labels from a second table: a row is positive if an outcome with its id lies within the horizon."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from zoo_featurestore.durations import describe_duration
from zoo_featurestore.errors import UserError
from zoo_featurestore.events import zones
from zoo_featurestore.labels.coverage import DailyCounts
from zoo_featurestore.labels.id_tables import IdPadding, open_id_stream, write_id_batch
from zoo_featurestore.labels.queries import QueryRunner
from zoo_featurestore.labels.schema import JoinedLabelSpec
from zoo_featurestore.readers import cells, locate, times
from zoo_featurestore.readers.raw_batch import iter_raw_batches
from zoo_featurestore.readers.schema import FileSpec
from zoo_featurestore.readers.source import Batch, Source, SourceProvider
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.settings import normalize_name
from zoo_featurestore.sql.database import BatchStream
from zoo_featurestore.storage.array_file import Pack, PackWriter
from zoo_featurestore.storage.cache import Cache, compute_code_version, compute_content_key

_ROW_BITS = 40  # a row's number is its part's index, followed by this many bits for its index in the part


@dataclass(frozen=True)
class UnlabelledRows:
    """The rows at `location`, read under `spec`, that get the column `label` by their `id` columns and their time."""

    location: Any
    spec: FileSpec
    id: Sequence[str]
    label: str
    horizon: int  # seconds
    has_origin: bool  # the recipe sets the time of the fit, so the end of the outcomes need not be evident


@dataclass(frozen=True)
class JoinSummary:
    """What became of the outcomes. Each is counted once."""

    end_time: int  # the exclusive bound of their times, in seconds since 1970
    matched_count: int  # the first within the horizon for an id
    duplicate_count: int
    early_count: int
    late_count: int
    unmatched_count: int


class JoinedLabels(SourceProvider):
    """`rows` with labels from the table of `spec`. Paths are relative to `directory`. The join is kept in `cache`."""

    def __init__(
        self, spec: JoinedLabelSpec, rows: UnlabelledRows, directory: Path | str, cache: Cache, runtime: Runtime
    ) -> None:
        assert rows.spec.time
        self._spec = spec
        self._rows = rows
        self._directory = directory
        self._cache = cache
        self._runner = QueryRunner(runtime, cache.temporary_directory)
        self._id_columns = [normalize_name(name) for name in rows.id]
        row_columns = [*self._id_columns, rows.spec.time.column]
        outcome_columns = [*self._id_columns, spec.time.column]
        self._row_sources = locate.open_sources(rows.location, directory, rows.spec, row_columns, "data.train")
        self._outcome_sources = spec.open_sources(directory, outcome_columns, "labels.file")
        for sources, columns in ((self._row_sources, row_columns), (self._outcome_sources, outcome_columns)):
            for source in sources:
                source.get_column_indices(columns)
        if normalize_name(rows.label) in self._row_sources[0].columns:
            raise UserError(
                f"{self._row_sources[0].name} already has a column {rows.label!r}, and the label comes from "
                f"{self._outcome_sources[0].name}. Give the label another name with --label (data.label)."
            )

    @cached_property
    def cache_key(self) -> str:
        """The content key of the labels."""
        digests = [[part.compute_digest() for part in parts] for parts in (self._row_sources, self._outcome_sources)]
        rows = self._rows
        reading_keys = FileSpec.model_fields.keys() - {"numeric", "multi"}
        specs = [spec.model_dump(mode="json", include=reading_keys) for spec in (rows.spec, self._spec)]
        settings = [specs, self._id_columns, rows.horizon, rows.has_origin, self._is_zone_declared()]
        return compute_content_key("joined labels", compute_code_version(__name__), digests, settings)

    @cached_property
    def _positives(self) -> Pack:
        return self._cache.get_or_build(self.cache_key, self._write_positives, "labels")[0]

    def load_summary(self) -> JoinSummary:
        """Return the summary of the join, after running it if it is not cached."""
        return JoinSummary(**self._positives.meta)

    def list_notes(self) -> list[str]:
        """Return a message that counts the outcomes that give a label, and those that give none."""
        summary = self.load_summary()
        horizon = describe_duration(self._rows.horizon)
        unused_counts = {
            "repeat an id": summary.duplicate_count,
            "precede their row": summary.early_count,
            "are later than the horizon": summary.late_count,
            "match no row's id": summary.unmatched_count,
        }
        note = f"Labels from the second table: {summary.matched_count:,} ids have an outcome within {horizon}."
        if unused := [f"{count:,} {reason}" for reason, count in unused_counts.items() if count]:
            note += f" Of its other lines, {', '.join(unused)}."
        return [note]

    def open_sources(self, spec: FileSpec, expected: Collection[str]) -> list[Source]:
        """Return the parts of the rows, read under `spec`, each with the label column."""
        stored_columns = set(expected) - {normalize_name(self._rows.label)}
        parts = locate.open_sources(self._rows.location, self._directory, spec, stored_columns, "data.train")
        return [_LabelledSource(part, index, self._rows.label, self) for index, part in enumerate(parts)]

    def iter_positive_rows(self, part_index: int) -> Iterator[np.ndarray]:
        """Yield the indices of the positive rows in the part `part_index`, in increasing order."""
        return self._positives.iter_chunks(str(part_index))

    def _is_zone_declared(self) -> bool:
        return zones.is_zone_declared(self._spec.time, self._rows.spec.time)

    def _write_positives(self, writer: PackWriter) -> None:
        time_kinds: set[str] = set()
        with PackWriter(self._cache.temporary_directory) as spill_file:
            row_ids = self._parse_ids(self._row_sources, spill_file, "rows", time_kinds)
            outcome_ids = self._parse_ids(self._outcome_sources, spill_file, "outcomes", time_kinds)
            ignores_zeros = list(map(IdPadding.is_incidental, row_ids, outcome_ids, strict=True))
            rows = open_id_stream(spill_file.open_unpublished(), "rows", ignores_zeros)
            outcomes = open_id_stream(spill_file.open_unpublished(), "outcomes", ignores_zeros)
            if len(time_kinds) > 1 and not self._is_zone_declared():
                raise UserError(
                    "labels.time: some times of the rows and the outcomes have a UTC offset, and others have none. Set "
                    "data.time.zone to the zone of those that have none, such as 'Europe/Paris' or 'UTC'."
                )
            tables = {"rows": rows, "outcomes": outcomes}
            days = DailyCounts.from_events(outcomes, self._runner)
            if not len(days.event_counts):
                raise UserError(f"{self._outcome_sources[0].name} has no rows.")
            if not self._rows.has_origin:
                days.check_end(self._rows.horizon, self._outcome_sources[0].name)
            # An outcome that has only a date may follow a row of the same day.
            resolution = 1 if (days.last_times % times.SECONDS_PER_DAY).any() else times.SECONDS_PER_DAY
            writer.meta |= asdict(self._summarize_outcomes(tables, resolution, int(days.last_times[-1]) + resolution))
            statement = f"""
                SELECT DISTINCT rows.number FROM rows JOIN outcomes USING (id)
                WHERE outcomes.time + {resolution} > rows.time AND outcomes.time < rows.time + {self._rows.horizon}
                ORDER BY 1
            """
            for batch in self._runner.iter_batches(statement, tables):
                part_indices, row_indices = np.divmod(batch.column(0).to_numpy(), 1 << _ROW_BITS)
                for part_index in np.unique(part_indices):
                    writer.add(str(part_index), row_indices[part_indices == part_index])

    def _summarize_outcomes(self, tables: dict[str, BatchStream], resolution: int, end_time: int) -> JoinSummary:
        statement = f"""
            WITH matches AS (
                SELECT outcomes.number, any_value(outcomes.id) AS id, count(rows.time) > 0 AS has_row,
                    count(*) FILTER (outcomes.time + {resolution} > rows.time) > 0 AS follows_row,
                    count(*) FILTER (
                        outcomes.time + {resolution} > rows.time AND outcomes.time < rows.time + {self._rows.horizon}
                    ) > 0 AS is_in_horizon
                FROM outcomes LEFT JOIN rows USING (id) GROUP BY outcomes.number
            )
            SELECT count(DISTINCT id) FILTER (is_in_horizon) AS matched_count,
                count(*) FILTER (is_in_horizon) - matched_count AS duplicate_count,
                count(*) FILTER (has_row AND NOT follows_row) AS early_count,
                count(*) FILTER (follows_row AND NOT is_in_horizon) AS late_count,
                count(*) FILTER (NOT has_row) AS unmatched_count
            FROM matches
        """
        (counts,) = pa.Table.from_batches(list(self._runner.iter_batches(statement, tables))).to_pylist()
        summary = JoinSummary(end_time, **counts)
        if not summary.matched_count:
            raise UserError(
                f"No line of {self._outcome_sources[0].name} follows a row with its id within the horizon: "
                f"{summary.unmatched_count:,} match no id, {summary.early_count:,} precede their row and "
                f"{summary.late_count:,} are later. Check --id, --label-time and --horizon."
            )
        return summary

    def _parse_ids(
        self, sources: Sequence[Source], spill_file: PackWriter, name: str, time_kinds: set[str]
    ) -> list[IdPadding]:
        """Parse `sources` once into the array `name` of `spill_file`, and return the padding of each id column."""
        time_spec = sources[0].spec.time
        assert time_spec
        paddings = [IdPadding() for _ in self._id_columns]
        for part_index, source in enumerate(sources):
            for batch in iter_raw_batches(source, {*self._id_columns, time_spec.column}):
                if name == "outcomes":
                    seconds = pa.array(batch.read_typed(time_spec.column))
                else:  # data.where may exclude a row without a time
                    seconds = batch.convert_column(time_spec.column, partial(times.parse_timestamps, spec=time_spec))
                time_kinds.update(zones.classify_times(batch, time_spec))
                ids = [batch.convert_column(column, cells.read_texts) for column in self._id_columns]
                for padding, texts in zip(paddings, ids, strict=True):
                    padding.add_ids(texts)
                numbers = np.asarray(batch.row_indices) + (part_index << _ROW_BITS)
                write_id_batch(spill_file, name, numbers, seconds.cast(pa.int64()), ids)
        return paddings


class _LabelledSource(Source):
    """`part`, which has index `part_index` among the rows of `labels`, with the additional column `label`."""

    def __init__(self, part: Source, part_index: int, label: str, labels: JoinedLabels) -> None:
        super().__init__(part.name, [*part.header, label], part.spec)
        self.columns = [*part.columns, normalize_name(label)]
        self.file = part.file
        self.path = part.path
        self.decimal = part.decimal
        self.is_pandas = part.is_pandas
        self.absent_columns = part.absent_columns
        self._part = part
        self._part_index = part_index
        self._labels = labels

    def get_column_type(self, column: str) -> pa.DataType:
        """Return the Arrow type that `column` has in batches."""
        return pa.int8() if column == self.columns[-1] else self._part.get_column_type(column)

    def locate_row(self, row: int) -> str:
        """Return the location of `row` in the part."""
        return self._part.locate_row(row)

    def compute_digest(self) -> str:
        """Return a digest of the part and of its labels."""
        return compute_content_key(self._labels.cache_key, self._part_index)

    def iter_batches(self, requested_columns: Collection[str]) -> Iterator[Batch]:
        """Yield the columns in `requested_columns`. No batch is empty."""
        label = self.columns[-1]
        stored_columns = [column for column in requested_columns if column != label]
        positive_chunks = self._labels.iter_positive_rows(self._part_index)
        pending = np.empty(0, np.int64)
        for batch in iter_raw_batches(self._part, stored_columns or [next(filter(None, self.columns))]):
            start = batch.row_indices[0]
            stop = start + len(batch)
            while not (len(pending) and pending[-1] >= stop) and (chunk := next(positive_chunks, None)) is not None:
                pending = np.concatenate([pending, chunk])
            positive_rows, pending = np.split(pending, [pending.searchsorted(stop)])
            values = np.zeros(len(batch), np.int8)
            values[positive_rows - start] = 1
            columns = {**batch.batch, label: pa.array(values)}
            yield {column: columns[column] for column in requested_columns}
        self.empty_row_count = self._part.empty_row_count
