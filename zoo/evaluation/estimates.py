"""Each candidate's metrics with paired bootstrap confidence intervals."""

from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np

from zoo.evaluation.bootstrap import BootstrapStatistics
from zoo.metrics import Metrics, compute_entropy

RESAMPLE_COUNT = 1000


class Interval(NamedTuple):
    """An estimate and the bounds of its 95% confidence interval."""

    low: float
    value: float
    high: float


@dataclass(frozen=True)
class CandidateMetrics:
    """One candidate's metrics. A difference is its value minus that of the first candidate."""

    name: str
    logloss: Interval
    auc: Interval
    calibration: Interval
    normalized_entropy: Interval  # the log loss divided by that of the rows' own positive rate
    logloss_difference: Interval
    auc_difference: Interval


@dataclass(frozen=True)
class _ResampledMetrics:
    """Element 0 of each array is computed from the original rows, and each later one from a resample."""

    logloss: np.ndarray
    auc: np.ndarray
    calibration: np.ndarray
    constant_logloss: np.ndarray


def estimate_candidate_metrics(*row_sets: BootstrapStatistics) -> list[CandidateMetrics]:
    """Return each candidate's mean metrics over `row_sets`, which have the same candidates and share each resample."""
    filled_buckets = np.flatnonzero(sum(statistics.buckets["rows"] for statistics in row_sets))
    resamples_by_set = [_resample_metrics(statistics, filled_buckets) for statistics in row_sets]
    resamples = [
        _ResampledMetrics(*np.mean([astuple(resampled) for resampled in per_set], axis=0))
        for per_set in zip(*resamples_by_set, strict=True)
    ]
    mean_metrics = [
        Metrics(*np.mean([astuple(candidate.metrics) for candidate in per_set], axis=0).tolist())
        for per_set in zip(*(statistics.candidates for statistics in row_sets), strict=True)
    ]
    reference = mean_metrics[0]
    results = []
    for candidate, metrics, resampled in zip(row_sets[0].candidates, mean_metrics, resamples, strict=True):
        with np.errstate(divide="ignore", invalid="ignore"):  # a resample may contain only one class
            normalized_entropies = resampled.logloss / resampled.constant_logloss
        results.append(
            CandidateMetrics(
                name=candidate.name,
                logloss=_compute_interval(metrics.logloss, resampled.logloss),
                auc=_compute_interval(metrics.auc, resampled.auc),
                calibration=_compute_interval(metrics.calibration, resampled.calibration),
                normalized_entropy=_compute_interval(metrics.logloss / metrics.constant_logloss, normalized_entropies),
                logloss_difference=_compute_interval(
                    metrics.logloss - reference.logloss, resampled.logloss - resamples[0].logloss
                ),
                auc_difference=_compute_interval(metrics.auc - reference.auc, resampled.auc - resamples[0].auc),
            )
        )
    return results


def _resample_metrics(statistics: BootstrapStatistics, filled_buckets: np.ndarray) -> list[_ResampledMetrics]:
    buckets = statistics.buckets
    bucket_count = len(filled_buckets)
    rng = np.random.default_rng(0)
    multiplicities = rng.multinomial(bucket_count, np.full(bucket_count, 1 / bucket_count), RESAMPLE_COUNT)
    multiplicities = np.vstack([np.ones(bucket_count), multiplicities])

    def resample_sums(sums: np.ndarray) -> np.ndarray:
        return np.einsum("rb,...b->r...", multiplicities, np.ascontiguousarray(sums[..., filled_buckets]))

    def resample_candidate(index: int) -> _ResampledMetrics:
        ranks = statistics.ranks[index]
        positive = resample_sums(ranks["positive"])
        negative = resample_sums(ranks["weight"] - ranks["positive"])
        concordant_weight = (positive * (negative.cumsum(axis=1) - negative / 2)).sum(axis=1)
        return _ResampledMetrics(
            logloss=resample_sums(buckets["loss", index]) / resample_sums(buckets["weight"]),
            auc=concordant_weight / positive.sum(axis=1) / negative.sum(axis=1),
            calibration=resample_sums(buckets["score", index]) / positive.sum(axis=1),
            constant_logloss=compute_entropy(resample_sums(buckets["positive"]) / resample_sums(buckets["weight"])),
        )

    with np.errstate(divide="ignore", invalid="ignore"):  # a resample may contain only one class
        return [resample_candidate(index) for index in range(len(statistics.candidates))]


def _compute_interval(value: float, resampled: np.ndarray) -> Interval:
    """Deviations are taken from `resampled[0]`, because a binned AUC differs slightly from the exact `value`."""
    deviations = resampled[1:][np.isfinite(resampled[1:])] - resampled[0]
    low, high = np.quantile(deviations, [0.025, 0.975]).tolist() if len(deviations) else (0.0, 0.0)
    return Interval(value + min(low, 0), value, value + max(high, 0))
