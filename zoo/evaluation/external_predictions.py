"""Reads another tool's predictions, and matches them to the labelled rows by key columns or else by position."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zoo_featurestore.columns.dictionary import Dictionary
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.dataset.table import hash_ids
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers import locate
from zoo_featurestore.readers.raw_batch import RawBatch, iter_raw_batches
from zoo_featurestore.readers.schema import FileSpec
from zoo_featurestore.readers.source import Source
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.settings import normalize_name

PROBABILITY_HEADERS = ("probability", "prob", "proba", "p")
PREDICTION_HEADERS = ("probability", "prob", "proba", "prediction", "pred", "score", "p")  # by priority
CLASS_HEADERS = ("0", "1")  # a data frame of scikit-learn's `predict_proba`
INDEX_HEADERS = ("", "unnamed:_0")  # a saved pandas index
BYTES_PER_ROW = 48


class ExternalPredictions:
    """The predictions at `location` for the rows `labelled_data`, which `spec` reads.

    They are held in memory, within the budget of `runtime`, because the two files may differ in order.
    `key_columns` must be present in the batches that `match_rows` receives.
    """

    def __init__(self, location: Any, spec: DataSpec, runtime: Runtime, labelled_data: Any) -> None:
        self._sources = _open_sources(location, spec)
        self._runtime = runtime
        self.name = Path(self._sources[0].name).name
        self._column, self._probabilities = self._read_probabilities(spec)
        id_columns = [normalize_name(name) for name in spec.id]
        has_ids = id_columns and all(name in self._sources[0].columns for name in id_columns)
        self.key_columns = id_columns if has_ids else self._choose_key_columns(spec, labelled_data)
        self._key_index, self._key_codes = self._index_keys(self.key_columns)
        self._has_unique_keys = len(self._key_index) == len(self._probabilities) and bool(self.key_columns)
        self._matched_count = 0
        if not self.key_columns:
            self._check_index_order()

    def match_rows(self, batch: RawBatch) -> np.ndarray:
        """Return the predictions for `batch`, the next labelled rows."""
        rows = slice(self._matched_count, self._matched_count + len(batch))
        self._matched_count = rows.stop
        if not self._has_unique_keys and rows.stop > len(self._probabilities):
            raise self._create_count_error("fewer")
        if not self.key_columns:
            return self._probabilities[rows]
        codes = self._key_index.find(_hash_keys(batch, self.key_columns))
        is_unmatched = codes < 0 if self._has_unique_keys else codes != self._key_codes[rows]
        if is_unmatched.any():
            location = batch.source.locate_row(batch.row_indices[int(is_unmatched.argmax())])
            advice = "Score the same rows with both." if self._has_unique_keys else "Ids repeat, so keep the row order."
            raise UserError(f"{location}: {self.name} has no line for this {', '.join(self.key_columns)}. {advice}")
        return self._probabilities[codes if self._has_unique_keys else rows]

    def check_exhausted(self) -> None:
        """Raise `UserError` if predictions that are matched by position remain after the last labelled row."""
        if not self._has_unique_keys and self._matched_count < len(self._probabilities):
            raise self._create_count_error("more")

    def _iter_batches(self, columns: Collection[str]) -> Iterator[RawBatch]:
        row_count = 0
        for source in self._sources:
            for batch in iter_raw_batches(source, columns):
                row_count += len(batch)
                self._runtime.memory.check_fits(BYTES_PER_ROW * row_count, f"Reading {self.name}")
                yield batch

    def _read_probabilities(self, spec: DataSpec) -> tuple[str, np.ndarray]:
        """Return the name and the values of the probability column. Only its header can make a 0/1 column eligible."""
        source = self._sources[0]
        columns = [name for name in source.columns if name not in (*INDEX_HEADERS, *map(normalize_name, spec.id))]
        candidates = [name for name in _list_prediction_headers(spec) if name in columns]
        if len(columns) == 1:
            candidates = columns
        elif not candidates and set(CLASS_HEADERS) <= set(columns) and "2" not in columns:
            candidates = ["1"]
        binary_columns = []
        for column in candidates:
            chunks = [_parse_probabilities(batch, column) for batch in self._iter_batches([column])]
            values = np.concatenate([np.empty(0), *chunks])
            is_declared = column in PROBABILITY_HEADERS and not source.has_implicit_row_ids
            if is_declared or not len(values) or ((values > 0) & (values < 1)).any():
                return column, values
            binary_columns.append(column)
        problem = f"which column holds the probabilities: {_quote_names(columns)}?"
        if binary_columns:
            problem = f"{_quote_names(binary_columns)} holds only 0 and 1, which are labels or predicted classes."
            if other_columns := [name for name in columns if name not in binary_columns]:
                problem += f" The other columns are {_quote_names(other_columns)}."
        raise UserError(f"--against {source.name}: {problem} Name the column of probabilities 'probability'.")

    def _choose_key_columns(self, spec: DataSpec, labelled_data: Any) -> list[str]:
        """Return the columns to match on when the recipe's ids are absent. An empty list means by position."""
        excluded = {self._column, *INDEX_HEADERS, *CLASS_HEADERS, *_list_prediction_headers(spec)}
        other_columns = [name for name in self._sources[0].columns if name not in excluded]
        cardinalities = {name: len(self._index_keys([name])[0]) for name in other_columns}
        possible_keys = [name for name in other_columns if cardinalities[name] > 2]  # not a class or a constant
        if not possible_keys:
            return []
        expected = {*spec.outcome_columns, *map(normalize_name, spec.id)}
        labelled_columns = locate.open_sources(labelled_data, Path(), spec, expected)[0].columns
        shared_columns = [name for name in possible_keys if name in labelled_columns]
        if unique_columns := [name for name in shared_columns if cardinalities[name] == len(self._probabilities)]:
            return unique_columns[:1]
        if shared_columns == possible_keys:
            return shared_columns
        unknown_columns = [name for name in possible_keys if name not in shared_columns]
        id_name = _quote_names(spec.id) if spec.id else "a column of the labelled rows"
        raise UserError(
            f"--against {self.name}: its rows may be identified by {_quote_names(unknown_columns)}, which the labelled "
            f"rows lack. Rename its id column to {id_name}; or, if the rows are in the same order, keep only "
            f"{self._column!r}."
        )

    def _index_keys(self, columns: Sequence[str]) -> tuple[Dictionary, np.ndarray]:
        """Return an index of the distinct values of `columns`, and each row's code in it."""
        index = Dictionary(8)
        codes = [np.empty(0, np.int32)]
        if columns:
            codes += [index.add(_hash_keys(batch, columns)) for batch in self._iter_batches(columns)]
        return index, np.concatenate(codes)

    def _check_index_order(self) -> None:
        """Raise `UserError` if a saved pandas index shows that the rows were reordered."""
        for source in self._sources:
            for column in set(INDEX_HEADERS).intersection(source.columns):
                chunks = [batch.read_numbers(column) for batch in iter_raw_batches(source, [column])]
                if (np.diff(np.concatenate([np.empty(0), *chunks])) < 0).any():
                    raise UserError(
                        f"--against {self.name}: its unnamed index column is not ascending, so the rows may have been "
                        "reordered. Add the id columns; or, if the rows are in the same order, remove the index."
                    )

    def _create_count_error(self, comparison: str) -> UserError:
        return UserError(
            f"{self.name} has {len(self._probabilities):,} predictions, {comparison} than there are labelled rows. "
            "Give one for each row in order, or add the id columns."
        )


def _open_sources(location: Any, spec: DataSpec) -> list[Source]:
    """An id column identifies a header such as `id,0,1`. libffm and Vowpal Wabbit write numbers with no header."""
    sources = locate.open_sources(location, Path(), FileSpec(), [normalize_name(name) for name in spec.id[:1]])
    if sources[0].path and re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", " ".join(sources[0].columns)):
        return locate.open_sources(location, Path(), FileSpec(names=("probability",)), ["probability"])
    return sources


def _list_prediction_headers(spec: DataSpec) -> list[str]:
    return list(dict.fromkeys([*PREDICTION_HEADERS, normalize_name(spec.prediction_header)]))


def _hash_keys(batch: RawBatch, columns: Sequence[str]) -> np.ndarray:
    return hash_ids(batch, columns).view(np.int32).reshape(-1, 2)


def _quote_names(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))


def _parse_probabilities(batch: RawBatch, column: str) -> np.ndarray:
    values = batch.read_numbers(column)
    is_valid = (values >= 0) & (values <= 1)
    if not is_valid.all():
        index = int(is_valid.argmin())
        raise UserError(
            f"{batch.source.locate_row(batch.row_indices[index])}: {column!r} must be a probability from 0 to 1, and "
            f"is {values[index]:g}. Apply a sigmoid to log odds."
        )
    return values
