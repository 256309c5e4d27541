"""The `similar` kind, the Tmall contest's baseline: a user's event counts at the merchants most similar to the row's.

With U(m) the users who have an event at m, similarity is the cosine |U(m) ∩ U(n)| / √(|U(m)| |U(n)|). Only merchants
that share a user are compared.
"""

import math
from collections.abc import Mapping
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from zoo_featurestore.columns.column import PARTITION_ROWS, Tokens, UnencodedValues
from zoo_featurestore.events.log import ParsedLog
from zoo_featurestore.events.log_schema import EventCodebook, EventLogSchema
from zoo_featurestore.events.plan_storage import (
    check_plan,
    deserialize_plan,
    read_column_names,
    serialize_plan,
    write_column_names,
)
from zoo_featurestore.events.planning import AggregationPlanner, AggregationRequest
from zoo_featurestore.events.queries import EventIndex
from zoo_featurestore.events.records import ACTION, LOW_32_BITS, compute_ranks
from zoo_featurestore.events.schema import ANY
from zoo_featurestore.events.statistics import Statistic
from zoo_featurestore.features.base import Lookup, Part
from zoo_featurestore.features.events.timeline import EventFeature
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.runtime.jit import kernel
from zoo_featurestore.settings import Name, Names
from zoo_featurestore.storage.array_checks import check_array
from zoo_featurestore.storage.array_file import Pack, PackWriter

BYTES_PER_PAIR = 32
_MERCHANTS_PER_CALL = 64  # cancellation is checked between kernel calls


class Similar(EventFeature):
    """`by` is the user, then the merchant. Gives `levels`, and `<rank>_<action>_count` for each of `top` merchants."""

    multi_output: ClassVar[bool] = True
    by: Names = Field(min_length=2, max_length=2)
    top: int = Field(5, ge=1, le=50)
    action: Name = Field(ANY, description="The action that makes a user a customer.")

    @model_validator(mode="after")
    def _check_no_row_time(self) -> Self:
        if self.events.row_time:
            raise ValueError("similar cannot be combined with row_time: it reads the whole log, including later events")
        return self

    def estimate_build_memory(self, log: ParsedLog, dependency_states: Mapping[str, Pack]) -> int:
        """Return the bytes for the user-merchant pairs of the timeline in `dependency_states`, and for one batch."""
        event_count = int(EventIndex(self.find_timeline(dependency_states)).key_starts[-1])
        return 8 * event_count + 512 * self.top * PARTITION_ROWS

    def build_state(
        self,
        log: ParsedLog,
        dependency_states: Mapping[str, Pack],
        state: PackWriter,
        reserved_bytes: int,
        fitted: Pack | None = None,
    ) -> None:
        """Write to `state` a counting plan for `log`, and each merchant's nearest neighbours."""
        neighbours = self._compute_neighbours(self.find_timeline(dependency_states), log.runtime)
        request = AggregationRequest({"overall": [Statistic.from_text("count", "overall")]})
        planner = AggregationPlanner(request, log, read_column_names(fitted) if fitted is not None else None)
        write_column_names(state, planner.column_names)
        state.update(serialize_plan(planner.create_plan()))
        state.add("nearest", neighbours)

    def _compute_neighbours(self, timeline: Pack, runtime: Runtime) -> np.ndarray:
        """Return int32 (merchants + 1, top) codes, padded with -1. The last row is for an unknown merchant."""
        ranks = compute_ranks(EventCodebook(timeline).load_dictionary(self.keys[1].event_column).get_texts())
        merchant_count = len(ranks)
        users, merchants = self._collect_pairs(timeline, runtime)
        user_starts = np.r_[0, np.cumsum(np.bincount(users))]
        merchant_starts = np.r_[0, np.cumsum(np.bincount(merchants, minlength=merchant_count))]
        customers = (np.sort(merchants.astype(np.int64) << 32 | users) & LOW_32_BITS).astype(np.int32)
        neighbours = np.full((merchant_count + 1, self.top), -1, np.int32)
        buffers = (np.zeros(merchant_count, np.int32), np.empty(merchant_count, np.int32), np.empty(self.top))
        for start in range(0, merchant_count, _MERCHANTS_PER_CALL):
            runtime.progress.check_cancelled()
            end = min(start + _MERCHANTS_PER_CALL, merchant_count)
            _find_neighbours(
                user_starts, merchants, merchant_starts, customers, ranks, start, end, *buffers, neighbours
            )
        return neighbours

    def _collect_pairs(self, timeline: Pack, runtime: Runtime) -> np.ndarray:
        """Return int32 (2, pairs): the distinct (user, merchant) codes among the events of `action`, sorted."""
        codebook = EventCodebook(timeline)
        user_field, merchant_field = (codebook.schema.get_field(key.event_column) for key in self.keys)
        action_mask = codebook.create_action_mask(self.action)
        block_pairs = []
        pair_count = 0
        for block in timeline.iter_chunks("blocks"):
            records = block[action_mask[block[:, ACTION]] & (block[:, merchant_field] > 0)]
            pairs = np.sort(records[:, user_field].astype(np.int64) << 32 | records[:, merchant_field])
            pairs = pairs[np.diff(pairs, prepend=-1) > 0]
            block_pairs.append(np.array([pairs >> 32, pairs & LOW_32_BITS], np.int32))
            pair_count += len(pairs)
            runtime.memory.check_fits(BYTES_PER_PAIR * pair_count, "Comparing customers", "set action to a rarer one")
        return np.concatenate(block_pairs, axis=1)

    def check_state(self, state: Pack, implied: Mapping[str, Pack]) -> None:
        """Validate the plan and the neighbours in `state` against the timeline in `implied`."""
        schema = EventLogSchema.from_state(self.find_timeline(implied))
        check_plan(state, schema)
        cardinality = schema.get_cardinality(self.keys[1].event_column)
        shape = [cardinality + 1, self.top]
        check_array("nearest", state["nearest"], dtype=np.int32, shape=shape, minimum=-1, maximum=cardinality - 1)

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> Lookup:
        """Return the function that gives a batch's columns, from `state` and the timeline in `implied`."""
        reader = self.open_reader(state, implied)
        plan = deserialize_plan(state)
        neighbours = state["nearest"]
        column_names = [f"{rank}_{name}" for rank in range(1, self.top + 1) for name in read_column_names(state)]
        dictionary = reader.codebook.load_dictionary(self.keys[1].event_column)

        def compute_columns(part: Part) -> dict[str, UnencodedValues]:
            users, merchants = reader.encode_keys(part)
            row_neighbours = neighbours[merchants]
            key_codes = np.array([users.repeat(self.top), row_neighbours.ravel()])
            end_times = reader.compute_end_times(part, key_codes.shape[1])
            counts = reader.aggregate_rows(plan, key_codes, end_times).reshape(len(users), -1)
            is_present = row_neighbours >= 0
            tokens = Tokens(is_present.sum(axis=1), dictionary.get_texts(row_neighbours[is_present]))
            return {"levels": tokens, **dict(zip(column_names, counts.T.copy(), strict=True))}

        return compute_columns


@kernel(allocates=False)
def _find_neighbours(
    user_starts: np.ndarray,
    merchants: np.ndarray,
    merchant_starts: np.ndarray,
    customers: np.ndarray,
    ranks: np.ndarray,
    first_merchant: int,
    end_merchant: int,
    shared_counts: np.ndarray,
    candidates: np.ndarray,
    scores: np.ndarray,
    neighbours: np.ndarray,
) -> None:
    """Fill `neighbours[first_merchant:end_merchant]`, one row of the sparse matrix product at a time.

    The score |U(m) ∩ U(n)|² / |U(n)| has the order of the cosine, with exact ties, which the smaller rank wins.
    """
    neighbour_count = neighbours.shape[1]
    for merchant in range(first_merchant, end_merchant):
        candidate_count = 0
        for customer_index in range(merchant_starts[merchant], merchant_starts[merchant + 1]):
            user = customers[customer_index]
            for pair_index in range(user_starts[user], user_starts[user + 1]):
                other_merchant = np.uint64(merchants[np.uint64(pair_index)])
                if not shared_counts[other_merchant]:
                    candidates[candidate_count] = other_merchant
                    candidate_count += 1
                shared_counts[other_merchant] += 1
        for position in range(neighbour_count):
            scores[position] = -math.inf
        for index in range(candidate_count):
            candidate = candidates[index]
            customer_count = merchant_starts[candidate + 1] - merchant_starts[candidate]
            score = float(shared_counts[candidate]) * shared_counts[candidate] / customer_count
            shared_counts[candidate] = 0
            position = neighbour_count  # insertion sort
            while candidate != merchant and position and score >= scores[position - 1]:
                if score == scores[position - 1] and ranks[candidate] > ranks[neighbours[merchant, position - 1]]:
                    break
                position -= 1
                if position + 1 < neighbour_count:
                    scores[position + 1] = scores[position]
                    neighbours[merchant, position + 1] = neighbours[merchant, position]
            if position < neighbour_count:
                scores[position] = score
                neighbours[merchant, position] = candidate
