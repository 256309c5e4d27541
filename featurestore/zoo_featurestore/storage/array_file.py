"""The array file ("pack") format: named arrays in chunks, written once and published by atomic rename.

    MAGIC | chunk | chunk | ... | JSON index | index length (8 bytes) | XXH3-128 of all before (16 bytes)

The index holds the format version, free-form `meta`, and each chunk's offset, shape, dtype and narrower stored dtype.
"""

import json
import math
import mmap
import threading
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from zoo_featurestore.errors import UserError

MAGIC = b"clickzoo"
FORMAT_VERSION = 1
_INDEX_LENGTH_BYTES = 8
_DIGEST_BYTES = 16
_TRAILER_BYTES = _INDEX_LENGTH_BYTES + _DIGEST_BYTES
_CACHE_LINE_BYTES = 64
_READ_BLOCK_BYTES = 1 << 20
_WRITE_BLOCK_BYTES = 1 << 22
_MIN_NARROWED_SIZE = 1024
_INTEGER_RANGES = ((np.uint8, 0, 2**8 - 1), (np.uint16, 0, 2**16 - 1), (np.int32, -(2**31), 2**31 - 1))

# For each array name, `[offset, shape, dtype, stored dtype]` of each chunk, as in the JSON index.
type _ChunkIndex = dict[str, list[list[Any]]]


class CorruptFileError(UserError):
    """A stored file is missing, truncated or modified."""


@dataclass(frozen=True, slots=True)
class ChunkInfo:
    """The location and the type of one chunk. `stored_dtype` differs from `dtype` if the chunk is narrowed."""

    offset: int
    shape: tuple[int, ...]
    dtype: str
    stored_dtype: str


def aligned(shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return an uninitialized array of `shape` and `dtype` that starts on a cache line."""
    byte_count = (shape if isinstance(shape, int) else math.prod(shape)) * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + _CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[start : start + byte_count].view(dtype).reshape(shape)


def compute_file_digest(path: Path, excluded_trailing_bytes: int = 0) -> bytes:
    """Return the XXH3-128 digest of the file at `path`, without its last `excluded_trailing_bytes`."""
    digest = xxhash.xxh3_128()
    remaining_bytes = path.stat().st_size - excluded_trailing_bytes
    with path.open("rb", buffering=0) as file:
        while remaining_bytes > 0 and (block := file.read(min(remaining_bytes, _READ_BLOCK_BYTES))):
            digest.update(block)
            remaining_bytes -= len(block)
    return digest.digest()


def _narrow_values(values: np.ndarray) -> np.ndarray:
    """Return `values` in the smallest dtype that represents them exactly."""
    if values.dtype.kind not in "if" or values.size < _MIN_NARROWED_SIZE:
        return values
    minimum = values.min()
    maximum = values.max()
    is_float = values.dtype.kind == "f"
    candidates: list[type] = []
    if not is_float or (minimum.is_integer() and maximum.is_integer()):
        for integer_dtype, lower_bound, upper_bound in _INTEGER_RANGES:
            if lower_bound <= float(minimum) and float(maximum) <= upper_bound:
                candidates.append(integer_dtype)
                break
    if is_float:
        candidates.append(np.float32)
    for dtype in candidates:
        if np.dtype(dtype).itemsize < values.itemsize:
            with np.errstate(over="ignore"):
                narrowed: np.ndarray = values.astype(dtype)
            if not is_float or ((narrowed == values) | np.isnan(values)).all():
                return narrowed
    return values


@cache
def _get_stored_itemsize(dtype: str, stored_dtype: str) -> int:
    """Return the bytes per stored value. Raise `ValueError` unless the dtypes are a pair that `PackWriter` writes."""
    loaded = np.dtype(dtype)
    stored = np.dtype(stored_dtype)
    is_narrowed = loaded.kind in "if" and stored.kind in "iuf"
    if stored.hasobject or stored.shape or not stored.itemsize or not (loaded == stored or is_narrowed):
        raise ValueError(f"dtype {dtype!r} cannot be stored as {stored_dtype!r}")
    return stored.itemsize


def _check_index(index: dict[str, Any], data_end: int) -> None:
    """Raise `ValueError` unless every chunk of `index` is a plain array that ends by the file offset `data_end`."""
    if not isinstance(index["meta"], dict):
        raise ValueError("meta is not an object")
    for name, chunks in index["chunks"].items():
        for offset, shape, dtype, stored_dtype in chunks:
            end = offset + math.prod(shape) * _get_stored_itemsize(dtype, stored_dtype)
            if not isinstance(end, int) or min(shape, default=0) < 0 or not len(MAGIC) <= offset <= end <= data_end:
                raise ValueError(f"{name!r} has a chunk of shape {shape} at offset {offset}, outside the data")


class Pack(Mapping[str, np.ndarray]):
    """An array file with JSON metadata `meta`. As a mapping it reads entire arrays by name, and caches none."""

    def __init__(self, path: Path, meta: dict[str, Any], chunks: _ChunkIndex) -> None:
        self.path = path
        self.meta = meta
        self._chunks = chunks

    @classmethod
    def from_pack(cls, pack: Pack) -> Self:
        """Return an instance of this class for the file of the open `pack`, without verifying it again."""
        return cls(pack.path, pack.meta, pack._chunks)

    @classmethod
    def open(cls, path: Path) -> Self:
        """Open the file at `path`, and verify its checksum and its index. This reads the entire file once."""
        try:
            with path.open("rb") as file:
                file.seek(-_TRAILER_BYTES, 2)
                index_length = int.from_bytes(file.read(_INDEX_LENGTH_BYTES), "little")
                digest = file.read()
                if compute_file_digest(path, excluded_trailing_bytes=_DIGEST_BYTES) != digest:
                    raise CorruptFileError(f"{path} is damaged: its checksum does not match.")
                data_end = file.seek(-_TRAILER_BYTES - index_length, 2)
                index = json.loads(file.read(index_length))
            if index["format"] > FORMAT_VERSION:
                raise UserError(f"{path} was written by a newer clickzoo (format {index['format']}). Upgrade clickzoo.")
            _check_index(index, data_end)
        except OSError as error:
            raise CorruptFileError(f"{path} is missing or damaged: {error.strerror}.") from None
        except UserError:
            raise
        except (LookupError, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise CorruptFileError(f"{path} is damaged: its index is malformed ({error}).") from None
        return cls(path, index["meta"], index["chunks"])

    def get_chunk_count(self, name: str) -> int:
        """Return the number of chunks of the array `name`, or 0 if there is no such array."""
        return len(self._chunks.get(name, ()))

    def get_chunk_info(self, name: str, index: int) -> ChunkInfo:
        """Return the description of chunk `index` of the array `name`, without reading it."""
        offset, shape, dtype, stored_dtype = self._chunks[name][index]
        return ChunkInfo(offset, tuple(shape), dtype, stored_dtype)

    def get_nbytes(self, name: str) -> int:
        """Return the size in memory of the array `name`, without reading it."""
        return sum(math.prod(shape) * np.dtype(dtype).itemsize for _, shape, dtype, _ in self._chunks[name])

    def read_chunk(self, name: str, index: int, rows: slice = slice(None)) -> np.ndarray:
        """Return the contiguous range `rows` of chunk `index` of the array `name`."""
        offset, shape, dtype, stored_dtype = self._chunks[name][index]
        if shape:
            start, stop, _ = rows.indices(shape[0])
            offset += start * math.prod(shape[1:]) * np.dtype(stored_dtype).itemsize
            shape = (max(stop - start, 0), *shape[1:])
        values = aligned(tuple(shape), stored_dtype)
        with self.path.open("rb") as file:
            file.seek(offset)
            if file.readinto(values.reshape(-1).view(np.uint8).data) != values.nbytes:
                raise CorruptFileError(f"{self.path} is damaged: it is truncated within {name!r}.")
        return values.astype(dtype, copy=False)

    def map_chunk(self, name: str, index: int) -> np.ndarray:
        """Return a read-only memory map of chunk `index` of the array `name`, which must not be narrowed.

        It suits a few random reads. The mapping is released with the returned array.
        """
        offset, shape, dtype, stored_dtype = self._chunks[name][index]
        if dtype != stored_dtype:
            raise CorruptFileError(
                f"{self.path} is damaged: {name!r} must be stored as {dtype}, and is {stored_dtype}."
            )
        with self.path.open("rb", buffering=0) as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(mapping, dtype, math.prod(shape), offset).reshape(shape)

    def iter_chunks(self, name: str) -> Iterator[np.ndarray]:
        """Yield the chunks of the array `name`."""
        return (self.read_chunk(name, index) for index in range(self.get_chunk_count(name)))

    def read_prefixed(self, prefix: str) -> dict[str, np.ndarray]:
        """Return the arrays whose names start with `prefix`, keyed by the rest of the name."""
        return {name.removeprefix(prefix): self[name] for name in self if name.startswith(prefix)}

    def __getitem__(self, name: str) -> np.ndarray:
        return (
            self.read_chunk(name, 0) if len(self._chunks[name]) == 1 else np.concatenate(list(self.iter_chunks(name)))
        )

    def __contains__(self, name: object) -> bool:
        return name in self._chunks

    def __iter__(self) -> Iterator[str]:
        return iter(self._chunks)

    def __len__(self) -> int:
        return len(self._chunks)


class PackWriter:
    """Writes a pack in `temporary_directory`, which must be on the file system of its final path.

    As a context manager, it deletes the file on exit unless it has been published.
    """

    def __init__(self, temporary_directory: Path) -> None:
        self.meta: dict[str, Any] = {}
        self._path = temporary_directory / uuid.uuid4().hex
        self._file = self._path.open("wb")
        self._digest = xxhash.xxh3_128()
        self._chunks: _ChunkIndex = {}
        self._lock = threading.Lock()
        self._write_bytes(MAGIC)

    def _write_bytes(self, data: Any) -> None:
        self._digest.update(data)
        self._file.write(data)

    def add(self, name: str, values: np.ndarray, narrow: bool = False) -> None:
        """Append `values` as a chunk of the array `name`, in the smallest exact dtype if `narrow`."""
        values = np.asarray(values)
        if values.dtype.hasobject:
            raise TypeError(f"{name!r} holds Python objects, and only plain arrays can be stored")
        stored = _narrow_values(values) if narrow else values
        rows = np.atleast_1d(stored)
        step = max(
            1, len(rows) * _WRITE_BLOCK_BYTES // max(rows.nbytes, 1)
        )  # a strided view is copied a block at a time
        with self._lock:
            chunk = [self._file.tell(), values.shape, values.dtype.str, stored.dtype.str]
            self._chunks.setdefault(name, []).append(chunk)
            for start in range(0, len(rows), step):
                self._write_bytes(np.ascontiguousarray(rows[start : start + step]).reshape(-1).view(np.uint8).data)

    def update(self, arrays: Mapping[str, np.ndarray], prefix: str = "") -> None:
        """Append each of `arrays` under its name with `prefix`."""
        for name, values in arrays.items():
            self.add(prefix + name, values)

    def open_unpublished(self) -> Pack:
        """Return the chunks added so far, which are readable until the file is published or deleted."""
        self._file.flush()
        return Pack(self._path, self.meta, self._chunks)

    def publish(self, path: Path) -> Pack:
        """Write the index and the checksum, rename the file to `path`, and return it."""
        index = json.dumps({"format": FORMAT_VERSION, "meta": self.meta, "chunks": self._chunks}).encode()
        self._write_bytes(index + len(index).to_bytes(_INDEX_LENGTH_BYTES, "little"))
        self._file.write(self._digest.digest())
        self._file.close()
        return Pack(self._path.replace(path), json.loads(json.dumps(self.meta)), self._chunks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._path.unlink(missing_ok=True)
        self._file.close()
