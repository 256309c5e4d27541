"""Reduces labelled rows and their predictions, in one pass, to sums whose size is independent of the row count.

Rows, or whole groups, are assigned to `BUCKET_COUNT` buckets. Sums over different buckets are independent, so
resampling buckets is a bootstrap of the rows, and using the same resample for every model makes it paired.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

import numpy as np

from zoo.artifacts.held_out_rows import HeldOutMetadata
from zoo.artifacts.profile import BIN_COUNT
from zoo.metrics import Metrics, compute_row_losses, logit
from zoo_featurestore.readers import times
from zoo_featurestore.readers.schema import Period
from zoo_featurestore.storage.array_file import Pack

BUCKET_COUNT = 499
MAX_PERIODS = 72
MIN_POSITIVES_PER_PERIOD = 30
_QUANTILES = np.r_[1:200, 199.4, 199.6, 199.8, 199.9, 199.98] / 200
_QUANTILE_SAMPLE_SIZE = 2048  # for each chunk

Measure = str | tuple[str, int]  # a name, with a candidate index if it depends on the predictions


@dataclass(frozen=True)
class Candidate:
    """One model's predictions for the labelled rows."""

    name: str
    detail: str  # its plugin and run id, or the origin of external predictions
    metrics: Metrics
    iter_chunks: Callable[[], Iterator[np.ndarray]]  # yields probabilities, in the chunks of the rows

    @cached_property
    def thresholds(self) -> np.ndarray:
        """Quantiles of the scores, rounded to the four digits that a report prints. The first use reads the scores."""
        samples = [np.sort(chunk)[:: len(chunk) // _QUANTILE_SAMPLE_SIZE + 1] for chunk in self.iter_chunks()]
        return np.unique([float(f"{value:.4g}") for value in np.quantile(np.concatenate(samples), _QUANTILES)])


def disambiguate_names(runs: Sequence[tuple[str, str]]) -> list[str]:
    """Return a distinct name for each (name, run id) of `runs`, by adding an id prefix to duplicates."""
    names = [name for name, _ in runs]
    return [name if names.count(name) == 1 else f"{name} {run_id[:6]}" for name, run_id in runs]


class WeightedSums:
    """For each measure, an array of sums with the given `shape`."""

    def __init__(self, *shape: int) -> None:
        self._shape = shape
        self._sums: dict[Measure, np.ndarray] = {}

    def add_rows(self, flat_indexes: np.ndarray, measures: Mapping[Measure, np.ndarray]) -> None:
        """Add each row's `measures` to the element at its entry of `flat_indexes`."""
        for measure, values in measures.items():
            sums = np.bincount(flat_indexes, values, math.prod(self._shape)).reshape(self._shape)
            self._sums[measure] = self._sums.get(measure, 0) + sums

    def __getitem__(self, measure: Measure) -> np.ndarray:
        return self._sums[measure]


class BootstrapStatistics:
    """The sums of `candidates` over `rows`, a file in the layout of a run's held-out rows.

    The measures are `rows`, `weight`, `positive`, and for candidate i `("loss", i)` and `("score", i)`. The first
    candidate is the reference, and a constant is appended as the last. Segments are summed for the first two only.
    """

    def __init__(self, rows: Pack, candidates: Sequence[Candidate]) -> None:
        metadata = HeldOutMetadata.deserialize(rows.meta)
        self.candidates = [*candidates, _create_constant(rows, candidates[0].metrics.constant_logloss)]
        self.group = metadata.group
        self.segment_names = metadata.segment_names
        self.positive_count = sum(int(np.count_nonzero(label)) for label in rows.iter_chunks("label"))
        self.period_unit, self.period_range = _choose_periods(rows, self.positive_count)
        self.buckets = WeightedSums(BUCKET_COUNT)
        self.segments = {name: WeightedSums(BIN_COUNT, BUCKET_COUNT) for name in self.segment_names}
        self.ranks = [WeightedSums(len(candidate.thresholds) + 1, BUCKET_COUNT) for candidate in self.candidates]
        self.periods = WeightedSums(len(self.period_range))
        self._logit_moments = np.zeros((len(self.candidates) + 1, len(self.candidates) + 1))
        rng = np.random.default_rng(list(b"buckets"))  # a small seed could correlate buckets with generated columns
        score_chunks = zip(*(candidate.iter_chunks() for candidate in self.candidates), strict=True)
        for index, scores in enumerate(score_chunks):
            units = rows.read_chunk("group", index) if self.group else rng.integers(BUCKET_COUNT, size=len(scores[0]))
            self._add_chunk(rows, index, scores, units.astype(np.intp) % BUCKET_COUNT)

    @property
    def row_count(self) -> int:
        """The number of labelled rows."""
        return int(self.buckets["rows"].sum())

    @property
    def positive_rate(self) -> float:
        """The weighted mean label."""
        return float(self.buckets["positive"].sum() / self.buckets["weight"].sum())

    def compute_correlations(self) -> np.ndarray:
        """Return the correlation matrix of the candidates' log odds, with NaN for a constant candidate."""
        means = self._logit_moments[0, 1:] / self.row_count
        covariance = self._logit_moments[1:, 1:] / self.row_count - np.outer(means, means)
        deviations = np.sqrt(np.where(covariance.diagonal() > 1e-9, covariance.diagonal(), np.nan))
        return covariance / np.outer(deviations, deviations)

    def _add_chunk(self, rows: Pack, chunk_index: int, scores: Sequence[np.ndarray], buckets: np.ndarray) -> None:
        label = rows.read_chunk("label", chunk_index)
        weight = rows.read_chunk("weight", chunk_index).astype(np.float64)
        weight_measures: dict[Measure, np.ndarray] = {"weight": weight, "positive": weight * label}
        row_measures = weight_measures | {"rows": np.ones(len(label))}
        candidate_measures: list[dict[Measure, np.ndarray]] = [
            {("loss", index): weight * compute_row_losses(score, label), ("score", index): weight * score}
            for index, score in enumerate(scores)
        ]
        all_measures = dict(row_measures)
        for measures in candidate_measures:
            all_measures |= measures
        self.buckets.add_rows(buckets, all_measures)
        if self.period_range:
            periods = times.compute_periods(3600 * rows.read_chunk("hour", chunk_index), self.period_unit)
            self.periods.add_rows(periods - self.period_range[0], all_measures)
        for name, sums in self.segments.items():
            bins = rows.read_chunk(f"segment/{name}", chunk_index).astype(np.intp)
            sums.add_rows(bins * BUCKET_COUNT + buckets, row_measures | candidate_measures[0] | candidate_measures[1])
        for index, (candidate, score) in enumerate(zip(self.candidates, scores, strict=True)):
            ranks = candidate.thresholds.searchsorted(score, "right")
            rank_measures = weight_measures | {"score": candidate_measures[index]["score", index]}
            self.ranks[index].add_rows(ranks * BUCKET_COUNT + buckets, rank_measures)
        logits = np.array([np.ones(len(label)), *map(logit, scores)])
        self._logit_moments += np.einsum("ir,jr->ij", logits, logits)


def _create_constant(rows: Pack, logloss: float) -> Candidate:
    """Return the candidate that predicts the base rate of `rows`, which has the lowest `logloss` of any constant."""
    class_weights = np.zeros(2)
    for label, weight in zip(rows.iter_chunks("label"), rows.iter_chunks("weight"), strict=True):
        class_weights += np.bincount(label.astype(np.intp), weight, 2)
    rate = float(class_weights[1] / class_weights.sum())

    def iter_chunks() -> Iterator[np.ndarray]:
        return (np.full(len(chunk), rate) for chunk in rows.iter_chunks("label"))

    return Candidate("(constant)", "", Metrics(logloss, 0.5, 1.0, logloss, rate), iter_chunks)


def _choose_periods(rows: Pack, positive_count: int) -> tuple[Period, range]:
    """Return the finest unit within the period limits, or else the coarsest with several periods, and its periods."""
    hours = np.array([bound for chunk in rows.iter_chunks("hour") for bound in (chunk.min(), chunk.max())], np.int64)
    chosen: tuple[Period, range] = ("hour", range(0))
    if not len(hours):
        return chosen
    for unit in get_args(Period):
        periods = times.compute_periods(3600 * hours, unit)
        period_range = range(periods.min(), periods.max() + 1)
        if len(period_range) > 1:
            chosen = unit, period_range
        if len(period_range) <= min(MAX_PERIODS, positive_count / MIN_POSITIVES_PER_PERIOD):
            break
    return chosen
