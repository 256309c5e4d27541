"""Encodes the `Bags` input: the events of each row's entity, stored once for all the rows of that entity."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from zoo.core.inputs import Bags, Layout
from zoo.core.model import ModelParams
from zoo.encoding.encoder import Encoder, Encoding
from zoo.encoding.sparse import MAX_STANDARD_DEVIATIONS, compute_signed_log
from zoo.encoding.vocabulary import Vocabulary
from zoo_featurestore.dataset.split import Split
from zoo_featurestore.errors import UserError
from zoo_featurestore.events.log_schema import EventLogSchema
from zoo_featurestore.events.queries import EventQueries
from zoo_featurestore.events.records import TIME
from zoo_featurestore.features.base import Part, Rows
from zoo_featurestore.features.events.bag import Bag
from zoo_featurestore.features.events.reader import EventReader
from zoo_featurestore.graph.store import FeatureStore
from zoo_featurestore.readers.times import SECONDS_PER_DAY
from zoo_featurestore.storage.array_checks import check_array, require_stored
from zoo_featurestore.storage.array_file import Pack

AGE_FIELD = "days ago"  # a categorical field of every event, if all rows share one end time
MAX_AGE_DAYS = 366


@dataclass(frozen=True)
class _BagBlock:
    """The bags in one block of the index: row `row_indices[i]` has the events `starts[i]` up to `ends[i]`."""

    row_indices: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    codes: np.ndarray  # int32 (fields, events)
    numbers: np.ndarray  # float64 (events, numeric columns), on a signed logarithmic scale


class _BagReader:
    """Reads the events of `bag` from the timeline among `dependency_states`."""

    def __init__(self, bag: Bag, dependency_states: Mapping[str, Pack]) -> None:
        self.events = EventReader(bag.events, bag.keys, bag.find_timeline(dependency_states))
        schema = self.events.schema
        columns = bag.select_columns(schema)
        self.numeric_columns = columns.numeric
        self._numeric_fields = [schema.get_field(name, numeric=True) for name in columns.numeric]
        self.field_names = list(columns.categorical)
        self.cardinalities = [schema.get_cardinality(name) for name in columns.categorical]
        self._fields = [schema.get_field(name) for name in columns.categorical]
        self._has_age = not bag.events.row_time  # an event shared by rows of different times has no single age
        if self._has_age:
            self.field_names.append(AGE_FIELD)
            self.cardinalities.append(MAX_AGE_DAYS + 1)
            self._fields.append(TIME)

    def iter_blocks(self, key_codes: np.ndarray, end_times: np.ndarray) -> Iterator[_BagBlock]:
        """Yield the bags of the entities `key_codes[0]` before `end_times`."""
        for row_indices, queries in self.events.iter_queries(key_codes[:1], end_times):
            records, starts, ends = _gather_bags(queries)
            codes = records.T[self._fields]
            if self._has_age:
                age_seconds = self.events.schema.end_time - 1 - codes[-1].astype(np.int64)
                codes[-1] = np.minimum(age_seconds // SECONDS_PER_DAY, MAX_AGE_DAYS)
            numbers = records.view(np.float32)[:, self._numeric_fields].astype(np.float64)
            yield _BagBlock(row_indices, starts, ends, np.ascontiguousarray(codes), compute_signed_log(numbers))


def _gather_bags(queries: EventQueries) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each entity's records that are visible to its latest query, and each query's start and end among them."""
    is_latest = np.append(queries.starts[1:] != queries.starts[:-1], True)
    is_latest[:-1] |= queries.ends[1:] != queries.ends[:-1]
    query_entities = np.cumsum(is_latest) - is_latest
    event_counts = (queries.ends - queries.starts)[is_latest]
    event_entities = np.arange(len(event_counts)).repeat(event_counts)
    record_indices = (queries.ends[is_latest] - event_counts.cumsum())[event_entities] + np.arange(len(event_entities))
    times = queries.records[record_indices, TIME]
    is_visible = times < queries.end_times[is_latest][event_entities]
    sort_keys = ((event_entities << 34) + times)[is_visible]  # 34 bits hold any time clipped to ±2³²
    starts = sort_keys.searchsorted((query_entities << 34) - (1 << 32))
    ends = sort_keys.searchsorted((query_entities << 34) + queries.end_times.clip(-1 << 32, 1 << 32))
    return queries.records.take(record_indices[is_visible], axis=0), starts, ends


class BagEncoder(Encoder):
    """Encodes the events of `bag`. Categories are counted, and numbers standardized, over the training rows' bags."""

    reads_text: ClassVar[bool] = True
    bag: Bag
    min_count: int

    @classmethod
    def from_columns(cls, names: Sequence[str], params: ModelParams, store: FeatureStore, split: Split) -> Self:
        """Return the encoder of the only `bag` feature of `store` among `names`, with `params.min_count`."""
        bags = {name: bag for name in names if isinstance(bag := store.features.get(name), Bag)}
        if not bags:
            raise UserError(
                "it requires a bag of events for each row, and has none. Add an [events.NAME] table and a feature such "
                'as { kind = "bag", events = "NAME", by = ["user_id", "merchant_id"] }, and let the model use it.'
            )
        if len(bags) > 1:
            raise UserError(f"it takes one bag of events, and has {' and '.join(bags)}. Name one under its features.")
        ((name, bag),) = bags.items()
        return cls(of=(name, *bag.inputs()), bag=bag, min_count=params.min_count)

    def estimate_memory(self, rows: Rows) -> int:
        """Return the bytes for counting every category of the timeline in `rows`."""
        return 16 * sum(EventLogSchema.from_state(self.bag.find_timeline(rows.dependency_states)).cardinalities)

    def fit(self, rows: Rows) -> Mapping[str, np.ndarray]:
        """Return the vocabulary, and the mean and scale of each numeric column, over the training rows of `rows`."""
        reader = _BagReader(self.bag, rows.dependency_states)
        counts = [np.zeros(cardinality, np.int64) for cardinality in reader.cardinalities]
        moments = np.zeros((3, len(reader.numeric_columns)))  # count, sum, sum of squares
        for index in rows.learn_partitions:
            part = rows.part(index)
            selection = rows.learn(index)
            key_codes = reader.events.encode_keys(part)
            end_times = reader.events.compute_end_times(part, key_codes.shape[1])
            required_bytes = 0
            for block in reader.iter_blocks(key_codes[:, selection], end_times[selection]):
                for field_counts, codes in zip(counts, block.codes, strict=True):
                    np.add.at(field_counts, codes, 1)
                numbers = block.numbers
                moments += [np.isfinite(numbers).sum(axis=0), np.nansum(numbers, axis=0), np.nansum(numbers**2, axis=0)]
                required_bytes += 2 * block.codes.nbytes + numbers.nbytes
                rows.runtime.memory.check_fits(
                    required_bytes, "One partition's bags", "list fewer columns under the bag's of"
                )
        masks = [field_counts >= self.min_count for field_counts in counts]
        if len(self.bag.by) > 1:
            masks[0][:] = True  # the flag compares these categories, so rare ones must stay distinct
        mean, mean_square = moments[1:] / np.maximum(moments[0], 1)
        deviation = np.sqrt((mean_square - mean**2).clip(0))
        scale = np.where(deviation > 1e-6 * np.abs(mean), 1 / np.maximum(deviation, 1e-300), 0.0)
        return Vocabulary.from_masks(masks).to_arrays() | {"mean": mean, "scale": scale}

    def load_encoding(self, state: Pack, dependency_states: Mapping[str, Pack]) -> Encoding:
        """Return the encoding in `state`, over the timeline among `dependency_states`."""
        reader = _BagReader(self.bag, dependency_states)
        vocabulary = Vocabulary.from_state(state)
        field_count = len(reader.field_names)
        numeric_count = len(reader.numeric_columns)
        require_stored(len(vocabulary.sizes) == field_count, "offsets", "does not match the events' columns")
        mean = check_array("mean", state["mean"], dtype=np.float64, shape=[numeric_count])
        scale = check_array("scale", state["scale"], dtype=np.float64, shape=[numeric_count], minimum=0)

        def encode_bags(part: Part) -> Bags:
            key_codes = reader.events.encode_keys(part)
            row_count = key_codes.shape[1]
            starts = np.zeros(row_count, np.int64)
            ends = np.zeros(row_count, np.int64)
            levels = [np.empty((0, field_count), np.int32)]
            numbers = [np.empty((0, numeric_count), np.float32)]
            event_count = 0
            for block in reader.iter_blocks(key_codes, reader.events.compute_end_times(part, row_count)):
                starts[block.row_indices] = event_count + block.starts
                ends[block.row_indices] = event_count + block.ends
                levels.append(vocabulary.map_codes(block.codes))
                standardized = np.where(np.isnan(block.numbers), 0, (block.numbers - mean) * scale)
                numbers.append(standardized.clip(-MAX_STANDARD_DEVIATIONS, MAX_STANDARD_DEVIATIONS))
                event_count += len(block.numbers)
            flag_levels = np.full(row_count, -1, np.int32)
            if len(key_codes) > 1:
                np.copyto(flag_levels, vocabulary.map_codes(key_codes[1:].clip(0)).ravel(), where=key_codes[1] >= 0)
            return Bags(starts, ends, flag_levels, np.concatenate(levels), np.concatenate(numbers, dtype=np.float32))

        return Encoding(
            Layout(tuple(reader.field_names), vocabulary.sizes, numbers=reader.numeric_columns), encode_bags
        )
