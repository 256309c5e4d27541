"""The rows that derive from an event log: each eligible entity at each snapshot time, with its label."""

from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from zoo_featurestore.columns.column import repartition_values
from zoo_featurestore.durations import describe_duration
from zoo_featurestore.errors import UserError
from zoo_featurestore.events.log import EventLog, ParsedLog
from zoo_featurestore.events.records import EPOCH
from zoo_featurestore.labels.coverage import DailyCounts, format_time
from zoo_featurestore.labels.entity_events import SNAPSHOTS_PER_MASK, EntityEvents
from zoo_featurestore.labels.schedule import plan_snapshots
from zoo_featurestore.labels.schema import AS_OF, EventLabelSpec
from zoo_featurestore.readers.schema import FileSpec
from zoo_featurestore.readers.source import Batch, Source, SourceProvider
from zoo_featurestore.storage.array_file import Pack, PackWriter
from zoo_featurestore.storage.cache import compute_code_version, compute_content_key

_EXPANDED_ENTITIES = 1 << 13  # whose masks are expanded to rows at once


@dataclass(frozen=True)
class SnapshotSummary:
    """What a set of snapshots holds. Times are seconds since 1970."""

    first_time: int
    step: int
    snapshot_count: int
    row_count: int  # before sampling
    missing_entity_count: int
    min_first_time: int | None = None

    @property
    def times(self) -> range:
        """The snapshot times."""
        return range(self.first_time, self.first_time + self.snapshot_count * self.step, self.step)


class Snapshots(SourceProvider):
    """The rows of `spec` from the events of `log` before `end_time`, built in the log's cache on first use.

    They are the training rows whose labels are complete at `end_time`, or else the entities eligible at `as_of`.
    With `is_end_inferred`, `end_time` is only the end of the log, and is checked against wrongly dated events.
    """

    def __init__(
        self,
        spec: EventLabelSpec,
        log: EventLog,
        end_time: int,
        *,
        as_of: int | None = None,
        is_end_inferred: bool = False,
    ) -> None:
        self.spec = spec
        self.log = log
        self.as_of = as_of
        self._end_time = end_time
        self._is_end_inferred = is_end_inferred

    @cached_property
    def cache_key(self) -> str:
        """The content key of the rows."""
        settings = [self.spec.model_dump(mode="json"), self._end_time, self.as_of, self._is_end_inferred]
        return compute_content_key("snapshots", compute_code_version(__name__), self.log.cache_key, settings)

    @cached_property
    def _events(self) -> EntityEvents:
        return EntityEvents(self.spec, self.log, self._end_time)

    @cached_property
    def _masks(self) -> Pack:
        return self.log.cache.get_or_build(self.cache_key, self._write_masks, "labels")[0]

    def load_summary(self) -> SnapshotSummary:
        """Return the summary of the rows, after building them if they are not cached."""
        return SnapshotSummary(**self._masks.meta)

    def list_notes(self) -> list[str]:
        """Return messages about the snapshot times, and about the events and rows that are not used."""
        summary = self.load_summary()
        dates = f"one snapshot, at {format_time(summary.first_time)}"
        if summary.snapshot_count > 1:
            dates = (
                f"{summary.snapshot_count:,} snapshots, every {describe_duration(summary.step)} from "
                f"{format_time(summary.first_time)} to {format_time(summary.times[-1])}"
            )
        notes = [f"Labels for {self.spec.describe()}; {dates}."]
        if summary.missing_entity_count:
            columns = " or ".join(map(repr, self.spec.entity))
            notes.append(f"Events with no {columns}, which give no row and no label: {summary.missing_entity_count:,}.")
        if summary.min_first_time is not None:
            notes.append(
                f"Entities first seen before {format_time(summary.min_first_time)} may be older than the log, and do "
                "not count as new (labels.history)."
            )
        if summary.row_count > self.spec.max_rows:
            notes.append(f"Sampled about {self.spec.max_rows:,} of {summary.row_count:,} rows (labels.max_rows).")
        return notes

    def open_sources(self, spec: FileSpec, expected: Collection[str]) -> list[Source]:
        """Return the rows as one source that is read under `spec`."""
        return [_SnapshotSource(self, spec)]

    def _write_masks(self, writer: PackWriter) -> None:
        events = self._events
        if self.as_of is None:
            schedule = plan_snapshots(events, self._find_start(), self._end_time)
            times = schedule.times
            min_first_time = schedule.min_first_time
        else:
            times = range(self.as_of, self.as_of + 1)
            min_first_time = None
        row_count = 0
        for start in range(0, len(times), SNAPSHOTS_PER_MASK):
            masks = events.iter_masks(times[start:][:SNAPSHOTS_PER_MASK], min_first_time, by_cohort=self.as_of is None)
            for keys, eligible, has_event in masks:
                arrays = {"keys": keys, "eligible": eligible, "has_event": has_event, "hashes": events.hash_keys(keys)}
                writer.update(arrays, f"{start}/")
                row_count += int(np.bitwise_count(eligible).sum())
        if not row_count and self.as_of is None:
            remedy = "--new-within, or shorten labels.history" if self.spec.new_within else "--active"
            raise UserError(
                f"labels: no entity is eligible at any snapshot from {format_time(times[0])} to "
                f"{format_time(times[-1])} ({self.spec.describe()}). Lengthen {remedy}."
            )
        summary = SnapshotSummary(
            times[0], times.step, len(times), row_count, events.missing_entity_count, min_first_time
        )
        writer.meta |= asdict(summary)

    def _find_start(self) -> int:
        counts = DailyCounts.from_events(self._events.open_time_stream(), self._events.runner, "event_count")
        if not len(counts.event_counts):
            columns = " and ".join(map(repr, self.spec.entity))
            raise UserError(f"labels: no event before {format_time(self._end_time)} has a value in {columns}.")
        if self._is_end_inferred:
            counts.check_end(self.spec.horizon_seconds, "the event log")
        return counts.find_start()

    def iter_rows(self) -> Iterator[dict[str, pa.Array]]:
        """Yield the entity columns as text, `AS_OF` and the label, by normalized name, one partition at a time.

        A partition has the snapshots of consecutive entities, so an event feature scans each history about once.
        Within it the rows are in time order, which online learners depend on.
        """
        times = np.array(self.load_summary().times)
        for partition in repartition_values(self._iter_entity_major_rows()):
            rows = np.asarray(partition)
            rows = rows.take(rows[:, 0].astype(np.int16).argsort(kind="stable"), axis=0)
            snapshot_indices, has_event, *keys = rows.T
            yield _build_columns(self._events, np.array(keys), times.take(snapshot_indices), has_event != 0)

    def _iter_entity_major_rows(self) -> Iterator[np.ndarray]:
        """Yield the sampled rows as int32 (rows, fields): the snapshot's index, 1 if an event follows, and the keys."""
        summary = self.load_summary()
        sampled_share = 1.0 if self.as_of is not None else min(1.0, self.spec.max_rows / summary.row_count)
        for first_snapshot in range(0, summary.snapshot_count, SNAPSHOTS_PER_MASK):
            bit_count = min(SNAPSHOTS_PER_MASK, summary.snapshot_count - first_snapshot)
            names = ("keys", "eligible", "has_event", "hashes")
            chunks = (self._masks.iter_chunks(f"{first_snapshot}/{name}") for name in names)
            for keys, eligible, has_event, hashes in zip(*chunks, strict=True):
                for start in range(0, len(eligible), _EXPANDED_ENTITIES):
                    entities, bits = _find_set_bits(eligible[start : start + _EXPANDED_ENTITIES], bit_count)
                    entities += start
                    if sampled_share < 1:
                        is_sampled = _draw_uniform(hashes.take(entities), first_snapshot + bits) < sampled_share
                        entities = entities[is_sampled]
                        bits = bits[is_sampled]
                    fields = [first_snapshot + bits, has_event.take(entities) >> bits & 1, *keys.take(entities, axis=1)]
                    yield np.stack(fields, axis=1, dtype=np.int32)


def _find_set_bits(masks: np.ndarray, bit_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the index in `masks` and the position of each set bit among the lowest `bit_count`."""
    mask_bytes = masks.astype("<i8").view(np.uint8).reshape(-1, 8)
    is_set = np.unpackbits(mask_bytes, axis=1, count=bit_count, bitorder="little").view(bool)
    flat_indices = np.flatnonzero(is_set)
    mask_indices = flat_indices // bit_count
    return mask_indices, flat_indices - mask_indices * bit_count


def _draw_uniform(hashes: np.ndarray, snapshot_indices: np.ndarray) -> np.ndarray:
    """Return a number in [0, 1) for each of `hashes`. The golden-ratio shift spreads an entity's rows over time."""
    shifts = snapshot_indices.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return ((hashes * np.uint64(0xBF58476D1CE4E5B9) + shifts) >> np.uint64(40)).astype(np.float32) / 2**24


def _build_columns(
    events: EntityEvents, keys: np.ndarray, times: np.ndarray, has_event: np.ndarray
) -> dict[str, pa.Array]:
    spec = events.spec
    columns = dict(zip(spec.entity_columns, events.decode_keys(keys), strict=True))
    columns[AS_OF] = pa.array(times, pa.timestamp("s"))
    columns[spec.predict] = pa.array((~has_event if spec.predict == "churn" else has_event).view(np.int8))
    return columns


class _SnapshotSource(Source):
    """The rows of `snapshots`. Rows to score have no label, and their entity columns have the log's integer types."""

    def __init__(self, snapshots: Snapshots, spec: FileSpec) -> None:
        labels = snapshots.spec
        log_source = snapshots.log.sources[0]
        is_labelled = snapshots.as_of is None
        header = [*labels.entity, AS_OF, *([labels.predict] if is_labelled else [])]
        super().__init__(f"the snapshots of {log_source.name}", header, spec)
        if log_source.file:
            self.set_file(log_source.file)
        self._snapshots = snapshots
        self._types: dict[str, pa.DataType] = {AS_OF: pa.timestamp("s"), labels.predict: pa.int8()}
        if not is_labelled:
            self._types |= _find_integer_types(snapshots.log.sources, labels.entity_columns)

    def get_column_type(self, column: str) -> pa.DataType:
        """Return the Arrow type that `column` has in batches."""
        return self._types.get(column, pa.large_string())

    def compute_digest(self) -> str:
        """Return the content key of the rows."""
        return self._snapshots.cache_key

    def iter_batches(self, requested_columns: Collection[str]) -> Iterator[Batch]:
        """Yield the columns in `requested_columns`. No batch is empty."""
        self.get_column_indices(requested_columns)
        for rows in self._snapshots.iter_rows():
            yield {column: rows[column].cast(self.get_column_type(column)) for column in requested_columns}


def _find_integer_types(sources: Collection[Source], columns: Collection[str]) -> dict[str, pa.DataType]:
    """Return the type of each of `columns` that has one integer type in all `sources`."""
    integer_types = {}
    for column in columns:
        types = {source.get_column_type(column) if column in source.columns else pa.null() for source in sources}
        if len(types) == 1 and pa.types.is_integer(column_type := types.pop()):
            integer_types[column] = column_type
    return integer_types


def get_log_end(log: ParsedLog) -> int:
    """Return the exclusive bound of the event times of `log`, in seconds since 1970."""
    return log.load_schema().end_time + EPOCH


def list_eligible_rows(spec: EventLabelSpec, log: ParsedLog, as_of: int, *, with_labels: bool = False) -> pa.Table:
    """Return the entities of `log` that `spec` makes eligible at `as_of`, in seconds since 1970, in key order.

    The columns are `spec.entity` as text and `AS_OF`. `with_labels` adds the int8 column `spec.predict`, which is right
    only if the log covers the horizon.
    """
    events = EntityEvents(spec, log, as_of + spec.horizon_seconds if with_labels else as_of)
    no_rows = (np.empty((len(spec.entity), 0), np.int32), np.empty(0, np.int64), np.empty(0, np.int64))
    batches = [
        pa.record_batch(_build_columns(events, keys, np.full(len(has_event), as_of), has_event != 0))
        for keys, _, has_event in (no_rows, *events.iter_masks(range(as_of, as_of + 1)))
    ]
    table = pa.Table.from_batches(batches).rename_columns([*spec.entity, AS_OF, spec.predict])
    return table if with_labels else table.drop_columns(spec.predict)
