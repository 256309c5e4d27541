"""Delimited text, plain or compressed."""

import csv
import sys
from collections.abc import Collection, Iterator
from itertools import batched, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from zoo_featurestore.columns.dictionary import get_key_buffers
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers import dialect
from zoo_featurestore.readers.file_probe import FileProbe
from zoo_featurestore.readers.quoting import convert_backslash_escapes, detect_quoting, unquote_cell
from zoo_featurestore.readers.remote import FilePath
from zoo_featurestore.readers.schema import MAX_LINE_BYTES, FileSpec
from zoo_featurestore.readers.source import Batch, Source
from zoo_featurestore.readers.text_streams import MAX_RECORD_LENGTH, build_length_error, iter_lines, open_decompressed

# The parser blocks of a wide file hold few rows, and are merged to amortize the overhead per column.
_BATCH_ROWS = 1 << 15
_BATCH_BYTES = 48 << 20
_PYTHON_BATCH_CELLS = 1 << 17
_SAMPLE_LINES = 1000


class _QuotingChangedError(Exception):
    """Later lines follow another quoting convention than the first lines suggested."""


def _merge_blocks(blocks: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for first in blocks:
        count = min(_BATCH_ROWS // max(len(first), 1), _BATCH_BYTES // max(first.nbytes, 1))
        following = list(islice(blocks, count - 1)) if count > 2 else []
        yield pa.concat_batches([first, *following]) if following else first


def _unquote_column(column: pa.Array) -> pa.Array:
    is_quoted = pc.starts_with(column, '"')
    if not is_quoted.true_count:
        return column
    replacements = pa.array(map(unquote_cell, column.filter(is_quoted).to_pylist()), pa.string())
    return pc.replace_with_mask(column, is_quoted, replacements)


class TextFile(Source):
    """A delimited text file. Its first `lines` and the `expected` column names determine its dialect."""

    file: FilePath
    is_line_based = True

    def __init__(self, file: FilePath, lines: list[str], spec: FileSpec, expected: Collection[str]) -> None:
        self.set_file(file)
        self._dialect = dialect.detect_dialect(lines, str(file), spec, expected)
        super().__init__(str(file), self._dialect.header, spec)
        self.has_implicit_row_ids = self._dialect.is_headerless
        first_lines = lines[self._dialect.first_row_line :][:_SAMPLE_LINES]
        self._quoting = detect_quoting(first_lines, self._dialect.separator, len(self.columns))
        self._is_quoting_final = False
        numeric = [index for index, column in enumerate(self.columns) if column in spec.numeric]
        rows = (dialect.split_line(line, self._dialect.separator) for line in first_lines)
        sample = (row[index] for row in rows if len(row) == len(self.columns) for index in numeric)
        self.decimal = spec.decimal
        if numeric and not spec.decimal:
            self.decimal = dialect.detect_decimal_mark(islice(sample, 20_000), self._dialect.separator, self.name)

    def iter_batches(self, requested_columns: Collection[str]) -> Iterator[Batch]:
        """Yield the columns in `requested_columns`. No batch is empty."""
        column_indices = self.get_column_indices(requested_columns)
        yielded_count = 0
        while True:  # at most twice: the second pass resumes after the rows that the first has yielded
            row_count = 0
            try:
                for batch in self._filter_empty_rows(self._parse_batches()):
                    self._check_cells(batch, row_count)
                    row_count += len(batch)
                    if row_count > yielded_count:
                        unread = batch.slice(len(batch) - (row_count - yielded_count))
                        yielded_count = row_count
                        yield {column: unread.column(index) for column, index in column_indices.items()}
            except _QuotingChangedError:
                continue
            return

    def locate_row(self, row: int) -> str:
        """Return the file name and the first line number of the row with index `row`."""
        line_numbers = (number for number, record in self._iter_records() if self.keep_empty_rows or any(record))
        return f"{self.name}, line {next(islice(line_numbers, row, None))}"

    @property
    def _keeps_blank_lines(self) -> bool:
        """With one column, a blank line is how a record with a missing value is written."""
        return self.keep_empty_rows and len(self.columns) == 1

    def _parse_batches(self) -> Iterator[pa.RecordBatch]:
        names = [str(index) for index in range(len(self.columns))]
        if self._quoting == "backslash":  # Arrow's `escape_char` would also drop backslashes outside quotes
            for records in batched(self._iter_valid_records(), max(1, _PYTHON_BATCH_CELLS // len(names)), strict=False):
                yield pa.record_batch([pa.array(cells, pa.string()) for cells in zip(*records, strict=True)], names)
            return
        read_options = pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=2 * MAX_LINE_BYTES,
            skip_rows=self._dialect.first_row_line,
            column_names=names,
            encoding=self.spec.encoding,
        )
        is_literal = self._quoting == "literal"
        parse_options = pyarrow.csv.ParseOptions(
            delimiter=self._dialect.separator,
            quote_char=False if is_literal else '"',
            newlines_in_values=True,
            ignore_empty_lines=not self._keeps_blank_lines,
            invalid_row_handler=self._skip_if_empty,
        )
        convert_options = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        try:
            with open_decompressed(self.file) as stream:
                blocks = pyarrow.csv.open_csv(stream, read_options, parse_options, convert_options)
                for batch in _merge_blocks(blocks):
                    yield pa.record_batch(list(map(_unquote_column, batch.columns)), names) if is_literal else batch
        except (pa.ArrowInvalid, UnicodeError) as error:
            if isinstance(error, UnicodeError) or "UTF8" in str(error):
                raise dialect.build_encoding_error(self.name, self.spec.encoding) from None
            # The parser also fails on a header with no rows, which is valid.
            if sum(1 for _ in self._iter_valid_records()):
                raise UserError(f"{self.name} cannot be read: {error}") from None

    def _skip_if_empty(self, row: Any) -> str:
        return "error" if row.text.strip(' \t\x1a"' + self._dialect.separator) else "skip"

    def _confirm_quoting(self, line_count: int | None = None) -> None:
        """Detect the quoting again, from `line_count` lines or all. Raise `_QuotingChangedError` if it changes."""
        if self._is_quoting_final:
            return
        self._is_quoting_final = True
        lines = islice(iter_lines(self.file, self.spec.encoding, "replace"), self._dialect.first_row_line, None)
        quoting = detect_quoting(islice(lines, line_count), self._dialect.separator, len(self.columns))
        if quoting != self._quoting:
            self._quoting = quoting
            raise _QuotingChangedError

    def _check_cells(self, batch: pa.RecordBatch, first_row: int) -> None:
        """Detect the cells that the parser builds, without an error, from a stray or an escaped quote."""
        separator = self._dialect.separator
        for column in batch.columns:
            data = np.frombuffer(column.buffers()[2] or b"", np.uint8)
            if len(data) > MAX_LINE_BYTES and (lengths := np.diff(get_key_buffers(column)[1])).max() > MAX_LINE_BYTES:
                self._confirm_quoting()
                raise build_length_error(self.locate_row(first_row + int(lengths.argmax())))
            lowest_byte = data.min(initial=255)
            if lowest_byte <= ord('"') and not self._is_quoting_final and self._has_suspect_quote(column, data):
                self._confirm_quoting()
            if lowest_byte <= ord("\r"):
                rows_inside = f"[\r\n]([^\r\n]*?\\Q{separator}\\E){{{min(len(self.columns) - 1, 999)}}}"
                if (row := pc.index(pc.match_substring_regex(column, rows_inside), True).as_py()) >= 0:
                    self._confirm_quoting()
                    raise UserError(f"{self.locate_row(first_row + row)}: a quote is never closed. Close or remove it.")

    def _has_suspect_quote(self, column: pa.Array, data: np.ndarray) -> bool:
        """Return whether a cell of `column`, whose bytes are `data`, may come from another quoting convention."""
        if self._dialect.separator == "\t" and ((data == ord("\n")) | (data == ord("\r"))).any():
            return True
        return bool((data == ord("\\")).any() and pc.match_substring_regex(column, r'\\.*"').true_count)

    def _iter_records(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each record with its first line number, parsed in Python and in bounded memory."""
        separator = self._dialect.separator
        line_number = self._dialect.first_row_line + 1
        record_length = 0

        def iter_bounded_lines() -> Iterator[str]:
            nonlocal record_length
            errors = "strict" if self._quoting == "backslash" else "replace"
            for line in islice(iter_lines(self.file, self.spec.encoding, errors), self._dialect.first_row_line, None):
                record_length += len(line)
                if record_length > MAX_RECORD_LENGTH:
                    raise build_length_error(f"{self.name}, line {line_number}")
                yield line

        lines = iter_bounded_lines()
        if self._quoting == "backslash":
            lines = convert_backslash_escapes(lines, separator)
        csv.field_size_limit(sys.maxsize)
        is_literal = self._quoting == "literal"
        reader = csv.reader(lines, delimiter=separator, quoting=csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL)
        for cells in reader:
            record = list(map(unquote_cell, cells)) if is_literal else cells
            if not record and self._keeps_blank_lines:
                record = [""]
            if len(record) == len(self.columns) or "".join(record).strip(" \t\x1a"):
                yield line_number, record
            line_number = self._dialect.first_row_line + reader.line_num + 1
            record_length = 0

    def _iter_valid_records(self) -> Iterator[list[str]]:
        """Yield the records, and raise `UserError` with the line number of the first invalid one."""
        line_number = self._dialect.first_row_line
        try:
            for line_number, record in self._iter_records():
                if sum(map(len, record)) > MAX_LINE_BYTES:
                    raise build_length_error(f"{self.name}, line {line_number}")
                if len(record) != len(self.columns):
                    raise UserError(
                        f"{self.name}, line {line_number}: {len(record)} fields, but the header has "
                        f"{len(self.columns)} names. Correct the line or the header; a cell that holds the separator "
                        "needs quotes."
                    )
                yield record
        except UserError:
            self._confirm_quoting(line_number + _SAMPLE_LINES)
            raise


def open_delimited_text(probe: FileProbe) -> TextFile:
    """Open the file of `probe` as delimited text."""
    return TextFile(probe.file, probe.read_first_lines(), probe.spec, probe.expected)
