"""The result of an online request, and the context that its candidates share."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from zoo_featurestore.errors import UserError, format_suggestion
from zoo_featurestore.readers.alignment import add_null_struct_fields
from zoo_featurestore.readers.source import Batch, Source
from zoo_featurestore.readers.typed_sources import FrameSource

MAX_PLAN_ROWS = 1024  # a larger request takes the batch path, whose fixed cost is then negligible


@dataclass(slots=True)
class RequestScores:
    """The scores of one request."""

    probability: np.ndarray  # float64 (rows,)
    unseen_counts: Mapping[str, int]  # for each categorical column that has any, the rows with an unseen category
    warnings: Sequence[str]  # numbers far outside their training range, and a format-1 model's event log problems


def read_context(context: Mapping[str, Any], candidates: Source, requested_columns: Collection[str]) -> Batch:
    """Return a one-cell array for each of `requested_columns` in `context`.

    Raise `UserError` unless each requested column is in exactly one of `context` and `candidates`.
    """
    if not isinstance(context, Mapping):
        raise UserError(f"context must be a dict from column names to values, got {type(context).__name__}.")
    source = add_null_struct_fields(FrameSource([context], candidates.spec, "the context"), requested_columns)
    for name in sorted(requested_columns):
        if name in source.columns and name in candidates.columns:
            raise UserError(f"The column {name!r} is in both the context and the candidates. Remove it from one.")
        if name not in source.columns and name not in candidates.columns:
            suggestion = format_suggestion(name, filter(None, [*source.columns, *candidates.columns]))
            raise UserError(f"The column {name!r} is in neither the context nor the candidates. {suggestion}")
    context_columns = [name for name in requested_columns if name in source.columns]
    return next(source.iter_batches(context_columns)) if context_columns else {}


def count_rows(data: Any) -> int | None:
    """Return the row count of the in-memory table `data` without reading it, or None if it is unknown or a path."""
    if isinstance(data, dict):
        if any(isinstance(cell, str) for cell in data.values()):
            return 1
        return max((len(cells) if hasattr(cells, "__len__") else 1 for cells in data.values()), default=None)
    return len(data) if hasattr(data, "__len__") and not isinstance(data, str) else None
