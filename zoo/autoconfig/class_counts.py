"""Reads the labels of a sample as class counts per row, so that statistics respect trials and weights."""

from dataclasses import dataclass, replace

import numpy as np

from zoo.autoconfig.sampling import Sample
from zoo_featurestore.dataset.schema import DataSpec, UnlabelledHandler
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers.typed_sources import FrameSource


@dataclass(frozen=True)
class ClassCounts:
    """The weight of each class in each sampled row: 0 or 1, unless the rows have weights or trials."""

    positives: np.ndarray
    negatives: np.ndarray
    is_aggregated: bool  # a row stands for several trials

    def __len__(self) -> int:
        return len(self.positives)

    @property
    def positive_rate(self) -> float:
        """The positive fraction of the total weight."""
        return float(self.positives.sum() / (self.positives.sum() + self.negatives.sum()))


def read_class_counts(
    sample: Sample, spec: DataSpec, on_unlabelled: UnlabelledHandler | None = None
) -> tuple[Sample, ClassCounts]:
    """Return the rows of `sample` that `spec` trains on, and their class counts.

    Rows with an empty label go to `on_unlabelled`, and are refused without it.
    """
    source = sample.sources[0]
    source.get_column_indices(spec.label_columns)
    spec = spec.model_copy(update={"id": ()})
    sample_name = source.name if sample.is_complete else f"a sample of {source.name}"
    frame = FrameSource(sample.columns, source.spec.model_copy(update={"aliases": {}}), sample_name)
    counts = np.zeros((2, len(sample)))
    is_selected = np.zeros(len(sample), bool)
    try:
        for batch, labels, weights in spec.read_labelled_batches(frame, (), on_unlabelled):
            rows = np.asarray(batch.row_indices)
            np.add.at(counts, (labels, rows), 1 if weights is None else weights)
            is_selected[rows] = True
    except UserError:
        _raise_with_file_line(sample, spec, on_unlabelled)
        raise
    if not counts.any(axis=1).all():
        option = f"--positive {spec.positive}" if spec.positive else "--label"
        raise UserError(f"In {sample_name}, every label is the same, and a model needs both classes. Check {option}.")
    columns = {name: column.filter(is_selected) for name, column in sample.columns.items()}
    negatives, positives = counts[:, is_selected]
    return replace(sample, columns=columns), ClassCounts(positives, negatives, is_aggregated=bool(spec.trials))


def _raise_with_file_line(sample: Sample, spec: DataSpec, on_unlabelled: UnlabelledHandler | None) -> None:
    """Read the labels from the files themselves, whose errors name a line instead of a row of the sample."""
    try:
        for source in sample.sources:
            for _ in spec.read_labelled_batches(source, (), on_unlabelled):
                pass
    except UserError as error:
        if spec.positive or spec.trials or "label" not in str(error):
            raise
        raise UserError(
            f"{error} With init, name the positive class with --positive VALUE, or the column that counts each row's "
            "trials with --trials COL."
        ) from None
