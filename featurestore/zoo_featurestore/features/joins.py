"""Left joins of side tables: a row takes the values of the line with its key, or empty values if there is none."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np

from zoo_featurestore.errors import UserError
from zoo_featurestore.events.schema import TableSpec
from zoo_featurestore.events.side_table import (
    SideTableIndex,
    check_side_table,
    load_table_column,
    open_table_sources,
    write_side_table,
)
from zoo_featurestore.features.base import Feature, Lookup, LookupResult, Part, Rows
from zoo_featurestore.features.context import DataContext
from zoo_featurestore.features.external_state import ExternalStateFeature, read_key_texts
from zoo_featurestore.settings import Name
from zoo_featurestore.storage.array_file import Pack, PackWriter


def create_table_features(tables: Mapping[str, TableSpec]) -> dict[str, Feature]:
    """Return a feature for each column that `tables` add, under that column's name."""
    features: dict[str, Feature] = {}
    for name, table in tables.items():
        for column in table.columns:
            if column in features:
                raise UserError(f"tables.{name}: another table also adds {column!r}. Rename one, with aliases.")
            features[column] = SideColumn(table=table, column=column)
    return features


class SideTable(ExternalStateFeature):
    """Each row's line in `table`, counted from 1, or 0 without a match. Its state holds the table."""

    table: TableSpec

    def inputs(self) -> Sequence[str]:
        """Return the key columns."""
        return self.table.key

    def describe_external_inputs(self, data: DataContext) -> object:
        """Return the digests of the table's files under `data`."""
        return [source.compute_digest() for source in open_table_sources(self.table, data.data_directory)]

    def estimate_state_memory(self, data: DataContext, dependency_states: Mapping[str, Pack]) -> int:
        """Return a multiple of the size of the table's files under `data`."""
        return 16 * sum(source.get_file_size() for source in open_table_sources(self.table, data.data_directory))

    def write_state(
        self, data: DataContext, dependency_states: Mapping[str, Pack], state: PackWriter, reserved_bytes: int
    ) -> None:
        """Read the table's files under `data` into `state`."""
        write_side_table(self.table, open_table_sources(self.table, data.data_directory), data.runtime, state)

    def compute_partitions(self, rows: Rows) -> Iterator[LookupResult]:
        """Yield the lines of `rows`. Raise `UserError` if none has a match, since every column would be empty."""
        assert rows.data
        find_lines = self.lookup(rows.state.open_unpublished(), rows.dependency_states)
        if not any(np.asarray(find_lines(rows.part(index))).any() for index in rows.partitions):
            part = rows.part(0)
            row_key = ", ".join(f"{name} = {read_key_texts(part, name)[0].as_py()!r}" for name in self.table.key)
            source = open_table_sources(self.table, rows.data.data_directory)[0]
            raise UserError(
                f"{source.name} matches no training row, such as the one with {row_key}. "
                "Check tables.NAME.key, and the format of the keys in both files."
            )
        return super().compute_partitions(rows)

    def check_state(self, state: Pack, implied: Mapping[str, Pack]) -> None:
        """Validate the table in `state`."""
        check_side_table(self.table, state)

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> Lookup:
        """Return the function that finds a batch's keys in the table in `state`."""
        index = SideTableIndex(self.table, state)
        return lambda part: index.find_lines({column: read_key_texts(part, column) for column in self.table.key})


class SideColumn(Feature):
    """The value of `column` on each row's line of `table`."""

    reads_text: ClassVar[bool] = False
    table: TableSpec
    column: Name

    @cached_property
    def table_name(self) -> str:
        """The name of the internal `SideTable` in the feature store. A stored step may record another."""
        return f"table by {', '.join(self.table.key)} ({self.table.digest})"

    def get_dependencies(self) -> Mapping[str, Feature]:
        """Return the `SideTable` that all columns of `table` share."""
        return {self.table_name: SideTable(table=self.table)}

    def inputs(self) -> Sequence[str]:
        """Return the name of the `SideTable`."""
        return [self.table_name]

    def lookup(self, state: Pack, implied: Mapping[str, Pack]) -> Lookup:
        """Return the function that reads `column` from the only state in `implied`."""
        ((table_name, table_state),) = implied.items()  # the recorded name: its digest depends on the release
        values, dictionary = load_table_column(table_state, self.column)

        def read_values(part: Part) -> LookupResult:
            row_values = values.take(part[table_name])
            return dictionary.get_texts(row_values) if dictionary else row_values

        return read_values
