"""The `favourite` and `visited` kinds: the most frequent categories of a column among the events that match a row."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import pyarrow as pa
from pydantic import Field

from zoo_featurestore.columns.column import Tokens
from zoo_featurestore.events.log import ParsedLog
from zoo_featurestore.events.log_schema import EventCodebook, EventLogSchema
from zoo_featurestore.events.records import ACTION, LOW_32_BITS, compute_ranks
from zoo_featurestore.events.schema import ANY
from zoo_featurestore.features.base import Lookup, Part
from zoo_featurestore.features.events.reader import EventReader
from zoo_featurestore.features.events.timeline import EventFeature
from zoo_featurestore.settings import Name
from zoo_featurestore.storage.array_checks import check_array
from zoo_featurestore.storage.array_file import Pack, PackWriter


class Favourite(EventFeature):
    """The category of `of` with the most events of `action`, or the empty one. A tie goes to the smallest."""

    of: Name
    action: Name = ANY
    least: int = Field(1, ge=1, description="The minimum number of events for a value.")

    def build_state(
        self,
        log: ParsedLog,
        dependency_states: Mapping[str, Pack],
        state: PackWriter,
        reserved_bytes: int,
        fitted: Pack | None = None,
    ) -> None:
        """Write to `state` the rank of each category of `of` in the timeline among `dependency_states`."""
        dictionary = EventCodebook(self.find_timeline(dependency_states)).load_dictionary(self.of)
        state.add("ranks", compute_ranks(dictionary.get_texts()))

    def describe_columns(self, state: Pack, dependency_states: Mapping[str, Pack]) -> dict[str, str]:
        """Return the meaning of the only output."""
        return {"": f"most frequent {self.of}" + ("" if self.action == ANY else f" of {self.action} events")}

    def drop_ignored_columns(self) -> Self | None:
        """Return None if `events.ignore` lists `of` or a key, and otherwise this feature."""
        return None if self.of in self.events.ignore else super().drop_ignored_columns()

    def check_state(self, state: Pack, implied: Mapping[str, Pack]) -> None:
        """Validate the ranks in `state` against the timeline in `implied`."""
        cardinality = EventLogSchema.from_state(self.find_timeline(implied)).get_cardinality(self.of)
        check_array("ranks", state["ranks"], dtype=np.int32, shape=[cardinality], minimum=0, maximum=cardinality - 1)

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> Lookup:
        """Return the function that gives each row's category, from `state` and the timeline in `implied`."""
        selector = _TopCategorySelector(self, self.open_reader(state, implied), state["ranks"], max_count=1)

        def find_favourites(part: Part) -> pa.Array:
            lengths, top_codes = selector.select_codes(part)
            codes = np.zeros(len(lengths), np.int32)
            codes[lengths > 0] = top_codes
            return selector.dictionary.get_texts(codes)

        return find_favourites


class Visited(Favourite):
    """A multi-valued column: at most `top` categories of `of`, in descending order of frequency."""

    top: int = Field(100, ge=1, description="The maximum number of values for one row.")

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> Lookup:
        """Return the function that gives each row's categories, from `state` and the timeline in `implied`."""
        selector = _TopCategorySelector(self, self.open_reader(state, implied), state["ranks"], max_count=self.top)

        def find_visited(part: Part) -> Tokens:
            lengths, codes = selector.select_codes(part)
            return Tokens(lengths, selector.dictionary.get_texts(codes))

        return find_visited


class _TopCategorySelector:
    """Selects up to `max_count` categories for each row, by descending event count and then by ascending rank."""

    def __init__(self, feature: Favourite, reader: EventReader, ranks: np.ndarray, max_count: int) -> None:
        self._reader = reader
        self._ranks = ranks
        self._codes_by_rank = ranks.argsort()
        self._max_count = max_count
        self._min_event_count = feature.least
        self._field = reader.schema.get_field(feature.of)
        self._action_mask = reader.codebook.create_action_mask(feature.action)
        self.dictionary = reader.codebook.load_dictionary(feature.of)

    def select_codes(self, part: Part) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of categories for each row of `part`, and their concatenated codes."""
        key_codes = self._reader.encode_keys(part)
        row_count = key_codes.shape[1]
        end_times = self._reader.compute_end_times(part, row_count)
        selections = [np.empty((2, 0), np.int64)]
        for row_indices, queries in self._reader.iter_queries(key_codes, end_times):
            for query_indices, records in queries.iter_matches():
                pairs = self._select_pairs(query_indices, records)
                selections.append(np.array([row_indices[pairs >> 32], self._codes_by_rank[pairs & LOW_32_BITS]]))
        selected_rows, codes = np.concatenate(selections, axis=1)
        return np.bincount(selected_rows, minlength=row_count), codes[selected_rows.argsort(kind="stable")]

    def _select_pairs(self, query_indices: np.ndarray, records: np.ndarray) -> np.ndarray:
        """Return `query << 32 | rank` for the top categories of each query, in output order."""
        is_counted = self._action_mask[records[:, ACTION]] & (records[:, self._field] > 0)
        event_pairs = query_indices[is_counted] << 32 | self._ranks[records[is_counted, self._field]]
        pairs, counts = np.unique(event_pairs, return_counts=True)
        order = np.lexsort((-counts, pairs >> 32))
        pairs = pairs[order[counts[order] >= self._min_event_count]]
        pair_queries = pairs >> 32
        positions = np.arange(len(pairs)) - pair_queries.searchsorted(pair_queries)
        return pairs[positions < self._max_count]
