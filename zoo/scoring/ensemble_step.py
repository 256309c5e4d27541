"""An ensemble of a stored model, loaded for scoring."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from zoo.artifacts.model_records import EnsembleRecord
from zoo.core.model import Ensemble, State
from zoo.core.registry import get_registry
from zoo.metrics import PROBABILITY_EPSILON
from zoo_featurestore.errors import UserError
from zoo_featurestore.storage.array_file import Pack


def scale_probabilities(probability: np.ndarray, factor: np.ndarray | float) -> np.ndarray:
    """Return `probability` multiplied by `factor`, and clipped."""
    return np.minimum(np.maximum(probability * factor, PROBABILITY_EPSILON), 1 - PROBABILITY_EPSILON)


def predict_ensemble(model: Ensemble, state: State, predictions: np.ndarray, factor: np.ndarray | float) -> np.ndarray:
    """Combine the (rows, members) `predictions` with `model` and its `state`, multiply by `factor`, and clip."""
    probability = scale_probabilities(model.predict(state, predictions), factor)
    if np.isnan(probability).any():
        raise UserError(f"The ensemble {type(model).__name__} returned NaN for some rows. Check its parameters.")
    return probability


@dataclass(frozen=True, slots=True)
class EnsembleStep:
    """A loaded ensemble: its `record`, its plugin `model` and its fitted `state`."""

    record: EnsembleRecord
    model: Ensemble
    state: State

    @classmethod
    def from_record(cls, record: EnsembleRecord, files: Mapping[str, Pack]) -> Self:
        """Load the ensemble of `record` from `files`."""
        ensemble_class = get_registry().get_plugin("ensemble", record.plugin, "This model needs a plugin")
        model = ensemble_class(ensemble_class.Params.parse(record.params, record.plugin), list(record.members))
        state = dict(files[record.state_file])
        model.check_state(state)
        return cls(record, model, state)

    def combine_members(self, outputs: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the probabilities from `outputs`, which has those of the members and of the factor."""
        predictions = np.column_stack([outputs[member] for member in self.record.members.values()])
        factor = outputs[self.record.factor] if self.record.factor else 1.0
        return predict_ensemble(self.model, self.state, predictions, factor)
