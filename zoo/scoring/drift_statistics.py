"""Statistical tests for drift from the validation rows, and their warning messages. See docs/scoring.md."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from zoo.artifacts.profile import EMPTY_BIN, OTHER_BIN, UNSEEN_BIN, ColumnDistribution

MIN_ROW_COUNT = 30
Z_SCORE = 4
MIN_COLUMN_DIFFERENCE = 0.1  # a column's rate has drifted if it exceeds both this and MIN_COLUMN_ODDS_RATIO
MIN_COLUMN_ODDS_RATIO = 10
MIN_SCORE_ODDS_RATIO = 1.5
MAX_NAMED_COLUMNS = 8


def has_drifted(reference_counts: np.ndarray, counts: np.ndarray, bin_index: int) -> bool:
    """Return whether the share of `bin_index` in `counts` has drifted from `reference_counts`, beyond sampling noise.

    A lower share of unseen categories is not drift.
    """
    if counts.sum() < MIN_ROW_COUNT:
        return False
    reference = reference_counts[bin_index] / reference_counts.sum()
    reference_low, reference_high = _compute_wilson_interval(reference_counts[bin_index], reference_counts.sum())
    low, high = _compute_wilson_interval(counts[bin_index], counts.sum())
    increased = low > reference_high and _exceeds_rate(low, reference, MIN_COLUMN_ODDS_RATIO, MIN_COLUMN_DIFFERENCE)
    decreased = high < reference_low and _exceeds_rate(reference, high, MIN_COLUMN_ODDS_RATIO, MIN_COLUMN_DIFFERENCE)
    return bool(increased or (bin_index == EMPTY_BIN and decreased))


def compute_total_variation(training_counts: np.ndarray, counts: np.ndarray) -> float:
    """Return the total variation distance of `counts` from `training_counts`. Unseen categories count as other."""
    change = counts / counts.sum() - training_counts / training_counts.sum()
    change[OTHER_BIN] += change[UNSEEN_BIN]
    change[UNSEEN_BIN] = 0
    return float(np.abs(change).sum() / 2)


def describe_column_drift(
    columns: Mapping[str, ColumnDistribution], bin_counts: Mapping[str, np.ndarray]
) -> Iterator[str]:
    """Yield warnings about the empty and unseen shares in `bin_counts`, compared with those of `columns`."""
    for bin_index, subject, advice in (
        (EMPTY_BIN, "The share of empty cells", "Check how the file was generated."),
        (UNSEEN_BIN, "The share of categories unseen in training", "Check their spelling, or train on newer rows."),
    ):
        descriptions = []
        for name, counts in bin_counts.items():
            reference_counts = np.array(columns[name].validation_counts)
            if has_drifted(reference_counts, counts, bin_index):
                share = counts[bin_index] / counts.sum()
                reference_share = reference_counts[bin_index] / reference_counts.sum()
                descriptions.append(f"{name!r} ({share:.0%}, against {reference_share:.0%})")
        if descriptions:
            yield f"{subject} is far from validation's in {join_descriptions(descriptions)}. {advice}"


def describe_score_drift(mean_score: float, row_count: int, validation_mean: float) -> Iterator[str]:
    """Yield a warning if `mean_score`, over `row_count` rows, has drifted from `validation_mean`."""
    if row_count < MIN_ROW_COUNT:
        return
    low, high = _compute_wilson_interval(mean_score * row_count, row_count)
    increased = _exceeds_rate(low, validation_mean, MIN_SCORE_ODDS_RATIO)
    decreased = _exceeds_rate(validation_mean, high, MIN_SCORE_ODDS_RATIO)
    if increased or decreased:
        yield (
            f"The mean score is {mean_score:.4g}, far from validation's {validation_mean:.4g}. "
            "Check that these rows come from the same population as the training rows."
        )


def join_descriptions(descriptions: list[str]) -> str:
    """Return the first `MAX_NAMED_COLUMNS` of `descriptions` as a list in prose, with a count of the rest."""
    text = ", ".join(descriptions[:MAX_NAMED_COLUMNS])
    omitted_count = len(descriptions) - MAX_NAMED_COLUMNS
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def _compute_wilson_interval(hit_count: float, row_count: int) -> tuple[float, float]:
    """The interval also bounds a mean of probabilities, whose variance is at most that of a rate."""
    centre = (hit_count + Z_SCORE**2 / 2) / (row_count + Z_SCORE**2)
    variance = max(hit_count * (row_count - hit_count), 0) / row_count
    half_width = Z_SCORE * math.sqrt(variance + Z_SCORE**2 / 4) / (row_count + Z_SCORE**2)
    return centre - half_width, centre + half_width


def _exceeds_rate(rate: float, reference: float, odds_ratio: float, difference: float = 0) -> bool:
    return rate - reference > difference and rate * (1 - reference) > odds_ratio * reference * (1 - rate)
