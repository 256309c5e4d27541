"""Decodes a label column: binary labels, a named positive class, or positives counted out of trials."""

from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo_featurestore.errors import UserError
from zoo_featurestore.readers import cells
from zoo_featurestore.readers.level_matching import NULL_SPELLINGS
from zoo_featurestore.readers.raw_batch import RawBatch

MAX_TRIALS = 1e12
MAX_LISTED_VALUES = 6


class LabelDecoder:
    """Decodes consecutive batches of one source. `positive` is the value of the positive class, if it is named."""

    def __init__(self, positive: str | None) -> None:
        self._positive = positive
        self._negative_values: set[int | str] = set()

    def decode_labels(self, batch: RawBatch, name: str, values: pa.Array) -> np.ndarray:
        """Return int8 labels, 0 or 1, for `values`, which are the label column `name` of `batch`."""
        if self._positive is not None:
            return self._match_positive(
                batch, name, batch.convert_column(name, cells.read_texts, values), self._positive
            )
        label = batch.convert_column(name, _parse_binary_labels, values)
        self._negative_values |= {value for value in (0, -1) if (label == value).any()}
        if len(self._negative_values) > 1:
            raise UserError(f"{batch.source.name} has labels -1, 0 and 1. Set data.context_label if -1 means no label.")
        return label.clip(0)

    def _match_positive(self, batch: RawBatch, name: str, levels: pa.Array, positive: str) -> np.ndarray:
        encoded = levels.dictionary_encode()
        codes = encoded.indices.to_numpy()
        distinct = [level.casefold() for level in encoded.dictionary.to_pylist()]
        expected = cells.read_texts(pa.array([positive]))[0].as_py().casefold()
        if expected and "" in distinct:
            location = batch.source.locate_row(batch.row_indices[int(np.argmax(codes == distinct.index("")))])
            raise UserError(f"{location}: the label {name!r} is empty. Fill it in, or exclude the row with data.where.")
        self._negative_values |= set(distinct) - {expected}
        if len(self._negative_values) > 1:
            problem = f"{batch.source.name}: the label {name!r} has the values {_list_values(levels)}"
            if expected not in distinct:
                raise UserError(f"{problem}, but not {positive!r}. Set --positive (data.positive) to one of them.")
            literal = positive.replace("'", "''")
            raise UserError(
                f"{problem}, and data.positive allows one value besides {positive!r}. Exclude the other rows with "
                f'data.where, or count them all as negative: replace data.positive by data.label = {{ expr = "{name} '
                f"= '{literal}'\" }}."
            )
        return np.array([level == expected for level in distinct], np.int8)[codes]


def find_missing_labels(batch: RawBatch, name: str, values: pa.Array, positive: str | None) -> np.ndarray:
    """Return a mask of the empty cells of `values`, the label column `name` of `batch`.

    If `positive` names the positive class, a text such as `None` may be the negative one, and is not missing.
    """
    if pa.types.is_integer(values.type) or pa.types.is_boolean(values.type):
        return values.is_null().to_numpy(zero_copy_only=False)
    spellings = ("", *NULL_SPELLINGS) if positive is None else ("",)
    return cells.is_one_of(batch.convert_column(name, cells.read_texts, values), spellings)


def _list_values(levels: pa.Array) -> str:
    distinct = pc.unique(levels)
    listed = ", ".join(repr(level[:40]) for level in distinct[:MAX_LISTED_VALUES].to_pylist())
    return f"{listed}, ..." if len(distinct) > MAX_LISTED_VALUES else listed


def _parse_binary_labels(values: pa.Array) -> np.ndarray:
    try:
        return cells.read_labels(values)
    except cells.CellError as error:
        levels = cells.read_texts(values)
        raise cells.CellError(
            error.row,
            f"holds {levels[error.row].as_py()[:60]!r}, and a label is 0/1, -1/1, true/false or yes/no. Its values "
            f"are {_list_values(levels)}. Name the positive class with --positive VALUE (data.positive), give "
            "--trials COL (data.trials) if it counts positives, or exclude invalid rows with data.where",
        ) from None


def split_trials(batch: RawBatch, name: str, values: pa.Array, trials: str) -> tuple[RawBatch, np.ndarray, np.ndarray]:
    """Return rows, labels and weights: a row of `batch` for each class whose count is not 0.

    `values`, of the label column `name`, count the positives out of the column `trials`.
    """
    read_counts = partial(cells.read_counts, decimal=batch.source.decimal)
    positive_counts = batch.convert_column(name, read_counts, values)
    trial_counts = batch.convert_column(trials, read_counts)
    is_valid = (positive_counts >= 0) & (positive_counts <= trial_counts) & (trial_counts <= MAX_TRIALS)
    if not is_valid.all():
        index = int(np.argmin(is_valid))
        location = batch.source.locate_row(batch.row_indices[index])
        raise UserError(
            f"{location}: {name!r} is {positive_counts[index]:g} and {trials!r} is "
            f"{trial_counts[index]:g}, but data.trials requires 0 <= label <= trials <= {MAX_TRIALS:g}. "
            "Correct the row, or exclude it with data.where."
        )
    class_counts = np.column_stack([trial_counts - positive_counts, positive_counts])
    indices, label = np.nonzero(class_counts)
    columns = {column: array.take(indices) for column, array in batch.batch.items()}
    expanded = replace(batch, batch=columns, row_indices=np.asarray(batch.row_indices)[indices])
    return expanded, label.astype(np.int8), class_counts[indices, label]
