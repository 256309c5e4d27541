"""Finds, in SQL, the snapshots at which each entity of a log is eligible, and those with an event in the horizon.

The snapshots that one event affects are consecutive, so they form a run of bits in a 64-bit mask. An entity's mask is
the `bit_or` of its events' masks: one aggregation, with no join of events to snapshots and no sort of the events.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa

from zoo_featurestore.columns.dictionary import compute_fingerprints
from zoo_featurestore.events.log import ParsedLog
from zoo_featurestore.events.records import compute_ranks
from zoo_featurestore.labels.event_runs import EventRuns, find_event_runs
from zoo_featurestore.labels.queries import QueryRunner
from zoo_featurestore.labels.schema import EventLabelSpec
from zoo_featurestore.readers.times import SECONDS_PER_DAY
from zoo_featurestore.sql.database import BatchStream

SNAPSHOTS_PER_MASK = 62  # so that `1 << count` fits a signed 64-bit integer
_DAY_MULTIPLIER = 40_503  # 2¹⁶ divided by the golden ratio
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class EntityEvents:
    """The events of `log` before `end_time`, in seconds since 1970, that have every entity column of `spec`.

    An entity is identified by the ranks of its texts, whose order does not depend on the order of the events.
    """

    def __init__(self, spec: EventLabelSpec, log: ParsedLog, end_time: int) -> None:
        self.spec = spec
        self.log = log
        self.runner = QueryRunner(log.runtime, log.cache.temporary_directory)
        self._end_time = end_time
        self._schema = log.load_schema()
        self._fields = [self._schema.get_field(column) for column in spec.entity_columns]
        self._key_names = [f"key_{index}" for index in range(len(self._fields))]
        codebook = log.load_codebook()
        self._texts_by_code = [codebook.load_dictionary(column).get_texts() for column in spec.entity_columns]
        self._ranks_by_code = [compute_ranks(texts) for texts in self._texts_by_code]
        self.missing_entity_count = 0  # of the events before `end_time`; set by each complete scan

    @cached_property
    def _texts_by_rank(self) -> list[pa.Array]:
        pairs = zip(self._texts_by_code, self._ranks_by_code, strict=True)
        return [texts.take(ranks.argsort()) for texts, ranks in pairs]

    def decode_keys(self, keys: np.ndarray) -> list[pa.Array]:
        """Return the texts of each entity column for `keys`, which are int32 (columns, entities) ranks."""
        return [texts.take(ranks) for texts, ranks in zip(self._texts_by_rank, keys, strict=True)]

    def hash_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return a uint64 hash of the texts of each entity in `keys`."""
        hashes = np.zeros(keys.shape[1], np.uint64)
        for texts in self.decode_keys(keys):
            hashes = hashes * _HASH_MULTIPLIER + compute_fingerprints(texts).view(np.uint64)
        return hashes

    def open_time_stream(self) -> BatchStream:
        """Return the table of the events' `time`, in seconds since 1970, and of its `event_count`. Times may repeat."""
        names = ["time", "event_count"]
        return BatchStream(lambda: (pa.record_batch([runs.times, runs.lengths], names) for runs in self._iter_runs()))

    def _open_keyed_stream(self, compute_columns: Callable[[np.ndarray], dict[str, np.ndarray]]) -> BatchStream:
        """Return the table of each run's `time`, `key_0`, `key_1`, ..., and of `compute_columns` of the times."""

        def iter_batches() -> Iterator[pa.RecordBatch]:
            for runs in self._iter_runs():
                keys = map(np.take, self._ranks_by_code, runs.codes, strict=True)
                columns = dict(zip(self._key_names, keys, strict=True))
                yield pa.record_batch({"time": runs.times, **columns, **compute_columns(runs.times)})

        return BatchStream(iter_batches)

    def _iter_runs(self) -> Iterator[EventRuns]:
        """Yield the events as runs. The first chunk is empty, and gives a stream its schema."""
        no_records = np.empty((0, len(self._schema.columns)), np.int32)
        missing_entity_count = 0
        for records in chain([no_records], self.log.iter_records()):
            runs = find_event_runs(records, self._fields, self._end_time)
            missing_entity_count += runs.missing_entity_count
            yield runs
        self.missing_entity_count = missing_entity_count

    def iter_masks(
        self, snapshots: range, min_first_time: int | None = None, *, by_cohort: bool = False
    ) -> Iterator[tuple[np.ndarray, ...]]:
        """Yield the keys, the eligibility masks and the event masks of the entities eligible at any of `snapshots`.

        Bit k refers to `snapshots[k]`, of at most `SNAPSHOTS_PER_MASK` times. The entities are in key order. With
        `min_first_time`, those with an earlier event are excluded.

        `by_cohort` first groups single-column entities by the day of their first event. In a log that is in time order
        they are then adjacent in the event index. The days are permuted, or online learners would favour the newest.
        """
        prefix_masks = (1 << np.arange(len(snapshots) + 1)) - 1
        # As for features, an event is visible once the unit of time that it is stamped with and the lag are over.
        visibility_delay = self._schema.time_resolution + self.spec.lag_seconds

        def mask_snapshots_until(times: np.ndarray, offset: int) -> np.ndarray:
            counts = (times + (offset - snapshots.start + snapshots.step)) // snapshots.step
            return prefix_masks.take(counts, mode="clip")

        def mask_eligible_snapshots(times: np.ndarray) -> np.ndarray:
            span = self.spec.span_seconds
            unexpired = prefix_masks[-1] if span is None else mask_snapshots_until(times, span)
            return unexpired & ~mask_snapshots_until(times, visibility_delay - 1)

        def compute_masks(times: np.ndarray) -> dict[str, np.ndarray]:
            in_horizon = mask_snapshots_until(times, 0) & ~mask_snapshots_until(times, -self.spec.horizon_seconds)
            return {"eligible": mask_eligible_snapshots(times), "in_horizon": in_horizon}

        keys = ", ".join(self._key_names)
        order = keys
        if by_cohort and len(self._key_names) == 1:
            order = f"(min(time) // {SECONDS_PER_DAY} * {_DAY_MULTIPLIER}) & 65535, {keys}"
        eligible = "arg_min(eligible, time)" if self.spec.new_within else "bit_or(eligible)"
        statement = f"""
            SELECT {keys}, {eligible} AS eligible_mask, bit_or(in_horizon) AS event_mask
            FROM events
            GROUP BY {keys}
            HAVING eligible_mask != 0 AND {"true" if min_first_time is None else f"min(time) >= {min_first_time}"}
            ORDER BY {order}
        """
        events = self._open_keyed_stream(compute_masks)
        for batch in filter(len, self.runner.iter_batches(statement, {"events": events})):
            ranks = np.stack([batch[name].to_numpy() for name in self._key_names])
            yield ranks, batch["eligible_mask"].to_numpy(), batch["event_mask"].to_numpy()

    def count_entities_by_first_day(self) -> pa.Table:
        """Return `entity_count` by `first_day` since 1970 and by `interval`, the mean days between days with events.

        `interval` is 0 for an entity with one such day.
        """
        keys = ", ".join(self._key_names)
        statement = f"""
            WITH days AS (SELECT DISTINCT {keys}, floor(time / {SECONDS_PER_DAY})::INTEGER AS day FROM events),
            entities AS (
                SELECT min(day) AS first_day, (max(day) - min(day)) // greatest(count(*) - 1, 1) AS "interval"
                FROM days GROUP BY {keys}
            )
            SELECT first_day, "interval", count(*) AS entity_count FROM entities GROUP BY ALL
        """
        events = self._open_keyed_stream(lambda _: {})
        return pa.Table.from_batches(list(self.runner.iter_batches(statement, {"events": events})))
