"""The three conventions for quotes in delimited text, and how a file's lines show which one it follows."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Literal

# "doubled" is RFC 4180, "backslash" is Spark's default, and "literal" is a TSV whose writer never quotes.
type Quoting = Literal["doubled", "backslash", "literal"]

_DOUBLED_CELL = r'"(?:[^"]++|"")*+"'
_BACKSLASH_CELL = r'"(?:[^"\\]++|\\.)*+"'
_QUOTED_CELL = re.compile(_DOUBLED_CELL)
_ESCAPE = re.compile(r'\\(["\\])')


@cache
def _compile_record_pattern(separator: str, quoted_cell: str, column_count: int | None = None) -> re.Pattern[str]:
    escaped = re.escape(separator)
    cell = f'(?:{quoted_cell}|(?!")[^{escaped}\\n]*+)'
    repetition = "*+" if column_count is None else f"{{{column_count - 1}}}"
    return re.compile(f"{cell}(?:{escaped}{cell}){repetition}", re.DOTALL)


def is_valid_record(record: str, separator: str) -> bool:
    """Return whether each cell of `record` that starts with a quote is quoted as in RFC 4180."""
    return bool(_compile_record_pattern(separator, _DOUBLED_CELL).fullmatch(record))


def detect_quoting(lines: Iterable[str], separator: str, column_count: int) -> Quoting:
    """Return the convention under which `lines` are valid, preferring RFC 4180."""
    doubled_pattern = _compile_record_pattern(separator, _DOUBLED_CELL, column_count)
    backslash_pattern = _compile_record_pattern(separator, _BACKSLASH_CELL, column_count)
    may_be_literal = separator == "\t"
    has_invalid_line = False
    needs_backslash = False
    needs_doubling = False
    for line in lines:
        if may_be_literal and line.count(separator) != column_count - 1 and line.strip():
            may_be_literal = False
        if '"' not in line:
            continue
        record = line.rstrip("\r\n")
        is_doubled = bool(doubled_pattern.fullmatch(record))
        if is_doubled and '""' not in record and '\\"' not in record:
            continue
        is_backslash = bool(backslash_pattern.fullmatch(record))
        has_invalid_line |= not is_doubled
        needs_backslash |= is_backslash and not is_doubled
        needs_doubling |= is_doubled and not is_backslash
        if needs_doubling and not may_be_literal:
            break
    if needs_backslash and not needs_doubling:
        return "backslash"
    return "literal" if may_be_literal and has_invalid_line else "doubled"


def convert_backslash_escapes(lines: Iterable[str], separator: str) -> Iterator[str]:
    """Yield `lines` in RFC 4180 quoting. A backslash escapes only inside quotes, so `\\N` and `C:\\x` are kept."""
    cell_pattern = re.compile(rf'(?:^|(?<={re.escape(separator)}))"((?:[^"\\]++|\\.)*+)("?)', re.DOTALL)
    is_inside_quotes = False

    def convert_cell(match: re.Match[str]) -> str:
        nonlocal is_inside_quotes
        is_inside_quotes = not match[2]
        content = _ESCAPE.sub(r"\1", match[1]).replace('"', '""')
        return f'"{content}{match[2]}'

    for line in lines:
        if is_inside_quotes:
            yield cell_pattern.sub(convert_cell, f'"{line}')[1:]
        else:
            yield cell_pattern.sub(convert_cell, line) if '"' in line else line


def unquote_cell(cell: str) -> str:
    """Remove the quotes of a `cell` that is validly quoted, so that it has one value under each convention."""
    return cell[1:-1].replace('""', '"') if _QUOTED_CELL.fullmatch(cell) else cell
