"""The interface of a feature kind, and the inputs that it receives."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from zoo_featurestore.columns.column import Column, ColumnType, Tokens, UnencodedValues, Values, infer_column_type
from zoo_featurestore.columns.dictionary import Dictionary
from zoo_featurestore.columns.ragged import Ragged
from zoo_featurestore.dataset.split import TRAIN, Split
from zoo_featurestore.errors import UserError
from zoo_featurestore.features.context import DataContext, RowFiles
from zoo_featurestore.features.partition_query import query_partitions
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.runtime.executor import RemoteFunction
from zoo_featurestore.settings import Settings
from zoo_featurestore.storage.array_file import Pack, PackWriter

_DICTIONARY_LOCK = threading.Lock()
_TYPE_DESCRIPTIONS = {"level": "categorical", "number": "numeric", "time": "a time", "multi": "multi-valued"}


@dataclass
class Part:
    """A column batch: the columns of a stored partition or of a batch of new rows, by name. It holds no label.

    A code may exceed every code that `fit` saw; its category is then unseen.
    """

    values: dict[str, Any]
    get_dictionary: Callable[[str], Dictionary | None]
    period: np.ndarray | None = None  # see `Split.read_periods`; None if all rows are prediction rows
    partition: int | None = None

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def of_type(self, name: str, *types: ColumnType) -> Any:
        """Return the column `name`, or raise `UserError` if its type is not one of `types`."""
        actual = infer_column_type(self.values[name])
        if actual not in types:
            fix = " List it under data.numeric." if "number" in types and actual == "level" else ""
            raise UserError(
                f"{name!r} is {_TYPE_DESCRIPTIONS[actual]}, and must be {_TYPE_DESCRIPTIONS[types[0]]}.{fix}"
            )
        return self.values[name]

    def decoded(self, name: str) -> UnencodedValues:
        """Return the column `name` with texts in place of codes, if it has a text dictionary."""
        values: Values = self.values[name]
        dictionary = self.get_dictionary(name)
        if dictionary is None or dictionary.width:
            return values  # type: ignore[return-value]
        if isinstance(values, Ragged):
            return Tokens(np.diff(values.starts), dictionary.get_texts(values.levels), values.values)
        return dictionary.get_texts(values)


@dataclass
class Rows:
    """The fit context: the partitioned input columns of a feature, and the resources for fitting it."""

    columns: Mapping[str, Column]
    state: PackWriter  # `fit` may append chunks to it, and put JSON in its `meta`
    dependency_states: Mapping[str, Pack]  # of the features among the inputs
    partitions: range  # they include prediction rows of other files only if the feature `requires_history`
    learn_partitions: Sequence[int]  # those that have training rows
    split: Split | None  # None unless the feature is fitted per split
    runtime: Runtime
    reserved_bytes: int
    temporary_directory: Path
    data: DataContext | None = None  # None in a history replay, like `files`
    files: RowFiles | None = None
    _dictionaries: dict[str, Dictionary | None] = field(default_factory=dict)

    def get_dictionary(self, name: str) -> Dictionary | None:
        """Return the dictionary of the column `name`, which is loaded once, or None if it has none."""
        with _DICTIONARY_LOCK:
            if name not in self._dictionaries:
                self._dictionaries[name] = self.columns[name].load_dictionary()
            return self._dictionaries[name]

    def part(self, index: int) -> Part:
        """Read every input column of the partition `index`."""
        self.runtime.progress.check_cancelled()
        return _read_part(self.columns, self.split, self.get_dictionary, index)

    def learn(self, index: int) -> np.ndarray | slice:
        """Return the selector of the training rows in the partition `index`, one of `learn_partitions`."""
        if self.split is None or self.split.has_only_training_rows(index):
            return slice(None)
        return np.flatnonzero(self.split.read_roles(index) == TRAIN)

    def run_query(
        self, statement: str, batch: Callable[[int], Mapping[str, Any]], partitions: Sequence[int]
    ) -> Iterator[pa.RecordBatch]:
        """Run `statement` over the table `rows`, which is `batch(index)` for each of `partitions`.

        The query spills to disk as needed. It must treat each `key` independently.
        """
        memory_bytes = self.reserved_bytes // 2
        return query_partitions(statement, batch, partitions, self.runtime, memory_bytes, self.temporary_directory)


LookupResult = UnencodedValues | Mapping[str, UnencodedValues]
Lookup = Callable[[Part], LookupResult]


class Feature(Settings):
    """A feature kind. Its fields are its recipe keys. It fits a state once, then looks rows up in that state.

    A lookup returns floats (a numeric column), int32 (category codes), Arrow strings or an int32 matrix (both are
    dictionary-encoded for it), or `Tokens`. A `multi_output` feature returns a mapping of these, whose keys give the
    columns `<feature>_<key>`.
    """

    multi_output: ClassVar[bool] = False
    reads_text: ClassVar[bool] = True  # False if codes suffice, which makes single-row scoring faster
    # True if the state summarizes data, and may be replaced without a refit. False if it holds model parameters.
    has_refreshable_state: ClassVar[bool] = False

    @abstractmethod
    def inputs(self) -> Sequence[str]:
        """Return the names of the columns, multi-output features and dependencies that it reads."""

    def get_dependencies(self) -> Mapping[str, Feature]:
        """Return the internal features that it needs. Each name contains a space; equal names are computed once."""
        return {}

    @property
    def per_split(self) -> bool:
        """Whether it reads labels, or otherwise distinguishes training rows from prediction rows."""
        return False

    @property
    def requires_history(self) -> bool:
        """Whether it reads the prediction rows together with the training rows, and so is refitted for each file."""
        return False

    def describe_external_inputs(self, data: DataContext) -> object:
        """Return JSON that changes with whatever the feature reads through `data`. It is part of the cache key."""
        return None

    def resolve_inputs(self, data: DataContext, split: Split) -> Sequence[str]:
        """Return the inputs that it reads on `split`. It is called before memory is reserved."""
        return self.inputs()

    def estimate_memory(self, rows: Rows) -> int:
        """Return the bytes to reserve for computing it over `rows`, in addition to 64 per row."""
        return 0

    def fit(self, rows: Rows) -> Mapping[str, np.ndarray]:
        """Return the arrays of the state, fitted on `rows`."""
        return {}

    def check_state(self, state: Pack, implied: Mapping[str, Pack]) -> None:
        """Raise `CorruptFileError` if `lookup` cannot safely use `state`. It is called once per loaded model."""

    def check_test_rows(self, rows: Rows, state: Pack) -> None:
        """Raise `UserError` if the fitted `state` does not cover the test rows, which are `rows.partitions`."""

    @abstractmethod
    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> Lookup | None:
        """Return the function that computes the feature for any batch, from `state` and its inputs' states `implied`.

        Training and scoring use the same function. Return None if the feature only holds a state for others.
        """

    def compute_partitions(self, rows: Rows) -> Iterator[LookupResult]:
        """Yield the values for each of `rows.partitions`, after `fit` has filled `rows.state`."""
        state = rows.state.open_unpublished()
        return map_lookup(self, state, self.lookup(state, rows.dependency_states), rows)

    def replay_history(self, rows: Rows, state: Pack, partitions: range) -> Iterator[LookupResult]:
        """Yield the values for `partitions` of `rows`, which are the stored training rows and then a new file's rows.

        It is called only if the feature `requires_history`. `state` is the state from training.
        """
        rows.state.update(self.fit(rows))
        return self.compute_partitions(replace(rows, partitions=partitions))


def map_lookup(feature: Feature, state: Pack, lookup: Lookup | None, rows: Rows) -> Iterator[LookupResult]:
    """Yield the result of `lookup`, which `feature` opened on `state`, for each of `rows.partitions`, in order."""
    if lookup is None:
        return iter(())
    reopen = partial(_open_partition_lookup, feature, state, rows.dependency_states, rows.columns, rows.split)
    return rows.runtime.executor.map_partitions(
        lambda index: lookup(rows.part(index)), rows.partitions, remote=RemoteFunction(reopen) if rows.data else None
    )


def _open_partition_lookup(
    feature: Feature, state: Pack, states: Mapping[str, Pack], columns: Mapping[str, Column], split: Split | None
) -> Callable[[int], LookupResult]:
    """Rebuild the per-partition function of `map_lookup` in another process, from picklable arguments."""
    lookup = feature.lookup(state, states)
    assert lookup
    get_dictionary = cache(lambda name: columns[name].load_dictionary())
    return lambda index: lookup(_read_part(columns, split, get_dictionary, index))


def _read_part(
    columns: Mapping[str, Column], split: Split | None, get_dictionary: Callable[[str], Dictionary | None], index: int
) -> Part:
    values = {name: column[index] for name, column in columns.items()}
    return Part(values, get_dictionary, split.read_periods(index) if split else None, index)


def name_outputs(name: str, outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return `outputs`, which are keyed by suffix, keyed by their column names in the feature `name`."""
    return {f"{name}_{suffix}" if suffix else name: values for suffix, values in outputs.items()}


def get_outputs_by_suffix(result: LookupResult) -> Mapping[str, UnencodedValues]:
    """Return a lookup's `result` as a mapping. The suffix of a single output is the empty string."""
    return result if isinstance(result, dict) else {"": result}
