"""Parses each file once, with its own dictionaries, and concatenates parsed files under shared dictionaries."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from zoo_featurestore.columns.column import Column, ColumnWriter, UnencodedValues, Values, open_columns
from zoo_featurestore.columns.dictionary import compute_fingerprints
from zoo_featurestore.columns.ragged import Ragged
from zoo_featurestore.dataset.constant_columns import get_fixed_cells, read_prediction_batches
from zoo_featurestore.dataset.metadata import RowCounts, UnlabelledRows
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.readers import cells
from zoo_featurestore.readers.raw_batch import RawBatch
from zoo_featurestore.readers.source import Source
from zoo_featurestore.readers.typed_sources import serialize_batch
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.runtime.threads import read_ahead
from zoo_featurestore.storage.array_file import Pack, PackWriter
from zoo_featurestore.storage.cache import Cache, compute_code_version, compute_content_key

# Stored beside the user's columns. A normalized name has no space, so no recipe can refer to these.
LABEL = "the label"
WEIGHT = "the weight"
ID_HASH = "the ids"
TEST_IDS = "test ids"  # an array of Arrow IPC streams, not a column
_KEYS_UNUSED_IN_PARSING = {"train", "test", "prediction", "negative_rate", "last_periods", "horizon", "lag", "origin"}


class ColumnFiles(NamedTuple):
    """The two files of a set of columns: `state` has the dictionaries and fitted arrays, and `rows` the values."""

    state: Pack
    rows: Pack


@dataclass(frozen=True)
class ParsedFile:
    """The columns of `source`, encoded with dictionaries of its own."""

    source: Source
    files: ColumnFiles
    counts: RowCounts

    def list_unlabelled_rows(self) -> list[UnlabelledRows]:
        """Return, by batch, the rows that are not stored because their label is empty."""
        return UnlabelledRows.read_all(self.files.state.meta)

    def get_column(self, name: str) -> Column:
        """Return the column `name`."""
        return Column(name, *self.files)

    def list_columns(self) -> list[str]:
        """Return the names of the stored columns."""
        return list(open_columns(*self.files))


def hash_ids(batch: RawBatch, ids: Sequence[str]) -> np.ndarray:
    """Return one int64 hash per row of `batch`, over the id columns `ids`."""
    hashes = [
        compute_fingerprints(batch.convert_column(name, cells.read_texts, column))
        for name, column in batch.read_ids(ids).items()
    ]
    return hashes[0] if len(hashes) == 1 else compute_fingerprints(np.column_stack(hashes))


@dataclass(frozen=True)
class FileParser:
    """Parses training or test files into the cache. Those of `stored_columns` not in `read_columns` are empty."""

    spec: DataSpec
    stored_columns: Sequence[str]
    read_columns: Sequence[str]
    is_training: bool
    cache: Cache
    runtime: Runtime

    def compute_key(self, digest: str) -> str:
        """Return the cache key of the parsed file whose content has `digest`."""
        settings = self.spec.model_dump(mode="json", exclude=_KEYS_UNUSED_IN_PARSING)
        settings["checks_maturity"] = self.spec.checks_maturity
        columns = [self.stored_columns, self.read_columns]
        return compute_content_key(compute_code_version(__name__), settings, columns, digest, self.is_training)

    def parse_files(self, sources: Sequence[Source], digests: Sequence[str]) -> list[ParsedFile]:
        """Return the parsed `sources`, whose contents have `digests`. Cached files are not read again."""
        parsed_files = []
        for source, digest in zip(sources, digests, strict=True):
            write = partial(self._write_file, source)
            files = ColumnFiles(*self.cache.get_or_build(self.compute_key(digest), write, "state", "rows"))
            parsed_files.append(ParsedFile(source, files, RowCounts.deserialize(files.state.meta)))
        return parsed_files

    def _write_file(self, source: Source, state: PackWriter, rows: PackWriter) -> None:
        """Encode and store the batches of `source`. With a second thread, the next batch is parsed meanwhile."""
        file_name = Path(source.name).name
        unlabelled: list[UnlabelledRows] = []
        if self.is_training:
            batches = self._read_training_batches(source, unlabelled)
        else:
            batches = self._read_test_batches(source, rows)
        if self.runtime.executor.thread_count > 1:
            batches = read_ahead(batches)
        writer = ColumnWriter(state, rows)
        stored_count = 0
        retained_count = 0  # of input rows, each of which `data.trials` may store twice
        for batch, columns in self.runtime.progress.track_items(f"reading {file_name}", batches, 0):
            for name, values in columns.items():
                writer.add(name, values)
            stored_count += len(batch)
            retained_count += len(np.unique(batch.row_indices)) if self.spec.trials else len(batch)
            self.runtime.memory.check_fits(
                2 * writer.nbytes, f"Encoding the categories of {file_name}", "ignore a column that is all distinct"
            )
        writer.flush()
        excluded_count = source.read_row_count - retained_count - sum(record.row_count for record in unlabelled)
        state.meta |= UnlabelledRows.serialize_all(unlabelled)
        state.meta |= RowCounts(stored_count, excluded_count, source.empty_row_count).serialize()

    def _read_training_batches(
        self, source: Source, unlabelled: list[UnlabelledRows]
    ) -> Iterator[tuple[RawBatch, dict[str, UnencodedValues]]]:
        """Yield the labelled rows. If rows can be immature, add those with an empty label to `unlabelled`."""

        def record_unlabelled(batch: RawBatch) -> None:
            assert self.spec.time
            times = np.asarray(batch.read_typed(self.spec.time.column))
            unlabelled.append(UnlabelledRows.from_times(times, batch.row_indices))

        on_unlabelled = record_unlabelled if self.spec.checks_maturity else None
        for batch, label, weight in self.spec.read_labelled_batches(source, self.read_columns, on_unlabelled):
            columns = self._read_columns(batch)
            columns[LABEL] = label.astype(np.float32)
            if weight is not None:
                columns[WEIGHT] = weight
            if self.spec.id:
                columns[ID_HASH] = hash_ids(batch, self.spec.id)
            yield batch, columns

    def _read_test_batches(
        self, source: Source, rows: PackWriter
    ) -> Iterator[tuple[RawBatch, dict[str, UnencodedValues]]]:
        for batch in read_prediction_batches(self.spec, source, self.read_columns, get_fixed_cells(self.spec)):
            columns = self._read_columns(batch)
            if self.spec.id:
                columns[ID_HASH] = hash_ids(batch, self.spec.id)
                ids = pa.record_batch(batch.read_ids(self.spec.id))
                rows.add(TEST_IDS, np.frombuffer(serialize_batch(ids), np.uint8))
            yield batch, columns

    def _read_columns(self, batch: RawBatch) -> dict[str, UnencodedValues]:
        empty_columns = dict.fromkeys(self.stored_columns, pa.repeat("", len(batch)))
        return empty_columns | {name: batch.read_typed(name) for name in self.read_columns}


def read_reencoded_chunks(
    name: str, parsed_files: Iterable[ParsedFile], encode: Callable[[pa.Array], np.ndarray]
) -> Iterator[Values]:
    """Yield the chunks of the column `name` in `parsed_files`, with the codes that `encode` gives their texts."""
    for parsed_file in parsed_files:
        column = parsed_file.get_column(name)
        file_dictionary = column.load_dictionary()
        if file_dictionary is None:
            yield from column
            continue
        codes = encode(file_dictionary.get_texts())
        del file_dictionary
        for chunk in column:
            yield replace(chunk, levels=codes.take(chunk.levels)) if isinstance(chunk, Ragged) else codes.take(chunk)
