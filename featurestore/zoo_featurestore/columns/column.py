"""Columns, stored by partition.

The dtype determines the column type: int32 values are category codes, floats are numbers (NaN when missing), int64
values are seconds since 1970, and a `Ragged` holds several codes per row.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa

from zoo_featurestore.columns.dictionary import Dictionary, Keys
from zoo_featurestore.columns.ragged import Ragged
from zoo_featurestore.storage.array_file import Pack, PackWriter

PARTITION_ROWS = 1 << 16
ColumnType = Literal["level", "number", "time", "multi"]
Values = np.ndarray | Ragged
_METADATA_KEY = "columns"


@dataclass(frozen=True)
class Tokens:
    """A multi-valued column before encoding: row i has the next `lengths[i]` of `texts` and of `values`."""

    lengths: np.ndarray
    texts: pa.Array
    values: np.ndarray | None = None


# Final values, strings, tokens, or the int32 (rows, members) codes of a feature cross.
type UnencodedValues = np.ndarray | pa.Array | Tokens


@dataclass(frozen=True, slots=True)
class ColumnMetadata:
    """What a state pack records about a column."""

    type: ColumnType
    cardinality: int  # the largest code plus one; 0 for numbers and times

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        """Deserialize the result of `to_json`."""
        return cls(record["type"], record["levels"])

    def to_json(self) -> dict[str, Any]:
        """Return the stored record."""
        return {"type": self.type, "levels": self.cardinality}


def read_column_metadata(state: Pack) -> dict[str, ColumnMetadata]:
    """Return the metadata of each column in `state`, in the order in which they were written."""
    return {name: ColumnMetadata.from_json(record) for name, record in state.meta.get(_METADATA_KEY, {}).items()}


def write_column_metadata(state: PackWriter, columns: Mapping[str, ColumnMetadata]) -> None:
    """Replace the metadata of the columns in `state` with `columns`."""
    state.meta[_METADATA_KEY] = {name: metadata.to_json() for name, metadata in columns.items()}


def needs_encoding(values: UnencodedValues) -> bool:
    """Return whether `values` are keys that a dictionary must encode."""
    return not isinstance(values, np.ndarray) or values.ndim == 2


def encode_values(values: UnencodedValues, encode_keys: Callable[[Keys], np.ndarray]) -> Values:
    """Return `values` with each key replaced by its code from `encode_keys`."""
    if isinstance(values, Tokens):
        return Ragged.from_lengths(values.lengths, encode_keys(values.texts), values.values)
    return encode_keys(values)


def infer_column_type(values: Values) -> ColumnType:
    """Return the column type that the dtype of `values` represents."""
    if isinstance(values, Ragged):
        return "multi"
    if values.dtype.kind == "f":
        return "number"
    return "level" if values.dtype == np.int32 else "time"


def get_flat_values(values: Values) -> np.ndarray:
    """Return the codes of multi-valued `values` as one vector, and any other `values` unchanged."""
    return values.levels if isinstance(values, Ragged) else values


def concatenate_values(chunks: Sequence[Values]) -> Values:
    """Return the rows of `chunks`, which have one column type, in order."""
    ragged_chunks = [chunk for chunk in chunks if isinstance(chunk, Ragged)]
    if not ragged_chunks:
        return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)  # type: ignore[arg-type]
    return Ragged.from_lengths(
        np.concatenate([np.diff(chunk.starts) for chunk in ragged_chunks]),
        np.concatenate([chunk.levels for chunk in ragged_chunks]),
        np.concatenate([chunk.values for chunk in ragged_chunks]),
    )


def repartition_values(chunks: Iterable[Values]) -> Iterator[Values]:
    """Yield the rows of `chunks` in partitions of `PARTITION_ROWS`, so that no result depends on the batch sizes."""
    pending: list[Values] = []
    free_row_count = PARTITION_ROWS
    for chunk in chunks:
        while len(chunk) >= free_row_count:
            yield concatenate_values([*pending, chunk[:free_row_count]])
            chunk = chunk[free_row_count:]
            pending = []
            free_row_count = PARTITION_ROWS
        if len(chunk):
            pending.append(chunk)
            free_row_count -= len(chunk)
    if pending:
        yield concatenate_values(pending)


@dataclass(frozen=True)
class Column:
    """A sequence of partitions. `rows` holds the values, and `state` the dictionary that scoring needs."""

    name: str
    state: Pack
    rows: Pack

    @property
    def metadata(self) -> ColumnMetadata:
        """The stored type and cardinality."""
        return ColumnMetadata.from_json(self.state.meta[_METADATA_KEY][self.name])

    @property
    def type(self) -> ColumnType:
        """The column type."""
        return self.metadata.type

    @property
    def cardinality(self) -> int:
        """The largest code plus one."""
        return self.metadata.cardinality

    def __len__(self) -> int:
        return self.rows.get_chunk_count(f"{self.name}/codes")

    def read_array(self, partition: int) -> np.ndarray:
        """Return the values of a single-valued column in the partition with index `partition`."""
        return self.rows.read_chunk(f"{self.name}/codes", partition)

    def __getitem__(self, partition: int) -> Values:
        values = self.read_array(partition)
        if self.type != "multi":
            return values
        lengths = self.rows.read_chunk(f"{self.name}/lengths", partition)
        weights = self.rows.read_chunk(f"{self.name}/values", partition)
        return Ragged.from_lengths(lengths, values, weights)

    def __iter__(self) -> Iterator[Values]:
        return (self[partition] for partition in range(len(self)))

    def load_dictionary(self) -> Dictionary | None:
        """Return the dictionary of the column, or None if it has none."""
        return load_dictionary(self.state, self.name)


def load_dictionary(state: Pack, column: str) -> Dictionary | None:
    """Return the dictionary of `column` in `state`, or None if it has none."""
    prefix = f"{column}/dictionary/"
    if f"{prefix}data" not in state:
        return None
    return Dictionary.from_arrays({"data": state[f"{prefix}data"], "starts": state[f"{prefix}starts"]})


def open_columns(state: Pack, rows: Pack) -> dict[str, Column]:
    """Return the columns that a `ColumnWriter` wrote to `state` and `rows`, by name."""
    return {name: Column(name, state, rows) for name in state.meta.get(_METADATA_KEY, ())}


class ColumnWriter:
    """Encodes columns, and writes their values to `rows` and their dictionaries and metadata to `state`."""

    def __init__(self, state: PackWriter, rows: PackWriter) -> None:
        self._state = state
        self._rows = rows
        self.dictionaries: dict[str, Dictionary] = {}
        self._records = state.meta.setdefault(_METADATA_KEY, {})

    @property
    def nbytes(self) -> int:
        """The memory that the dictionaries occupy."""
        return sum(dictionary.nbytes for dictionary in self.dictionaries.values())

    def add(self, name: str, chunk: UnencodedValues | Ragged) -> None:
        """Append `chunk` to the column `name`, encoding it if necessary."""
        values: Values = chunk  # type: ignore[assignment]
        if not isinstance(chunk, Ragged) and needs_encoding(chunk):
            if name not in self.dictionaries:
                key_width = 4 * chunk.shape[1] if isinstance(chunk, np.ndarray) else 0
                self.dictionaries[name] = Dictionary(key_width)
            values = encode_values(chunk, self.dictionaries[name].add)
        self._update_metadata(name, values)
        self._rows.add(f"{name}/codes", get_flat_values(values), narrow=True)
        if isinstance(values, Ragged):
            self._rows.add(f"{name}/lengths", np.diff(values.starts), narrow=True)
            self._rows.add(f"{name}/values", values.values, narrow=True)

    def _update_metadata(self, name: str, values: Values) -> None:
        record = self._records.get(name)
        metadata = ColumnMetadata.from_json(record) if record else ColumnMetadata(infer_column_type(values), 0)
        if metadata.type in ("level", "multi"):
            largest_code = int(get_flat_values(values).max(initial=-1))
            metadata = ColumnMetadata(metadata.type, max(metadata.cardinality, largest_code + 1))
        self._records[name] = metadata.to_json()

    def flush(self) -> None:
        """Write the dictionaries of the columns added so far. No more values may be added to those columns."""
        for name, dictionary in self.dictionaries.items():
            self._state.update(dictionary.to_arrays(), f"{name}/dictionary/")
        self.dictionaries.clear()
