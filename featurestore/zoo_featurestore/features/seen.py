"""The `seen` kind: the values that co-occur with a key in the training rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field

from zoo_featurestore.columns.column import Tokens
from zoo_featurestore.columns.ragged import Ragged
from zoo_featurestore.features.base import Feature, Lookup, Part, Rows
from zoo_featurestore.features.rowwise import build_key_feature, get_key_name
from zoo_featurestore.settings import Names
from zoo_featurestore.storage.array_checks import check_array, check_offsets, require_stored
from zoo_featurestore.storage.array_file import Pack


@dataclass(frozen=True)
class _SeenMetadata:
    is_past_only: bool  # False if the window is `other_periods`, or the periods are folds
    earlier_stops: Sequence[int] = ()  # of the split's `PurgeBounds`, if it has any

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["past"], stored.get("earlier_stops", ()))

    def serialize(self) -> dict[str, Any]:
        return {"past": self.is_past_only} | ({"earlier_stops": self.earlier_stops} if self.earlier_stops else {})


class Seen(Feature):
    """Multi-valued: the values of `of` in the training rows of `window` that have the same key `by`.

    An example is the sites that a user has visited. Each key keeps its `top` earliest values.
    """

    reads_text: ClassVar[bool] = False
    has_refreshable_state: ClassVar[bool] = True
    by: Names = Field(min_length=1)
    of: Names = Field(min_length=1)
    window: Literal["other_periods", "past"] = "other_periods"
    top: int = Field(8, ge=1, le=1000)

    def get_dependencies(self) -> Mapping[str, Feature]:
        """Return the features that encode `by` and `of`."""
        return dict([build_key_feature(self.by), build_key_feature(self.of)])

    def inputs(self) -> Sequence[str]:
        """Return the encoded `by` and `of`."""
        return [get_key_name(self.by), get_key_name(self.of)]

    @property
    def per_split(self) -> bool:
        """The window contains only a split's training rows."""
        return True

    def fit(self, rows: Rows) -> Mapping[str, np.ndarray]:
        """Return each key's values in `rows`, with the first and the latest period of each."""
        split = rows.split
        assert split
        keys, values = (rows.columns[name] for name in self.inputs())
        statement = f"""
            SELECT key, value, min(period) AS first, max(period) AS latest FROM rows GROUP BY key, value
            QUALIFY row_number() OVER (PARTITION BY key ORDER BY min(period), value) <= {self.top}
        """

        def read_batch(index: int) -> dict[str, Any]:
            is_training = rows.learn(index)
            return {
                "key": keys.read_array(index)[is_training],
                "value": values.read_array(index)[is_training],
                "period": split.read_periods(index)[is_training],
            }

        table = pa.Table.from_batches(list(rows.run_query(statement, read_batch, rows.learn_partitions)))
        table = table.sort_by([(name, "ascending") for name in ("key", "first", "value")])
        metadata = _SeenMetadata(self.window == "past" and split.is_time_ordered)
        if split.metadata.purge:
            metadata = _SeenMetadata(True, split.metadata.purge.earlier_stops)
        rows.state.meta |= metadata.serialize()
        starts = table["key"].to_numpy().searchsorted(np.arange(keys.cardinality + 2))
        return {"starts": starts} | {name: table[name].to_numpy() for name in ("value", "first", "latest")}

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> Lookup:
        """Return the function that gives the values in `state` of each row's key, within the row's window."""
        metadata = _SeenMetadata.deserialize(state.meta)
        values = check_array("value", state["value"], dtype=np.integer, shape=(None,))
        first_periods = check_array("first", state["first"], dtype=np.integer, shape=values.shape)
        latest_periods = check_array("latest", state["latest"], dtype=np.integer, shape=values.shape)
        starts = check_offsets("starts", check_array("starts", state["starts"], dtype=np.int64), len(values))
        require_stored(len(starts) > 1 and starts[-2] == starts[-1], "starts", "must end with an empty range")
        entries_by_key = Ragged.from_lengths(np.diff(starts), np.arange(len(values), dtype=np.int32))
        key_name = get_key_name(self.by)

        def find_values(part: Part) -> Tokens:
            entries_by_row = entries_by_key[np.minimum(part[key_name], len(entries_by_key) - 1)]
            row_count = len(entries_by_row)
            entries = entries_by_row.levels
            entry_rows = np.repeat(np.arange(row_count), np.diff(entries_by_row.starts))
            if part.period is not None:
                periods = part.period[entry_rows]
                if metadata.earlier_stops:
                    periods = np.take(metadata.earlier_stops, periods)
                is_in_window = first_periods[entries] < periods
                if not metadata.is_past_only:
                    is_in_window |= latest_periods[entries] > periods
                entries = entries[is_in_window]
                entry_rows = entry_rows[is_in_window]
            return Tokens(np.bincount(entry_rows, minlength=row_count), pa.array(values[entries]).cast(pa.string()))

        return find_values
