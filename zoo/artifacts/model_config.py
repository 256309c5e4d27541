"""The configuration from which a model and its input encoding are rebuilt. It is stored with each fit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from zoo.core.averaging import SeedAveragedModel
from zoo.core.inputs import Layout
from zoo.core.model import Model
from zoo.core.registry import get_registry
from zoo.encoding.bags import BagEncoder
from zoo.encoding.binned import BinEncoder
from zoo.encoding.encoder import Encoder, Encoding
from zoo.encoding.fields import FieldEncoder
from zoo.encoding.sparse import SparseEncoder
from zoo.metrics import PROBABILITY_EPSILON
from zoo_featurestore.errors import UserError
from zoo_featurestore.features.base import Part
from zoo_featurestore.storage.array_file import Pack

SEED_STRIDE = 7919
ENCODERS: dict[str, type[Encoder]] = {
    "fields": FieldEncoder,
    "binned": BinEncoder,
    "sparse": SparseEncoder,
    "bags": BagEncoder,
}


@dataclass(frozen=True)
class ModelConfig:
    """A model plugin, its parameters and its encoder."""

    plugin: str
    params: Mapping[str, Any]
    seed: int
    seed_count: int
    keep_negatives: float
    negative_rate: float  # the share of negatives in the training file
    encoder_name: str  # the encoder's name among the features
    encoder_params: Mapping[str, Any]
    sort_by: list[str]

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> Self:
        """Return the configuration that `serialize` gave as `stored`."""
        return cls(
            plugin=stored["plugin"],
            params=stored["params"],
            seed=stored["seed"],
            seed_count=stored["seeds"],
            keep_negatives=stored["keep_negatives"],
            negative_rate=stored["negative_rate"],
            encoder_name=stored["input"],
            encoder_params=stored["encoder"],
            sort_by=stored["sort_by"],
        )

    def serialize(self) -> dict[str, Any]:
        """Return JSON for a fit's metadata. Its keys are the stored format, whatever the fields are called."""
        return {
            "plugin": self.plugin,
            "params": self.params,
            "seed": self.seed,
            "seeds": self.seed_count,
            "keep_negatives": self.keep_negatives,
            "negative_rate": self.negative_rate,
            "input": self.encoder_name,
            "encoder": self.encoder_params,
            "sort_by": self.sort_by,
        }

    @cached_property
    def model_class(self) -> type[Model[Any]]:
        """The class that `plugin` names."""
        return get_registry().get_plugin("model", self.plugin)

    def open_encoding(self, states: Mapping[str, Pack]) -> Encoding:
        """Restore the input encoding from `states`, which holds the encoder's state and those of its features."""
        encoder = ENCODERS[self.model_class.input].model_validate(self.encoder_params)
        return encoder.load_encoding(states[self.encoder_name], dict(states))

    def create_model(self, layout: Layout) -> Model[Any]:
        """Return an untrained model for inputs of `layout`, averaged over `seed_count` seeds."""
        params = self.model_class.Params.parse(self.params, self.plugin)
        seeds = [(self.seed + SEED_STRIDE * index) % 2**31 for index in range(self.seed_count)]
        models = [self.model_class(params, layout, seed) for seed in seeds]
        return models[0] if self.seed_count == 1 else SeedAveragedModel(models)

    def correct_probabilities(self, probability: np.ndarray) -> np.ndarray:
        """Return `probability` corrected for negative sampling and clipped. Raise `UserError` if it is not finite.

        A model trained on a share r of the negatives predicts odds that are 1 / r times too high.
        """
        if not math.isfinite(probability.sum()):
            raise self.create_divergence_error()
        return self.correct_finite_probabilities(probability)

    def correct_finite_probabilities(self, probability: np.ndarray) -> np.ndarray:
        """Return `correct_probabilities` of `probability`, without the check. Online scoring traces this function."""
        rate = self.keep_negatives * self.negative_rate
        if rate < 1:
            probability = rate * probability / (1 - probability + rate * probability)
        return np.minimum(np.maximum(probability, PROBABILITY_EPSILON, dtype=np.float64), 1 - PROBABILITY_EPSILON)

    def create_divergence_error(self) -> UserError:
        """Return the error for a fit that diverged, naming the parameter to lower."""
        setting = self.model_class.step_setting
        if not setting:
            advice = "Regularise it more"
        elif self.params.get(setting) is None:
            advice = f"Set {setting} below its automatic value"
        else:
            advice = f"Lower {setting}, now {self.params[setting]}"
        return UserError(f"{self.plugin} diverged. {advice}; if rows have large weights, scale them down.")

    @classmethod
    def from_fit(cls, fit: Pack) -> Self:
        """Return the configuration that is stored with `fit`."""
        return cls.deserialize(fit.meta["blueprint"])


@dataclass(frozen=True)
class Predictor:
    """A trained `model` with its `config` and `encoding`."""

    config: ModelConfig
    encoding: Encoding
    model: Model[Any]

    def __call__(self, batch: Part) -> np.ndarray:
        """Return the probability of each row of `batch`."""
        return self.config.correct_probabilities(self.model.predict(self.encoding.encode(batch)))


def get_scoring_state(model: Model[Any]) -> dict[str, np.ndarray]:
    """Return the state of the trained `model` without the arrays that only serve to resume from a checkpoint."""
    return {name: values for name, values in model.state().items() if not name.startswith("_")}


def restore_model(fit: Pack, layout: Layout) -> Model[Any]:
    """Return the trained model that `fit` stores, for inputs of `layout`."""
    model = ModelConfig.from_fit(fit).create_model(layout)
    model.restore(fit.read_prefixed("model/"))
    return model


def create_predictor(fit: Pack, states: Mapping[str, Pack]) -> Predictor:
    """Return a function from a column batch to the probabilities of `fit`. `states` is as for `open_encoding`."""
    config = ModelConfig.from_fit(fit)
    encoding = config.open_encoding(states)
    return Predictor(config, encoding, restore_model(fit, encoding.layout))
