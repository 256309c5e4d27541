"""The table of file formats. To add a format, write a module with a `Source` and list its opener in `READERS`."""

from collections.abc import Callable, Collection

from zoo_featurestore.errors import UserError
from zoo_featurestore.readers.delimited_text import open_delimited_text
from zoo_featurestore.readers.file_probe import FileProbe
from zoo_featurestore.readers.json_lines import open_json_lines
from zoo_featurestore.readers.parquet import open_parquet
from zoo_featurestore.readers.remote import FilePath, get_file_size
from zoo_featurestore.readers.schema import FileSpec
from zoo_featurestore.readers.source import EmptyFileError, Source
from zoo_featurestore.readers.sparse_text import open_sparse_text
from zoo_featurestore.readers.workbook import open_workbook

_UNSUPPORTED_SUFFIXES = (
    *(".xls", ".xlsb", ".ods", ".zip", ".xz", ".7z", ".tar", ".tgz"),
    *(".feather", ".arrow", ".orc", ".avro", ".pkl"),
)


def _refuse_unsupported_format(probe: FileProbe) -> None:
    if probe.suffix in _UNSUPPORTED_SUFFIXES:
        raise UserError(
            f"{probe.file}: {probe.file.suffix} files are not read. Save it as CSV (plain, gzip or zstd) or Parquet."
        )


# Tried in order: each returns None for a file in another format. Binary formats precede those that decode text.
READERS: tuple[Callable[[FileProbe], Source | None], ...] = (
    open_parquet,
    open_workbook,
    _refuse_unsupported_format,
    open_json_lines,
    open_sparse_text,
)


def open_file(file: FilePath, spec: FileSpec, expected: Collection[str]) -> Source:
    """Open `file` with the first of `READERS` that recognizes it, or else as delimited text.

    The `expected` column names identify the header. Raise `EmptyFileError` if the file has no content.
    """
    probe = FileProbe(file, spec, expected)
    try:
        if not probe.has_text_suffix and not get_file_size(file):
            raise EmptyFileError(f"{file} is empty.")
        for open_source in READERS:
            if (source := open_source(probe)) is not None:
                return source
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror or error}.") from None
    return open_delimited_text(probe)
