"""The base class of encoders, which convert a partition's columns to one form of model input.

An encoder is a feature without output columns, so it is fitted on training rows, cached and exported like any other.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from zoo.core.inputs import Layout
from zoo.core.model import ModelParams
from zoo_featurestore.columns import binning
from zoo_featurestore.dataset.split import TRAIN, Split
from zoo_featurestore.errors import UserError
from zoo_featurestore.features.base import Feature, Part, Rows
from zoo_featurestore.graph.store import FeatureStore
from zoo_featurestore.storage.array_checks import require_stored
from zoo_featurestore.storage.array_file import Pack


@dataclass(frozen=True)
class Encoding:
    """A fitted encoder, ready to convert rows."""

    layout: Layout
    encode: Callable[[Part], Any]  # for stored partitions and new rows alike; thread-safe
    nbytes: int = 0  # resident memory, if it exceeds the size of the state
    sorts_by_value: bool = False  # whether `sort_by` orders categorical groups by value, or else by first appearance


class Encoder(Feature):
    """Converts the columns `of` to a model input."""

    reads_text: ClassVar[bool] = False
    is_cheap: ClassVar[bool] = False  # whether encoding a partition again costs less than caching it

    of: tuple[str, ...]

    @classmethod
    @abstractmethod
    def from_columns(cls, names: Sequence[str], params: ModelParams, store: FeatureStore, split: Split) -> Self:
        """Return the encoder of the columns and features `names` for a model with `params`, on `split`.

        It may add internal features to `store`.
        """

    @abstractmethod
    def load_encoding(self, state: Pack, dependency_states: Mapping[str, Pack]) -> Encoding:
        """Return the encoding in the validated `state`. `dependency_states` has the states of the input features."""

    def inputs(self) -> Sequence[str]:
        """Return `of`."""
        return self.of

    @property
    def per_split(self) -> bool:
        """An encoder is fitted on each split's training rows."""
        return True

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> None:
        """Return None: an encoder has no output columns."""


@dataclass(frozen=True)
class ColumnGroups:
    """A model's column names by type. A time column is numeric."""

    categorical: tuple[str, ...]
    numeric: tuple[str, ...]
    multi_valued: tuple[str, ...]


def group_columns_by_type(names: Sequence[str], store: FeatureStore, split: Split) -> ColumnGroups:
    """Return the columns that `names` has in `store` on `split`, grouped by type and otherwise in order."""
    columns = store.load_columns(names, split)
    if not columns:
        raise UserError("it has no column to learn from. Check its features and exclude keys.")

    def select_names(*column_types: str) -> tuple[str, ...]:
        return tuple(name for name, column in columns.items() if column.type in column_types)

    return ColumnGroups(select_names("level"), select_names("number", "time"), select_names("multi"))


def iter_training_values(rows: Rows, name: str) -> Iterator[Any]:
    """Yield the training rows of the column `name` for each partition: an array, or a `Ragged` if multi-valued."""
    for index in rows.learn_partitions:
        rows.runtime.progress.check_cancelled()
        values = rows.columns[name][index]
        selection = rows.learn(index)
        yield values if isinstance(selection, slice) else values[selection]


def sample_training_values(rows: Rows, name: str) -> np.ndarray:
    """Return a uniform sample of the training rows of the numeric column `name`, as float64.

    If the sample is constant, the column's extremes are appended, so that a rarely set column is not ignored.
    """
    assert rows.split
    row_count = sum(rows.split.count_rows(TRAIN))
    sample = binning.sample_values(iter_training_values(rows, name), row_count).astype(np.float64)
    if len(sample) == row_count or np.fmin.reduce(sample) < np.fmax.reduce(sample):
        return sample
    extremes = [(np.fmin.reduce(values), np.fmax.reduce(values)) for values in iter_training_values(rows, name)]
    return np.append(sample, extremes)


def check_column_order(columns: tuple[str, ...], last_columns: tuple[str, ...]) -> None:
    """Raise `CorruptFileError` unless a stored encoder's `columns` end with `last_columns`."""
    matches = len(last_columns) <= len(columns) and columns[len(columns) - len(last_columns) :] == last_columns
    require_stored(columns and matches, "of", f"must end with the columns {last_columns}")
