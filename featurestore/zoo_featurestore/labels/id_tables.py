"""The spilled ids and times of the two sides of a label join, which may differ in the ids' leading zeros."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo_featurestore.readers.canonical_levels import remove_leading_zeros
from zoo_featurestore.readers.raw_batch import convert_for_sql
from zoo_featurestore.sql.database import BatchStream
from zoo_featurestore.storage.array_file import Pack, PackWriter

_JOINED_SCHEMA = pa.schema({"number": pa.int64(), "id": pa.large_string(), "time": pa.int64()})


@dataclass
class IdPadding:
    """The `widths` of the ids of one column that consist of digits, and those of the ones with a leading zero."""

    widths: set[int] = field(default_factory=set)
    padded_widths: set[int] = field(default_factory=set)

    def add_ids(self, ids: pa.Array) -> None:
        """Record the texts `ids`."""
        numbers = ids.filter(pc.ascii_is_decimal(ids))
        widths = pc.binary_length(numbers)
        self.widths.update(pc.unique(widths).to_pylist())
        self.padded_widths.update(set(pc.unique(widths.filter(pc.starts_with(numbers, "0"))).to_pylist()) - {1})

    def is_incidental(self, outcomes: IdPadding) -> bool:
        """Return whether these ids of the rows are padded unlike `outcomes`, and stay distinct without their zeros."""
        stay_distinct = not self.padded_widths or self.padded_widths == {min(self.widths)}
        return stay_distinct and self.padded_widths != outcomes.padded_widths


def _create_spill_schema(id_count: int) -> pa.Schema:
    id_types = {f"id_{index}": pa.large_string() for index in range(id_count)}
    return pa.schema({"number": pa.int64(), "time": pa.int64(), **id_types})


def write_id_batch(
    spill_file: PackWriter, name: str, numbers: np.ndarray, seconds: pa.Array, ids: Sequence[pa.Array]
) -> None:
    """Append rows with `numbers`, times in `seconds` and the text columns `ids` to the array `name` of `spill_file`."""
    columns = [numbers, seconds, *(texts.cast(pa.large_string()) for texts in ids)]
    batch = pa.record_batch(columns, schema=_create_spill_schema(len(ids)))
    spill_file.add(name, np.frombuffer(batch.serialize(), np.uint8))


def open_id_stream(spill_file: Pack, name: str, ignores_zeros: Sequence[bool]) -> BatchStream:
    """Return the `number`, `id` and `time` of the array `name` of `spill_file`. `ignores_zeros` is by id column.

    `id` is null, which matches nothing, if any id column is empty.
    """

    def iter_batches() -> Iterator[pa.RecordBatch]:
        yield pa.RecordBatch.from_pylist([], _JOINED_SCHEMA)
        for chunk in spill_file.iter_chunks(name):
            batch = pa.ipc.read_record_batch(pa.py_buffer(chunk), _create_spill_schema(len(ignores_zeros)))
            numbers, seconds, *ids = batch.columns
            pairs = zip(ids, ignores_zeros, strict=True)
            texts = [convert_for_sql(remove_leading_zeros(column) if ignores else column) for column, ignores in pairs]
            joined = pc.binary_join_element_wise(*texts, pa.scalar("\0", pa.large_string()))
            yield pa.record_batch([numbers, joined, seconds], schema=_JOINED_SCHEMA)

    return BatchStream(iter_batches)
