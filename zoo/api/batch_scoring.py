"""Scores one input in batches, with drift checks and optional current events, ranking and explanations."""

import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from zoo.api.model_lookup import ModelLocation
from zoo.scoring.batch import ScoredBatch
from zoo.scoring.drift import DriftMonitor
from zoo.scoring.loading import open_scorer
from zoo.scoring.scorer import Scorer
from zoo.warning_categories import emit_warnings
from zoo.workspace.output_workbook import check_workbook_rows
from zoo.workspace.session import Workspace
from zoo_featurestore.errors import UserError
from zoo_featurestore.graph.event_inputs import EventUpdate
from zoo_featurestore.readers import locate
from zoo_featurestore.storage.cache import Cache
lazy from zoo.scoring.current_events import list_rows_to_score, load_current_events, parse_as_of
lazy from zoo.scoring.explain import Explainer
lazy from zoo.scoring.ranking import TopRows, ValueReader

EXPECTED_VALUE_HEADER = "expected_value"


@dataclass(frozen=True)
class ScoringRequest:
    """Score with `model`, adding `contribution_count` contributions per row. `is_strict` makes a warning an error."""

    model: ModelLocation
    is_strict: bool
    contribution_count: int
    update: EventUpdate = field(default_factory=EventUpdate)
    limit: int | None = None  # keep only this many rows, the highest-ranked
    value_column: str | None = None  # rank by the probability times this column
    is_for_workbook: bool = False  # the rows must fit a worksheet

    @property
    def is_ranked(self) -> bool:
        """Whether the output is in descending order of score, and not in the order of the input."""
        return self.limit is not None or self.value_column is not None


@dataclass(frozen=True)
class _ScoringInput:
    scorer: Scorer
    rows: Any
    context: dict[str, str] | None  # the time of all rows, if they have none
    warnings: list[str]


def iter_scored_batches(
    workspace: Workspace,
    request: ScoringRequest,
    data: Any,
    report_warnings: Callable[[list[str]], object] = emit_warnings,
) -> Iterator[dict[str, Any]]:
    """Yield the output columns of `request` for `data`, then pass the drift warnings to `report_warnings`.

    If `data` is None, the rows are the model's eligible entities.
    """
    scoring_input = _prepare_input(workspace, request, data)
    scorer = scoring_input.scorer
    if request.is_for_workbook and request.limit is None:
        _check_row_count(scoring_input)
    monitor = DriftMonitor(scorer)
    explainer = Explainer(scorer) if request.contribution_count else None
    value_reader = ValueReader(scorer, request.value_column, data is not None) if request.value_column else None
    top_rows = TopRows(request.limit, workspace.runtime.memory) if request.is_ranked else None
    extra_columns = value_reader.row_columns if value_reader else ()
    batches = scorer.score_batches(scoring_input.rows, extra_columns=extra_columns, context=scoring_input.context)
    for batch in workspace.runtime.progress.track_items("scoring", batches, 0):
        monitor.add_batch(batch)
        columns = batch.raw_batch.read_ids(scorer.spec.id) | {scorer.spec.prediction_header: batch.probability}
        scores = batch.probability
        if value_reader:
            values = value_reader.read_values(batch)
            scores = batch.probability * values
            columns.setdefault(value_reader.name, pa.array(values, from_pandas=True))
            columns[EXPECTED_VALUE_HEADER] = pa.array(scores, from_pandas=True)
        if top_rows:
            indices = top_rows.select_candidates(scores)
            if not len(indices):
                continue
            columns = {name: column.take(indices) for name, column in columns.items()}
            scores = scores[indices]
            batch = _select_rows(batch, indices) if explainer else batch
        if explainer:
            columns |= explainer.get_top_contributions(batch, request.contribution_count)
        if top_rows:
            top_rows.add_rows(columns, scores)
        else:
            yield columns
    if not monitor.row_count:
        raise UserError(f"{data if isinstance(data, str | os.PathLike) else 'The table'} has no rows to score.")
    warnings = [*scoring_input.warnings, *monitor.get_warnings()]
    if request.is_strict and warnings:
        raise UserError(f"{' '.join(warnings)} Nothing was written; without --strict the rows are scored.")
    for ranked in top_rows.sort_rows().to_batches() if top_rows else ():
        yield dict(zip(ranked.column_names, ranked.columns, strict=True))
    report_warnings(warnings)


def _select_rows(batch: ScoredBatch, indices: np.ndarray) -> ScoredBatch:
    """Return the features and probabilities of the rows `indices` of `batch`, so that only those are explained."""
    parts = [
        replace(part, values={name: column[indices] for name, column in part.values.items()})
        for part in batch.column_batches
    ]
    return replace(batch, column_batches=parts, probability=batch.probability[indices])


def _prepare_input(workspace: Workspace, request: ScoringRequest, data: Any) -> _ScoringInput:
    """Load the model of `request` with its current events, and resolve the rows to score from `data`."""
    runtime = workspace.runtime
    scorer = open_scorer(request.model.directory, request.model.run, runtime)
    update = request.update
    if data is not None and update.is_empty:
        return _ScoringInput(scorer, data, None, [])
    directory = Path(tempfile.mkdtemp(dir=workspace.temporary_directory))
    events = load_current_events([source.pipeline for source in scorer.sources], update, runtime, directory)
    scorer = scorer.with_pipelines(events.pipelines)
    if data is None:
        cache = Cache(directory, directory, workspace.log_message)
        rows = list_rows_to_score(scorer.spec, events, update.as_of, cache, runtime)
        return _ScoringInput(scorer, rows, None, events.warnings)
    moves_cutoff = any(log.spec.cutoff for log in events.logs.values())
    context = _create_time_context(scorer, data, update.as_of, moves_cutoff) if update.as_of else None
    return _ScoringInput(scorer, data, context, events.warnings)


def _create_time_context(scorer: Scorer, data: Any, as_of: str, moves_cutoff: bool) -> dict[str, str] | None:
    """Return `as_of` as the time of every row of `data`. Raise `UserError` if it would have no effect."""
    time_spec = scorer.spec.time
    if time_spec is None or time_spec.column not in scorer.columns:
        problem = "the model reads no time from its rows. Give --events to move its cutoff, or remove --as-of"
    elif time_spec.column in locate.open_sources(data, Path(), scorer.spec, scorer.columns)[0].columns:
        problem = f"the rows have their own time in {time_spec.column!r}. Remove that column, or --as-of"
    else:
        parse_as_of(as_of, [time_spec])
        return {time_spec.column: as_of}
    if not moves_cutoff:
        raise UserError(f"--as-of cannot apply: {problem}.")
    return None


def _check_row_count(scoring_input: _ScoringInput) -> None:
    """Refuse more rows than a worksheet holds, before any is scored."""
    row_count = 0
    source = scoring_input.scorer.sources[0]
    for batch in source.read_raw_batches(scoring_input.rows, True, context=scoring_input.context):
        row_count += len(batch)
        check_workbook_rows(row_count)
