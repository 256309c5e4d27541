"""Any tabular model as a scikit-learn classifier. See docs/sklearn.md.

`fit` is `zoo.train` in a temporary workspace, so it includes category encoding, target encoding and early stopping.
"""

import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_array, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from zoo.api.load import load
from zoo.api.train import train
from zoo.artifacts.fit_record import read_column_importance
from zoo.artifacts.run import Run
from zoo.config.options import Options
from zoo.core.registry import get_registry
from zoo_featurestore.errors import UserError, format_suggestion
from zoo_featurestore.readers.typed_sources import convert_to_arrow
from zoo_featurestore.settings import normalize_name

__all__ = ["EXPECTED_FAILED_CHECKS", "ZooClassifier"]

LABEL = "zoo_label"
WEIGHT = "zoo_weight"
MIN_MINORITY_ROWS_FOR_HOLDOUT = 100  # with fewer, the number of steps is chosen by five folds

EXPECTED_FAILED_CHECKS = {
    "check_sample_weight_equivalence_on_dense_data": (
        "Folds, bins and min_count count rows, and online models update once per row, so a row of weight 2 is not"
        " two rows. The check's few rows also leave a class with one row, which is too few to validate on."
    ),
}


class ZooClassifier(ClassifierMixin, BaseEstimator):
    """A binary classifier that trains the model `plugin`.

    Columns of numbers are numeric, unless `categorical` lists their names or positions; others are categorical.
    `random_state` gives the seed, and `threads` and `memory` limit resources as the command-line options do. `params`
    are keys of the model's table in a recipe, such as `leaves=8`.
    """

    def __init__(
        self,
        plugin: str = "gbrt",
        *,
        categorical: Sequence[str | int] = (),
        random_state: Any = 0,
        threads: int | None = None,
        memory: str | None = None,
        **params: Any,
    ) -> None:
        self.plugin = plugin
        self.categorical = categorical
        self.random_state = random_state
        self.threads = threads
        self.memory = memory
        self._model_parameter_names: tuple[str, ...] = ()
        self._set_model_parameters(params)

    def _set_model_parameters(self, parameters: Mapping[str, Any]) -> None:
        """Store each of the model's `parameters` as an attribute, as scikit-learn expects of constructor keywords."""
        for name, value in parameters.items():
            if name.startswith("_") or hasattr(type(self), name):
                raise UserError(f"{name!r} is not a parameter of ZooClassifier or of a model.")
            setattr(self, name, value)
        self._model_parameter_names = tuple(dict.fromkeys([*self._model_parameter_names, *parameters]))

    def _get_model_parameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._model_parameter_names}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's parameters, including those of the model."""
        return super().get_params(deep) | self._get_model_parameters()

    def set_params(self, **params: Any) -> Self:
        """Set `params`, which may include parameters of the model, and return the classifier."""
        declared = {name: params.pop(name) for name in super().get_params(deep=False) if name in params}
        self._set_model_parameters(params)
        return super().set_params(**declared)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on the table or array `X` and the two-class labels `y`, with an optional `sample_weight` per row."""
        if get_registry().get_plugin("model", self.plugin).input == "bags":
            raise UserError(f"{self.plugin} trains on an event log, not on one table. Use zoo.train and a recipe.")
        columns = self._read_columns(X, reset=True)
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        check_consistent_length(X, y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) != 2:
            raise ValueError(f"Only binary classification is supported, and y has {len(classes)} class(es).")
        recipe = self._build_recipe(columns, labels, sample_weight)
        options: Options = {"threads": self.threads, "memory": self.memory, "quiet": True, "tracking": False}
        with tempfile.TemporaryDirectory(prefix="zoo-") as workspace:
            options |= {"seed": self._resolve_seed(), "workspace": workspace}
            run = train(recipe, self.plugin, **options).final
            self.model_ = _TemporaryModel(_read_files(run.model), options)
            self.feature_importances_ = _compute_feature_importances(run, list(columns))
        self.classes_ = classes
        self.steps_ = run.steps
        self.importance_ = run.importance
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the (rows, 2) probabilities of `classes_` for the rows of `X`."""
        check_is_fitted(self, "model_")
        positive = self.model_.scorer.predict(self._read_columns(X, reset=False), check_drift=False)
        return np.column_stack([1 - positive, positive])

    def predict(self, X: Any) -> np.ndarray:
        """Return the more probable class for each row of `X`."""
        class_indexes = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indexes]

    def _build_recipe(self, columns: Mapping[str, Any], labels: np.ndarray, sample_weight: Any) -> dict[str, Any]:
        weights = _validate_sample_weight(sample_weight, len(labels))
        numeric = self._find_numeric_columns(columns)
        table = pa.table({**columns, LABEL: labels, WEIGHT: weights}).filter(weights > 0)
        minority_count = np.bincount(labels[weights > 0], minlength=2).min()
        if minority_count < 2:
            raise ValueError(
                f"Each class needs 2 samples with a weight above zero, and one class has {minority_count}."
            )
        data = {"train": table, "label": LABEL, "numeric": numeric, "categorical": sorted(columns.keys() - numeric)}
        params = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in self._get_model_parameters().items()
        }
        return {
            "data": data | ({"ignore": [WEIGHT]} if sample_weight is None else {"weight": WEIGHT}),
            "validation": {"holdout": 0.2} if minority_count >= MIN_MINORITY_ROWS_FOR_HOLDOUT else {"folds": 5},
            "models": {self.plugin: params},
        }

    def _resolve_seed(self) -> int:
        if isinstance(self.random_state, int | np.integer):
            return int(self.random_state) % 2**31
        return int(check_random_state(self.random_state).randint(2**31))

    def _read_columns(self, X: Any, reset: bool) -> dict[str, Any]:
        """Return the columns of `X` by position, under the names from `fit`. A table keeps each column's type."""
        is_table = hasattr(X, "columns")
        X = validate_data(self, X, reset=reset, skip_check_array=is_table, dtype=None, ensure_all_finite=False)
        if hasattr(X, "iloc"):
            arrays = [column for _, column in X.items()]
        elif is_table:
            arrays = pa.table(X).columns
        else:
            arrays = X.T
        names = getattr(self, "feature_names_in_", [f"x{position}" for position in range(self.n_features_in_)])
        return dict(zip(_make_unique_names(names), map(convert_to_arrow, arrays), strict=True))

    def _find_numeric_columns(self, columns: Mapping[str, Any]) -> list[str]:
        input_names = getattr(self, "feature_names_in_", columns)
        names_by_key = dict(enumerate(columns)) | dict(zip(input_names, columns, strict=True))
        for key in self.categorical:
            if key not in names_by_key:
                raise UserError(f"categorical: X has no column {key!r}. {format_suggestion(str(key), columns)}")
        categorical = {names_by_key[key] for key in self.categorical}
        numeric = []
        for name, array in columns.items():
            if name in categorical:
                continue
            if pa.types.is_temporal(array.type):
                raise UserError(f"{name!r} holds times. Convert it to numbers, or list it under categorical.")
            if pa.types.is_primitive(array.type) or pa.types.is_decimal(array.type):
                numeric.append(name)
        return numeric


def _validate_sample_weight(sample_weight: Any, row_count: int) -> np.ndarray:
    """Return one non-negative float64 weight per row. `sample_weight` may be None, a number or an array."""
    if sample_weight is None or np.isscalar(sample_weight):
        sample_weight = np.full(row_count, 1 if sample_weight is None else sample_weight)
    weight = check_array(
        sample_weight, ensure_2d=False, dtype=np.float64, ensure_non_negative=True, input_name="sample_weight"
    )
    if weight.shape != (row_count,):
        raise ValueError(f"sample_weight has shape {weight.shape}, expected {(row_count,)}.")
    if not weight.any():
        raise ValueError("sample_weight must contain at least one non-zero weight.")
    return weight


def _make_unique_names(names: Sequence[str]) -> list[str]:
    """Return `names`, with the position appended to any that is empty or collides once case and spaces are ignored."""
    reserved_names = {"", LABEL, WEIGHT}
    input_names = set(map(normalize_name, names))
    unique_names = []
    for position, name in enumerate(names):
        unique_name = name
        while normalize_name(unique_name) in reserved_names or (
            unique_name != name and normalize_name(unique_name) in input_names
        ):
            unique_name = f"{unique_name}_{position}"
        reserved_names.add(normalize_name(unique_name))
        unique_names.append(unique_name)
    return unique_names


def _compute_feature_importances(run: Run, names: Sequence[str]) -> np.ndarray:
    """Return each input column's fraction of the total importance in `run`, in the order of `names`."""
    column_importance = read_column_importance(run)
    importances = np.abs([column_importance[normalize_name(name)] for name in names], dtype=np.float64)
    return importances / (importances.sum() or 1)


def _read_files(directory: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in directory.iterdir()}


class _TemporaryModel:
    """A stored model in a temporary directory that is deleted with the object. It pickles as its files' bytes."""

    def __init__(self, files: Mapping[str, bytes], options: Options) -> None:
        self._directory = Path(tempfile.mkdtemp(prefix="zoo-"))
        self._options = options
        weakref.finalize(self, shutil.rmtree, self._directory, ignore_errors=True)
        for name, content in files.items():
            (self._directory / name).write_bytes(content)
        self.scorer = load(self._directory, threads=options["threads"], memory=options["memory"])

    def __reduce__(self) -> tuple[Any, ...]:
        return _TemporaryModel, (_read_files(self._directory), self._options)
