"""A view of stored training partitions followed by the partitions of prediction rows."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from zoo_featurestore.columns.column import Column, ColumnWriter, Values, open_columns
from zoo_featurestore.columns.dictionary import Dictionary
from zoo_featurestore.storage.array_file import Pack


@dataclass(frozen=True)
class ExtendedColumn(Column):
    """A column whose own chunks are numbered from `offset`. Earlier partitions are read from `base`.

    Its codes extend those of `base`: unseen categories follow the last training category.
    """

    offset: int
    base: Column | None  # None if the earlier partitions are never read
    dictionary: Dictionary | None = None  # overrides the stored dictionary

    @property
    def cardinality(self) -> int:
        """One more than the largest code in any partition."""
        return max(super().cardinality, 0 if self.base is None else self.base.cardinality)

    def __len__(self) -> int:
        return self.offset + super().__len__()

    def _locate_partition(self, partition: int) -> tuple[Column, int]:
        if self.base is not None and partition < self.offset:
            return self.base, partition
        return Column(self.name, self.state, self.rows), partition - self.offset

    def read_array(self, partition: int) -> np.ndarray:
        """Return the values of `partition` for a column that is not multi-valued."""
        column, index = self._locate_partition(partition)
        return column.read_array(index)

    def __getitem__(self, partition: int) -> Values:
        column, index = self._locate_partition(partition)
        return column[index]

    def load_dictionary(self) -> Dictionary | None:
        """Return the dictionary that decodes all partitions, or None if the column has none."""
        dictionary = super().load_dictionary() if self.dictionary is None else self.dictionary
        if dictionary is None and self.base is not None:
            return self.base.load_dictionary()
        return dictionary


def extend_columns(training_columns: Mapping[str, Column], test_state: Pack, test_rows: Pack) -> dict[str, Column]:
    """Return `training_columns`, each followed by its partitions in `test_state` and `test_rows`, if it has any."""
    test_names = open_columns(test_state, test_rows).keys()
    return {
        name: ExtendedColumn(column.name, test_state, test_rows, len(column), column)
        if column.name in test_names
        else column
        for name, column in training_columns.items()
    }


def flush_extended_dictionaries(writer: ColumnWriter, training_sizes: Mapping[str, int]) -> None:
    """Store those of the dictionaries in `writer` that have outgrown their `training_sizes`."""
    for name, size in training_sizes.items():
        if len(writer.dictionaries[name]) == size:
            del writer.dictionaries[name]
    writer.flush()
