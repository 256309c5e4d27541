"""The rows of `data.test`: an artifact derived from the training table, which never depends on it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np

from zoo_featurestore.columns.column import PARTITION_ROWS, Column, ColumnWriter, repartition_values
from zoo_featurestore.columns.dictionary import Dictionary
from zoo_featurestore.dataset import table_checks
from zoo_featurestore.dataset.extended_column import extend_columns, flush_extended_dictionaries
from zoo_featurestore.dataset.metadata import RowCounts, TableMetadata
from zoo_featurestore.dataset.parsed_files import TEST_IDS, ColumnFiles, FileParser, ParsedFile, read_reencoded_chunks
from zoo_featurestore.readers.level_matching import LevelMatcher
from zoo_featurestore.readers.source import Source
from zoo_featurestore.storage.array_file import PackWriter
from zoo_featurestore.storage.cache import compute_content_key


class TrainingColumns(Protocol):
    """The training table that test rows extend."""

    @property
    def key(self) -> str:
        """The cache key of the table."""

    @property
    def columns(self) -> Mapping[str, Column]:
        """The stored columns, by name."""

    @property
    def training_partition_count(self) -> int:
        """The number of partitions in each column."""


def compute_partition_sizes(row_count: int) -> list[int]:
    """Return the sizes of the partitions that hold `row_count` rows."""
    return [min(PARTITION_ROWS, row_count - start) for start in range(0, row_count, PARTITION_ROWS)]


class TestRows:
    """The rows of `sources`, encoded with the dictionaries of `table`. `parser` parses them on first use.

    Their partitions are numbered after the training partitions, and their unseen categories after the training ones.
    """

    __test__ = False  # pytest would collect the class by its name

    def __init__(self, table: TrainingColumns, sources: Sequence[Source], parser: FileParser) -> None:
        self.sources = sources
        self._table = table
        self._parser = parser

    @cached_property
    def digests(self) -> list[str]:
        """The content digest of each source."""
        return [source.compute_digest() for source in self.sources]

    @cached_property
    def key(self) -> str:
        """The cache key, which covers the training table and the test files."""
        return compute_content_key("test rows", self._table.key, list(map(self._parser.compute_key, self.digests)))

    @cached_property
    def files(self) -> ColumnFiles:
        """The stored test partitions."""
        return ColumnFiles(*self._parser.cache.get_or_build(self.key, self._write_rows, "state", "rows"))

    @cached_property
    def metadata(self) -> TableMetadata:
        """The row counts and the warnings."""
        return TableMetadata.deserialize(self.files.state.meta)

    @cached_property
    def columns(self) -> dict[str, Column]:
        """Each column's training partitions, then its test partitions. The label and the weight have only the first."""
        return extend_columns(self._table.columns, *self.files)

    @property
    def row_count(self) -> int:
        """The number of test rows."""
        return self.metadata.row_count

    @property
    def partition_sizes(self) -> list[int]:
        """The number of rows in each test partition."""
        return compute_partition_sizes(self.row_count)

    @property
    def partitions(self) -> range:
        """The indices of the test partitions in `columns`."""
        first = self._table.training_partition_count
        return range(first, first + len(self.partition_sizes))

    def read_id_chunks(self) -> Iterator[np.ndarray]:
        """Yield the id columns as uint8 arrays, each an Arrow IPC stream of one batch. There are none without ids."""
        return self.files.rows.iter_chunks(TEST_IDS)

    def _write_rows(self, state: PackWriter, rows: PackWriter) -> None:
        training_columns = self._table.columns
        parser = self._parser
        all_files = parser.parse_files(self.sources, self.digests)
        parsed_files = table_checks.select_nonempty_files(all_files, parser.spec)
        writer = ColumnWriter(state, rows)
        names = parsed_files[0].list_columns()
        for name in parser.runtime.progress.track_items("encoding test columns", names, len(names)):
            _write_column(training_columns[name], parsed_files, writer)
        for parsed_file in parsed_files:
            for chunk in parsed_file.files.rows.iter_chunks(TEST_IDS):
                rows.add(TEST_IDS, chunk)
        counts = sum((parsed_file.counts for parsed_file in all_files), RowCounts())
        warnings = table_checks.describe_repeated_ids(parsed_files[0], "test") if parser.spec.id else ()
        state.meta |= TableMetadata(counts.stored, counts, warnings).serialize()


def _write_column(training_column: Column, parsed_files: Sequence[ParsedFile], writer: ColumnWriter) -> None:
    name = training_column.name
    dictionary = training_column.load_dictionary() or Dictionary()
    training_size = len(dictionary)
    for values in repartition_values(read_reencoded_chunks(name, parsed_files, LevelMatcher(dictionary).add)):
        writer.add(name, values)
    writer.dictionaries[name] = dictionary
    flush_extended_dictionaries(writer, {name: training_size})
