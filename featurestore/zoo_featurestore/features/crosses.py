"""The `crosses` kind: feature crosses of two and three columns, selected on each split's training rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import Field

from zoo_featurestore.features.base import Feature, Lookup, Part, Rows
from zoo_featurestore.features.cross_selection import select_crosses
from zoo_featurestore.runtime.memory import MB
from zoo_featurestore.settings import Names
from zoo_featurestore.storage.array_checks import require_stored
from zoo_featurestore.storage.array_file import Pack

MAX_COLUMNS = 64
MAX_ROWS_PER_CLASS = 60_000  # in the sample; sampling by label changes only the intercept
MAX_TIME_SPANS = 5  # a cross must have the same effect in several of them


@dataclass(frozen=True)
class SelectedCrosses:
    """The columns of each selected cross, best first."""

    members: Sequence[Sequence[str]]

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> Self:
        """Return the record that `serialize` wrote as `stored`."""
        return cls(stored["crosses"])

    def serialize(self) -> dict[str, Any]:
        """Return the record as JSON, under the keys of the stored format."""
        return {"crosses": self.members}


class Crosses(Feature):
    """The combinations of `of` that best predict the label beyond their columns' additive effects, as categories."""

    multi_output: ClassVar[bool] = True
    reads_text: ClassVar[bool] = False
    of: Names = Field(min_length=2, max_length=MAX_COLUMNS)
    top: int = Field(8, ge=1, le=100, description="The maximum number of crosses.")
    evidence: float = Field(2.0, gt=0, description="The minimum score. An uninformative cross rarely reaches 2.")

    def inputs(self) -> Sequence[str]:
        """Return `of`."""
        return self.of

    @property
    def per_split(self) -> bool:
        """The selection reads labels."""
        return True

    def estimate_memory(self, rows: Rows) -> int:
        """Return the bytes of the sample and of the additive model's terms."""
        return 16 * MB + 2 * MAX_ROWS_PER_CLASS * 28 * (len(self.of) + self.top)

    def fit(self, rows: Rows) -> Mapping[str, np.ndarray]:
        """Select at most `top` crosses on a sample of `rows`, and record them in `rows.state`."""
        codes, labels, span_starts = self._sample_rows(rows)
        has_both_classes = 0 < labels.sum() < len(labels)
        crosses = islice(select_crosses(codes, labels, span_starts, self.evidence), self.top if has_both_classes else 0)
        rows.state.meta |= SelectedCrosses([[self.of[index] for index in cross] for cross in crosses]).serialize()
        return {}

    def _sample_rows(self, rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return codes (columns, rows), labels, and the offsets of the spans: of time, or else of one row each.

        Within a class, a row is sampled in proportion to its weight.
        """
        split = rows.split
        assert split
        class_counts = np.zeros(2, np.int64)
        for index in rows.learn_partitions:
            class_counts += np.bincount(split.read_labels(index)[split.read_weights(index) > 0] > 0, minlength=2)
        sampling_rates = np.minimum(class_counts, MAX_ROWS_PER_CLASS) / np.array(split.metadata.class_weights)
        sampled_codes = []
        sampled_labels = []
        sampled_periods = []
        for index in rows.learn_partitions:
            part = rows.part(index)
            labels = split.read_labels(index)
            random_keys = np.random.default_rng([split.seed, index, *b"crosses"]).random(len(labels))
            is_sampled = random_keys < sampling_rates[labels.astype(np.intp)] * split.read_weights(index)
            is_sampled &= split.read_disjoint_mask(index)  # an entity's overlapping labels would inflate the scores
            sampled_codes.append(np.array([_read_codes(part, name)[is_sampled] for name in self.of]))
            sampled_labels.append(labels[is_sampled])
            sampled_periods.append(split.read_periods(index)[is_sampled])
        codes = np.concatenate(sampled_codes, axis=1)
        labels = np.concatenate(sampled_labels).astype(np.float64)
        spans = np.concatenate(sampled_periods).astype(np.int64) * MAX_TIME_SPANS // split.period_count
        if not split.is_time_ordered or len(np.unique(spans)) < 2:
            return codes, labels, np.arange(len(labels) + 1)
        order = spans.argsort(kind="stable")
        return codes.take(order, axis=1), labels[order], spans[order].searchsorted(np.arange(MAX_TIME_SPANS + 1))

    def read_crosses(self, state: Pack) -> dict[str, Sequence[str]]:
        """Return the validated columns of each cross in `state`, by the suffix of its output column."""
        crosses = SelectedCrosses.deserialize(state.meta).members
        is_valid = all(members and set(members) <= set(self.of) for members in crosses)
        require_stored(is_valid, "crosses", "must name columns of the feature")
        return {"+".join(members): members for members in crosses}

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> Lookup:
        """Return the function that gives the (rows, members) codes of each cross in `state`."""
        crosses = self.read_crosses(state)
        return lambda part: {
            suffix: np.array([_read_codes(part, name) for name in members]).T.copy()
            for suffix, members in crosses.items()
        }


def _read_codes(part: Part, name: str) -> np.ndarray:
    """Return the int32 codes of the column `name`. A number's code is its float32 bits, with one zero and one NaN."""
    values = part.of_type(name, "level", "number")
    if values.dtype == np.int32:
        return values
    with np.errstate(over="ignore"):
        return np.where(values == values, values + 0.0, np.nan).astype(np.float32).view(np.int32)
