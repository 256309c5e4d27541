"""Streams the bytes and the lines of a local or remote text file, plain or compressed."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa

from zoo_featurestore.errors import UserError
from zoo_featurestore.readers import dialect
from zoo_featurestore.readers.remote import FilePath
from zoo_featurestore.readers.schema import MAX_LINE_BYTES

MAX_RECORD_LENGTH = 4 * MAX_LINE_BYTES  # two parser blocks
_COMPRESSION = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}


@contextmanager
def open_decompressed(path: FilePath) -> Iterator[pa.NativeFile]:
    """Open `path` as a byte stream, decompressed according to its suffix."""
    try:
        with ExitStack() as stack:
            raw = str(path) if isinstance(path, Path) else pa.PythonFile(stack.enter_context(path.open()), "r")
            yield stack.enter_context(pa.input_stream(raw, _COMPRESSION.get(path.suffix.lower())))
    except OSError as error:
        raise UserError(f"{path} cannot be read to its end ({error}). If it is cut short, fetch it again.") from None


def read_first_lines(path: FilePath, encoding: str) -> list[str]:
    """Return the complete lines in the first megabyte of `path`, decoded with `encoding`."""
    with open_decompressed(path) as stream:
        head = stream.read(MAX_LINE_BYTES)
    return dialect.decode_first_lines(head, len(head) < MAX_LINE_BYTES, str(path), encoding)


def iter_lines(path: FilePath, encoding: str, errors: str = "strict") -> Iterator[str]:
    """Yield the lines of `path` with their line breaks. Raise `UserError` before an oversized line is in memory."""
    with open_decompressed(path) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding, errors, newline="")
        try:
            for line_number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_LENGTH), ""), 1):
                if len(line) == MAX_RECORD_LENGTH:
                    raise build_length_error(f"{path}, line {line_number}")
                yield line
        except UnicodeError:
            raise dialect.build_encoding_error(str(path), encoding) from None


def build_length_error(location: str) -> UserError:
    """Return the error for an oversized line or cell at `location`."""
    return UserError(f"{location}: longer than the limit of {MAX_LINE_BYTES:,} bytes. Is a quote left open?")
