"""The input checks for a run's own test rows, from what training stored."""

import numpy as np

from zoo.artifacts.profile import ColumnDistribution
from zoo.artifacts.provenance import read_provenance
from zoo.artifacts.run import Run
from zoo.artifacts.stored_model import StoredModel
from zoo.scoring.drift_statistics import describe_column_drift, describe_score_drift
from zoo.scoring.magnitude import describe_test_magnitudes
from zoo.scoring.overlap import OverlapCounter, describe_overlap_effect, describe_training_file, read_training_sample
from zoo_featurestore.dataset.table import ID_HASH, Table


def describe_test_overlap(run: Run, table: Table) -> str:
    """Return the evidence that `run` was trained on the test rows of `table`, or "" if there is none."""
    training_file_count = len(table.training_sources)
    training_digests = set(table.digests[:training_file_count])
    for source, digest in zip(table.test_sources, table.digests[training_file_count:], strict=True):
        if digest in training_digests:
            return describe_training_file(source.file.name if source.file else "the test table")
    test_rows = table.test_rows
    sample = read_training_sample(run) if test_rows else None
    if test_rows is None or sample is None:
        return ""
    counter = OverlapCounter(sample, sum(table.partition_sizes))
    has_ids = table.spec.id and not table.test_sources[0].has_implicit_row_ids
    columns = [*sample.columns, ID_HASH] if has_ids else sample.columns
    for index in test_rows.partitions:
        counter.add_batch({name: test_rows.columns[name].read_array(index) for name in columns})
    return counter.describe_overlap()


def check_test_rows(run: Run) -> list[str]:
    """Return the warnings for the test rows of `run`, from the stored bin counts and scores."""
    model = StoredModel.from_directory(run.model)
    columns: dict[str, ColumnDistribution] = {}
    for source in model.sources:
        for name, column in model.open_profile(source).columns.items():
            columns.setdefault(name, column)
    bin_counts = {name: np.array(column.test_counts) for name, column in columns.items()}
    row_count = 0
    score_sum = 0.0
    for chunk in run.scores().iter_chunks("test"):
        row_count += len(chunk)
        score_sum += float(chunk.sum())
    overlap = max(record.test_overlap for record in read_provenance(run))
    return [
        *describe_overlap_effect(overlap),
        *describe_column_drift(columns, bin_counts),
        *describe_test_magnitudes(columns),
        *describe_score_drift(score_sum / max(row_count, 1), row_count, run.mean),
    ]
