"""The models that `zoo run --time-limit` may add to an ensemble, and the order in which it tries them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

# For each plugin, changes to the settings of a recipe's model, in the order in which they are tried.
VARIANT_SETTINGS: Mapping[str, tuple[Mapping[str, Any], ...]] = {
    "gbrt": (
        {"column_sample": 0.5, "cuts": 32, "smoothing": 2},
        {"leaves": 32, "column_sample": 0.15, "smoothing": 30},
        {"leaves": 6, "cuts": 2, "trees": 4000, "patience": 15},
        {"leaves": 64, "learning_rate": 0.015, "smoothing": 1, "trees": 4000, "patience": 15},
        {"learning_rate": 0.01, "smoothing": 5, "trees": 6000, "patience": 25},
    ),
    "ffm": ({"k": 8, "learning_rate": 0.3}, {"k": 8, "l2": 1e-4, "bins": 16}, {"k": 16, "epochs": 60}),
    "lr": ({"knots": 16}, {"knots": 0, "l2": 20}),
}
PRIOR_RELATIVE_GAIN = 0.002  # expected of a variant of a member with weight 1, before any variant is validated


@dataclass
class CandidateQueue:
    """The untried variants of the model `model_name`, with the gains and the times of those validated so far.

    The model itself counts as the first variant, with a gain in proportion to its weight in the ensemble.
    """

    model_name: str
    pending_settings: list[Mapping[str, Any]]
    relative_gains: list[float]
    durations: list[float]

    @classmethod
    def from_member(cls, model_name: str, plugin: str, weight: float, seconds: float) -> Self:
        """Return the queue of a member of `plugin` that has `weight` in the ensemble and validates in `seconds`."""
        return cls(model_name, list(VARIANT_SETTINGS.get(plugin, ())), [PRIOR_RELATIVE_GAIN * weight], [seconds])

    def compute_priority(self) -> float:
        """Return the gain per second of the last two variants."""
        return sum(self.relative_gains[-2:]) / sum(self.durations[-2:])

    def record_result(self, relative_gain: float, seconds: float) -> None:
        """Record that a variant lowered the ensemble's loss by `relative_gain`, and validated in `seconds`."""
        self.relative_gains.append(max(0.0, relative_gain))
        self.durations.append(seconds)
