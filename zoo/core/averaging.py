"""Averages several fits of one model, from different seeds, in logit space."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np

from zoo.core.model import Model, ParentFit, State
from zoo.core.partitioned_input import Input
from zoo.metrics import logit, sigmoid


def average_logits(probabilities: Sequence[np.ndarray]) -> np.ndarray:
    """Return the probabilities whose logits are the means of those of `probabilities`."""
    total = sum(map(logit, probabilities[1:]), logit(probabilities[0]))
    return sigmoid(total / len(probabilities))


def _join_states(states: Sequence[State]) -> State:
    return {f"{name}/{index}": array for index, state in enumerate(states) for name, array in state.items()}


def _select_state(state: State, index: int) -> State:
    suffix = f"/{index}"
    return {name.removesuffix(suffix): state[name] for name in state if name.endswith(suffix)}


class SeedAveragedModel(Model[Any]):
    """Trains `models`, which differ only in their seeds, in lockstep, and predicts their mean logit."""

    def __init__(self, models: Sequence[Model[Any]]) -> None:
        super().__init__(models[0].params, models[0].layout, models[0].seed)
        self.models = models

    def memory(self, rows: int) -> int:
        """Return the total bytes that the models allocate for `rows` rows."""
        return sum(model.memory(rows) for model in self.models)

    def fit(self, data: Input[Any], steps: range) -> Iterator[np.ndarray | None]:
        """Run each of `steps` on `data` for every model that has not converged."""
        for results in zip_longest(*(model.fit(data, steps) for model in self.models)):
            probabilities = [result for result in results if result is not None]
            yield average_logits(probabilities) if probabilities else None

    def predict(self, x: Any) -> np.ndarray:
        """Return the averaged probabilities for `x`."""
        return average_logits([model.predict(x) for model in self.models])

    def create_incremental_predictor(self) -> Callable[[Any], np.ndarray]:
        """Return the average of the models' incremental predictors."""
        predictors = [model.create_incremental_predictor() for model in self.models]
        return lambda x: average_logits([predict(x) for predict in predictors])

    def state(self) -> State:
        """Return every model's arrays, named `<name>/<model index>`."""
        return _join_states([model.state() for model in self.models])

    def restore(self, state: State) -> None:
        """Load each model from the arrays of `state` that end with its index."""
        for index, model in enumerate(self.models):
            model.restore(_select_state(state, index))

    def get_optimizer_state(self) -> State:
        """Return every model's optimizer state, named as in `state`."""
        return _join_states([model.get_optimizer_state() for model in self.models])

    def update(self, data: Input[Any], parent: ParentFit) -> None:
        """Continue each model on `data`, from the model of `parent` that has the same seed."""
        for index, model in enumerate(self.models):
            optimizer_state = _select_state(parent.optimizer_state, index)
            model.update(data, replace(parent, model=parent.model.models[index], optimizer_state=optimizer_state))

    def importance(self) -> Mapping[str, float]:
        """Return the sum of the models' importances."""
        totals: Counter[str] = Counter()
        for model in self.models:
            totals.update(model.importance())
        return totals
