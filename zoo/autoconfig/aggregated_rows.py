"""Checks of rows that count positives out of trials: total rows, and columns computed from the positives."""

from collections.abc import Iterable

import numpy as np
import pyarrow.compute as pc

from zoo.autoconfig.class_counts import ClassCounts
from zoo.autoconfig.column_types import ColumnProfile
from zoo_featurestore.errors import UserError

MIN_PAIR_COUNT = 30
MAX_LEAKING_DISPERSION = 0.25
MIN_SUMMED_ROWS = 5  # with fewer, a row may equal their sum by chance
_MAX_SQUARED_Z_SCORE = 4  # limits the effect of the wide gaps in a tail
_TOTAL_LABEL = r"^(grand |sub-?)?totals?($|\s*[:(])"


def refuse_total_rows(columns: Iterable[ColumnProfile], counts: ClassCounts, source_name: str) -> None:
    """Raise `UserError` if a row of `columns`, sampled from `source_name`, sums the `counts` of other rows."""
    trials = counts.positives + counts.negatives
    if len(trials) <= MIN_SUMMED_ROWS:
        return
    row = int(trials.argmax())
    is_exact_sum = 2 * trials[row] == trials.sum() and 2 * counts.positives[row] == counts.positives.sum()
    advice = "It would count their trials twice. Delete it, or exclude it with --set data.where=..."
    for column in columns:
        if not pc.match_substring_regex(column.texts[row : row + 1], _TOTAL_LABEL, ignore_case=True).true_count:
            continue
        # A category named Total has rows of ordinary size.
        if is_exact_sum or trials[row] > 2 * trials[column.codes != column.codes[row]].max(initial=trials[row] / 2):
            label = column.texts[row].as_py()
            raise UserError(f"{source_name}: the row whose {column.header!r} is {label!r} sums other rows. {advice}")
    if is_exact_sum:
        raise UserError(f"{source_name}: the row with {trials[row]:,.0f} trials is the sum of all others. {advice}")


def find_derived_reason(numbers: np.ndarray, counts: ClassCounts) -> str | None:
    """Return a reason if `numbers` determine the positive count or rate more exactly than binomial noise allows.

    Rows that are adjacent in the order of a legitimate feature still differ by at least their sampling error.
    """
    trials = counts.positives + counts.negatives
    rows = np.flatnonzero(~np.isnan(numbers) & (trials > 1))
    shuffled_rows = np.random.default_rng(0).permutation(rows)  # ties must not inherit the order of the file
    sorted_rows = shuffled_rows[numbers[shuffled_rows].argsort(kind="stable")]
    count_variances = counts.positives * counts.negatives / np.maximum(trials - 1, 1)
    divisors = np.maximum(trials, 1)
    for name, values, variances in (
        ("count", counts.positives, count_variances),
        ("rate", counts.positives / divisors, count_variances / divisors**2),
    ):
        dispersion = _measure_dispersion(values[sorted_rows], variances[sorted_rows])
        baseline = _measure_dispersion(values[shuffled_rows], variances[shuffled_rows])
        if dispersion < MAX_LEAKING_DISPERSION * min(baseline, 1):
            return f"it is computed from the label: it determines each row's {name} of positives"
    return None


def _measure_dispersion(values: np.ndarray, variances: np.ndarray) -> float:
    """Return the mean clipped squared z-score of the differences of adjacent `values`: about 1 for pure noise."""
    pair_variances = variances[1:] + variances[:-1]
    has_variance = pair_variances > 0
    if np.count_nonzero(has_variance) < MIN_PAIR_COUNT:
        return np.nan
    squared_z_scores = np.diff(values)[has_variance] ** 2 / pair_variances[has_variance]
    return float(np.minimum(squared_z_scores, _MAX_SQUARED_Z_SCORE).mean())
