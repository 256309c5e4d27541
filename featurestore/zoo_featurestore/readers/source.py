"""The interface of every input format: named columns, in batches."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from zoo_featurestore.errors import UserError, format_suggestion
from zoo_featurestore.readers.remote import FilePath, RemotePath, get_file_size
from zoo_featurestore.readers.schema import MAX_COLUMNS, FileSpec
from zoo_featurestore.settings import normalize_name
from zoo_featurestore.storage.array_file import compute_file_digest

Batch = Mapping[str, pa.Array]


class EmptyFileError(UserError):
    """A file has neither a header nor rows. Among other parts it is skipped."""


class Source(ABC):
    """One file or in-memory table. `header` holds the column names as written, and `columns` the normalized ones."""

    file: FilePath | None = None  # None for an in-memory table
    path: Path | None = None  # the same, and None for a remote file too
    decimal: str | None = None  # the decimal mark, if the first lines or the recipe determine it
    has_implicit_row_ids = False  # there is no header, so an absent id column is the row number
    is_line_based = False  # the header followed by any subset of the lines is a valid file
    is_sparse = False  # any column may be absent from any row, so parts need no alignment
    is_pandas = False  # a null may be a text, such as `NA`, that pandas converted
    keep_empty_rows = False  # set for rows to score, where each record must get a score
    absent_columns: frozenset[str] = frozenset()  # columns that only other parts have
    partition_values: Mapping[str, str | None] = {}
    empty_row_count = 0  # rows of empty cells skipped so far
    read_row_count = 0

    def __init__(self, name: str, header: Sequence[str], spec: FileSpec) -> None:
        if len(header) > MAX_COLUMNS:
            raise UserError(f"{name} has {len(header):,} columns, and the limit is {MAX_COLUMNS:,}.")
        self.name = name
        self.header = header
        self.spec = spec
        self.columns = [spec.aliases.get(normalized, normalized) for normalized in map(normalize_name, header)]

    def set_file(self, file: FilePath) -> None:
        """Record `file` as the origin of the rows."""
        self.file = file
        self.path = file if isinstance(file, Path) else None

    def get_file_size(self) -> int:
        """Return the size of the file in bytes, or 0 for an in-memory table."""
        return get_file_size(self.file) if self.file else 0

    def get_column_type(self, column: str) -> pa.DataType:
        """Return the Arrow type that `column` has in batches."""
        return pa.string()

    def get_column_indices(self, requested_columns: Collection[str]) -> dict[str, int]:
        """Return the index of each column in `requested_columns`. Raise `UserError` if one is absent or ambiguous."""
        indices = {column: index for index, column in enumerate(self.columns)}
        for column in requested_columns:
            if column not in indices:
                if fields := [name for name in indices if name.startswith(f"{column}.")]:
                    raise UserError(f"{self.name}: {column!r} is a struct. Name its fields, such as {fields[0]!r}.")
                raise UserError(
                    f"{self.name} has no column {column!r}. {format_suggestion(column, filter(None, indices))}"
                )
            if len(indices) < len(self.columns) and self.columns.count(column) > 1:
                raise UserError(f"{self.name} has two columns named {column!r}. Rename one.")
        return {column: indices[column] for column in requested_columns}

    def infer_recipe_keys(self) -> dict[str, Any]:
        """Return the recipe keys that a training file determines by itself, and that then hold for every file."""
        return {}

    def locate_row(self, row: int) -> str:
        """Return the file name and the line or row number of the row with index `row` in `iter_batches`."""
        return f"{self.name}, row {row + 1}"

    def compute_digest(self) -> str:
        """Return a digest of the content: a size and a timestamp can stay the same through a change."""
        assert self.file
        if not isinstance(self.file, RemotePath):
            return compute_file_digest(self.file).hex()
        metadata = self.file.fetch_metadata()
        if checksum := metadata.get("md5Hash") or metadata.get("ETag"):
            # S3 and GCS derive these from the content. Elsewhere an ETag is unique only for one URL.
            scope = "" if self.name.startswith(("s3://", "gs://")) else self.name
            return xxhash.xxh3_128_hexdigest(f"{scope} {checksum} {metadata.get('size')}".encode())
        with self.file.open() as stream:
            return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()  # type: ignore[call-overload]

    @abstractmethod
    def iter_batches(self, requested_columns: Collection[str]) -> Iterator[Batch]:
        """Yield the columns in `requested_columns`. No batch is empty."""

    def _filter_empty_rows(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Remove and count the rows of `batches` whose cells are all empty, unless `keep_empty_rows` is set.

        Empty rows after the last non-empty one are spreadsheet padding if the file has an id or a time column,
        which every record fills. Removing them shifts no score.
        """
        self.empty_row_count = 0
        identifying_columns = {
            *map(normalize_name, getattr(self.spec, "id", ())),
            self.spec.time and self.spec.time.column,
        }
        if self.keep_empty_rows and identifying_columns.isdisjoint(self.columns):
            yield from filter(len, batches)
            return
        for batch in batches:
            is_filled = _find_filled_rows(batch)
            if not is_filled.any():
                self.empty_row_count += len(batch)
            elif self.keep_empty_rows:
                for start in range(0, self.empty_row_count, len(batch)):  # the pending empty rows were not trailing
                    row_count = min(len(batch), self.empty_row_count - start)
                    yield pa.record_batch([pa.nulls(row_count, type_) for type_ in batch.schema.types], batch.schema)
                self.empty_row_count = int(is_filled[::-1].argmax())
                yield batch.slice(0, len(batch) - self.empty_row_count)
            else:
                self.empty_row_count += len(batch) - int(is_filled.sum())
                yield batch if is_filled.all() else batch.filter(is_filled)


class SourceProvider(ABC):
    """Rows that are derived from other inputs. It stands wherever the location of a table does."""

    @abstractmethod
    def open_sources(self, spec: FileSpec, expected: Collection[str]) -> list[Source]:
        """Return the parts of the rows, read under `spec`. The `expected` column names identify a header."""


def _find_filled_rows(batch: pa.RecordBatch) -> np.ndarray:
    """Return a mask of the rows that have a non-empty cell. The columns hold strings or lists."""
    is_filled = np.zeros(len(batch), bool)
    for column in batch.columns:
        if pa.types.is_null(column.type):
            continue
        lengths = pc.list_value_length(column) if pa.types.is_list(column.type) else pc.binary_length(column)
        is_filled |= lengths.to_numpy(zero_copy_only=False) > 0
        if is_filled.all():
            break
    return is_filled
