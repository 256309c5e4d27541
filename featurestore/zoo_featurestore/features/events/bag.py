"""The `bag` kind: the individual events of each row's entity, for multiple-instance models."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from pydantic import Field

from zoo_featurestore.events.log import ParsedLog
from zoo_featurestore.events.log_schema import EventLogSchema
from zoo_featurestore.events.records import ACTION
from zoo_featurestore.features.events.timeline import EventFeature
from zoo_featurestore.settings import Names
from zoo_featurestore.storage.array_file import Pack, PackWriter


@dataclass(frozen=True)
class BagColumns:
    """The events' columns in a bag. The second key, if there is one, is the first of `categorical`."""

    categorical: tuple[str, ...]
    numeric: tuple[str, ...]


class Bag(EventFeature):
    """The events of the first column of `by`. Those that also match a second column are flagged."""

    by: Names = Field(min_length=1, max_length=2)
    of: Names | None = Field(None, description="The events' columns to use; by default all but the first key.")

    def build_state(
        self,
        log: ParsedLog,
        dependency_states: Mapping[str, Pack],
        state: PackWriter,
        reserved_bytes: int,
        fitted: Pack | None = None,
    ) -> None:
        """Check `of` against the timeline in `dependency_states`. The state stays empty."""
        self.select_columns(EventLogSchema.from_state(self.find_timeline(dependency_states)))

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> None:
        """Return None: a bag has no output columns, and a model's encoder reads its timeline."""

    def drop_ignored_columns(self) -> Self | None:
        """Return this feature without the columns in `events.ignore`, or None if a key is among them."""
        if super().drop_ignored_columns() is None:
            return None
        if self.of is None:
            return self
        return self.model_copy(update={"of": tuple(name for name in self.of if name not in self.events.ignore)})

    def select_columns(self, schema: EventLogSchema) -> BagColumns:
        """Return the bag's columns in a log with `schema`. Raise `UserError` if `of` names an unknown one."""
        entity_column, *flag_columns = (key.event_column for key in self.keys)
        columns = self.of
        if columns is None:
            columns = tuple(name for name in schema.columns[ACTION:] if name not in ("", entity_column))
        for name in columns:
            schema.get_field(name, numeric=name in schema.numeric_columns)
        categorical = dict.fromkeys([*flag_columns, *(name for name in columns if name not in schema.numeric_columns)])
        return BagColumns(tuple(categorical), tuple(name for name in columns if name in schema.numeric_columns))
