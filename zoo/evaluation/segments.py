"""Metrics by segment, with standard errors, and the segments whose loss has shifted since validation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zoo.artifacts.profile import OTHER_BIN, SHARED_BIN_NAMES
from zoo.evaluation.bootstrap import BootstrapStatistics, WeightedSums

SIGNIFICANCE_Z_SCORE = 3.5  # with a hundred segments, one report in twenty exceeds it by chance
MIN_SEGMENT_ROWS = 50
MIN_CLASS_ROWS = 10
MIN_FILLED_BUCKETS = 10


class MeanEstimate(NamedTuple):
    """A weighted mean and its standard `error`."""

    value: float
    error: float

    @classmethod
    def from_buckets(cls, sums: np.ndarray, weights: np.ndarray) -> MeanEstimate:
        """Estimate the mean from each bucket's weighted sum in `sums` and total weight in `weights`."""
        value = sums.sum() / weights.sum()
        bucket_count = np.count_nonzero(weights)
        variance = np.inf
        if bucket_count >= MIN_FILLED_BUCKETS:
            variance = np.square(sums - value * weights).sum() * bucket_count / (bucket_count - 1)
        return cls(float(value), float(np.sqrt(variance) / weights.sum()))

    @property
    def z_score(self) -> float:
        """The distance of the mean from zero, in standard errors."""
        return abs(self.value) / max(self.error, 1e-12)


@dataclass(frozen=True)
class Segment:
    """The first candidate's metrics on the rows in which `column` has the category or quartile `level`."""

    column: str
    level: str
    rows: int
    share: float  # of the total weight
    observed: float
    predicted: float
    logloss: MeanEstimate
    bias: MeanEstimate  # predicted minus observed
    difference: MeanEstimate  # the log loss minus that of the second candidate

    @property
    def has_significant_difference(self) -> bool:
        """Whether `difference` exceeds noise. With one class only, its standard error would be far too small."""
        minority_row_count = self.rows * min(self.observed, 1 - self.observed)
        return minority_row_count >= MIN_CLASS_ROWS and self.difference.z_score > SIGNIFICANCE_Z_SCORE

    @property
    def is_miscalibrated(self) -> bool:
        """Whether `bias` exceeds both noise and a tenth of the mean prediction."""
        is_significant = self.rows >= MIN_SEGMENT_ROWS and self.bias.z_score > SIGNIFICANCE_Z_SCORE
        return is_significant and abs(self.bias.value) > self.predicted / 10


def compute_segments(statistics: BootstrapStatistics) -> list[Segment]:
    """Return every non-empty segment of `statistics`, by column."""
    return [
        _compute_segment(column, level, sums, bin_index)
        for column, sums in statistics.segments.items()
        for bin_index, level in (dict(enumerate(statistics.segment_names[column])) | SHARED_BIN_NAMES).items()
        if sums["weight"][bin_index].any()
    ]


def find_shifted_segments(baseline: Sequence[Segment], current: Sequence[Segment]) -> list[tuple[Segment, Segment]]:
    """Return the (`baseline`, `current`) pairs whose log loss differs beyond noise, the most significant first."""
    # In validation the "(other)" segment also contains the unseen categories, so it is not comparable.
    comparable = [segment for segment in baseline if segment.level != SHARED_BIN_NAMES[OTHER_BIN]]
    baseline_by_key = {(segment.column, segment.level): segment for segment in comparable}
    pairs = []
    for new in current:
        old = baseline_by_key.get((new.column, new.level))
        if old and min(old.rows, new.rows) >= MIN_SEGMENT_ROWS and _compute_shift(old, new) > SIGNIFICANCE_Z_SCORE:
            pairs.append((old, new))
    return sorted(pairs, key=lambda pair: _compute_shift(*pair), reverse=True)


def _compute_shift(old: Segment, new: Segment) -> float:
    """Return the z-score of the change in log loss."""
    error = float(np.hypot(old.logloss.error, new.logloss.error))
    return MeanEstimate(new.logloss.value - old.logloss.value, error).z_score


def _compute_segment(column: str, level: str, sums: WeightedSums, bin_index: int) -> Segment:
    weight = sums["weight"][bin_index]
    positive = sums["positive"][bin_index]
    score = sums["score", 0][bin_index]
    loss = sums["loss", 0][bin_index]
    row_count = int(sums["rows"][bin_index].sum())
    predicted = score.sum() / weight.sum()
    # Rows without a positive have a small sample variance, so the binomial standard error is a lower bound.
    min_error = float(np.sqrt(predicted * (1 - predicted) / row_count))

    def estimate_bounded_mean(bucket_sums: np.ndarray) -> MeanEstimate:
        estimate = MeanEstimate.from_buckets(bucket_sums, weight)
        return MeanEstimate(estimate.value, max(estimate.error, min_error))

    return Segment(
        column=column,
        level=level,
        rows=row_count,
        share=float(weight.sum() / sums["weight"].sum()),
        observed=float(positive.sum() / weight.sum()),
        predicted=float(predicted),
        logloss=estimate_bounded_mean(loss),
        bias=estimate_bounded_mean(score - positive),
        difference=MeanEstimate.from_buckets(loss - sums["loss", 1][bin_index], weight),
    )
