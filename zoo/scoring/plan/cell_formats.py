"""Writes Python cells as the texts that the batch readers derive from them."""

import math
from collections.abc import Sequence
from datetime import date, datetime
from types import NoneType
from typing import Any

import numpy as np

_VERBATIM_TYPES = frozenset({str, int, np.int64})
_FLOAT_TYPES = frozenset({float, np.float64})
# Arrow converts these when they share a column with another type, so their text would depend on the other cells.
_UNMIXED_TYPES = frozenset({bool, date, datetime})
# Outside this range of magnitudes, Python and Arrow do not both write a float without an exponent.
_MIN_PLAIN_FLOAT = 1e-4
_MAX_PLAIN_FLOAT = 1e9
_MAX_PLAIN_INTEGER = 1e15


class UnsupportedRequestError(Exception):
    """The plan cannot read a request, which therefore takes the batch path."""


def join_cells(cells: Sequence[Any], row_count: int, accepts_dates: bool) -> str:
    """Return the texts of `cells`, which are columns of `row_count` rows, each followed by a NUL character.

    Raise `UnsupportedRequestError` for a type whose text is not certain, including a date unless `accepts_dates`.
    """
    cell_types = set(map(type, cells))
    if cell_types == {str}:
        return "\0".join(cells) + "\0"
    if cell_types <= _VERBATIM_TYPES:
        return "%s\0" * len(cells) % tuple(cells)
    if row_count > 1 and not cell_types.isdisjoint(_UNMIXED_TYPES):
        for start in range(0, len(cells), row_count):
            column_types = set(map(type, cells[start : start + row_count])) - {NoneType}
            if len(column_types) > 1 and not column_types.isdisjoint(_UNMIXED_TYPES):
                raise UnsupportedRequestError
    return "\0".join([cell if type(cell) is str else format_cell(cell, accepts_dates) for cell in cells]) + "\0"


def format_cell(cell: Any, accepts_dates: bool) -> str:
    """Return the text of `cell`, as `join_cells` does with `accepts_dates`."""
    cell_type = type(cell)
    if cell_type in _FLOAT_TYPES:
        return "" if math.isnan(cell) else _format_float(float(cell))
    if cell_type in _VERBATIM_TYPES:
        return str(cell)
    if cell is None:
        return ""
    if cell_type is bool:
        return "true" if cell else "false"
    if accepts_dates and (cell_type is date or (cell_type is datetime and not cell.tzinfo)):
        return str(cell)
    raise UnsupportedRequestError


def _format_float(value: float) -> str:
    if value.is_integer() and abs(value) < _MAX_PLAIN_INTEGER and repr(value) != "-0.0":
        return str(int(value))
    if _MIN_PLAIN_FLOAT <= abs(value) < _MAX_PLAIN_FLOAT:
        return repr(value)
    raise UnsupportedRequestError
