"""Converts a `Fields` input to kernel arguments whose Numba types do not depend on the data."""

from typing import NamedTuple

import numpy as np

from zoo.plugin import Fields


class MultiValuedFields(NamedTuple):
    """Any number of multi-valued fields. In field f, row r has the entries `starts[f, r]` up to `starts[f, r + 1]`."""

    starts: np.ndarray  # int64 (multi-valued fields, rows + 1)
    levels: np.ndarray  # int32 (entries,)
    values: np.ndarray  # float32 (entries,)


_NO_FIELDS = MultiValuedFields(np.empty((0, 0), np.int64), np.empty(0, np.int32), np.empty(0, np.float32))


def as_read_only(array: np.ndarray) -> np.ndarray:
    """Return a contiguous read-only view of `array`. Numba would compile a kernel again for a writable array."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def concatenate_multi_valued(x: Fields) -> MultiValuedFields:
    """Return the multi-valued fields of `x`, concatenated."""
    if not x.multi:
        return _NO_FIELDS
    starts = np.empty((len(x.multi), len(x) + 1), np.int64)
    entry_count = 0
    for field_starts, field in zip(starts, x.multi, strict=True):
        np.add(field.starts, entry_count, out=field_starts)
        entry_count += len(field.levels)
    levels = np.concatenate([field.levels for field in x.multi])
    values = np.concatenate([field.values for field in x.multi])
    return MultiValuedFields(starts, levels, values)
