"""Weighted log loss, AUC and calibration, computed over chunks of rows."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

PROBABILITY_EPSILON = 1e-9  # the minimum distance from 0 and 1 of a probability that is reported or scored
MAX_EXACT_AUC_ROWS = 1 << 20  # with more rows, AUC uses a histogram of logits, whose size is constant
_BINS_PER_LOGIT = 1 << 15
_MAX_LOGIT = 21  # above the logit of 1 - PROBABILITY_EPSILON
PredictionChunk = tuple[np.ndarray, np.ndarray, np.ndarray]  # probability, label, weight


@dataclass(frozen=True)
class Metrics:
    """The weighted metrics of one set of predictions."""

    logloss: float
    auc: float
    calibration: float  # the mean prediction divided by the mean label
    constant_logloss: float  # of predicting the base rate of the same rows
    mean: float  # of the predictions


def logit(probability: np.ndarray) -> np.ndarray:
    """Return the log odds of `probability`, after clipping it to `PROBABILITY_EPSILON` from 0 and 1."""
    probability = probability.clip(PROBABILITY_EPSILON, 1 - PROBABILITY_EPSILON)
    return np.log(probability / (1 - probability))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Return the probabilities whose log odds are `logits`."""
    return 1 / (1 + np.exp(-logits))


def compute_row_losses(probability: np.ndarray, label: np.ndarray) -> np.ndarray:
    """Return each row's unweighted log loss for the predicted `probability` and its `label`."""
    return -np.log(np.where(label > 0, probability, 1 - probability).clip(PROBABILITY_EPSILON))


def compute_entropy(rate: np.ndarray | float) -> np.ndarray:
    """Return the log loss of predicting the constant `rate` on rows that have that positive rate."""
    shares = np.array([rate, 1 - rate])
    return 0.0 - (shares * np.log(np.where(shares > 0, shares, 1))).sum(axis=0)


def compute_log_loss(chunks: Iterable[PredictionChunk]) -> float:
    """Return the weighted mean log loss of `chunks`, or 0 if their total weight is 0."""
    total_loss = 0.0
    total_weight = 0.0
    for probability, label, weight in chunks:
        total_loss += (compute_row_losses(probability, label) * weight).sum()
        total_weight += weight.sum(dtype=np.float64)
    return float(total_loss / total_weight) if total_weight else 0.0


class _AucAccumulator:
    """Buffers up to `MAX_EXACT_AUC_ROWS` rows, and then switches to a histogram of logits."""

    def __init__(self) -> None:
        self._chunks: list[PredictionChunk] = []
        self._row_count = 0
        self._histogram: np.ndarray | None = None  # the weight of the negatives, then of the positives, in each bin

    def add_chunk(self, chunk: PredictionChunk) -> None:
        self._chunks.append(chunk)
        self._row_count += len(chunk[0])
        if self._row_count <= MAX_EXACT_AUC_ROWS:
            return
        if self._histogram is None:
            self._histogram = np.zeros(2 * (2 * _MAX_LOGIT * _BINS_PER_LOGIT))
        for probability, label, weight in self._chunks:
            bins = ((logit(probability) + _MAX_LOGIT) * _BINS_PER_LOGIT).astype(np.intp)
            np.add.at(self._histogram, 2 * bins + (label > 0), weight.astype(np.float64))
        self._chunks.clear()

    def compute_auc(self) -> float:
        histogram = self._histogram
        if histogram is None:
            probability, label, weight = map(np.concatenate, zip(*self._chunks, strict=True))
            distinct_values, ranks = np.unique(probability, return_inverse=True)
            histogram = np.bincount(2 * ranks + (label > 0), weight, 2 * len(distinct_values)).astype(np.float64)
        negatives, positives = histogram.reshape(-1, 2).T
        pair_weight = negatives.sum() * positives.sum()
        if not pair_weight:
            return 0.5
        negatives_below = negatives.cumsum() - negatives / 2  # a tie counts as half
        return float((positives * negatives_below).sum() / pair_weight)


def compute_metrics(chunks: Iterable[PredictionChunk]) -> Metrics:
    """Return the metrics of `chunks`, in one pass. If only one class is present, the AUC is 0.5."""
    weighted_sums = np.zeros(4)  # of 1, the label, the probability and the loss
    accumulator = _AucAccumulator()
    for probability, label, weight in chunks:
        terms = (1, label, probability, compute_row_losses(probability, label))
        weighted_sums += [(term * weight).sum(dtype=np.float64) for term in terms]
        accumulator.add_chunk((probability, label, weight))
    base_rate, mean_prediction, log_loss = (weighted_sums[1:] / (weighted_sums[0] or 1)).tolist()
    return Metrics(
        logloss=log_loss,
        auc=accumulator.compute_auc(),
        calibration=mean_prediction / max(base_rate, PROBABILITY_EPSILON),
        constant_logloss=float(compute_entropy(base_rate)),
        mean=mean_prediction,
    )
