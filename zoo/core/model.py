"""The base classes of models and ensembles, and of their parameters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from zoo.core.inputs import Layout
from zoo.core.partitioned_input import Input
from zoo_featurestore.settings import Names, Settings

State = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Range:
    """The interval in which `zoo tune` searches for a parameter.

    Attributes:
        low: The inclusive lower bound. If both bounds are integers, only integers are tried.
        high: The inclusive upper bound.
        log: Whether to sample on a logarithmic scale.
    """

    low: float
    high: float
    log: bool = False


class ModelParams(Settings):
    """The parameters that the trainer and the encoders read. A model's subclass adds fields and overrides defaults."""

    patience: int = Field(2, ge=0, description="Stop after this many steps without improvement; 0 runs every step.")
    min_count: int | None = Field(1, ge=1, description="Levels with fewer training rows share the rare level.")
    bins: int | None = Field(32, ge=2, le=255, description="Maximum number of equal-frequency bins for a number.")
    knots: int = Field(0, ge=0, le=64, description="Knots of each number's linear spline, in a sparse input.")

    @property
    def steps(self) -> int:
        """The maximum number of steps of a fit."""
        return 1

    def get_max_levels(self) -> int | None:
        """Return how many levels of a multi-valued column a binned input keeps; None derives it from the data size."""
        return None

    def resolve_defaults(self, row_count: int, base_rate: float) -> Self:
        """Return a copy in which a `min_count` or `bins` of None is derived from the training rows.

        `row_count` is their number and `base_rate` their rate of positives. Rare positives support only a few bins.
        """
        information = row_count * base_rate * (1 - base_rate)
        default_bins = min(32, max(5, round(0.8 * information**0.3)))
        default_min_count = min(4, 1 + row_count // 25_000)
        update = {"min_count": self.min_count or default_min_count, "bins": self.bins or default_bins}
        return self.model_copy(update=update)


class SortedParams(ModelParams):
    """The parameters of a model that can predict during its pass over sorted rows."""

    sort_by: Names = Field((), description="Train group by group, and score each group's rows directly after it.")


@dataclass(frozen=True)
class ParentFit:
    """The fit that `Model.update` continues.

    Attributes:
        model: The restored parent, of the same class and with its own layout. Its arrays must not be modified.
        optimizer_state: The arrays of the parent's `get_optimizer_state`. Validate them with `check_array`.
        level_sources: int64, one for each level of the new layout: the parent's level for the same category. A level
            that the vocabulary has just gained maps to its feature's rare level.
        is_new_level: bool, one for each level of the new layout: whether the vocabulary has just gained it.
        row_count: The number of rows that the parent has been trained on, without expired ones.
        step_count: The number of steps of the original fit.
        decay: The share of the parent's rows that have not expired. It is below 1 only with `data.last_periods`.
    """

    model: Any
    optimizer_state: State
    level_sources: np.ndarray
    is_new_level: np.ndarray
    row_count: int
    step_count: int
    decay: float = 1.0


class Model[X](ABC):
    """A model that trains in steps on inputs of type `X`. The trainer validates, stops early, checkpoints and stores.

    The constructor must be cheap: allocate in `fit` or `restore`. Training must be deterministic: the same rows and
    seed give bit-identical predictions for any number of threads.

    Attributes:
        Params: The class whose fields are the keys of the model's table in a recipe.
        input: The input form: `Fields`, `Binned`, `Sparse` or `Bags`.
        search: For each parameter that `zoo tune` searches, a `Range` or a sequence of choices.
        step_setting: The parameter that the user is told to decrease if predictions are not finite.
        supports_update: Whether `zoo update` may call `update`. Otherwise the model keeps its parameters.
        params: The validated instance of `Params`.
        layout: The features and levels of the input.
        seed: The only source of randomness.

    The optional capabilities are `memory`, `importance`, `create_incremental_predictor`, `get_tree_count` together
    with `leaves`, `bind_scores` with `convert_scores`, and `supports_update` with `update` and `get_optimizer_state`.
    """

    Params: ClassVar[type[ModelParams]] = ModelParams
    input: ClassVar[Literal["fields", "binned", "sparse", "bags"]]
    search: ClassVar[Mapping[str, Range | Sequence[Any]]] = {}
    step_setting: ClassVar[str] = ""
    supports_update: ClassVar[bool] = False

    def __init__(self, params: Any, layout: Layout, seed: int) -> None:
        self.params = params
        self.layout = layout
        self.seed = seed

    def memory(self, rows: int) -> int:
        """Return the bytes that a fit on `rows` rows allocates, excluding its partitions."""
        return 0

    @abstractmethod
    def fit(self, data: Input[X], steps: range) -> Iterator[np.ndarray | None]:
        """Run `steps` on the partitions of `data`, yielding after each step. Return early on convergence.

        `steps` starts above 0 only after `restore` of the state at that step. With `sort_by` set, yield the
        probabilities that the pass gave the rows of weight 0, in the input's order; otherwise yield None.
        """

    @abstractmethod
    def predict(self, x: X) -> np.ndarray:
        """Return float64 (rows,) probabilities for `x`, each independent of the other rows. Must be thread-safe."""

    @abstractmethod
    def state(self) -> State:
        """Return the trained parameters as named arrays, which may be views.

        Names that start with `_` are written to checkpoints only.
        """

    @abstractmethod
    def restore(self, state: State) -> None:
        """Load `state`, whose arrays are writable and 64-byte aligned. It may lack the names that start with `_`.

        An export is untrusted input, so validate each array with `check_array`.
        """

    def get_optimizer_state(self) -> State:
        """Return the arrays that `update` needs besides `state`, after `fit` or `update`. Scoring never loads them."""
        return {}

    def update(self, data: Input[X], parent: ParentFit) -> None:
        """Set this untrained model's parameters by continuing `parent` on the new rows `data`.

        It is called only if `supports_update` is set. Its cost should be proportional to the rows of `data`.
        """
        raise NotImplementedError(f"{type(self).__name__} does not implement update")

    def create_incremental_predictor(self) -> Callable[[X], np.ndarray]:
        """Return a `predict` for one partition that is scored after every step. It may cache earlier steps' work."""
        return self.predict

    def bind_scores(self, x: X, out: np.ndarray) -> Callable[[], object]:
        """Return a function that writes the raw scores of `x` to `out`, float64 (rows,). Optional.

        Online scoring calls it once per request, after refilling the arrays of `x`, which has no multi-valued field.
        """
        raise NotImplementedError(f"{type(self).__name__} does not implement bind_scores")

    def convert_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return what `predict` gives for the raw `scores`. Only arithmetic, `clip` and NumPy ufuncs may be used."""
        return scores

    def importance(self) -> Mapping[str, float]:
        """Return the importance of the layout's features by name, on any scale. A pair of them is named `a x b`."""
        return {}

    @classmethod
    def get_tree_count(cls, params: Any) -> int:
        """Return the maximum number of trees under `params`, or 0 if the model does not implement `leaves`."""
        return 0

    def leaves(self, x: X) -> np.ndarray:
        """Return the leaf of each row of `x` in each tree, as int32 (rows, trees), for the `leaves` feature kind.

        A tree's leaves are numbered consecutively from 0. Called only if `get_tree_count` is positive.
        """
        raise NotImplementedError(f"{type(self).__name__} does not implement leaves")


class Ensemble(ABC):
    """Combines its members' probabilities. One instance is fitted several times, so it must keep no state on `self`.

    Attributes:
        Params: The class whose fields are the keys of the ensemble's table in a recipe.
        params: The validated instance of `Params`.
        members: The members' names, in the order of the probability columns.
    """

    Params: ClassVar[type[Settings]] = Settings

    def __init__(self, params: Any, members: Sequence[str]) -> None:
        self.params = params
        self.members = members

    @abstractmethod
    def fit(self, held_out: np.ndarray, label: np.ndarray, weight: np.ndarray) -> State:
        """Return the state fitted to the float64 (rows, members) probabilities `held_out`, `label` and `weight`.

        An array named `weights`, with one value per member, is shown to the user.
        """

    @abstractmethod
    def predict(self, state: State, predictions: np.ndarray) -> np.ndarray:
        """Return float64 (rows,) probabilities from `state` and the members' (rows, members) `predictions`."""

    def combine_columns(self, state: State, columns: Iterable[np.ndarray]) -> np.ndarray:
        """Return `predict` for one array per member, under the rules of `Model.convert_scores`. Optional."""
        raise NotImplementedError(f"{type(self).__name__} does not implement combine_columns")

    def check_state(self, state: State) -> None:  # noqa: B027
        """Raise `CorruptFileError` if a loaded `state` has arrays of the wrong shape, dtype or range. Optional."""
