"""The validation splits with their held-out rows. This is the only module that reads the labels of those rows."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import xxhash

from zoo.artifacts.held_out_rows import HeldOutMetadata
from zoo.config.validation import ValidationSpec
from zoo.metrics import compute_log_loss, compute_metrics
from zoo.workflow.report_context import ReportContextWriter
from zoo.workflow.validation_schemes import (
    DEFAULT_FOLD_COUNT,
    ValidationScheme,
    choose_scheme,
    describe_group_separation,
)
from zoo_featurestore.columns.column import PARTITION_ROWS
from zoo_featurestore.dataset.entities import find_entity_column
from zoo_featurestore.dataset.folds import PartitionArray, assign_folds
from zoo_featurestore.dataset.negative_sampling import correct_weights
from zoo_featurestore.dataset.parsed_files import LABEL, TEST_IDS, WEIGHT
from zoo_featurestore.dataset.split import PREDICT, TRAIN, Split
from zoo_featurestore.dataset.table import Table
from zoo_featurestore.errors import UserError
from zoo_featurestore.storage.array_file import Pack, PackWriter
from zoo_featurestore.storage.cache import compute_code_version, compute_content_key

MIN_REFIT_WINDOWS = 3
MAX_TREE_COUNT_FACTOR = 2.0
_FINGERPRINTED_ARRAYS = ("position", "label", "weight", "cross")


@dataclass(frozen=True)
class Validation:
    """The validation `splits`, and their held-out `rows`: a chunk for each split and partition that has some.

    Neither depends on the test file. See docs/storage.md.
    """

    splits: list[Split]
    description: str
    rows: Pack
    metadata: HeldOutMetadata

    @classmethod
    def from_table(cls, table: Table, spec: ValidationSpec, seed: int) -> Self:
        """Split the training rows of `table` as `spec` requests, with `seed` for every random choice."""
        scheme = choose_scheme(table, spec, seed)
        split_keys = [split.key for split in scheme.splits]
        key = compute_content_key("held out", split_keys, table.spec.prediction_header, compute_code_version(__name__))
        rows = table.cache.get_or_build(key, partial(_write_held_out_rows, table, scheme, seed), "rows")[0]
        return cls(scheme.splits, scheme.description, rows, HeldOutMetadata.deserialize(rows.meta))

    def get_largest_splits(self) -> list[Split]:
        """Return the splits that set the refit's step count: of expanding windows, those with most training rows."""
        if self.metadata.is_expanding:
            return self.splits[: max(MIN_REFIT_WINDOWS, len(self.splits) // 2)]
        return self.splits

    def compute_tree_count_factor(self, final_split: Split) -> float:
        """Return by how much a refit on `final_split` should exceed the tree count of purged validation fits.

        The best tree count grows about with the square root of the training rows, and a purge omits many of them.
        """
        largest_row_count = max(sum(split.count_rows(TRAIN)) for split in self.splits)
        return min(MAX_TREE_COUNT_FACTOR, math.sqrt(sum(final_split.count_rows(TRAIN)) / largest_row_count))

    def iter_validation_labels(self, split: Split) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the labels and the weights of the validation rows of `split`, for each partition that has some."""
        split_index = self.splits.index(split)
        for chunk_index, chunk_split_index in enumerate(self.metadata.split_indexes):
            if chunk_split_index == split_index:
                yield self.rows.read_chunk("label", chunk_index), self.rows.read_chunk("weight", chunk_index)

    def compute_loss(self, split: Split, scores: Iterable[np.ndarray], metric: str) -> float:
        """Return the log loss, or the negated AUC, of the `scores` of each partition's validation rows in `split`."""
        pairs = zip(scores, self.iter_validation_labels(split), strict=True)
        chunks = ((probabilities, labels, weights) for probabilities, (labels, weights) in pairs)
        return -compute_metrics(chunks).auc if metric == "auc" else compute_log_loss(chunks)

    def fetch_run_rows(self, table: Table) -> Pack:
        """Return the `rows` file of a run: the held-out rows, with the ids of the test rows of `table`."""
        if table.test_rows is None:
            return self.rows
        key = compute_content_key("run rows", self.rows.path.name, table.test_rows.key)
        return table.cache.get_or_build(key, partial(self._write_run_rows, table), "rows")[0]

    def _write_run_rows(self, table: Table, writer: PackWriter) -> None:
        assert table.test_rows
        for name in self.rows:
            for chunk in self.rows.iter_chunks(name):
                writer.add(name, chunk, narrow=True)
        for ids in table.test_rows.read_id_chunks():
            writer.add(TEST_IDS, ids)
        # The members of an ensemble must share their test rows too, so the fingerprint covers the test files.
        fingerprint = _compute_fingerprint(table.digests, self.rows, self.metadata.split_indexes)
        writer.meta |= replace(self.metadata, fingerprint=fingerprint).serialize()


def _write_held_out_rows(table: Table, scheme: ValidationScheme, seed: int, writer: PackWriter) -> None:
    """Write the arrays that `HeldOutMetadata` describes. Weights are corrected for `data.negative_rate`."""
    context = ReportContextWriter(table, scheme.splits[0], writer)
    context.write_training_sample()
    context.write_period_counts()
    entity_column = find_entity_column(table)  # the bootstrap resamples an entity's rows together
    split_indexes = []
    class_weights = np.zeros(2)
    for split_index, split in enumerate(scheme.splits):
        get_ensemble_folds = _assign_ensemble_folds(table, scheme, split_index, seed)
        for index in np.flatnonzero(split.count_rows(PREDICT)).tolist():
            rows = np.flatnonzero(split.read_roles(index) == PREDICT)
            labels = table.columns[LABEL].read_array(index)[rows]
            weights = table.columns[WEIGHT].read_array(index)[rows] if WEIGHT in table.columns else np.ones(len(rows))
            weights = correct_weights(weights, labels, table.spec.negative_rate)
            writer.add("position", index * PARTITION_ROWS + rows, narrow=True)
            writer.add("label", labels, narrow=True)
            writer.add("weight", weights, narrow=True)
            writer.add("cross", get_ensemble_folds(index)[rows], narrow=True)
            context.write_rows(index, rows)
            if entity_column and not table.spec.group:
                writer.add("group", table.columns[entity_column].read_array(index)[rows], narrow=True)
            class_weights += np.bincount(labels.astype(np.intp), weights, 2)
            split_indexes.append(split_index)
    if not class_weights.all():
        raise _create_split_error(table, f"The validation rows have no label {int(class_weights[0] > 0)}")
    if len(set(split_indexes)) < len(scheme.splits):
        raise _create_split_error(table, "A validation split has no rows")
    writer.meta |= HeldOutMetadata(
        group=entity_column,
        segment_names=context.segment_names,
        split_indexes=split_indexes,
        fingerprint=_compute_fingerprint(table.training_digests, writer.open_unpublished(), split_indexes),
        prediction_header=table.spec.prediction_header,
        latest_count=scheme.latest_count,
        is_expanding=scheme.is_expanding,
        is_aggregated=table.metadata.class_totals is not None,
    ).serialize()


def _assign_ensemble_folds(table: Table, scheme: ValidationScheme, split_index: int, seed: int) -> PartitionArray:
    """Return the folds by which an ensemble is cross-fitted on the validation rows of split `split_index`.

    The only split, or the earliest expanding window, has seeded folds. Later windows follow in time order, one fold
    each. In any other scheme each split is one fold. With a horizon, the label windows of neighbouring splits overlap,
    so all splits have seeded folds, which are grouped by entity.
    """
    if table.spec.horizon_seconds:
        return assign_folds(table, DEFAULT_FOLD_COUNT, seed, "ensemble")
    earlier_window_count = len(scheme.splits) - 1 - split_index
    if len(scheme.splits) == 1 or (scheme.is_expanding and not earlier_window_count):
        return assign_folds(table, DEFAULT_FOLD_COUNT, seed, "ensemble")
    fold = DEFAULT_FOLD_COUNT + earlier_window_count - 1 if scheme.is_expanding else split_index
    return lambda index: np.full(table.partition_sizes[index], fold)


def _create_split_error(table: Table, problem: str) -> UserError:
    remedy = "Increase validation.last_periods, or set validation.folds"
    if table.spec.group:
        remedy += ", or remove data.group"
    return UserError(f"{problem}{describe_group_separation(table)}. {remedy}.")


def _compute_fingerprint(file_digests: Sequence[str], rows: Pack, split_indexes: Sequence[int]) -> str:
    fingerprint = compute_content_key(file_digests)
    for chunk_index, split_index in enumerate(split_indexes):
        arrays = (rows.read_chunk(name, chunk_index).astype(np.float64) for name in _FINGERPRINTED_ARRAYS)
        digests = [xxhash.xxh3_64_hexdigest(array.data) for array in arrays]
        fingerprint = compute_content_key(fingerprint, split_index, *digests)
    return fingerprint
