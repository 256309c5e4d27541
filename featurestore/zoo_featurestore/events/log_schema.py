"""The metadata of an event log, and the entries under which a state file stores it.

meta["log"]                    `EventLogSchema`
log/slots                      int32 (action codes,): the action slot of each code
log/COLUMN/dictionary/...      the dictionary of a categorical column
tables/NAME/...                a side table that is joined to the events, as `side_table` stores it
unmatched/NAME                 int64: the fingerprints of the events' keys that the table lacks
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from zoo_featurestore.columns.column import load_dictionary
from zoo_featurestore.columns.dictionary import Dictionary
from zoo_featurestore.errors import UserError, format_suggestion
from zoo_featurestore.events.records import ACTION
from zoo_featurestore.events.schema import ANY
from zoo_featurestore.storage.array_file import Pack, PackWriter

ACTION_SLOTS_ARRAY = "log/slots"
TABLES_PREFIX = "tables/"
UNMATCHED_KEYS_PREFIX = "unmatched/"


@dataclass(frozen=True)
class EventLogSchema:
    """The columns, actions and time range of a log. Times are seconds from `EPOCH`, and durations are seconds."""

    columns: tuple[str, ...]  # by field; the action's name is "" if the log has no action column
    numeric_columns: tuple[str, ...]
    cardinalities: tuple[int, ...]  # by field, including the empty category; 0 for the time and numeric columns
    actions: tuple[str, ...]  # by slot; slot 0 is `ANY`
    time_resolution: int  # every event time is a multiple of it
    first_time: int
    last_time: int
    end_time: int  # exclusive upper bound of the event times
    longest_gap: int | None  # between consecutive events; None without `row_time`, and in format 1
    normalizes_keys: bool  # False in format 1, which matches keys exactly
    required_time_kinds: tuple[str, ...]  # aware or naive, which the rows must match; empty if time.zone is declared
    hidden_columns: Mapping[str, str]  # the columns that are absent from the records, and the later time of each
    pending_since: int | None  # with `later_time`: the time of the first event that may still gain that later time

    @classmethod
    def from_state(cls, state: Pack) -> Self:
        """Return the schema that `write_to` stored in `state`."""
        stored = state.meta["log"]
        return cls(
            columns=tuple(stored["columns"]),
            numeric_columns=tuple(stored["numeric"]),
            cardinalities=tuple(stored["levels"]),
            actions=(ANY, *stored["actions"]),
            time_resolution=stored["tick"],
            first_time=stored["first"],
            last_time=stored["last"],
            end_time=stored["end"],
            longest_gap=stored.get("longest_gap"),
            normalizes_keys=stored.get("matches_spellings", False),
            required_time_kinds=tuple(stored.get("required_time_kinds", ())),
            hidden_columns=stored.get("hidden_columns", {}),
            pending_since=stored.get("pending_since"),
        )

    def write_to(self, state: PackWriter) -> None:
        """Store this schema in the metadata of `state`."""
        stored: dict[str, Any] = {
            "columns": list(self.columns),
            "numeric": list(self.numeric_columns),
            "levels": list(self.cardinalities),
            "actions": list(self.actions[1:]),
            "tick": self.time_resolution,
            "first": self.first_time,
            "last": self.last_time,
            "end": self.end_time,
            "matches_spellings": self.normalizes_keys,
            "required_time_kinds": list(self.required_time_kinds),
        }
        if self.longest_gap is not None:
            stored["longest_gap"] = self.longest_gap
        if self.pending_since is not None:
            stored["pending_since"] = self.pending_since
        if self.hidden_columns:
            stored["hidden_columns"] = dict(self.hidden_columns)
        state.meta["log"] = stored

    @property
    def categorical_columns(self) -> list[str]:
        """The dictionary-encoded columns, in field order."""
        return [column for column in self.columns[ACTION:] if column and column not in self.numeric_columns]

    def get_field(self, column: str, *, numeric: bool = False) -> int:
        """Return the index of `column` in a record. Raise `UserError` if it is absent or not of the required type."""
        if later_time := self.hidden_columns.get(column):
            raise UserError(
                f"{column!r} is unknown until {later_time!r}, so it would leak. Read it in a feature of its own, "
                f"with time = {later_time!r}."
            )
        if column not in self.columns[ACTION:]:
            known_columns = filter(None, self.columns[ACTION:])
            raise UserError(f"the events have no column {column!r}. {format_suggestion(column, known_columns)}")
        if numeric and column not in self.numeric_columns:
            raise UserError(f"{column!r} must be numeric, but is categorical. Add it to events.NAME.numeric.")
        if not numeric and column in self.numeric_columns:
            raise UserError(f"{column!r} must be categorical, but is numeric. Remove it from events.NAME.numeric.")
        return self.columns.index(column)

    def get_action_slot(self, action: str) -> int:
        """Return the slot of `action`. Raise `UserError` if the log has no such action."""
        if action not in self.actions:
            raise UserError(f"the events have no action {action!r}. {format_suggestion(action, self.actions)}")
        return self.actions.index(action)

    def get_cardinality(self, column: str) -> int:
        """Return the number of codes of the categorical `column`."""
        return self.cardinalities[self.get_field(column)]


def get_dictionary_prefix(column: str) -> str:
    """Return the prefix of the array names of the dictionary of `column`."""
    return f"log/{column}/dictionary/"


class EventCodebook:
    """The schema, action slots and dictionaries in `state`: what is needed to interpret a log's records."""

    def __init__(self, state: Pack) -> None:
        self.state = state
        self.schema = EventLogSchema.from_state(state)

    def read_action_slots(self) -> np.ndarray:
        """Return the slot of each action code; 0 for an action without a name."""
        return self.state[ACTION_SLOTS_ARRAY]

    def create_action_mask(self, action: str) -> np.ndarray:
        """Return, for each action code, whether it counts as `action`."""
        slot = self.schema.get_action_slot(action)
        return (self.read_action_slots() == slot) | (action == ANY)

    def load_dictionary(self, column: str) -> Dictionary:
        """Return the dictionary of `column`. Raise `UserError` unless it is a categorical column of the log."""
        self.schema.get_field(column)
        dictionary = load_dictionary(self.state, f"log/{column}")
        assert dictionary
        return dictionary

    def has_dictionary(self, column: str) -> bool:
        """Return whether the state holds the dictionary of `column`. A per-key table holds only that of its key."""
        return f"{get_dictionary_prefix(column)}data" in self.state

    def copy_to(self, destination: PackWriter, columns: Iterable[str]) -> None:
        """Write the schema, the action slots, the side tables and the dictionaries of `columns` to `destination`."""
        self.schema.write_to(destination)
        destination.add(ACTION_SLOTS_ARRAY, self.read_action_slots())
        for prefix in (TABLES_PREFIX, UNMATCHED_KEYS_PREFIX):
            destination.update(self.state.read_prefixed(prefix), prefix)
        for column in columns:
            destination.update(self.load_dictionary(column).to_arrays(), get_dictionary_prefix(column))
