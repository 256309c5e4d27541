"""Decomposes the variance of the score into fields and field pairs, assuming independent fields.

With a = w[x_i, j] and b = w[x_j, i], a · b = (a − ā) · (b − b̄) + a · b̄ + ā · b − ā · b̄. The first term belongs to the
pair, and has the variance Σ cov(a) ∘ cov(b). The next two depend on one field each, and add to its linear term.
"""

import math
from collections.abc import Sequence

import numpy as np

from zoo_plugins.ffm.layout import WorkPlan
from zoo_plugins.fields.frequency import LevelFrequencies

MAX_LEVEL_COUNT = 1024  # only a field's most frequent levels are read


def _center_factors(factors: np.ndarray, field: LevelFrequencies) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of w[level, f] over `field`, (fields, k), and √frequency (w − mean), (fields, k, levels)."""
    most_frequent = np.argsort(-field.frequencies, kind="stable")[:MAX_LEVEL_COUNT]
    frequencies = field.frequencies[most_frequent]
    frequencies = (frequencies / frequencies.sum()).astype(np.float32)
    group_count, slice_count, *_ = factors.shape
    lines = factors[:, :, field.levels[most_frequent]]
    w = lines.transpose(0, 3, 1, 4, 2).reshape(4 * group_count, 4 * slice_count, len(most_frequent))
    mean = (w * frequencies).sum(axis=2)
    return mean, (w - mean[:, :, None]) * np.sqrt(frequencies)


def compute_importance(
    factors: np.ndarray, plan: WorkPlan, names: Sequence[str], fields: Sequence[LevelFrequencies]
) -> dict[str, float]:
    """Return the standard deviation of the score term of each of `fields` and of each pair, keyed by their `names`."""
    means = np.array([_center_factors(factors, field)[0][: len(names)] for field in fields])
    means[np.diag_indices(len(names))] = plan.linear[:, 0].ravel()
    deviations: dict[str, float] = {}
    covariances = []
    for i, name in enumerate(names):
        centered = _center_factors(factors, fields[i])[1][: len(names)]
        covariances.append(np.einsum("fhl,fgl->fhg", centered, centered))
        field_variance = np.square(np.einsum("fhl,fh->l", centered, means[:, i])).sum()
        deviations[name] = plan.scale * math.sqrt(field_variance)
        for j in range(i):
            pair_variance = (covariances[i][j] * covariances[j][i]).sum()
            deviations[f"{names[j]} x {name}"] = plan.scale * math.sqrt(max(pair_variance, 0))
    return deviations
