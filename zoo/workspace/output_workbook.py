"""Writes a table as an xlsx workbook, in which text stays text: no cell becomes a formula, a link or a number."""

import datetime
import math
import tempfile
from collections.abc import Collection, Iterable
from typing import IO, Any

import pyarrow as pa
lazy import xlsxwriter

from zoo_featurestore.errors import UserError

MAX_WORKBOOK_ROWS = 1_048_575  # Excel's limit, less the header
MAX_CELL_LENGTH = 32_767
_MAX_EXACT_INTEGER = 10**15  # Excel keeps 15 digits
_CREATION_TIME = datetime.datetime(2000, 1, 1, tzinfo=datetime.UTC)  # fixed, so that equal tables give equal files


def check_workbook_rows(row_count: int) -> None:
    """Raise `UserError` if `row_count` rows exceed a worksheet."""
    if row_count > MAX_WORKBOOK_ROWS:
        raise UserError(
            f"An xlsx worksheet holds at most {MAX_WORKBOOK_ROWS:,} rows, and there are more. "
            "Set a lower --limit, or write .csv or .parquet."
        )


def write_workbook(batches: Iterable[pa.RecordBatch], file: IO[bytes], id_columns: Collection[str]) -> None:
    """Write `batches` to `file` as one worksheet, in constant memory. `id_columns` are text, whatever their type."""
    with tempfile.TemporaryDirectory(prefix="zoo-") as temporary_directory:
        options = {"constant_memory": True, "tmpdir": temporary_directory, "use_zip64": True}
        with xlsxwriter.Workbook(file, options) as workbook:
            workbook.set_properties({"created": _CREATION_TIME})
            sheet = workbook.add_worksheet()
            row_count = 0
            for index, batch in enumerate(batches):
                check_workbook_rows(row_count + len(batch))
                if index == 0:
                    _write_header(sheet, batch, workbook.add_format({"bold": True}))
                is_id = [name in id_columns for name in batch.column_names]
                for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    row_count += 1
                    for column_index, value in enumerate(values):
                        _write_cell(sheet, row_count, column_index, value, is_id[column_index])


def _write_header(sheet: Any, batch: pa.RecordBatch, header_format: Any) -> None:
    sheet.freeze_panes(1, 0)
    for index, name in enumerate(batch.column_names):
        texts = [name, *map(str, batch.column(index)[:100].to_pylist())]
        sheet.set_column(index, index, min(max(map(len, texts)) + 2, 70))
        sheet.write_string(0, index, name, header_format)


def _write_cell(sheet: Any, row: int, column: int, value: object, is_id: bool) -> None:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return
    is_number = isinstance(value, float) and math.isfinite(value)
    is_exact_integer = type(value) is int and abs(value) < _MAX_EXACT_INTEGER
    if (is_number or is_exact_integer) and not is_id:
        sheet.write_number(row, column, value)
        return
    text = str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
    if len(text) > MAX_CELL_LENGTH:
        raise UserError(f"Row {row:,} has a text of over {MAX_CELL_LENGTH:,} characters, the xlsx limit. Write .csv.")
    if text.startswith("<r>") and text.endswith("</r>"):  # XlsxWriter would take it for its own rich text markup
        sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:])
    else:
        sheet.write_string(row, column, text)
