"""The result of scoring one batch of rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from zoo_featurestore.features.base import Part
from zoo_featurestore.graph.event_checks import EventInputMonitor
from zoo_featurestore.readers.raw_batch import RawBatch


@dataclass(frozen=True, slots=True)
class ScoredBatch:
    """One batch of input rows, with their features and probabilities."""

    raw_batch: RawBatch
    column_batches: list[Part]  # every column of each source
    probability: np.ndarray
    event_monitors: Sequence[EventInputMonitor] = ()

    def get_event_warnings(self) -> list[str]:
        """Return the event log warnings of a format-1 model. They are complete after the input's last batch."""
        return list(dict.fromkeys(text for monitor in self.event_monitors for text in monitor.get_warnings()))
