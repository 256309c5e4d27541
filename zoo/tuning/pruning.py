"""Stops a trial that cannot reach the loss threshold. A higher loss alone would prune every low learning rate."""

from collections.abc import Sequence

import numpy as np

from zoo.core.model import ModelParams

MIN_FINISHED_TRIALS = 5
MIN_TREND_STEPS = 2  # over which a trial's improvement per step is measured
THRESHOLD_QUANTILE = 0.75


class PrunedError(Exception):
    """Ends the validation fit of a trial that is pruned."""


def compute_loss_thresholds(trial_losses: Sequence[Sequence[float]]) -> list[float]:
    """Return for each split the upper quartile of the finished `trial_losses`; empty while there are too few."""
    if len(trial_losses) < MIN_FINISHED_TRIALS:
        return []
    return np.quantile(trial_losses, THRESHOLD_QUANTILE, axis=0).tolist()


def should_prune(losses: Sequence[float], loss_threshold: float, max_step_count: int, patience: int) -> bool:
    """Return whether `losses` would end above `loss_threshold` after `max_step_count` steps of their recent trend.

    Improvements shrink, so the extrapolation is optimistic. With no improvement at all, early stopping decides.
    """
    trend_step_count = max(patience, MIN_TREND_STEPS)
    remaining_step_count = max_step_count - len(losses)
    if len(losses) <= trend_step_count or not remaining_step_count:
        return False
    improvement_per_step = (min(losses[:-trend_step_count]) - min(losses)) / trend_step_count
    return improvement_per_step > 0 and min(losses) - improvement_per_step * remaining_step_count > loss_threshold


class Pruner:
    """Follows the losses of one validation fit of a model with `params`, against `loss_threshold`."""

    def __init__(self, params: ModelParams, loss_threshold: float) -> None:
        self._params = params
        self._loss_threshold = loss_threshold
        self._losses: list[float] = []

    def add_loss(self, loss: float) -> None:
        """Record the `loss` of the next step, and raise `PrunedError` if the fit should be pruned."""
        self._losses.append(loss)
        if should_prune(self._losses, self._loss_threshold, self._params.steps, self._params.patience):
            raise PrunedError
