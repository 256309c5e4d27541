"""The immutable description of a fit, and the rule that sets the step count of a refit."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median_high

from zoo.core.model import ModelParams
from zoo_featurestore.dataset.split import Split


@dataclass(frozen=True)
class FitSpec:
    """One model of a recipe, trained on one split. It holds plain data, and can be pickled.

    Without a `step_count`, the fit stops early on the split's validation rows, and stores their probabilities but no
    model. It trains on the first of `slice_count` seeded slices of the training rows.
    """

    model_name: str
    split: Split
    step_count: int | None = None
    slice_count: int = 1


def refit_needs_validation(params: ModelParams) -> bool:
    """Return whether the refit of a model with `params` takes its step count from the validation fits."""
    return params.steps > 1 and params.patience > 0


def choose_refit_step_count(params: ModelParams, best_steps: Iterable[int]) -> int:
    """Return the median of the validation fits' `best_steps`, or all steps if `params` has no early stopping.

    `best_steps` is consumed only if `refit_needs_validation(params)`.
    """
    return median_high(best_steps) if refit_needs_validation(params) else params.steps
