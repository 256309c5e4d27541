"""Selects the highest-ranked rows of a stream of batches, and reads the value that weights their probability."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from zoo.scoring.batch import ScoredBatch
from zoo.scoring.scorer import Scorer
from zoo_featurestore.errors import UserError, format_suggestion
from zoo_featurestore.events.side_table import load_table_column
from zoo_featurestore.features.joins import SideTable
from zoo_featurestore.graph.resolver import is_internal_name
from zoo_featurestore.readers import cells
from zoo_featurestore.runtime.memory import MemoryBudget
from zoo_featurestore.settings import normalize_name

_SORT_COPIES = 3  # of the retained rows, while they are sorted


class TopRows:
    """Keeps the `limit` rows with the highest scores, or all rows. A tie goes to the earlier row, and NaN is last."""

    def __init__(self, limit: int | None, memory: MemoryBudget) -> None:
        self._limit = limit
        self._memory = memory
        self._tables: list[pa.Table] = []
        self._keys: list[np.ndarray] = []
        self._worst_key: float | None = None  # among the best `limit` rows at the last compaction

    def select_candidates(self, scores: np.ndarray) -> np.ndarray:
        """Return the ascending indices of those of the next batch's `scores` that may be among the highest."""
        keys = _compute_sort_keys(scores)
        indices = np.arange(len(keys)) if self._worst_key is None else np.flatnonzero(keys < self._worst_key)
        if self._limit is None or len(indices) <= self._limit:
            return indices
        return np.sort(indices[keys[indices].argsort(kind="stable")[: self._limit]])

    def add_rows(self, columns: Mapping[str, pa.Array | np.ndarray], scores: np.ndarray) -> None:
        """Add the rows `columns` with `scores`, which follow all earlier ones in the input."""
        self._tables.append(pa.table(dict(columns)))
        self._keys.append(_compute_sort_keys(scores))
        required_bytes = _SORT_COPIES * sum(table.nbytes for table in self._tables)
        self._memory.check_fits(required_bytes, "Ranking the rows", "set a lower --limit")
        if self._limit is not None and sum(map(len, self._keys)) >= 2 * self._limit:
            self.sort_rows()

    def sort_rows(self) -> pa.Table:
        """Return the highest rows so far in descending order of score, and discard the others."""
        keys = np.concatenate(self._keys)
        order = keys.argsort(kind="stable")[: self._limit]
        self._tables = [pa.concat_tables(self._tables, promote_options="permissive").take(order)]
        self._keys = [keys[order]]
        if len(order) == self._limit:
            self._worst_key = float(keys[order[-1]])
        return self._tables[0]


def _compute_sort_keys(scores: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(scores), np.inf, -scores)


class ValueReader:
    """Reads `column` as numbers: a numeric feature of `scorer`, a column of a side table, or one of the rows.

    Without `has_own_rows`, the rows are the model's eligible entities, which have no other columns.
    """

    def __init__(self, scorer: Scorer, column: str, has_own_rows: bool) -> None:
        self.name = normalize_name(column)
        self.row_columns: list[str] = []  # to read in addition to the model's
        self._location: tuple[int, str] | None = None  # the source, and its column of values or of table lines
        self._line_values: np.ndarray | None = None
        numeric_features = []
        for index, source in enumerate(scorer.sources):
            pipeline = source.pipeline
            for step in pipeline.steps:
                if isinstance(step.feature, SideTable) and self.name in step.feature.table.columns:
                    self._location = (index, step.name)
                    values, dictionary = load_table_column(step.state, self.name)
                    self._line_values = self._parse_texts(dictionary.get_texts(values)) if dictionary else values
                    return
            features = [name for name, type_ in pipeline.column_types.items() if type_ == "number"]
            if self.name in features and self.name not in pipeline.raw_columns:
                self._location = (index, self.name)
                return
            numeric_features += [name for name in features if not is_internal_name(name)]
        if not has_own_rows:
            suffixed = [name for name in numeric_features if name.endswith(f"_{self.name}")]
            suggestion = format_suggestion(suffixed[0] if suffixed else self.name, numeric_features)
            raise UserError(f"--value: the model has no numeric feature or side table column {column!r}. {suggestion}")
        self.row_columns = [self.name]

    def _parse_texts(self, texts: pa.Array) -> np.ndarray:
        try:
            return cells.read_numbers(texts, None)
        except cells.CellError as error:
            raise UserError(f"--value must be numeric, but {self.name!r} holds {texts[error.row].as_py()!r}.") from None

    def read_values(self, batch: ScoredBatch) -> np.ndarray:
        """Return the float64 value of each row of `batch`, or NaN where it is missing."""
        if self._location is None:
            return batch.raw_batch.read_numbers(self.name)
        source_index, column = self._location
        values = batch.column_batches[source_index][column]
        if self._line_values is not None:
            return self._line_values.take(values).astype(np.float64)
        if values.dtype == np.float32:  # through the shortest decimal text, so that 19.99 stays 19.99
            return pa.array(values).cast(pa.string()).cast(pa.float64()).to_numpy()
        return values.astype(np.float64)
