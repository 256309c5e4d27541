"""Samples rows from all through the input, so that a sorted file shows every range of its values."""

import io
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from zoo_featurestore.errors import UserError
from zoo_featurestore.readers import cells, locate, raw_batch
from zoo_featurestore.readers.schema import FileSpec
from zoo_featurestore.readers.source import Source
from zoo_featurestore.readers.text_streams import open_decompressed

MAX_ROWS = 200_000
MAX_CELLS = 10_000_000
INITIAL_PART_COUNT = 32
MAX_PART_COUNT = 1024  # reached only if the parts are small
EXCERPT_BYTES = 32 << 20
BLOCK_BYTES = 64 << 10


@dataclass(frozen=True)
class Sample:
    """Sampled rows of `sources`, in file order."""

    sources: Sequence[Source]  # all parts, which share one schema
    columns: dict[str, pa.Array]  # those with a unique, non-empty name
    is_complete: bool  # every row was sampled

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def get_header(self, name: str) -> str:
        """Return the normalized column `name` as the file spells it."""
        source = self.sources[0]
        return source.header[source.columns.index(name)].strip()


@dataclass(frozen=True)
class _PartSample:
    tables: list[pa.Table]
    is_complete: bool


def draw_sample(location: Any, spec: FileSpec, expected: Collection[str], is_test: bool = False) -> Sample:
    """Sample `location`, a path, a URL or an in-memory table. The `expected` column names identify the header."""
    sources = locate.open_sources(location, Path(), spec, expected)
    if not is_test and (
        implied_keys := sources[0].infer_recipe_keys()
    ):  # a sparse format, whose other columns are codes
        expected = sources[0].columns
        spec = spec.model_copy(update=implied_keys | {"categorical": expected})
        sources = locate.open_sources(location, Path(), spec, expected)
    names = [name for name, count in Counter(sources[0].columns).items() if name and count == 1]
    if not names:
        raise UserError(f"{sources[0].name} has no column with a unique name.")
    max_rows = min(MAX_ROWS, MAX_CELLS // len(names))
    parts = _sample_parts(sources, INITIAL_PART_COUNT, names, expected, max_rows)
    row_count = sum(len(table) for part in parts for table in part.tables)
    if len(parts) < len(sources) and 2 * row_count < max_rows:
        part_count = min(MAX_PART_COUNT, len(parts) * max_rows // max(1, row_count))
        parts = _sample_parts(sources, part_count, names, expected, max_rows)
    tables = [table for part in parts for table in part.tables if len(table)]
    if not tables:
        raise UserError(f"{sources[0].name} has no rows.")
    columns = {name: _concatenate_chunks([chunk for table in tables for chunk in table[name].chunks]) for name in names}
    return Sample(sources, columns, is_complete=len(parts) == len(sources) and all(part.is_complete for part in parts))


def _sample_parts(
    sources: Sequence[Source], part_count: int, names: Sequence[str], expected: Collection[str], max_rows: int
) -> list[_PartSample]:
    """Sample up to `part_count` evenly spaced `sources`, the first and the last among them."""
    indices = np.unique(np.linspace(0, len(sources) - 1, part_count).round().astype(int))
    rows_per_part = max(1, max_rows // len(indices))
    bytes_per_part = max(EXCERPT_BYTES // len(indices), 4 * BLOCK_BYTES)
    return [_sample_part(sources[index], names, expected, rows_per_part, bytes_per_part) for index in indices]


def _sample_part(
    source: Source, names: Sequence[str], expected: Collection[str], max_rows: int, max_bytes: int
) -> _PartSample:
    """Parse only blocks of a large text file. If a block begins inside a quoted cell, parse the whole file."""
    if source.is_line_based and source.get_file_size() > max_bytes:
        with tempfile.TemporaryDirectory() as temporary_directory:
            excerpt = Path(temporary_directory, "excerpt.txt")
            excerpt.write_bytes(b"".join(_read_blocks(source, max_bytes)))
            with suppress(UserError):
                sample = _subsample_rows(locate.open_excerpt(source, excerpt, expected), names, max_rows)
                return _PartSample(sample.tables, is_complete=False)
    return _subsample_rows(source, names, max_rows)


def _read_blocks(source: Source, max_bytes: int) -> Iterator[bytes]:
    """Yield whole lines from evenly spaced offsets, the first and the last block among them."""
    assert source.file
    with open_decompressed(source.file) as stream:
        head = stream.read(BLOCK_BYTES)
        yield head[: head.rfind(b"\n") + 1]
        if stream.seekable():
            offsets = np.linspace(BLOCK_BYTES, stream.size() - BLOCK_BYTES, max(2, max_bytes // BLOCK_BYTES // 2))
            blocks = [stream.read_at(BLOCK_BYTES, int(offset)) for offset in offsets]
        else:
            blocks = _read_sequential_blocks(io.BufferedReader(stream, 16 * BLOCK_BYTES), max_bytes)
    for block in blocks:
        yield block[block.find(b"\n") + 1 : block.rfind(b"\n") + 1]


def _read_sequential_blocks(reader: io.BufferedReader, max_bytes: int) -> list[bytes]:
    """Keep every `stride`-th block of a stream of unknown length, doubling `stride` whenever `max_bytes` are held."""
    blocks: list[bytes] = []
    stride = 1
    last_block = b""
    for index, block in enumerate(iter(lambda: reader.read(BLOCK_BYTES), b"")):
        last_block = block if index % stride else b""
        if index % stride == 0:
            blocks.append(block)
        if len(blocks) * BLOCK_BYTES > max_bytes and len(blocks) % 2:
            blocks = blocks[::2]
            stride *= 2
    return [*blocks, last_block]


def _subsample_rows(source: Source, names: Sequence[str], max_rows: int) -> _PartSample:
    """Keep the rows whose random key is below a threshold, which is lowered whenever over `max_rows` are held."""
    generator = np.random.default_rng(0)
    threshold = 1.0
    tables = []
    keys = np.empty(0)
    for batch in raw_batch.iter_raw_batches(source, names):
        table = pa.table({name: _decode_dictionary(batch.batch[name]) for name in names})
        batch_keys = generator.random(len(table))
        tables.append(table.filter(batch_keys < threshold))
        keys = np.r_[keys, batch_keys[batch_keys < threshold]]
        while len(keys) > max_rows:
            threshold *= 0.7
            table_keys = np.split(keys, np.cumsum([len(table) for table in tables[:-1]], dtype=int))
            tables = [table.filter(row_keys < threshold) for table, row_keys in zip(tables, table_keys, strict=True)]
            tables = [table for table in tables if len(table)]
            keys = keys[keys < threshold]
    return _PartSample(tables, is_complete=threshold == 1)


def _decode_dictionary(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        return cells.read_texts(column)
    return column.cast(pa.large_string()) if column.type == pa.string_view() else column


def _concatenate_chunks(chunks: Sequence[pa.Array]) -> pa.Array:
    """Join the `chunks` of one column. If their types differ between parts, join their canonical texts."""
    types = list(dict.fromkeys(chunk.type for chunk in chunks if chunk.null_count < len(chunk))) or [chunks[0].type]
    if len(types) == 1:
        return pa.concat_arrays(
            [chunk if chunk.type == types[0] else pa.nulls(len(chunk), types[0]) for chunk in chunks]
        )
    if any(map(pa.types.is_nested, types)):
        return pa.concat_arrays([_to_text_lists(chunk) for chunk in chunks])
    return pa.concat_arrays([cells.read_texts(chunk).cast(pa.large_string()) for chunk in chunks])


def _to_text_lists(chunk: pa.Array) -> pa.Array:
    tokens = cells.read_tokens(chunk, " ")
    return pa.LargeListArray.from_arrays(np.r_[0, np.cumsum(tokens.lengths)], tokens.texts.cast(pa.large_string()))
