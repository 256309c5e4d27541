"""Batch scoring on a cluster: each input file is a partition, and the command concatenates the results."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pyarrow import parquet

from zoo.api.batch_scoring import ScoringRequest, iter_scored_batches
from zoo.execution.cluster import ClusterExecutor
from zoo.warning_categories import emit_warnings
from zoo.workspace.output import write_table
from zoo.workspace.session import Workspace
from zoo_featurestore.runtime.executor import RemoteFunction


@dataclass(frozen=True)
class _ScoredFile:
    output_path: Path
    warnings: list[str]


def score_on_cluster(workspace: Workspace, request: ScoringRequest, paths: Sequence[Path]) -> Iterator[dict[str, Any]]:
    """Yield the output columns of `request` for the files `paths`, in order, once all have been scored."""
    absolute_paths = [path.absolute() for path in paths]
    score_file = partial(_score_file, workspace, request, absolute_paths, workspace.temporary_directory)
    remote = RemoteFunction(lambda: score_file)
    results = ClusterExecutor(workspace).map_partitions(score_file, range(len(paths)), remote=remote)
    scored_files = list(workspace.runtime.progress.track_items("scoring", results, len(paths)))
    for scored_file in scored_files:
        emit_warnings(scored_file.warnings)
    for scored_file in scored_files:
        for batch in parquet.ParquetFile(scored_file.output_path).iter_batches():
            yield dict(zip(batch.column_names, batch.columns, strict=True))


def _score_file(
    workspace: Workspace, request: ScoringRequest, paths: Sequence[Path], output_directory: Path, index: int
) -> _ScoredFile:
    output_path = output_directory / f"{index}.parquet"
    warnings: list[str] = []
    write_table(iter_scored_batches(workspace, request, paths[index], warnings.extend), output_path)
    return _ScoredFile(output_path, [f"{paths[index].name}: {warning}" for warning in warnings])
