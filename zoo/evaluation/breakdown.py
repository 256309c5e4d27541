"""Log loss, normalized entropy and calibration for every value of a `--by` column."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from zoo.evaluation.bootstrap import Candidate, WeightedSums
from zoo.metrics import compute_entropy, compute_row_losses
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers.locate import get_natural_sort_key
from zoo_featurestore.storage.array_file import Pack

MAX_VALUE_COUNT = 1000


@dataclass(frozen=True)
class ValueMetrics:
    """The metrics of the `model` on the rows whose `column` has `value`. A ratio is None if it divides by zero."""

    column: str
    value: str
    model: str
    rows: int
    observed: float
    predicted: float
    logloss: float
    normalized_entropy: float | None
    calibration: float | None
    sample_size: float  # the rows, or the trials that they stand for

    def serialize(self) -> dict[str, Any]:
        """Return the metrics under their `--json` keys."""
        return {
            "column": self.column,
            "value": self.value,
            "model": self.model,
            "rows": self.rows,
            "observed": self.observed,
            "predicted": self.predicted,
            "logloss": self.logloss,
            "normalized_entropy": self.normalized_entropy,
            "calibration": self.calibration,
        }


class ValueEncoder:
    """Numbers the values of `column` in order of appearance, up to `MAX_VALUE_COUNT`."""

    def __init__(self, column: str) -> None:
        self.column = column
        self.array_name = f"by/{column}"
        self.codes: dict[str, int] = {}

    def encode_texts(self, texts: pa.Array) -> np.ndarray:
        """Return the code of each of `texts`. Raise `UserError` as soon as there are too many values."""
        encoded = texts.fill_null("").dictionary_encode()
        values = encoded.dictionary[: MAX_VALUE_COUNT + 1].to_pylist()
        codes = [self.codes.setdefault(value, len(self.codes)) for value in values]
        if len(self.codes) > MAX_VALUE_COUNT:
            raise UserError(
                f"--by {self.column}: the column has more than {MAX_VALUE_COUNT:,} distinct values, which is the "
                f"limit. Use a column of lower cardinality, or --group {self.column} for the AUC within its values."
            )
        return np.array(codes, np.int32)[encoded.indices.to_numpy()]


def compute_breakdown(
    rows: Pack, encoder: ValueEncoder, models: Sequence[Candidate], weights_are_counts: bool
) -> list[ValueMetrics]:
    """Return the metrics of each of `models` for each value of `encoder` in `rows`, by value and then by model."""
    sums = WeightedSums(len(encoder.codes))
    for index, scores in enumerate(zip(*(model.iter_chunks() for model in models), strict=True)):
        codes = rows.read_chunk(encoder.array_name, index).astype(np.intp)
        label = rows.read_chunk("label", index)
        weight = rows.read_chunk("weight", index).astype(np.float64)
        sums.add_rows(codes, {"rows": np.ones(len(label)), "weight": weight, "positive": weight * label})
        for model_index, score in enumerate(scores):
            losses = compute_row_losses(score, label)
            sums.add_rows(codes, {("loss", model_index): weight * losses, ("score", model_index): weight * score})
    results = []
    for value in sorted(encoder.codes, key=get_natural_sort_key):
        code = encoder.codes[value]
        total_weight = float(sums["weight"][code])
        if not total_weight:
            continue
        row_count = int(sums["rows"][code])
        observed = float(sums["positive"][code]) / total_weight
        entropy = float(compute_entropy(observed))
        for model_index, model in enumerate(models):
            predicted = float(sums["score", model_index][code]) / total_weight
            logloss = float(sums["loss", model_index][code]) / total_weight
            results.append(
                ValueMetrics(
                    column=encoder.column,
                    value=value,
                    model=model.name,
                    rows=row_count,
                    observed=observed,
                    predicted=predicted,
                    logloss=logloss,
                    normalized_entropy=logloss / entropy if entropy else None,
                    calibration=predicted / observed if observed else None,
                    sample_size=total_weight if weights_are_counts else row_count,
                )
            )
    return results
