"""Fits an ensemble on held-out predictions, cross-fits it, and checks it against its members."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from zoo.artifacts.held_out_rows import HeldOutMetadata
from zoo.core.model import Ensemble, State
from zoo.metrics import PROBABILITY_EPSILON, compute_log_loss, compute_metrics
from zoo.scoring.ensemble_step import predict_ensemble
from zoo.workflow.validation_schemes import DEFAULT_FOLD_COUNT
from zoo_featurestore.storage.array_file import Pack

LEVEL_PERIODS = 4  # over this many periods or windows, half of the gap between rate and predictions is fitted
MAX_LEVEL_DISCOUNT = 0.25  # in log odds: the largest part of that gap that is attributed to the held-out periods
LOGLOSS_TOLERANCE = 0.005  # relative
AUC_TOLERANCE = 0.01
# The default ensemble must match its best member. The other built-in ones are replaced only if their log loss exceeds
# that of every member by this relative margin. A third-party ensemble is never replaced.
DEFAULT_PLUGIN = "logit"
REPLACEABLE_PLUGINS = (DEFAULT_PLUGIN, "geometric", "stacking")
FAILURE_MARGIN = 0.01
# In nats over all trials. A plugin's priors count shards, not trials, so they hold its weights too near to equal.
AGGREGATED_LOSS_TOLERANCE = 3.0


@dataclass(frozen=True)
class HeldOutSample:
    """Held-out rows: the members' probabilities (rows, members), labels, weights and cross-fitting folds."""

    predictions: np.ndarray
    label: np.ndarray
    weight: np.ndarray
    folds: np.ndarray


def fit_final_state(model: Ensemble, sample: HeldOutSample, rows: Pack) -> State:
    """Fit `model` on all of `sample`, which is drawn from the validation's `rows`."""
    latest_count = HeldOutMetadata.deserialize(rows.meta).latest_count
    return _fit_subset(model, sample, np.ones(len(sample.label), bool), latest_count)


def cross_fit(model: Ensemble, sample: HeldOutSample, rows: Pack) -> dict[int, State]:
    """Return for each fold of `rows` the state fitted on the other folds, and never on a later expanding window."""
    metadata = HeldOutMetadata.deserialize(rows.meta)
    states = {}
    for fold in range(1 + max(int(chunk.max()) for chunk in rows.iter_chunks("cross"))):
        is_training = sample.folds != fold
        latest_count = metadata.latest_count
        if metadata.is_expanding:
            is_training &= sample.folds < max(fold, DEFAULT_FOLD_COUNT)
            latest_count = max(1, fold - DEFAULT_FOLD_COUNT + 1)
        if not sample.weight[is_training].any():  # one group is the whole hold-out
            is_training = sample.folds <= max(fold, DEFAULT_FOLD_COUNT - 1)
        states[fold] = _fit_subset(model, sample, is_training, latest_count)
    return states


def _fit_subset(model: Ensemble, sample: HeldOutSample, is_training: np.ndarray, latest_count: int) -> State:
    predictions = sample.predictions[is_training]
    label = sample.label[is_training]
    weight = sample.weight[is_training]
    if latest_count and weight.any():
        weight = _discount_level(predictions, label, weight, latest_count)
    return model.fit(predictions, label, weight)


def _discount_level(predictions: np.ndarray, label: np.ndarray, weight: np.ndarray, period_count: int) -> np.ndarray:
    """Return weights under which the rate of the last `period_count` periods is nearer to the members' mean.

    One period's rate says little about the next, however many rows it has, and the refits already train on it.
    """
    rates = np.array([np.median(np.average(predictions, 0, weight)), np.average(label, weights=weight)]).clip(
        PROBABILITY_EPSILON
    )
    expected, observed = np.log(rates / (1 - rates).clip(PROBABILITY_EPSILON))
    discount = (observed - expected) * LEVEL_PERIODS / (LEVEL_PERIODS + period_count)
    return weight * np.exp(-np.clip(discount, -MAX_LEVEL_DISCOUNT, MAX_LEVEL_DISCOUNT) * label.astype(np.float64))


def predict_cross_fitted(
    model: Ensemble, states: Mapping[int, State], matrix: np.ndarray, folds: np.ndarray, factor: np.ndarray | float
) -> np.ndarray:
    """Blend each row of `matrix` with the state of its fold in `folds`, and apply `factor`."""
    probability = np.empty(len(matrix))
    factors = np.broadcast_to(factor, len(matrix))
    for fold in np.unique(folds).tolist():
        in_fold = folds == fold
        probability[in_fold] = predict_ensemble(model, states[fold], matrix[in_fold], factors[in_fold])
    return probability


def choose_fallback_weights(
    plugin: str, model: Ensemble, states: Mapping[int, State], sample: HeldOutSample, rows: Pack, metric: str
) -> dict[str, float] | None:
    """Return member weights to use instead of `model`, of `plugin`, or None to keep its cross-fitted `states`.

    A blend validates well if it is within tolerance of its best member by `metric`, and of its worst member by AUC.
    The fallback is the mean of logits if that validates well, and otherwise the best member.
    """
    if plugin not in REPLACEABLE_PLUGINS:
        return None

    def compute_logloss(probability: np.ndarray) -> float:
        return compute_log_loss([(probability, sample.label, sample.weight)])

    def compute_auc(probability: np.ndarray) -> float:
        return compute_metrics([(probability, sample.label, sample.weight)]).auc

    member_predictions = [np.ascontiguousarray(column) for column in sample.predictions.T]
    member_losses = np.array([compute_logloss(probability) for probability in member_predictions])
    member_aucs = np.array([compute_auc(probability) for probability in member_predictions])

    tolerance = LOGLOSS_TOLERANCE * member_losses.min()
    if HeldOutMetadata.deserialize(rows.meta).is_aggregated:
        tolerance = min(tolerance, AGGREGATED_LOSS_TOLERANCE / sample.weight.sum())

    def validates_well(probability: np.ndarray) -> bool:
        if metric == "auc":
            return compute_auc(probability) >= member_aucs.max() - AUC_TOLERANCE
        if compute_auc(probability) < member_aucs.min() - AUC_TOLERANCE:
            return False
        return compute_logloss(probability) <= member_losses.min() + tolerance

    blend = predict_cross_fitted(model, states, sample.predictions, sample.folds, 1.0)
    if plugin != DEFAULT_PLUGIN and compute_logloss(blend) <= (1 + FAILURE_MARGIN) * member_losses.max():
        return None
    if validates_well(blend):
        return None
    clipped = sample.predictions.clip(PROBABILITY_EPSILON, 1 - PROBABILITY_EPSILON)
    mean_logit = np.log(clipped / (1 - clipped)).mean(axis=1)
    if validates_well(1 / (1 + np.exp(-mean_logit))):
        return dict.fromkeys(model.members, 1.0)
    best = member_aucs.argmax() if metric == "auc" else member_losses.argmin()
    return {member: float(index == best) for index, member in enumerate(model.members)}
