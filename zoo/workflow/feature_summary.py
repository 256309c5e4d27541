"""Each column's cardinality, and the validation loss of its target encoding alone (the Avazu paper's Appendix A)."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from zoo.metrics import compute_log_loss
from zoo.workflow.graph import TaskGraphBuilder
from zoo.workflow.project import Project
from zoo_featurestore.columns import binning
from zoo_featurestore.columns.column import Column, get_flat_values
from zoo_featurestore.dataset.negative_sampling import correct_weights
from zoo_featurestore.dataset.split import PREDICT, TRAIN, Split
from zoo_featurestore.runtime.threads import map_ordered

SMOOTHING_ROWS = 10  # pseudo-rows at the base rate, added to each category
BIN_COUNT = 32  # for a numeric column
BYTES_PER_CATEGORY = 24
_TYPE_NAMES = {"level": "categorical", "number": "numeric", "time": "time", "multi": "multi-valued"}


def summarize_features(project: Project) -> pa.Table:
    """Materialize every feature of `project`, and return one row for each column, after one for the constant model.

    Target encodings are fitted on the training rows of the first validation split, and scored on its validation rows.
    """
    sources = project.selector.default_sources
    builder = TaskGraphBuilder(project)
    for feature_split in (*project.validation.splits, project.scoring_split):
        builder.add_features(sources, feature_split)
    builder.execute()

    split = project.validation.splits[0]
    columns = project.store.load_columns(sources, split)
    negative_weight, positive_weight = split.metadata.class_weights
    base_rate = positive_weight / (positive_weight + negative_weight / split.negative_rate)
    constant_loss = compute_log_loss(
        (np.full(len(labels), base_rate), labels, weights)
        for labels, weights in project.validation.iter_validation_labels(split)
    )
    summarize = partial(_summarize_column, project, split, base_rate, constant_loss)
    summaries = map_ordered(summarize, columns.items(), project.runtime.executor.get_worker_count(len(columns)))
    constant_summary = {"feature": "(constant)", "type": "", "levels": 1, "logloss": constant_loss, "gain": 0.0}
    tracked_summaries = project.runtime.progress.track_items("summarizing features", summaries, len(columns))
    return pa.Table.from_pylist([constant_summary, *tracked_summaries])


def _summarize_column(
    project: Project, split: Split, base_rate: float, constant_loss: float, named_column: tuple[str, Column]
) -> dict[str, Any]:
    name, column = named_column
    table = project.table
    with project.runtime.memory.reserve(BYTES_PER_CATEGORY * (column.cardinality or sum(table.partition_sizes))):
        loss = None if column.type == "multi" else _compute_encoding_loss(project, split, column, base_rate)
        distinct_values = [np.unique(get_flat_values(column[index])) for index in range(table.training_partition_count)]
        cardinality = len(np.unique(np.concatenate(distinct_values)))
    return {
        "feature": table.headers.get(name, name),
        "type": _TYPE_NAMES[column.type],
        "levels": cardinality,
        "logloss": loss,
        "gain": None if loss is None else 1 - loss / constant_loss,
    }


def _iter_role_masks(split: Split, role: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the index of each partition of `split` that has rows of `role`, and the mask of those rows."""
    for index in np.flatnonzero(split.count_rows(role)).tolist():
        yield index, split.read_roles(index) == role


def _compute_encoding_loss(project: Project, split: Split, column: Column, base_rate: float) -> float:
    """Return the validation log loss of the smoothed target encoding of `column`, which is binned if numeric."""
    bin_table = None
    cardinality = column.cardinality
    if column.type != "level":
        training_chunks = (column.read_array(index)[mask] for index, mask in _iter_role_masks(split, TRAIN))
        sample = binning.sample_values(training_chunks, sum(split.count_rows(TRAIN)))
        bin_table = binning.build_search_table(binning.compute_cuts(sample, BIN_COUNT))
        cardinality = BIN_COUNT + 1

    def read_codes(index: int, mask: np.ndarray) -> np.ndarray:
        values = column.read_array(index)[mask]
        return values if bin_table is None else binning.compute_bins(values, bin_table)

    positive_weights = np.full(cardinality, SMOOTHING_ROWS * base_rate)
    total_weights = np.full(cardinality, float(SMOOTHING_ROWS))
    for index, mask in _iter_role_masks(split, TRAIN):
        codes = read_codes(index, mask)
        labels = split.read_labels(index)[mask]
        weights = correct_weights(split.read_weights(index)[mask].astype(np.float64), labels, split.negative_rate)
        np.add.at(positive_weights, codes, weights * labels)
        np.add.at(total_weights, codes, weights)
    rates = np.divide(positive_weights, total_weights, out=positive_weights)
    scores = (rates[read_codes(index, mask)] for index, mask in _iter_role_masks(split, PREDICT))
    return project.validation.compute_loss(split, scores, "logloss")
