"""Parquet files."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import pyarrow as pa
lazy import pyarrow.parquet

from zoo_featurestore.columns.column import PARTITION_ROWS
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers.arrow_types import list_leaves
from zoo_featurestore.readers.file_probe import FileProbe
from zoo_featurestore.readers.remote import FilePath
from zoo_featurestore.readers.schema import FileSpec
from zoo_featurestore.readers.source import Batch, Source
from zoo_featurestore.readers.typed_sources import hide_index_names, normalize_column

_CELLS_PER_BATCH = 1 << 22


class ParquetFile(Source):
    """A Parquet file. It is open only while it is read, so the number of parts is not bound by `ulimit -n`."""

    file: FilePath

    def __init__(self, file: FilePath, spec: FileSpec, expected: Collection[str] = ()) -> None:
        self.set_file(file)
        self.decimal = spec.decimal
        with self._open_reader("is not a valid Parquet file") as reader:
            self._leaves = [leaf for field in reader.schema_arrow for leaf in list_leaves(field)]
        super().__init__(str(file), hide_index_names([leaf.name for leaf in self._leaves], expected), spec)

    @contextmanager
    def _open_reader(self, failure: str) -> Iterator[pyarrow.parquet.ParquetFile]:
        try:
            with pa.OSFile(str(self.path)) if self.path else self.file.open("rb") as stream:
                yield pyarrow.parquet.ParquetFile(stream, pre_buffer=False, page_checksum_verification=True)
        except (OSError, pa.ArrowException) as error:
            raise UserError(f"{self.file} {failure}: {error}") from None

    def get_column_type(self, column: str) -> pa.DataType:
        """Return the Arrow type that `column` has in batches."""
        field = self._leaves[self.columns.index(column)].field
        return normalize_column(self, column, pa.nulls(0, field.type), field).type

    def iter_batches(self, requested_columns: Collection[str]) -> Iterator[Batch]:
        """Yield the columns in `requested_columns`. No batch is empty."""
        leaves = {column: self._leaves[index] for column, index in self.get_column_indices(requested_columns).items()}
        row_count = min(PARTITION_ROWS, _CELLS_PER_BATCH // len(leaves))
        stored_names = list(dict.fromkeys(leaf.root for leaf in leaves.values()))
        with self._open_reader("is damaged") as reader:
            for batch in filter(len, reader.iter_batches(row_count, columns=stored_names, use_threads=False)):
                yield {
                    column: normalize_column(self, column, leaf.extract_array(batch.column(leaf.root)), leaf.field)
                    for column, leaf in leaves.items()
                }


def open_parquet(probe: FileProbe) -> ParquetFile | None:
    """Open the file of `probe` if its suffix or its first bytes are those of Parquet."""
    is_parquet = probe.suffix in (".parquet", ".pq") or probe.has_magic(b"PAR1")
    return ParquetFile(probe.file, probe.spec, probe.expected) if is_parquet else None
