"""Detects scored rows that a model was trained on, from 64-bit hashes of a sample of its training rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from zoo.artifacts.run import Run
from zoo.artifacts.stored_model import StoredModel
from zoo_featurestore.columns.dictionary import Dictionary
from zoo_featurestore.dataset.table import ID_HASH
from zoo_featurestore.storage.array_file import Pack, PackWriter

EXPORT_FILE_NAME = "training.hashes"
MIN_OVERLAP_SHARE = 0.02


def hash_rows(values: Mapping[str, np.ndarray], columns: Sequence[str]) -> np.ndarray:
    """Hash the codes and numbers of each row's `columns` into an int32 pair. Exports store these hashes."""
    hashes = np.zeros(len(values[columns[0]]), np.uint64)
    for name in columns:
        column = values[name]
        if column.dtype.kind == "f":
            column = np.where(np.isnan(column), -0.1, column).astype(np.float64, copy=False).view(np.int64)
        hashes ^= hashes >> np.uint64(29)
        hashes += column.astype(np.uint64)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
    return hashes.view(np.int32).reshape(-1, 2)


@dataclass(frozen=True)
class TrainingSample:
    """Hashes of sampled training rows over `columns`, and, if the recipe has ids, over those and the id."""

    columns: list[str]
    hashes: np.ndarray
    hashes_with_ids: np.ndarray | None
    _indexes: dict[bool, tuple[Dictionary, float]] = field(default_factory=dict)

    @classmethod
    def from_run(cls, rows: Pack, model_columns: Sequence[str]) -> Self | None:
        """Hash the sample in a run's `rows` over `model_columns`. Return None if it has none of them."""
        columns = [name for name in model_columns if f"sample/{name}" in rows]
        if not columns:
            return None
        values = {name: rows[f"sample/{name}"] for name in (*columns, ID_HASH) if f"sample/{name}" in rows}
        hashes_with_ids = hash_rows(values, [*columns, ID_HASH]) if ID_HASH in values else None
        return cls(columns, hash_rows(values, columns), hashes_with_ids)

    @classmethod
    def from_export(cls, directory: Path) -> Self | None:
        """Read the sample of the export in `directory`. Return None if it has none."""
        path = directory / EXPORT_FILE_NAME
        if not path.exists():
            return None
        file = Pack.open(path)
        return cls(file.meta["columns"], file["hashes"], file.get("hashes with ids"))

    def write(self, directory: Path) -> None:
        """Store the sample in the export in `directory`."""
        with PackWriter(directory) as writer:
            writer.meta["columns"] = self.columns
            writer.add("hashes", self.hashes)
            if self.hashes_with_ids is not None:
                writer.add("hashes with ids", self.hashes_with_ids)
            writer.publish(directory / EXPORT_FILE_NAME)

    def get_index(self, use_ids: bool) -> tuple[Dictionary, float]:
        """Return the hash index, with the id if `use_ids`, and the probability that a new row matches by chance."""
        if use_ids not in self._indexes:
            size = len(self.hashes)
            index = Dictionary(8)
            repeat_counts = np.bincount(index.add(self.hashes))
            probability = float(repeat_counts[repeat_counts > 1].sum() + 1) / size
            if use_ids and self.hashes_with_ids is not None:
                index = Dictionary(8)
                index.add(self.hashes_with_ids)
                if len(index) == size:  # unique ids may restart in a new file, which gives each row one candidate
                    probability = float((repeat_counts * (repeat_counts - 1)).sum()) / size**2
            self._indexes[use_ids] = index, probability
        return self._indexes[use_ids]


def read_training_sample(run: Run) -> TrainingSample | None:
    """Return the hashed training sample of `run`, over the columns that its model reads."""
    if sample := TrainingSample.from_export(run.model):  # an updated run stores its merged sample beside its model
        return sample
    return TrainingSample.from_run(run.rows(), StoredModel.from_directory(run.model).sources[0].pipeline.raw_columns)


def describe_training_file(name: str) -> str:
    """Return the evidence of overlap for rows that come from the training file `name`."""
    return f"These rows were trained on ({name} is a training file)"


def describe_overlap_effect(overlap: str) -> list[str]:
    """Return the warning for the evidence `overlap`, or no warning if it is empty."""
    return [f"{overlap}, so their scores look better than new rows' will."] if overlap else []


class OverlapCounter:
    """Counts the rows that equal a row of `sample`, which was drawn from `training_row_count` rows."""

    def __init__(self, sample: TrainingSample, training_row_count: int) -> None:
        self.sample = sample
        self._sampled_share = len(sample.hashes) / training_row_count
        self._row_count = 0
        self._match_count = 0
        self._chance_match_count = 0.0

    def add_batch(self, values: Mapping[str, np.ndarray]) -> None:
        """Count the matches in one batch. `values` holds the sample's columns and, optionally, `ID_HASH`."""
        use_ids = ID_HASH in values and self.sample.hashes_with_ids is not None
        index, probability = self.sample.get_index(use_ids)
        hashes = hash_rows(values, [*self.sample.columns, ID_HASH] if use_ids else self.sample.columns)
        self._row_count += len(hashes)
        self._match_count += int((index.find(hashes) >= 0).sum())
        self._chance_match_count += probability * len(hashes)

    def describe_overlap(self) -> str:
        """Return the evidence that the rows were trained on, or "" if chance explains the matches."""
        chance_limit = 2 * self._chance_match_count + 10 * math.sqrt(self._chance_match_count)
        if self._match_count <= max(MIN_OVERLAP_SHARE * self._sampled_share * self._row_count, chance_limit):
            return ""
        return f"At least {self._match_count:,} of these rows were trained on"
