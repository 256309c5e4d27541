"""Classification metrics by threshold, and reliability curves."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from zoo.evaluation.bootstrap import BootstrapStatistics

POSITIVES_PER_GROUP = 60
MIN_GROUP_COUNT = 5
MAX_GROUP_COUNT = 20


@dataclass(frozen=True)
class ThresholdCurve:
    """For descending `thresholds`, the metrics of flagging the rows that score at least each."""

    thresholds: np.ndarray
    flagged_weight: np.ndarray  # a row count, unless the rows have weights
    true_positive_weight: np.ndarray
    flagged_share: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    false_positive_rate: np.ndarray
    f1: np.ndarray
    lift: np.ndarray

    @classmethod
    def from_statistics(cls, statistics: BootstrapStatistics, index: int) -> Self:
        """Compute the curve of the candidate at `index` in `statistics`."""
        ranks = statistics.ranks[index]
        rank_weight = ranks["weight"].sum(axis=1)[::-1]
        is_filled = rank_weight > 0
        weight = rank_weight.cumsum()[is_filled]
        positive = ranks["positive"].sum(axis=1)[::-1].cumsum()[is_filled]
        negative = weight - positive
        return cls(
            thresholds=np.r_[0, statistics.candidates[index].thresholds][::-1][is_filled],
            flagged_weight=weight,
            true_positive_weight=positive,
            flagged_share=weight / weight[-1],
            precision=positive / weight,
            recall=positive / positive[-1],
            false_positive_rate=negative / negative[-1],
            f1=2 * positive / (weight + positive[-1]),
            lift=positive / weight / statistics.positive_rate,
        )


@dataclass(frozen=True)
class ReliabilityCurve:
    """The mean prediction and the observed rate in groups of rows with equal weight, by ascending score."""

    predicted: np.ndarray
    observed: np.ndarray
    standard_errors: np.ndarray  # of `observed`, if `predicted` is the true rate

    @classmethod
    def from_statistics(cls, statistics: BootstrapStatistics, index: int) -> Self:
        """Compute the curve of the candidate at `index` in `statistics`."""
        ranks = statistics.ranks[index]
        rank_weight = ranks["weight"].sum(axis=1)
        group_count = min(max(statistics.positive_count // POSITIVES_PER_GROUP, MIN_GROUP_COUNT), MAX_GROUP_COUNT)
        groups = ((rank_weight.cumsum() - rank_weight / 2) / rank_weight.sum() * group_count).astype(np.intp)
        weight = np.bincount(groups, rank_weight)
        score = np.bincount(groups, ranks["score"].sum(axis=1))
        positive = np.bincount(groups, ranks["positive"].sum(axis=1))
        is_filled = weight > 0
        predicted = score[is_filled] / weight[is_filled]
        row_counts = weight[is_filled] / positive.sum() * statistics.positive_count  # in units of a positive's weight
        standard_errors = np.sqrt((predicted * (1 - predicted)).clip(0) / row_counts)
        return cls(predicted, positive[is_filled] / weight[is_filled], standard_errors)
