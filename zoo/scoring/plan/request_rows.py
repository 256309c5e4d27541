"""The forms in which the plan accepts rows, behind one interface. They mirror those of `FrameSource`."""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

from zoo.scoring.plan.cell_formats import UnsupportedRequestError


class KeySelector:
    """Selects the values of `keys` from a dict."""

    def __init__(self, keys: Sequence[str]) -> None:
        self.keys = keys
        self.getters = [itemgetter(key) for key in keys]
        self.select_values: Callable[[dict[str, Any]], Sequence[Any]] = lambda row: [row[key] for key in keys]
        if len(keys) > 1:  # `itemgetter` returns a tuple only for several keys
            self.select_values = itemgetter(*keys)


class RequestRows:
    """One row, `row`, with the keys `header`. Subclasses hold several rows."""

    __slots__ = ("_content", "header", "row_count")

    def __init__(self, row: Any) -> None:
        self._content = row
        self.header = tuple(row)
        self.row_count = 1

    def select_cells(self, selector: KeySelector) -> Sequence[Any]:
        """Return the cells of the keys of `selector`, one column after another."""
        return selector.select_values(self._content)


class ColumnRows(RequestRows):
    """A dict of lists, `columns`."""

    __slots__ = ()

    def __init__(self, columns: dict[str, list[Any]]) -> None:
        super().__init__(columns)
        lengths = set(map(len, columns.values()))
        if len(lengths) != 1:
            raise UnsupportedRequestError
        self.row_count = lengths.pop()

    def select_cells(self, selector: KeySelector) -> Sequence[Any]:
        """Return the cells of the keys of `selector`, one column after another."""
        return tuple(chain.from_iterable(selector.select_values(self._content)))


class RecordRows(RequestRows):
    """A list of dicts, `records`. A key that a record lacks is an empty cell."""

    __slots__ = ()

    def __init__(self, records: list[dict[str, Any]]) -> None:
        self._content = records
        self.header = (*records[0], *sorted(set().union(*records).difference(records[0]), key=str))
        self.row_count = len(records)

    def select_cells(self, selector: KeySelector) -> Sequence[Any]:
        """Return the cells of the keys of `selector`, one column after another."""
        cells: list[Any] = []
        try:
            for getter in selector.getters:
                cells += map(getter, self._content)
        except KeyError:
            return [record.get(key) for key in selector.keys for record in self._content]
        return cells


def wrap_rows(data: Any, max_row_count: int) -> RequestRows | None:
    """Return `data` as rows, or None if it is a table that must be converted first, or a list above `max_row_count`."""
    if type(data) is dict:
        for cell in data.values():
            if isinstance(cell, str) or not hasattr(cell, "__len__"):
                return RequestRows(data)
        return ColumnRows(data) if set(map(type, data.values())) == {list} else None
    if type(data) is list and len(data) <= max_row_count and set(map(type, data)) == {dict}:
        return RequestRows(data[0]) if len(data) == 1 else RecordRows(data)
    return None
