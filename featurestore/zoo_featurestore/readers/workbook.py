"""Excel workbooks, read through python-calamine. A sheet gives the cells that its CSV export would hold."""

import datetime
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import batched, islice
from typing import IO, Any

import pyarrow as pa
lazy import python_calamine

from zoo_featurestore.errors import UserError
from zoo_featurestore.readers import dialect
from zoo_featurestore.readers.file_probe import FileProbe
from zoo_featurestore.readers.remote import FilePath
from zoo_featurestore.readers.schema import FileSpec
from zoo_featurestore.readers.source import Batch, EmptyFileError, Source
from zoo_featurestore.settings import normalize_name

# The library holds a whole sheet in memory, as a dense grid.
MAX_UNCOMPRESSED_BYTES = 128 << 20
MAX_GRID_CELLS = 30_000_000
_BATCH_CELLS = 1 << 18
_HEAD_ROWS = 1000
_SEPARATOR = "\x00"  # XML cannot hold it
_DIMENSION = re.compile(rb'<(?:\w+:)?dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"')


class WorkbookFile(Source):
    """One sheet of an xlsx file: the one that `spec.sheet` names, or the only one with the `expected` columns."""

    file: FilePath

    def __init__(self, file: FilePath, spec: FileSpec, expected: Collection[str]) -> None:
        self.set_file(file)
        with self._load_workbook() as workbook:
            names = _list_sheets(workbook, str(file), spec.sheet)
            first_rows = {name: list(islice(_iter_sheet_rows(workbook, name), _HEAD_ROWS)) for name in names}
        heads = {name: list(map(_format_line, rows)) for name, rows in first_rows.items()}
        heads = {name: lines for name, lines in heads.items() if any(lines)}
        self._sheet = _select_sheet(heads, str(file), {*expected, *spec.aliases})
        layout_spec = spec.model_copy(update={"separator": _SEPARATOR})
        layout = dialect.detect_dialect(heads[self._sheet], str(file), layout_spec, expected)
        self._first_row = layout.first_row_line
        self.has_implicit_row_ids = layout.is_headerless
        super().__init__(str(file), layout.header, spec)
        numeric = [index for index, column in enumerate(self.columns) if column in spec.numeric]
        cells = (row[index] for row in first_rows[self._sheet][self._first_row :] for index in numeric)
        numbers_as_text = (cell for cell in cells if isinstance(cell, str))
        self.decimal = spec.decimal or dialect.detect_decimal_mark(numbers_as_text, "\t", self.name)

    def locate_row(self, row: int) -> str:
        """Return the file name, the sheet and the spreadsheet row number of the row with index `row`."""
        rows = enumerate(self._iter_rows(), self._first_row + 1)
        row_numbers = (number for number, cells in rows if self.keep_empty_rows or any(map(_format_cell, cells)))
        return f"{self.name}, sheet {self._sheet!r}, row {next(islice(row_numbers, row, None))}"

    def iter_batches(self, requested_columns: Collection[str]) -> Iterator[Batch]:
        """Yield the columns in `requested_columns`. No batch is empty."""
        column_indices = self.get_column_indices(requested_columns)
        chunks = batched(self._iter_rows(), max(1, _BATCH_CELLS // len(self.columns)), strict=False)
        for batch in self._filter_empty_rows(map(self._build_batch, chunks)):
            yield {column: batch.column(index) for column, index in column_indices.items()}

    def _build_batch(self, rows: tuple[list[Any], ...]) -> pa.RecordBatch:
        arrays = []
        for column, cells in zip(self.columns, zip(*rows, strict=True), strict=True):
            decimal_mark = "," if self.decimal == "," and column in self.spec.numeric else "."
            arrays.append(pa.array([_format_cell(cell, decimal_mark) for cell in cells], pa.string()))
        return pa.record_batch(arrays, self.columns)

    def _iter_rows(self) -> Iterator[list[Any]]:
        with self._load_workbook() as workbook:
            yield from islice(_iter_sheet_rows(workbook, self._sheet), self._first_row, None)

    @contextmanager
    def _load_workbook(self) -> Iterator[python_calamine.CalamineWorkbook]:
        try:
            with self.file.open("rb") as stream:
                _check_size(stream, str(self.file))
                stream.seek(0)
                workbook = python_calamine.CalamineWorkbook.from_filelike(stream)
            with workbook:
                yield workbook
        except (OSError, zipfile.BadZipFile, zlib.error, python_calamine.CalamineError) as error:
            raise UserError(
                f"{self.file} is not a valid xlsx workbook, or has a password ({error}). Save it as CSV."
            ) from None


def open_workbook(probe: FileProbe) -> WorkbookFile | None:
    """Open the file of `probe` if it is an Excel workbook."""
    return WorkbookFile(probe.file, probe.spec, probe.expected) if probe.suffix in (".xlsx", ".xlsm") else None


def _check_size(stream: IO[bytes], name: str) -> None:
    with zipfile.ZipFile(stream) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".xml")]
        if (byte_count := sum(member.file_size for member in members)) > MAX_UNCOMPRESSED_BYTES:
            raise UserError(
                f"{name} holds {byte_count >> 20:,} MiB of uncompressed XML, and the limit for a workbook is "
                f"{MAX_UNCOMPRESSED_BYTES >> 20} MiB. Save it as CSV or Parquet."
            )
        for member in members:
            with archive.open(member) as content:
                dimension = _DIMENSION.search(content.read(4096))
            if dimension:
                letters = reversed(dimension[1])
                column_count = sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(letters))
                if column_count * int(dimension[2]) > MAX_GRID_CELLS:
                    raise UserError(
                        f"{name} has a sheet that extends to {(dimension[1] + dimension[2]).decode()}, and the limit "
                        f"is {MAX_GRID_CELLS:,} cells. Delete the unused rows and columns, or save it as CSV."
                    )


def _list_sheets(workbook: python_calamine.CalamineWorkbook, name: str, requested: str | None) -> list[str]:
    """Return the `requested` sheet, or else the visible worksheets. A workbook with one sheet needs no name."""
    if requested in workbook.sheet_names:
        return [requested]
    visible = [
        sheet.name
        for sheet in workbook.sheets_metadata
        if sheet.typ == python_calamine.SheetTypeEnum.WorkSheet
        and sheet.visible == python_calamine.SheetVisibleEnum.Visible
    ]
    if requested is not None and len(visible) != 1:
        raise UserError(f"{name} has no sheet {requested!r}. Its sheets are {workbook.sheet_names}.")
    return visible


def _iter_sheet_rows(workbook: python_calamine.CalamineWorkbook, name: str) -> Iterator[list[Any]]:
    """Yield the rows from the first row of the sheet, without the empty columns on the left."""
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
    if sheet.start is not None:
        yield from sheet.iter_rows(preserve_errors=True)


def _format_line(row: list[Any]) -> str:
    """Return `row` as a line for header detection. An empty row is an empty line."""
    cells = list(map(_format_cell, row))
    return _SEPARATOR.join(map(_quote_cell, cells)) if any(cells) else ""


def _quote_cell(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"' if '"' in cell or "\n" in cell else cell


def _select_sheet(heads: dict[str, list[str]], name: str, expected: set[str]) -> str:
    """Return the only sheet whose header has most of the `expected` names that any sheet has."""
    if not heads:
        raise EmptyFileError(f"{name} is empty.")
    match_counts = {}
    for sheet, lines in heads.items():
        headers = (
            dialect.split_line(line, _SEPARATOR) for line in islice(filter(None, lines), dialect.MAX_TITLE_LINES)
        )
        match_counts[sheet] = max(len(expected.intersection(map(normalize_name, header))) for header in headers)
    best_count = max(match_counts.values())
    candidates = [sheet for sheet, count in match_counts.items() if 2 * count > best_count] or list(heads)
    if len(candidates) > 1:
        raise UserError(
            f"{name} has several sheets that may hold the rows: {candidates}. "
            f'Set sheet = "{candidates[0]}" or another in the recipe.'
        )
    return candidates[0]


def _format_cell(cell: Any, decimal_mark: str = ".") -> str:
    match cell:
        case str():
            return cell
        case bool():
            return "true" if cell else "false"
        case float():
            return str(int(cell)) if cell.is_integer() and abs(cell) < 1e21 else repr(cell).replace(".", decimal_mark)
        case datetime.timedelta():
            return _format_cell(cell.total_seconds(), decimal_mark)
        case python_calamine.CellError():
            return cell.value
        case _:
            return str(cell)
