"""Scores the rows that follow each origin, and pools them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from zoo.artifacts.held_out_rows import HeldOutMetadata
from zoo.artifacts.run import Run
from zoo.evaluation.bootstrap import BootstrapStatistics, Candidate
from zoo.evaluation.labelled_file import FileEvaluation
from zoo.metrics import compute_metrics
from zoo.scoring.drift import DriftMonitor
from zoo.scoring.loading import open_scorer
from zoo.workflow.project import Project
from zoo.workspace.session import Workspace
from zoo_featurestore.dataset.entities import find_entity_column
from zoo_featurestore.dataset.negative_sampling import correct_weights
from zoo_featurestore.storage.array_file import Pack, PackWriter

CONSTANT_NAME = "(constant)"


@dataclass(frozen=True)
class ScoredOrigin:
    """The evaluated `rows` of one origin. The candidates of `statistics` are `runs`, and then the training rate."""

    origin: str
    runs: Sequence[Run]
    training_row_count: int
    row_count: int
    rows: Pack
    statistics: BootstrapStatistics


def score_origin(project: Project, origin: str, runs: Mapping[str, Run], data: Any) -> ScoredOrigin:
    """Score the labelled rows `data` with the stored models of `runs`, by candidate name, that `project` trained."""
    workspace = project.workspace
    runtime = workspace.runtime.limit_memory(workspace.runtime.memory.budget_bytes // len(runs))
    monitor, *baseline_monitors = (DriftMonitor(open_scorer(run.model, None, runtime)) for run in runs.values())
    spec = monitor.scorer.spec.model_copy(update={"group": find_entity_column(project.table)})
    writer = workspace.exit_stack.enter_context(PackWriter(workspace.temporary_directory))
    evaluation = FileEvaluation(data, spec, monitor, baseline_monitors)
    scored_candidates = evaluation.compute_statistics(workspace.runtime, writer).candidates
    rows = writer.open_unpublished()
    candidates = [
        replace(candidate, name=name, detail=run.plugin)
        for (name, run), candidate in zip(runs.items(), scored_candidates, strict=False)
    ]
    statistics = BootstrapStatistics(rows, [*candidates, _create_constant(rows, _compute_training_rate(project))])
    training_row_count = project.table.metadata.row_count
    return ScoredOrigin(origin, list(runs.values()), training_row_count, evaluation.row_count, rows, statistics)


def pool_origins(workspace: Workspace, origins: Sequence[ScoredOrigin]) -> BootstrapStatistics:
    """Return the sums of the trained models over the rows of all `origins`, which are spilled to `workspace`."""
    writer = workspace.exit_stack.enter_context(PackWriter(workspace.temporary_directory))
    group = origins[-1].statistics.group if all(origin.statistics.group for origin in origins) else None
    writer.meta |= HeldOutMetadata(group, {}).serialize()
    for name in ("label", "weight", "group"):
        for chunk in chain.from_iterable(origin.rows.iter_chunks(name) for origin in origins):
            writer.add(name, chunk, narrow=True)
    rows = writer.open_unpublished()

    def iter_scores(index: int) -> Iterator[np.ndarray]:
        return chain.from_iterable(origin.statistics.candidates[index].iter_chunks() for origin in origins)

    candidates = []
    for index, candidate in enumerate(origins[-1].statistics.candidates[: len(origins[-1].runs)]):
        metrics = compute_metrics(
            zip(iter_scores(index), rows.iter_chunks("label"), rows.iter_chunks("weight"), strict=True)
        )
        candidates.append(replace(candidate, metrics=metrics, iter_chunks=partial(iter_scores, index)))
    return BootstrapStatistics(rows, candidates)


def _compute_training_rate(project: Project) -> float:
    split = project.final_split
    class_weights = correct_weights(np.array(split.metadata.class_weights), np.arange(2), split.negative_rate)
    return float(class_weights[1] / class_weights.sum())


def _create_constant(rows: Pack, rate: float) -> Candidate:
    def iter_scores() -> Iterator[np.ndarray]:
        return (np.full(len(labels), rate) for labels in rows.iter_chunks("label"))

    metrics = compute_metrics(zip(iter_scores(), rows.iter_chunks("label"), rows.iter_chunks("weight"), strict=True))
    return Candidate(CONSTANT_NAME, "", metrics, iter_scores)
