"""The metadata that is stored with a fit."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from zoo.artifacts.format1_importance import parse_column_importance
from zoo.artifacts.model_config import ModelConfig
from zoo.artifacts.run import Run
from zoo.artifacts.stored_model import StoredModel
from zoo.core.model import Model
from zoo_featurestore.storage.array_file import Pack

MAX_STORED_IMPORTANCES = 5000


@dataclass(frozen=True)
class FitRecord:
    """The configuration and the training results of one fit."""

    model_config: ModelConfig
    training_row_count: int
    step_count: int
    best_step: int
    importance: dict[str, float]  # by the model's input names, in descending order
    column_importance: Counter[str]  # `importance`, summed by the columns and features that the user named
    curve: list[float]  # the validation metric after each step

    @classmethod
    def from_file(cls, fit_file: Pack) -> Self:
        """Return the record stored in `fit_file`, in any format."""
        return cls.deserialize(fit_file.meta)

    @classmethod
    def deserialize(cls, stored: Mapping[str, Any]) -> Self:
        """Return the record that `serialize`, or format 1, gave as `stored`."""
        model_config = ModelConfig.deserialize(stored["blueprint"])
        if "column_importance" in stored:
            column_importance = Counter[str](stored["column_importance"])
        else:
            column_importance = parse_column_importance(stored["importance"], model_config.encoder_params["of"])
        return cls(
            model_config=model_config,
            training_row_count=stored["rows"],
            step_count=stored["steps"],
            best_step=stored["best"],
            importance=stored["importance"],
            column_importance=column_importance,
            curve=stored["curve"],
        )

    def serialize(self) -> dict[str, Any]:
        """Return JSON for the fit's metadata. Its keys are the stored format, whatever the fields are called."""
        return {
            "rows": self.training_row_count,
            "blueprint": self.model_config.serialize(),
            "steps": self.step_count,
            "best": self.best_step,
            "importance": self.importance,
            "column_importance": dict(self.column_importance),
            "curve": self.curve,
        }


def rank_importance(model: Model[Any]) -> dict[str, float]:
    """Return the `MAX_STORED_IMPORTANCES` largest importances of the trained `model`, in descending order."""
    return {name: float(value) for name, value in Counter(model.importance()).most_common(MAX_STORED_IMPORTANCES)}


def read_column_importance(run: Run) -> Counter[str]:
    """Return the importance of each column in the refit of `run`. It is empty for an ensemble."""
    if not run.importance:
        return Counter()
    source = StoredModel.from_directory(run.model).sources[0]
    fit_step = source.pipeline.steps[source.outputs[run.run_id]]
    return FitRecord.from_file(Pack.open(run.model / fit_step.state_file)).column_importance
