"""Detects the separator, the header and the decimal mark of a text file from its first lines."""

import codecs
import csv
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from zoo_featurestore.errors import UserError
from zoo_featurestore.readers.quoting import is_valid_record
from zoo_featurestore.readers.schema import FileSpec
from zoo_featurestore.readers.source import EmptyFileError
from zoo_featurestore.settings import normalize_name

SEPARATORS = ",;\t|"
MAX_TITLE_LINES = 30
_MAX_HEADER_LINES = 200
_DATA_CELL = re.compile(r"[-+]?[\d.,:/ -]+(e[-+]?\d+)?|[0-9a-f]{8,}", re.IGNORECASE)
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER_WITH_MARK = re.compile(r"[-+]?(?:\d*|\d{1,3}(?:([.,])\d{3})+)(?!\1)([.,])\d+(?:e[-+]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    """The layout of a delimited text file. Line indices start at 0."""

    separator: str
    header: Sequence[str]
    first_row_line: int
    is_headerless: bool = False
    header_line: int = 0


def decode_first_lines(head: bytes, is_whole_file: bool, name: str, encoding: str) -> list[str]:
    """Return the complete lines in `head`, the first bytes of the file `name`, decoded with `encoding`."""
    if encoding == "utf-8" and head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UserError(f'{name} is UTF-16. Set encoding = "utf-16" in the recipe, or save it as UTF-8.')
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(head, is_whole_file).removeprefix("\ufeff")
    except UnicodeError:
        raise build_encoding_error(name, encoding) from None
    if 4 * text.count("\0") > len(text):  # UTF-16 without a byte order mark
        raise build_encoding_error(name, encoding)
    if not text.strip():
        raise EmptyFileError(f"{name} is empty.")
    lines = re.split(r"\r\n|\r|\n", text)
    return lines if is_whole_file or len(lines) == 1 else lines[:-1]


def build_encoding_error(name: str, encoding: str) -> UserError:
    """Return the error for the file `name`, which is not valid in `encoding`."""
    return UserError(
        f'{name} is not {encoding} text. Set encoding in the recipe (Excel saves "cp1252"), or, if it is not plain '
        "text, end its name in .gz, .zst or .parquet."
    )


def split_line(line: str, separator: str) -> list[str]:
    """Return the cells of `line`, split at each `separator` outside quotes."""
    if '"' in line:
        with suppress(csv.Error):  # a cell over the field size limit
            return next(csv.reader([line], delimiter=separator))
    return line.split(separator)


def detect_dialect(lines: Sequence[str], name: str, spec: FileSpec, expected: Collection[str]) -> Dialect:
    """Return the dialect of the file `name`, whose header is the one of `lines` with the most `expected` names."""
    known_names = {*expected, *spec.aliases, *map(normalize_name, spec.names)}

    def count_known_names(candidate: Dialect) -> int:
        return len(known_names.intersection(map(normalize_name, candidate.header)))

    separators = spec.separator or SEPARATORS
    candidates = [candidate for separator in separators for candidate in _iter_candidates(lines, separator)]
    candidates.sort(key=lambda candidate: candidate.header_line)
    best = max(candidates, key=lambda candidate: (count_known_names(candidate), len(candidate.header) > 1))
    match_count = count_known_names(best)
    if spec.names and 2 * match_count <= len(spec.names):  # in a file with no header, a cell may equal a name
        return _build_headerless_dialect(candidates, name, spec.names, expected)
    reference = best if match_count else max(candidates, key=lambda candidate: len(candidate.header))
    first = next(
        candidate
        for candidate in candidates
        if candidate.separator == reference.separator and len(candidate.header) == len(reference.header)
    )
    is_mostly_filled = 3 * sum(map(bool, first.header)) > 2 * len(first.header)
    has_data_above = first.first_row_line < best.first_row_line and is_mostly_filled and _looks_like_data(first.header)
    if match_count and not has_data_above:
        return best
    if _looks_like_data(first.header):
        raise UserError(
            f"{name}: the first line looks like data, not a header. Add a header, or list the columns as names = [...] "
            "in the recipe."
        )
    if len(first.header) == 1 and len(expected) > 1:
        raise UserError(
            f"{name}: found no header with the recipe's columns. Check them, or set separator in the recipe."
        )
    return first


def _iter_candidates(lines: Sequence[str], separator: str) -> Iterator[Dialect]:
    """Yield each of the first records as a possible header. A quoted name may contain line breaks."""
    start = 0
    candidate_count = 0
    while start < len(lines) and candidate_count < MAX_TITLE_LINES:
        stop = _find_record_end(lines, start, separator)
        if (record := "\n".join(lines[start:stop])).strip():
            candidate_count += 1
            yield Dialect(separator, split_line(record, separator), stop, header_line=start)
        start = stop


def _find_record_end(lines: Sequence[str], start: int, separator: str) -> int:
    """Return the index after the last line of the record at `start`, or `start + 1` if its quotes are unbalanced."""
    quote_count = lines[start].count('"')
    if quote_count % 2:
        for index in range(start + 1, min(start + _MAX_HEADER_LINES, len(lines))):
            quote_count += lines[index].count('"')
            if quote_count % 2 == 0:
                is_valid = is_valid_record("\n".join(lines[start : index + 1]), separator)
                return index + 1 if is_valid else start + 1
    return start + 1


def _looks_like_data(cells: Sequence[str]) -> bool:
    """Return whether a third of `cells` are numbers or hexadecimal codes, which column names rarely are."""
    numbers = [cell for cell in cells if _DATA_CELL.fullmatch(cell.strip())]
    return 3 * len(numbers) >= sum(map(bool, cells)) > 1


def _build_headerless_dialect(
    candidates: Sequence[Dialect], name: str, names: Sequence[str], expected: Collection[str]
) -> Dialect:
    """Return the dialect of a file with the columns `names`. It may lack one that is not `expected`: the label."""
    first = max(
        (candidate for candidate in candidates if candidate.header_line == candidates[0].header_line),
        key=lambda candidate: (len(names) - len(candidate.header) in (0, 1), len(candidate.header)),
    )
    header = names
    expected_names = [column for column in names if normalize_name(column) in expected]
    if len(first.header) == len(expected_names) == len(names) - 1:
        header = expected_names
    if len(first.header) != len(header):
        raise UserError(
            f"{name}, line {first.first_row_line}: {len(first.header)} fields, but names lists {len(names)} columns."
        )
    return Dialect(first.separator, header, first.header_line, is_headerless=True)


def detect_decimal_mark(numbers: Iterable[str], separator: str = ",", name: str = "") -> str | None:
    """Return the decimal mark of the sampled `numbers` of the file `name`, or None if they do not determine it.

    `1,234` is ambiguous, because a comma may group thousands. So is `1.234` if `separator` is a semicolon or a tab,
    which spreadsheets write in locales where a point groups thousands.
    """
    ambiguous_text = None
    for text in map(str.strip, numbers):
        if _AMBIGUOUS_NUMBER.fullmatch(text):
            ambiguous_text = text
        elif match := _NUMBER_WITH_MARK.fullmatch(text):
            return match[2]
    if ambiguous_text and separator in ";\t":
        raise UserError(
            f'{name}: {ambiguous_text!r} may hold thousands or decimals. Set decimal = "," or "." in the recipe.'
        )
    return None
