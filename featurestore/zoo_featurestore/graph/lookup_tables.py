"""Precomputes, for every code, the features that depend on a single categorical column."""

from collections.abc import Callable, Collection, Mapping

import numpy as np

from zoo_featurestore.columns.column import Values, get_flat_values
from zoo_featurestore.features.base import Part

MAX_CARDINALITY = 1 << 16
MAX_TABLE_ENTRIES = 1 << 22  # over all tables of a pipeline; it bounds their memory and their build time


class LookupTableCache:
    """Lookup tables indexed by the code of a root: one of the categorical columns in `cardinalities`.

    The last entry of a table serves every unseen category. Steps must be added in topological order.
    """

    def __init__(self, cardinalities: Mapping[str, int]) -> None:
        self._table_sizes = {name: count + 1 for name, count in cardinalities.items() if count < MAX_CARDINALITY}
        self._roots: dict[str, str] = {}  # of each precomputed column
        self._entry_count = 0
        self.tables: dict[str, dict[str, np.ndarray]] = {}  # by root, then by column

    def add_step(self, input_columns: Collection[str], evaluate: Callable[[Part], Mapping[str, Values]]) -> bool:
        """Precompute the outputs of `evaluate` if all its `input_columns` have one root, and return whether it did."""
        roots = {self._roots.get(column, column) for column in input_columns}
        if len(roots) != 1 or self._entry_count >= MAX_TABLE_ENTRIES:
            return False
        (root,) = roots
        if root not in self._table_sizes:
            return False
        inputs = {root: np.arange(self._table_sizes[root], dtype=np.int32), **self.tables.get(root, {})}
        outputs = evaluate(Part(inputs, lambda name: None))
        tables = {column: values for column, values in outputs.items() if isinstance(values, np.ndarray)}
        if len(tables) < len(outputs):
            return False
        self.tables.setdefault(root, {}).update(tables)
        self._roots |= dict.fromkeys(tables, root)
        self._entry_count += self._table_sizes[root] * len(tables)
        return True

    def fill_columns(self, values: dict[str, Values], new_columns: Collection[str]) -> None:
        """Add to `values` the precomputed columns of each root among `new_columns`."""
        for root in self.tables.keys() & new_columns:
            for column, table in self.tables[root].items():
                values[column] = table.take(get_flat_values(values[root]), mode="clip")
