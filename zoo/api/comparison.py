"""Compares a model with its baselines on labelled rows, and tests the gate. `evaluate`, `run` and `update` share it."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from zoo.api.model_lookup import ModelLocation
from zoo.api.pages import write_page
from zoo.artifacts.coverage import read_coverage
from zoo.artifacts.stored_model import StoredModel
from zoo.config.overrides import Overrides
from zoo.evaluation import held_out
from zoo.evaluation.backtest.schedule import format_origin
from zoo.evaluation.compared_events import RefreshedScorers, refresh_scorers
from zoo.evaluation.external_predictions import ExternalPredictions
from zoo.evaluation.gates import GateEvidence, check_condition, check_gate_columns
from zoo.evaluation.judgement import Judgement
from zoo.evaluation.label_definition import resolve_labelling
from zoo.evaluation.labelled_file import FileEvaluation, MetricColumns
from zoo.evaluation.maturity import MaturityFilter
from zoo.evaluation.segments import compute_segments, find_shifted_segments
from zoo.reporting.page import render_evaluation_page
from zoo.scoring.drift import DriftMonitor
from zoo.scoring.loading import open_scorer
from zoo.scoring.overlap import describe_overlap_effect
from zoo.warning_categories import emit_warnings
from zoo.workspace.session import Workspace
from zoo_featurestore.dataset.maturity import format_time
from zoo_featurestore.errors import UserError
from zoo_featurestore.storage.array_file import PackWriter


@dataclass(frozen=True)
class LabelledRows:
    """The rows `data`, the `negative_rate` and `overrides` that define their labels, and the `events` to score with."""

    data: Any
    negative_rate: float | None = None
    overrides: Overrides = ()
    events: Any = None


@dataclass(frozen=True)
class ComparisonSettings:
    """The `baselines`, each a `ModelLocation` or another tool's predictions, and what to measure and to test."""

    baselines: Sequence[Any]
    conditions: Sequence[str]
    columns: MetricColumns
    # "report" marks a model that was trained on the rows. "refuse" raises for such a baseline, and compares time ranges
    # too. "none" is for rows that are held out by construction, where a sample's matches could only be false alarms.
    overlap_check: Literal["report", "refuse", "none"]
    training_warnings: Sequence[str] = ()  # on the rows that the model was updated with, and has adapted to


def compare_models(
    workspace: Workspace,
    model: ModelLocation,
    rows: LabelledRows,
    settings: ComparisonSettings,
    page_path: Path | None = None,
) -> Judgement:
    """Evaluate `model` on `rows` under `settings`, and write the HTML page to `page_path` if it is given."""
    locations = {
        index: entry for index, entry in enumerate([model, *settings.baselines]) if isinstance(entry, ModelLocation)
    }
    opened = _open_scorers(workspace, locations, rows.events)
    emit_warnings(opened.warnings)
    monitors = {index: DriftMonitor(scorer) for index, scorer in opened.scorers.items()}
    spec = resolve_labelling(list(opened.scorers.values()), rows.negative_rate, rows.overrides)
    if spec.time and spec.horizon_seconds and not spec.origin and opened.log_end is not None:
        spec = spec.model_copy(update={"origin": format_origin(opened.log_end, spec.time)})
    columns = replace(settings.columns, group=settings.columns.group or spec.group)
    check_gate_columns(settings.conditions, columns.by, columns.group)
    baselines = [
        monitors.get(index) or ExternalPredictions(baseline, monitors[0].scorer.spec, workspace.runtime, rows.data)
        for index, baseline in enumerate(settings.baselines, 1)
    ]
    has_time_limit = spec.time and (spec.horizon_seconds or spec.origin)
    maturity = MaturityFilter(spec) if has_time_limit else None
    with tempfile.TemporaryDirectory(prefix="zoo-") as directory, PackWriter(Path(directory)) as writer:
        evaluation = FileEvaluation(rows.data, spec, monitors[0], baselines, columns, maturity)
        statistics = evaluation.compute_statistics(workspace.runtime, writer)
        for note in evaluation.notes:
            workspace.log_message(note)
        judgement = replace(
            Judgement.from_statistics(statistics),
            rows=evaluation.row_count,
            group_auc=evaluation.compute_group_auc(statistics, workspace.runtime, Path(directory)),
            breakdown=evaluation.compute_breakdown(statistics),
        )
        overlaps = dict.fromkeys(monitors, "")
        if settings.overlap_check != "none":
            overlaps = {index: monitor.describe_overlap() for index, monitor in monitors.items()}
        if settings.overlap_check == "refuse":
            overlaps = _require_unseen_rows(monitors, overlaps, evaluation.first_time)
        means = [candidate.metrics.mean for candidate in statistics.candidates]
        warnings = _collect_warnings(judgement, monitors, overlaps, means)
        warnings = list(dict.fromkeys([*warnings, *settings.training_warnings]))
        evidence = GateEvidence(judgement.standings, warnings, overlaps, judgement.group_auc, judgement.breakdown)
        checks = [check_condition(condition, evidence) for condition in settings.conditions]
        judgement = replace(judgement, warnings=warnings, checks=checks)
        if model.run:
            validation_segments = compute_segments(held_out.compute_statistics([model.run]))
            judgement = replace(judgement, moved=find_shifted_segments(validation_segments, judgement.segments))
        if page_path:
            source = Path(rows.data).name if isinstance(rows.data, str | os.PathLike) else "a table"
            page = render_evaluation_page(statistics, judgement, monitors[0], model.run, source)
            write_page(workspace, page, page_path, [model.run] if model.run else [])
    return judgement


def describe_time_overlap(model: StoredModel, first_time: int) -> str:
    """Return the evidence that `model` was trained on rows at or after `first_time`, in seconds, or else ""."""
    last_times = (read_coverage(model, index).last_time for index in range(len(model.sources)))
    last_time = max((time for time in last_times if time is not None), default=None)
    if last_time is None or last_time < first_time:
        return ""
    return f"Its training rows extend to {format_time(last_time)}, and these start at {format_time(first_time)}"


def create_seen_baseline_error(model: StoredModel, evidence: str) -> UserError:
    """Return the refusal to gate against `model`, for the `evidence` that it was trained on the rows."""
    summary = model.run_summary
    return UserError(
        f"--against: {summary.name} ({summary.run_id[:8]}) has seen the held-out rows. {evidence}. "
        "The gate needs rows that neither model was trained on: add later rows."
    )


def _open_scorers(workspace: Workspace, locations: Mapping[int, ModelLocation], events: Any) -> RefreshedScorers:
    """Open each model with `events`, if they are given, and with an equal fraction of the memory budget."""
    runtime = workspace.runtime.limit_memory(workspace.runtime.memory.budget_bytes // len(locations))
    scorers = {index: open_scorer(location.directory, location.run, runtime) for index, location in locations.items()}
    return RefreshedScorers(scorers, [], None) if events is None else refresh_scorers(scorers, events, runtime)


def _require_unseen_rows(
    monitors: Mapping[int, DriftMonitor], overlaps: Mapping[int, str], first_time: int | None
) -> dict[int, str]:
    """Return `overlaps` with those of the time ranges, which a sample of rows can miss. Raise for a baseline's."""
    overlaps = dict(overlaps)
    for index, monitor in monitors.items():
        if not overlaps[index] and first_time is not None:
            overlaps[index] = describe_time_overlap(monitor.scorer.stored_model, first_time)
        if index and overlaps[index]:
            raise create_seen_baseline_error(monitor.scorer.stored_model, overlaps[index])
    return overlaps


def _collect_warnings(
    judgement: Judgement, monitors: Mapping[int, DriftMonitor], overlaps: Mapping[int, str], means: Sequence[float]
) -> list[str]:
    """Emit every warning, and return those that fail `no-warnings`, which a baseline's drift does not."""
    model_drift = monitors[0].describe_drift(means[0])
    warnings = [*describe_overlap_effect(overlaps[0]), *model_drift]
    baseline_drift = []
    for index, monitor in list(monitors.items())[1:]:
        name = judgement.standings[index].name
        if overlaps[index]:
            warnings.append(f"{overlaps[index]}, by {name}: the comparison is biased in its favour.")
        drift = monitor.describe_drift(means[index])
        baseline_drift += [f"Rival {name}: {message}" for message in drift if message not in model_drift]
    emit_warnings([*warnings, *baseline_drift])
    return warnings
