"""The calendar time that each stored period of a windowed feature covers, and which of them expire in an update."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from zoo_featurestore.features.period_merging import EXPIRED

METADATA_KEY = "spans"


class Span(NamedTuple):
    """`period_count` calendar periods that have rows, which end with the period `last_period`."""

    last_period: int
    period_count: int


@dataclass(frozen=True)
class PeriodSpans:
    """The `spans` of a table's stored periods, in time order. The window has the last `retention` calendar periods."""

    spans: Sequence[Span]
    retention: int | None  # None if no period expires

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> Self:
        """Return the record that `serialize` wrote as `stored`."""
        return cls([Span(*map(int, span)) for span in stored["spans"]], stored["retention"])

    def serialize(self) -> dict[str, Any]:
        """Return the record as JSON, under the keys of the stored format."""
        return {"spans": self.spans, "retention": self.retention}

    def append_span(self, new_span: Span, last_final_period: int) -> tuple[PeriodSpans, np.ndarray]:
        """Return the spans with `new_span` last, and the index among them of each present span, or `EXPIRED`.

        A span expires once the later ones fill the window. If none can expire, the spans that end by
        `last_final_period` become one, so that the table does not grow with the number of updates.
        """
        spans = [*self.spans, new_span]
        indexes = np.full(len(spans), EXPIRED)
        first = 0
        while self.retention and sum(span.period_count for span in spans[first + 1 :]) >= self.retention:
            first += 1
        merged: list[Span] = []
        for index, span in enumerate(spans[first:], first):
            is_final = not self.retention and span.last_period <= last_final_period
            if merged and (is_final or not span.period_count):
                merged[-1] = Span(span.last_period, merged[-1].period_count + span.period_count)
            else:
                merged.append(span)
            indexes[index] = len(merged) - 1
        return PeriodSpans(merged, self.retention), indexes[:-1]
