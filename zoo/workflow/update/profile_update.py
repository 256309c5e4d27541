"""Extends a model's profile and its sample of training rows, which scoring checks its input against."""

from dataclasses import replace

import numpy as np

from zoo.artifacts.model_records import TrainingCoverage
from zoo.artifacts.profile import (
    EMPTY_BIN,
    OTHER_BIN,
    UNSEEN_BIN,
    MagnitudeRange,
    Profile,
    count_bins,
)
from zoo.scoring.overlap import TrainingSample, hash_rows
from zoo.workflow.report_context import MAX_SAMPLE_CELLS
from zoo.workflow.update.new_data import iter_row_values
from zoo_featurestore.columns.column import PARTITION_ROWS, get_flat_values
from zoo_featurestore.dataset.parsed_files import ID_HASH
from zoo_featurestore.graph.new_columns import NewColumns, copy_arrays
from zoo_featurestore.storage.array_file import Pack, PackWriter


def count_profile_bins(profile: Profile, columns: NewColumns) -> dict[str, np.ndarray]:
    """Return the bin counts of the rows of `columns`, for each column of the parent's `profile`."""
    return {name: np.array(count_bins(columns.columns[name], lookup)) for name, lookup in profile.bin_lookups.items()}


def write_updated_profile(file: Pack, columns: NewColumns, coverage: TrainingCoverage, writer: PackWriter) -> None:
    """Write the profile in `file` to `writer`, extended by the rows of `columns` to those of `coverage`."""
    profile = Profile(file, columns.pipeline.raw_columns)
    distributions = dict(profile.record.columns)
    bin_lookups = {}
    new_share = columns.new_rows.row_count / coverage.row_count
    for name, validation_counts in count_profile_bins(profile, columns).items():
        column = columns.columns[name]
        distribution = distributions[name]
        bin_lookup = profile.bin_lookups[name]
        if dictionary := columns.pipeline.dictionaries.get(name):
            bin_lookup = bin_lookup.take(np.arange(len(dictionary) + 1), mode="clip")
            for values in column:
                codes = get_flat_values(values)
                bin_lookup[codes[bin_lookup[codes] == UNSEEN_BIN]] = OTHER_BIN
            bin_lookup[np.flatnonzero(np.diff(dictionary.to_arrays()["starts"]) == 0)] = EMPTY_BIN
            bin_lookups[name] = bin_lookup
            distribution = replace(distribution, cardinality=int((bin_lookup <= OTHER_BIN).sum()))
        elif distribution.magnitude and (magnitude := MagnitudeRange.from_chunks(column, ())):
            largest = max(magnitude.max_magnitude, distribution.magnitude.max_magnitude)
            distribution = replace(distribution, magnitude=replace(magnitude, max_magnitude=largest))
        # The stored counts are those of a sample, whose size is kept.
        old_counts = np.array(distribution.training_counts)
        new_counts = np.array(count_bins(column, bin_lookup)) * old_counts.sum() / validation_counts.sum()
        distributions[name] = replace(
            distribution,
            training_counts=np.rint(old_counts + new_share * (new_counts - old_counts)).astype(int).tolist(),
            validation_counts=validation_counts.tolist(),
            test_counts=[0] * len(old_counts),
        )
    copy_arrays(file, writer, bin_lookups)
    writer.meta |= replace(
        profile.record,
        columns=distributions,
        training_digests=coverage.file_digests,
        training_row_count=coverage.row_count,
    ).serialize()


def extend_training_sample(sample: TrainingSample, sampled_row_count: int, columns: NewColumns) -> TrainingSample:
    """Return a uniform sample of the `sampled_row_count` rows behind `sample` and of the rows of `columns`."""
    old_share = len(sample.hashes) / sampled_row_count
    max_size = max(len(sample.hashes), min(PARTITION_ROWS, MAX_SAMPLE_CELLS // len(sample.columns)))
    share = min(old_share, max_size / (sampled_row_count + columns.new_rows.row_count))
    generator = np.random.default_rng([sampled_row_count, *b"sample"])
    is_kept = generator.random(len(sample.hashes)) < share / old_share
    hashes = [sample.hashes[is_kept]]
    hashes_with_ids = [] if sample.hashes_with_ids is None else [sample.hashes_with_ids[is_kept]]
    for index, values in enumerate(iter_row_values(columns, sample)):
        is_sampled = generator.random(len(columns.new_rows.labels[index])) < share
        sampled_values = {name: column[is_sampled] for name, column in values.items()}
        hashes.append(hash_rows(sampled_values, sample.columns))
        if hashes_with_ids:
            hashes_with_ids.append(hash_rows(sampled_values, [*sample.columns, ID_HASH]))
    all_with_ids = np.concatenate(hashes_with_ids) if hashes_with_ids else None
    return TrainingSample(sample.columns, np.concatenate(hashes), all_with_ids)
