"""The loader that a logged model's MLmodel file names. Stored models fix the module path and `_load_pyfunc`."""

from pathlib import Path
from typing import Any

import numpy as np
lazy from mlflow import MlflowException

from zoo.scoring.loading import load_scorer
from zoo.scoring.scorer import Scorer
from zoo_featurestore.errors import UserError


class PyfuncModel:
    """Adapts `scorer` to MLflow's pyfunc interface."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer

    def predict(self, data: Any) -> np.ndarray:
        """Return a probability for each row of the data frame `data`. Raise MlflowException for refused input."""
        try:
            return self.scorer.predict(data)
        except UserError as error:  # the scoring server replaces the message of any other exception type
            raise MlflowException.invalid_parameter_value(str(error)) from error


def _load_pyfunc(path: str) -> PyfuncModel:
    return PyfuncModel(load_scorer(Path(path).absolute()))
