"""Assembles a page from its sections. The page has no script, and its content security policy blocks every request.

To add a section, write a template in `templates/sections/` and a function that builds its `Section` from a
`ReportData`, and list that function in `SECTION_BUILDERS`.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from zoo.artifacts.run import Run
from zoo.evaluation import held_out
from zoo.evaluation.backtest.result import Backtest
from zoo.evaluation.bootstrap import BootstrapStatistics
from zoo.evaluation.judgement import Judgement
from zoo.evaluation.prediction_target import describe_target
from zoo.reporting import ad_metric_sections, backtest_sections, model_sections, quality_sections, segment_sections
from zoo.reporting.charts import get_colour
from zoo.reporting.findings import Finding, generate_findings
from zoo.reporting.rendering import Section, render_page
from zoo.reporting.report_data import ReportData, StyledRun, get_model_style
from zoo.scoring.drift import DriftMonitor

# In page order. A builder returns None if its section does not apply.
SECTION_BUILDERS: Sequence[Callable[[ReportData], Section | None]] = (
    quality_sections.build_leaderboard,
    ad_metric_sections.build_ad_metrics,
    ad_metric_sections.build_breakdown,
    segment_sections.build_shifted_segments,
    segment_sections.build_differences,
    quality_sections.build_curves,
    quality_sections.build_thresholds,
    segment_sections.build_periods,
    segment_sections.build_positive_rates,
    segment_sections.build_segments,
    model_sections.build_learning_curves,
    model_sections.build_importances,
    model_sections.build_agreement,
    segment_sections.build_drift,
    model_sections.build_settings,
)


def render_report_page(statistics: BootstrapStatistics, judgement: Judgement, runs: Sequence[Run]) -> str:
    """Return the HTML report on the held-out rows of `runs`, the candidates of `statistics` and `judgement`."""
    reference = runs[0]
    styled_runs = [
        StyledRun(run, statistics.candidates[index].name, get_model_style(index)) for index, run in enumerate(runs)
    ]
    names = {model.run.run_id: model.name for model in styled_runs}
    weights = {names.get(reference.members[member], ""): weight for member, weight in reference.weights.items()}
    columns = held_out.read_profile(reference).columns
    has_test_rows = any(sum(column.test_counts) for column in columns.values())
    bin_counts = {
        name: np.array(column.test_counts if has_test_rows else column.validation_counts)
        for name, column in columns.items()
    }
    description = (
        f"Recipe {reference.recipe}, validated on {reference.validation}. These rows are not among any model's "
        "training rows, but early stopping used them: later rows are the stricter test."
    )
    row_set = "test" if has_test_rows else "validation"
    target = describe_target(held_out.read_data_spec(reference))
    return _render_report(
        ReportData(
            "report", target, description, statistics, judgement, styled_runs, columns, bin_counts, row_set, weights
        )
    )


def render_evaluation_page(
    statistics: BootstrapStatistics, judgement: Judgement, monitor: DriftMonitor, run: Run | None, source_name: str
) -> str:
    """Return the HTML evaluation of `monitor`'s model on the file `source_name`. `run` is None for an export."""
    compared_count = len(statistics.candidates) - 2  # the compared models take the colours after the first
    styled_runs = [
        StyledRun(member, member.name, get_colour(index + compared_count if index else 0))
        for index, member in enumerate(held_out.include_members([run]) if run else [])
    ]
    summary = monitor.scorer.stored_model.run_summary
    description = f"On {source_name}. In validation it had log loss {summary.logloss:.4f} and AUC {summary.auc:.4f}."
    columns = monitor.profile.columns
    target = describe_target(monitor.scorer.spec)
    return _render_report(
        ReportData(
            "evaluation", target, description, statistics, judgement, styled_runs, columns, monitor.bin_counts, "new"
        )
    )


def render_backtest_page(backtest: Backtest, pooled: BootstrapStatistics, last_runs: Sequence[Run]) -> str:
    """Return the HTML report on `backtest`, with curves from the `pooled` rows and importances from `last_runs`."""
    first = backtest.origins[0].origin
    last = backtest.origins[-1].origin
    description = f"Refitted at {last}, on the labels known by then, and evaluated on what followed."
    if len(backtest.origins) > 1:
        description = (
            f"Refitted at {len(backtest.origins)} origins from {first} to {last}, each time on the labels known by "
            "then, and evaluated on what followed. Metrics are means over the origins; curves and thresholds pool "
            "their rows. Importances and training rates are those of the last fit."
        )
    judgement = Judgement(backtest.mean.row_count, backtest.mean.models, [], warnings=backtest.warnings)
    styled_runs = [StyledRun(run, run.name, get_model_style(0)) for run in last_runs]
    report = ReportData("backtest", backtest.target, description, pooled, judgement, styled_runs, {}, {}, "")
    sections = [
        quality_sections.build_leaderboard(report),
        backtest_sections.build_origins(report, backtest),
        quality_sections.build_curves(report),
        quality_sections.build_thresholds(report),
        segment_sections.build_positive_rates(report),
        model_sections.build_importances(report),
    ]
    return _render_sections(report, sections, backtest_sections.generate_findings(backtest))


def _render_report(report: ReportData) -> str:
    return _render_sections(report, [build_section(report) for build_section in SECTION_BUILDERS])


def _render_sections(report: ReportData, sections: Sequence[Section | None], findings: Iterable[Finding] = ()) -> str:
    return render_page(
        kind=report.kind,
        target=report.target,
        description=report.description,
        statistics=report.statistics,
        judgement=report.judgement,
        findings=[*generate_findings(report), *findings],
        sections=[section for section in sections if section],
    )
