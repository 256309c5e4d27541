"""The progress of a fit, and the early stopping rule."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class TrainingProgress:
    """The state of the training loop after `step_count` steps."""

    step_count: int = 0
    best_step: int = 0
    train_seconds: float = 0.0  # in the model's steps and in loading its input; validation is excluded
    losses: list[float] = field(default_factory=list)  # the validation loss after each step
    best_scores: list[np.ndarray] | None = None  # the prediction rows' probabilities at `best_step`, if computed


@dataclass(frozen=True)
class EarlyStopping:
    """Stops a fit after `patience` steps without a lower validation loss. A `patience` of 0 disables it."""

    patience: int

    def is_best_step(self, progress: TrainingProgress) -> bool:
        """Return whether the latest step of `progress` replaces the best one. Without early stopping, each does."""
        if not self.patience or not progress.best_step:
            return True
        return progress.losses[-1] < min(progress.losses[:-1])

    def should_stop(self, progress: TrainingProgress) -> bool:
        """Return whether the best step of `progress` is at least `patience` steps old."""
        return 0 < self.patience <= progress.step_count - progress.best_step
