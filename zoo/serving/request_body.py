"""Parses the JSON body of a scoring request, and enforces its limits."""

from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus
from itertools import chain
from typing import Any, NoReturn

import msgspec

from zoo_featurestore.columns.column import ColumnType
from zoo_featurestore.settings import normalize_name

MAX_BODY_BYTES = 8 << 20
MAX_ROW_COUNT = 10_000
MAX_NESTING_DEPTH = 8  # of objects and arrays within a cell
MAX_UNUSED_COLUMN_COUNT = 500  # rows with disjoint keys form a table of rows × keys cells
MAX_KEY_LENGTH = 1000
MAX_EXPANDED_CONTEXT_BYTES = 64 << 20  # the batch path repeats the context for each candidate

type Row = dict[str, Any]

_CONTAINER_TYPES = frozenset((dict, list))
_EXPECTED_FIELDS = 'Send {"rows": [{...}, ...]}, or {"context": {...}, "candidates": [{...}, ...]}.'


class RequestError(Exception):
    """A request that is refused with the HTTP `status` and `message`."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(slots=True)
class ParsedRequest:
    """The `rows` to score, and the `context` that they share if they are candidates."""

    rows: list[Row]
    context: Row | None


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    rows: list[dict[str, Any]] | None = None
    context: dict[str, Any] | None = None
    candidates: list[dict[str, Any]] | None = None


_DECODER = msgspec.json.Decoder(_Body)


def parse_request(content: bytes, input_schema: Mapping[str, ColumnType]) -> ParsedRequest:
    """Return the request in `content`, for a model with `input_schema`, or raise `RequestError`."""
    body = _decode_body(content)
    if body.rows is not None and body.context is None and body.candidates is None:
        field_name = "rows"
        rows = body.rows
    elif body.rows is None and body.candidates is not None:
        field_name = "candidates"
        rows = body.candidates
    else:
        present_fields = [name for name in body.__struct_fields__ if getattr(body, name) is not None]
        message = f"The body has {' and '.join(present_fields) or 'no fields'}. {_EXPECTED_FIELDS}"
        raise RequestError(HTTPStatus.UNPROCESSABLE_CONTENT, message)
    if len(rows) > MAX_ROW_COUNT:
        message = f"{field_name} has {len(rows):,} items, and the limit is {MAX_ROW_COUNT:,}. Split the request."
        raise RequestError(HTTPStatus.CONTENT_TOO_LARGE, message)
    _check_rows(rows, field_name, input_schema)
    if body.context:
        _check_rows([body.context], "context", input_schema)
        if len(content) * len(rows) > MAX_EXPANDED_CONTEXT_BYTES:
            _check_context_size(body.context, len(rows))
    return ParsedRequest(rows, body.context)


def _decode_body(content: bytes) -> _Body:
    try:
        return _DECODER.decode(content.removeprefix(b"\xef\xbb\xbf"))
    except msgspec.ValidationError as error:
        raise RequestError(HTTPStatus.UNPROCESSABLE_CONTENT, f"{error}. {_EXPECTED_FIELDS}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise RequestError(HTTPStatus.BAD_REQUEST, f"The body is not valid UTF-8 JSON: {error}.") from None
    except RecursionError:
        raise _create_nesting_error("The body") from None


def _check_rows(rows: list[Row], field_name: str, input_schema: Mapping[str, ColumnType]) -> None:
    """Enforce `input_schema` and the limits on the keys and the nesting of `rows`, which are the field `field_name`."""
    keys = set().union(*rows)
    has_containers = not _CONTAINER_TYPES.isdisjoint(map(type, chain.from_iterable(map(dict.values, rows))))
    if has_containers or len(keys) > MAX_UNUSED_COLUMN_COUNT or max(map(len, keys), default=0) > MAX_KEY_LENGTH:
        checker = _StructureChecker(field_name, input_schema)
        for row in rows:
            checker.check_object(row, "", 0)


class _StructureChecker:
    """Walks the rows of the field `field_name`. A nested key is the column `parent.key`, as in a training file."""

    def __init__(self, field_name: str, input_schema: Mapping[str, ColumnType]) -> None:
        self._field_name = field_name
        self._input_schema = input_schema
        self._max_column_count = len(input_schema) + MAX_UNUSED_COLUMN_COUNT
        self._column_types: dict[str, ColumnType | None] = {}  # of every column so far; None if it is unused
        self._uses_arrays: dict[str, bool] = {}  # for each multi-valued column

    def check_object(self, members: Row, prefix: str, depth: int) -> None:
        """Check `members`, whose columns start with `prefix`, and which `depth` containers of a cell enclose."""
        for key, value in members.items():
            column = prefix + key
            if column not in self._column_types:
                self._add_column(column)
            is_container = type(value) in _CONTAINER_TYPES
            if is_container:
                self._check_container(value, column, depth + 1)
            is_filled_multi = value is not None and self._column_types[column] == "multi"
            if is_filled_multi and self._uses_arrays.setdefault(column, is_container) != is_container:
                self._refuse_column(column, "must be an array in every row, or in none")

    def _add_column(self, column: str) -> None:
        if len(column) > MAX_KEY_LENGTH:
            message = f"{self._field_name} has a key of {len(column):,} characters; the limit is {MAX_KEY_LENGTH:,}."
            raise RequestError(HTTPStatus.CONTENT_TOO_LARGE, message)
        if len(self._column_types) == self._max_column_count:
            message = f"{self._field_name}: {column!r} exceeds the limit of {self._max_column_count:,} distinct keys."
            raise RequestError(HTTPStatus.CONTENT_TOO_LARGE, message)
        self._column_types[column] = self._input_schema.get(normalize_name(column))

    def _check_container(self, container: Row | list[Any], column: str, depth: int) -> None:
        if depth > MAX_NESTING_DEPTH:
            raise _create_nesting_error(f"{self._field_name}: {column!r}")
        column_type = self._column_types[column]
        if column_type == "multi":
            self._convert_categories(container, column)
            return
        if column_type:
            self._refuse_column(column, "must be a single value, not an array or an object")
        if isinstance(container, dict):
            self.check_object(container, f"{column}.", depth)
            return
        for item in container:
            if type(item) in _CONTAINER_TYPES:
                self._check_container(item, column, depth + 1)

    def _convert_categories(self, cell: Row | list[Any], column: str) -> None:
        """Convert the integers of the multi-valued `cell` to strings in place: an Arrow array has one item type."""
        if isinstance(cell, dict) or not set(map(type, cell)) <= {str, int}:
            self._refuse_column(column, "must be a text, or an array of strings and integers")
        cell[:] = map(str, cell)

    def _refuse_column(self, column: str, problem: str) -> NoReturn:
        raise RequestError(HTTPStatus.UNPROCESSABLE_CONTENT, f"{self._field_name}: {column!r} {problem}.")


def _create_nesting_error(location: str) -> RequestError:
    message = f"{location} exceeds the nesting limit of {MAX_NESTING_DEPTH} levels within a cell."
    return RequestError(HTTPStatus.UNPROCESSABLE_CONTENT, message)


def _check_context_size(context: Row, candidate_count: int) -> None:
    context_bytes = len(msgspec.json.encode(context))
    if context_bytes * candidate_count > MAX_EXPANDED_CONTEXT_BYTES:
        raise RequestError(
            HTTPStatus.CONTENT_TOO_LARGE,
            f"context has {context_bytes:,} bytes for each of {candidate_count:,} candidates, and the limit of their "
            f"product is {MAX_EXPANDED_CONTEXT_BYTES:,}. Split the request.",
        )
