"""Writes tables as CSV, Parquet or xlsx. A regular file is replaced atomically, and a stream is appended to."""

import json
import os
import re
import shutil
import sys
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pyarrow.parquet

from zoo.workspace.output_workbook import write_workbook
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers.remote import is_url

Batches = Iterable[Mapping[str, pa.Array | np.ndarray] | pa.RecordBatch]
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2"}
PARQUET_EXTENSIONS = (".parquet", ".pq")
WORKBOOK_EXTENSION = ".xlsx"
_FORMULA_PATTERN = "^[-=+@\t\r]"
_NEGATIVE_NUMBER_PATTERN = r"^-\d+(\.\d+)?$"
_MAX_SYMLINK_DEPTH = 40


def check_writable_path(output: str | os.PathLike[str], inputs: Iterable[Path]) -> Path:
    """Return `output` as a path. Raise `UserError` if it cannot be written or is one of `inputs`."""
    if is_url(output):
        raise UserError("-o must be a local path, not a URL. Write the file, then upload it.")
    path = Path(output).expanduser()
    if path.is_dir():
        raise UserError(f"-o {path}: it is a directory. Name a file.")
    if not path.absolute().parent.is_dir():
        raise UserError(f"-o {path}: its directory does not exist.")
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise UserError(f"-o {path} is one of this command's inputs. Name another file.")
    if not is_stream(path) and path.exists() and not os.access(path, os.W_OK):
        raise UserError(f"-o {path} is read-only. Name another file, or change its permissions.")
    return path


def _get_descriptor(path: Path) -> int | None:
    """Return the file descriptor that `path` names, as /dev/stdout and /dev/fd/3 do."""
    for _ in range(_MAX_SYMLINK_DEPTH):
        path = path.parent.resolve() / path.name
        if match := re.fullmatch(rf"(?:/dev|/proc/{os.getpid()})/fd/(\d+)", str(path)):
            return int(match[1])
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def is_stream(path: Path | None) -> bool:
    """Return whether `path` is a file descriptor, a pipe or a device. None is standard output."""
    return path is None or _get_descriptor(path) is not None or (path.exists() and not path.is_file())


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` on success, with the mode and owner of an existing file."""
    path = path.resolve()
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")
    try:
        if path.exists():
            temporary_path.touch(mode=0o600)
        yield temporary_path
        with suppress(FileNotFoundError):
            status = path.stat()
            with suppress(PermissionError):
                shutil.chown(temporary_path, group=status.st_gid)
                shutil.chown(temporary_path, user=status.st_uid)
            with suppress(PermissionError):
                shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def open_output(path: Path | None) -> Iterator[IO[bytes]]:
    """Open `path` for binary writing; None is standard output. A descriptor keeps its offset and append mode."""
    if path is None:
        sys.stdout.flush()
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif (descriptor := _get_descriptor(path)) is not None:
        sys.stdout.flush()
        with os.fdopen(descriptor, "wb", closefd=False) as file:
            yield file
    elif is_stream(path):
        with path.open("wb") as file:
            yield file
    else:
        with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            yield file


def get_format_extension(path: Path) -> str:
    """Return the lower-case extension of `path` that precedes any compression extension."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def is_workbook(path: Path | None) -> bool:
    """Return whether `path` names an xlsx file. None is standard output."""
    return path is not None and path.suffix.lower() == WORKBOOK_EXTENSION


def write_table(batches: Batches, path: Path | None, id_columns: Collection[str] = ()) -> None:
    """Write `batches` to `path` in the format of its extension, or as CSV to standard output if `path` is None.

    In CSV, text that a spreadsheet would evaluate as a formula gets a leading apostrophe, except in `id_columns`.
    """
    tables = (batch if isinstance(batch, pa.RecordBatch) else pa.record_batch(dict(batch)) for batch in batches)
    extension = path.suffix.lower() if path else ""
    delimiter = "\t" if path and get_format_extension(path) == ".tsv" else ","
    with open_output(path) as file:
        if extension in PARQUET_EXTENSIONS:
            _write_parquet(tables, file)
        elif extension == WORKBOOK_EXTENSION:
            write_workbook(tables, file, id_columns)
        elif extension in COMPRESSIONS:
            with pa.output_stream(file, COMPRESSIONS[extension]) as stream:
                _write_csv(tables, stream, delimiter, id_columns)
        else:
            _write_csv(tables, file, delimiter, id_columns)


def _write_parquet(batches: Iterator[pa.RecordBatch], file: IO[bytes]) -> None:
    first_batch = next(batches)
    with pyarrow.parquet.ParquetWriter(file, first_batch.schema) as writer:
        for batch in chain([first_batch], batches):
            writer.write_batch(batch.cast(first_batch.schema))


def _write_csv(batches: Iterator[pa.RecordBatch], stream: Any, delimiter: str, id_columns: Collection[str]) -> None:
    for index, batch in enumerate(batches):
        if index == 0:
            header = [_format_cells(pa.array([name]), delimiter, is_id=False) for name in batch.column_names]
            stream.write(_join_lines(header, delimiter))
        named_columns = zip(batch.column_names, batch.columns, strict=True)
        columns = [_format_cells(column, delimiter, is_id=name in id_columns) for name, column in named_columns]
        if len(batch):
            stream.write(_join_lines(columns, delimiter))


def _format_cells(column: pa.Array, delimiter: str, *, is_id: bool) -> pa.Array:
    """Convert `column` to CSV cells. Only cells that need quotes get them, which Arrow's writer cannot do."""
    if pa.types.is_floating(column.type) or pa.types.is_integer(column.type):
        return column.cast(pa.string()).fill_null("")
    try:
        text = column.cast(pa.string())
    except pa.ArrowNotImplementedError, pa.ArrowInvalid:
        text = pa.array(map(_format_value, column.to_pylist()), pa.string())
    text = text.fill_null("")
    if not is_id:
        text = _escape_formulas(text)
    special_characters = f'{delimiter}"\r\n'
    if np.isin(_get_bytes(text), np.frombuffer(special_characters.encode(), np.uint8), kind="table").any():
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
        text = pc.if_else(pc.match_substring_regex(text, f"[{special_characters}]"), quoted, text)
    return text


def _format_value(value: object) -> str | None:
    if isinstance(value, list | dict):
        return json.dumps(value, default=str, ensure_ascii=False)
    return None if value is None else str(value)


def _escape_formulas(text: pa.Array) -> pa.Array:
    is_formula = pc.match_substring_regex(text, _FORMULA_PATTERN)
    if not pc.any(is_formula).as_py():
        return text
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(text, _NEGATIVE_NUMBER_PATTERN))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)


def _join_lines(columns: list[pa.Array], delimiter: str) -> memoryview:
    if len(columns) == 1:  # CSV readers skip a blank line
        columns = [pc.if_else(pc.equal(columns[0], ""), '""', columns[0])]
    fragments = [fragment for column in columns for fragment in (column, delimiter)]
    return _get_bytes(pc.binary_join_element_wise(*fragments[:-1], "\n", "")).data


def _get_bytes(text: pa.Array) -> np.ndarray:
    _, offsets, data = text.buffers()
    first, last = np.frombuffer(offsets, np.int32)[[text.offset, text.offset + len(text)]]
    return np.frombuffer(data or b"", np.uint8)[first:last]
