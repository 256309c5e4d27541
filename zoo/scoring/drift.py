"""The input checks of every scoring path: drift, and overlap with the training rows. See docs/scoring.md."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from zoo.artifacts.profile import BIN_COUNT, EMPTY_BIN, UNSEEN_BIN, Profile, assign_profile_bins
from zoo.artifacts.stored_model import StoredModel
from zoo.scoring.batch import ScoredBatch
from zoo.scoring.drift_statistics import MIN_ROW_COUNT, describe_column_drift, describe_score_drift
from zoo.scoring.magnitude import MagnitudeCheck
from zoo.scoring.overlap import OverlapCounter, TrainingSample, describe_overlap_effect, describe_training_file
from zoo_featurestore.columns.dictionary import get_key_buffers
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.dataset.table import ID_HASH, hash_ids
from zoo_featurestore.settings import normalize_name

MAX_ROWS_PER_CATEGORY = 20  # a column with fewer training rows per category has a high cardinality


class MonitoredModel(Protocol):
    """What `DriftMonitor` reads from a `Scorer`."""

    @property
    def stored_model(self) -> StoredModel:
        """The manifest."""

    @property
    def spec(self) -> DataSpec:
        """How the first source reads rows."""

    @property
    def profiles(self) -> Sequence[Profile]:
        """The profile of each source."""

    @property
    def training_sample(self) -> TrainingSample | None:
        """The hashes of sampled training rows, if they are available."""


class DriftMonitor[ScorerType: MonitoredModel]:
    """Accumulates the statistics of the batches that `scorer` scores in one call."""

    def __init__(self, scorer: ScorerType) -> None:
        self.scorer = scorer
        self.profile = scorer.profiles[0]
        self.row_count = 0
        # In an ensemble of several recipes, the first source that reads a column checks it.
        self._source_indexes: dict[str, int] = {}
        for index, profile in enumerate(scorer.profiles):
            for name in profile.columns:
                self._source_indexes.setdefault(name, index)
        self._columns = {name: scorer.profiles[index].columns[name] for name, index in self._source_indexes.items()}
        self.bin_counts = {name: np.zeros(BIN_COUNT, np.int64) for name in self._columns}
        self._magnitude_check = MagnitudeCheck(scorer.profiles)
        self._magnitude_counts: dict[str, np.ndarray] = {}
        sample = scorer.training_sample
        self._overlap_counter = OverlapCounter(sample, self.profile.record.training_row_count) if sample else None
        self._score_sum = 0.0
        self._last_batch: ScoredBatch | None = None
        self._is_training_file: dict[str, bool] = {}

    def add_batch(self, batch: ScoredBatch) -> dict[str, np.ndarray]:
        """Add the statistics of `batch`, and return each column's bin indexes."""
        self._last_batch = batch
        self.row_count += len(batch.raw_batch)
        self._score_sum += float(batch.probability.sum())
        self._count_overlap(batch)
        self._magnitude_check.add_counts(batch, self._magnitude_counts)
        column_bins = {}
        for name, index in self._source_indexes.items():
            values = batch.column_batches[index][name]
            bins = assign_profile_bins(values, self.scorer.profiles[index].bin_lookups[name])
            if index == 0 and self.scorer.spec.get_column_type(name) == "level" and (bins == UNSEEN_BIN).any():
                # If training had no empty cell, an empty cell has the code of an unseen category.
                offsets = get_key_buffers(batch.raw_batch.read_typed(name))[1]
                bins[np.diff(offsets) == 0] = EMPTY_BIN
            self.bin_counts[name] += np.bincount(bins, minlength=BIN_COUNT)
            column_bins[name] = bins
        return column_bins

    def get_warnings(self, mean_score: float | None = None) -> list[str]:
        """Return the overlap and drift warnings. `mean_score` replaces the unweighted mean of the scores."""
        return [*describe_overlap_effect(self.describe_overlap()), *self.describe_drift(mean_score)]

    def describe_drift(self, mean_score: float | None = None) -> list[str]:
        """Return the drift warnings. `mean_score` replaces the unweighted mean of the scores."""
        if mean_score is None:
            mean_score = self._score_sum / max(self.row_count, 1)
        event_warnings = self._last_batch.get_event_warnings() if self._last_batch else []
        # Validation rows keep the logged value of a fixed column, so their mean score is not comparable.
        has_fixed_columns = bool(self.scorer.spec.fixed)
        validation_mean = self.scorer.stored_model.run_summary.mean
        return [
            *event_warnings,
            *describe_column_drift(self._columns, self.bin_counts),
            *self._magnitude_check.describe_counts(self._magnitude_counts),
            *(() if has_fixed_columns else describe_score_drift(mean_score, self.row_count, validation_mean)),
        ]

    def describe_overlap(self) -> str:
        """Return the evidence that the rows were trained on, or "" if there is none."""
        for name, is_training_file in self._is_training_file.items():
            if is_training_file:
                return describe_training_file(name)
        if self._overlap_counter:
            return self._overlap_counter.describe_overlap()
        if any(counts[UNSEEN_BIN] for counts in self.bin_counts.values()):
            return ""
        for name, column in self.profile.columns.items():
            rate = column.validation_counts[UNSEEN_BIN] / sum(column.validation_counts)
            has_high_cardinality = MAX_ROWS_PER_CATEGORY * column.cardinality > self.profile.record.training_row_count
            if has_high_cardinality and name != self.scorer.spec.group and rate * self.row_count >= MIN_ROW_COUNT:
                return f"These rows seem to have been trained on (no {name!r} is new, against {rate:.0%} in validation)"
        return ""

    def _count_overlap(self, batch: ScoredBatch) -> None:
        source = batch.raw_batch.source
        if source.file and source.name not in self._is_training_file:
            digest = source.compute_digest()
            self._is_training_file[source.name] = any(
                digest in profile.record.training_digests for profile in self.scorer.profiles
            )
        if not self._overlap_counter:
            return
        columns = {name: batch.column_batches[0].values[name] for name in self._overlap_counter.sample.columns}
        id_columns = self.scorer.spec.id
        has_ids = id_columns and all(normalize_name(name) in batch.raw_batch.batch for name in id_columns)
        if has_ids and not source.has_implicit_row_ids:
            columns[ID_HASH] = hash_ids(batch.raw_batch, id_columns)
        self._overlap_counter.add_batch(columns)
