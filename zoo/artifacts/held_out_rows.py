"""The metadata of a run's `rows` file. See docs/storage.md.

The file has one chunk for each validation split and partition, in these arrays:

    position, label, weight   each held-out row's index in the table, its label and its weight
    cross                     the fold by which an ensemble is cross-fitted
    segment/COLUMN            the row's profile bin
    hour, group               the row's time and group, if the recipe has them

It also holds `test ids`, and `sample/COLUMN`, a sample of the training rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class HeldOutMetadata:
    """Describes the held-out rows of a run, or the labelled rows of an evaluation, which has only the first two."""

    group: str | None  # the column whose groups the bootstrap resamples
    segment_names: dict[str, list[str]]  # the bin names of each segment column
    split_indexes: list[int] = field(default_factory=list)  # the validation split of each chunk
    fingerprint: str = ""  # equal for runs that were validated on the same rows
    prediction_header: str = ""
    latest_count: int = 0  # the number of last periods or expanding windows; 0 if the splits ignore time order
    is_expanding: bool = False
    is_aggregated: bool = False  # a row stands for several trials

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> Self:
        """Return the record that `serialize` gave as `stored`. Format 1 lacks `expanding` and `aggregated`."""
        return cls(
            group=stored["group"],
            segment_names=stored["segments"],
            split_indexes=stored["folds"],
            fingerprint=stored["identity"],
            prediction_header=stored["header"],
            latest_count=stored["latest"],
            is_expanding=stored.get("expanding", False),
            is_aggregated=stored.get("aggregated", False),
        )

    def serialize(self) -> dict[str, Any]:
        """Return the file's metadata under the stored keys."""
        return {
            "group": self.group,
            "segments": self.segment_names,
            "folds": self.split_indexes,
            "identity": self.fingerprint,
            "header": self.prediction_header,
            "latest": self.latest_count,
            "expanding": self.is_expanding,
            "aggregated": self.is_aggregated,
        }
