"""The settings of a recipe's `[labels]` table."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from zoo_featurestore.durations import Duration, describe_duration, parse_duration
from zoo_featurestore.events.schema import FileSetSpec
from zoo_featurestore.readers.schema import Time
from zoo_featurestore.settings import OneOrMany, Settings, normalize_name

AS_OF = "as_of"  # the time column of the rows that derive from an event log


class EventLabelSpec(Settings):
    """One row for each eligible `entity` at each snapshot time t, labelled by its events in [t, t + horizon)."""

    predict: Literal["churn", "repeat"] = Field(description="churn: no event within the horizon. repeat: at least one.")
    events: str = Field("log", description="The name of an [events] table.")
    entity: OneOrMany[str] = Field(min_length=1, description="The columns of the log that identify what is predicted.")
    active: Duration | None = Field(None, description="Only entities with an event in this span before the snapshot.")
    new_within: Duration | None = Field(None, description="Only entities whose first event lies in this span.")
    every: Duration | None = Field(None, description="The interval between snapshots.")
    history: Duration | None = Field(None, description="The start of the log, which gives features but no rows.")
    max_rows: int = Field(1_000_000, ge=1, description="A deterministic sample is drawn from more rows than this.")
    horizon: Duration = Field(description="Filled in from data.horizon.")
    lag: Duration = Field("0d", description="Filled in from data.lag.")

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.active and self.new_within:
            raise ValueError("active (--active) and new_within (--new-within) select different entities: set one")
        for key in ("horizon", "every"):
            if (duration := getattr(self, key)) and not parse_duration(duration):
                raise ValueError(f"{key} must be longer than 0 to derive labels from events")
        if self.span_seconds is not None and self.span_seconds <= self.lag_seconds:
            key = "active" if self.active else "new_within"
            raise ValueError(f"{key} must be longer than the lag, {self.lag}, or no entity is eligible")
        if len(set(self.entity_columns)) < len(self.entity):
            raise ValueError(f"entity lists a column twice: {', '.join(self.entity)}")
        if reserved := {AS_OF, self.predict}.intersection(self.entity_columns):
            raise ValueError(f"entity cannot be {min(reserved)!r}, which names a derived column")
        return self

    @property
    def entity_columns(self) -> tuple[str, ...]:
        """The normalized names of `entity`."""
        return tuple(map(normalize_name, self.entity))

    @property
    def horizon_seconds(self) -> int:
        """The `horizon` in seconds."""
        return parse_duration(self.horizon)

    @property
    def lag_seconds(self) -> int:
        """The `lag` in seconds."""
        return parse_duration(self.lag)

    @property
    def span_seconds(self) -> int | None:
        """`active` or `new_within` in seconds, or None if any earlier event makes an entity eligible."""
        span = self.active or self.new_within
        return parse_duration(span) if span else None

    def describe(self) -> str:
        """Return what is predicted, over what horizon and for whom."""
        outcome = "no event" if self.predict == "churn" else "another event"
        population = "with an earlier event"
        if self.span_seconds is not None:
            condition = "active" if self.active else "first seen"
            population = f"{condition} in the last {describe_duration(self.span_seconds)}"
        horizon = describe_duration(self.horizon_seconds)
        return f"{self.predict}: {outcome} within {horizon}, for each {' and '.join(self.entity)} {population}"


class JoinedLabelSpec(FileSetSpec):
    """A table of outcomes. A row at time t is positive if one with its `data.id` lies in [t, t + horizon)."""

    time: Time


type LabelSpec = EventLabelSpec | JoinedLabelSpec


def is_joined_label_table(table: Mapping[str, Any]) -> bool:
    """Return whether the unparsed `[labels]` `table` names a second table instead of an event log."""
    return "file" in table and "predict" not in table
