"""Validates a stored model's array files at load. A checksum detects corruption, but not malformed content."""

from collections.abc import Iterable, Mapping

import numpy as np

from zoo.artifacts.profile import BIN_COUNT, OTHER_BIN, Profile
from zoo.artifacts.stored_model import StoredModel, get_step_class
from zoo_featurestore.columns.column import open_columns, read_column_metadata
from zoo_featurestore.dataset.metadata import SplitMetadata
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.dataset.split import TRAIN, UNUSED
from zoo_featurestore.graph.stored_pipeline import StoredPipeline, StoredStep
from zoo_featurestore.storage.array_checks import check_array, check_dictionary, check_offsets, require_stored
from zoo_featurestore.storage.array_file import Pack

_CODED_TYPES = ("level", "multi")
_COLUMN_DTYPES = {"level": np.int32, "multi": np.int32, "number": np.floating, "time": np.int64}


def check_stored_model(model: StoredModel, files: Mapping[str, Pack]) -> None:
    """Raise `CorruptFileError` if an array in `files` has a shape, dtype or range that `model` cannot score with.

    Model plugins, encoders and per-period sums check their own arrays when they are restored.
    """
    for file in files.values():
        for name in file:
            if name.endswith("dictionary/data"):
                check_dictionary(file, name.removesuffix("data"))
    checked_steps: list[StoredStep] = []
    for source in model.sources:
        pipeline = source.pipeline
        table = files[pipeline.table_file]
        _check_raw_columns(table, pipeline.raw_columns, source.parse_data_spec())
        _check_profile(Profile(files[source.profile_file], pipeline.raw_columns), table)
        for name, step in pipeline.steps.items():
            if step not in checked_steps:
                _check_step(name, pipeline, files)
                checked_steps.append(step)
        if history_names := pipeline.list_history_files():
            partition_sizes = _check_split(files[pipeline.split_file])
            for name in history_names:
                if name.endswith(".rows"):
                    _check_history(files[f"{name.removesuffix('.rows')}.state"], files[name], partition_sizes)


def _check_step(name: str, pipeline: StoredPipeline, files: Mapping[str, Pack]) -> None:
    step = pipeline.steps[name]
    dependency_states = {other: files[pipeline.steps[other].state_file] for other in step.dependencies}
    feature = get_step_class(step.kind).parse(step.parameters, name)
    feature.check_state(files[step.state_file], dependency_states)
    if feature.requires_history:  # the pipeline defers this lookup, which validates its own arrays
        feature.lookup(files[step.state_file], dependency_states)


def _check_raw_columns(table: Pack, names: Iterable[str], spec: DataSpec) -> None:
    columns = read_column_metadata(table)
    for name in names:
        column_type = columns[name].type
        expected_type = spec.get_column_type(name)
        require_stored(column_type == expected_type, name, f"has type {column_type!r}, expected {expected_type!r}")
        if column_type in _CODED_TYPES:
            check_array(f"{name}/dictionary/data", table[f"{name}/dictionary/data"], shape=[None])


def _check_profile(profile: Profile, table: Pack) -> None:
    check_array("profile rows", np.array(profile.record.training_row_count), dtype=np.int64, shape=[], minimum=1)
    table_columns = read_column_metadata(table)
    for name, column in profile.columns.items():
        label = f"profile of {name}"
        bin_lookup = profile.bin_lookups[name]
        if table_columns[name].type in _CODED_TYPES:
            shape = table[f"{name}/dictionary/starts"].shape
            check_array(label, bin_lookup, dtype=np.uint8, shape=shape, maximum=BIN_COUNT - 1)
        else:
            check_array(label, bin_lookup, dtype=np.floating, shape=[None])
            require_stored(len(bin_lookup) < OTHER_BIN, label, f"has {len(bin_lookup)} cuts")
        for counts in (column.training_counts, column.validation_counts, column.test_counts):
            check_array(label, np.array(counts), dtype=np.int64, shape=[BIN_COUNT], minimum=0)


def _check_split(split: Pack) -> list[int]:
    """Validate the split of a model that replays history, and return the sizes of the partitions that it replays."""
    metadata = SplitMetadata.deserialize(split.meta)
    period_count = metadata.period_count
    check_array("periods", np.array(period_count), dtype=np.int64, shape=[], minimum=1, maximum=np.iinfo(np.int16).max)
    counts = check_array("counts", np.array(metadata.role_counts), dtype=np.int64, shape=[None, UNUSED + 1], minimum=0)
    sizes = counts.sum(axis=1)[: np.flatnonzero(counts[:, TRAIN])[-1] + 1].tolist()
    for index, size in enumerate(sizes):
        roles = check_array(
            "role", split.read_chunk("role", index), dtype=np.int8, shape=[size], minimum=0, maximum=UNUSED
        )
        require_stored((np.bincount(roles, minlength=UNUSED + 1) == counts[index]).all(), "role", "differs from counts")
        check_array("label", split.read_chunk("label", index), dtype=np.floating, shape=[size], minimum=0, maximum=1)
        check_array("weight", split.read_chunk("weight", index), dtype=np.floating, shape=[size], minimum=0)
        periods = split.read_chunk("period", index)
        check_array("period", periods, dtype=np.int16, shape=[size], minimum=0, maximum=period_count)
    return sizes


def _check_history(state: Pack, rows: Pack, partition_sizes: list[int]) -> None:
    """Validate the stored training rows of every column that `state` describes."""
    for name, column in open_columns(state, rows).items():
        for index, size in enumerate(partition_sizes):
            codes = check_array(
                f"{name}/codes", column.read_array(index), dtype=_COLUMN_DTYPES[column.type], shape=[None]
            )
            if column.type in _CODED_TYPES:
                check_array(f"{name}/codes", codes, minimum=0, maximum=column.cardinality - 1)
            if column.type == "multi":
                lengths = rows.read_chunk(f"{name}/lengths", index)
                check_array(f"{name}/lengths", lengths, dtype=np.integer, shape=[size])
                check_offsets(f"{name}/lengths", np.r_[0, np.cumsum(lengths)], len(codes))
                check_array(
                    f"{name}/values", rows.read_chunk(f"{name}/values", index), dtype=np.floating, shape=codes.shape
                )
            else:
                check_array(f"{name}/codes", codes, shape=[size])
        if dictionary := column.load_dictionary():
            require_stored(column.cardinality <= len(dictionary), name, "has a cardinality above its dictionary's size")
