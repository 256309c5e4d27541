"""The sections on the quality of the predictions: leaderboard, curves and thresholds."""

from collections.abc import Sequence

import numpy as np

from zoo.evaluation.curves import ReliabilityCurve, ThresholdCurve
from zoo.reporting.charts import Axis, Line, Plot
from zoo.reporting.findings import get_verdict
from zoo.reporting.rendering import Section
from zoo.reporting.report_data import ReportData

FLAGGED_SHARES = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75)
MIN_CURVE_ROWS = 20  # precision over fewer flagged rows is too noisy to plot
MIN_THRESHOLD_ROWS = 10


def build_leaderboard(report: ReportData) -> Section:
    """Return the section that lists the candidates of `report` by log loss."""
    candidates = report.judgement.standings
    differences = [metrics.logloss_difference for metrics in candidates[: max(2, len(candidates) - 1)]]
    rows = [
        {
            "metrics": metrics,
            "is_reference": index == 0,
            "style": report.get_style(index),
            "detail": report.statistics.candidates[index].detail,
            "verdict": get_verdict(metrics.logloss_difference),
        }
        for index, metrics in sorted(enumerate(candidates), key=lambda pair: pair[1].logloss.value)
    ]
    return Section("Leaderboard", "leaderboard.html", {"rows": rows, "axis": Axis.from_values("", differences)})


def build_curves(report: ReportData) -> Section:
    """Return the section with the reliability, ROC, precision-recall and lift curves of `report`."""
    statistics = report.statistics
    reliability_lines = []
    roc_lines = []
    precision_lines = []
    lift_lines = []
    for index, name, style in report.iter_plotted_candidates():
        reliability = ReliabilityCurve.from_statistics(statistics, index)
        margins = 2 * reliability.standard_errors if index == 0 else ()
        reliability_lines.append(Line(name, reliability.predicted, reliability.observed, style, index == 0, margins))
        curve = ThresholdCurve.from_statistics(statistics, index)
        is_stable = curve.flagged_share * statistics.row_count >= min(MIN_CURVE_ROWS, statistics.row_count / 2)
        roc_lines.append(Line(name, np.r_[0, curve.false_positive_rate], np.r_[0, curve.recall], style))
        precision_lines.append(Line(name, curve.recall[is_stable], curve.precision[is_stable], style))
        lift_lines.append(Line(name, curve.flagged_share[is_stable], curve.lift[is_stable], style))
    limit = 1.05 * max(max(line.x.max(), line.y.max()) for line in reliability_lines)
    rate_axes = [Axis(title, 0, limit, "{:.3g}".format) for title in ("Mean prediction", "Observed rate")]
    roc_axes = [_create_share_axis(title) for title in ("False positive rate", "Recall")]
    context = {
        "legend": roc_lines,
        "reliability": Plot([*reliability_lines, Line("perfect", [0, limit], [0, limit], "baseline")], *rate_axes),
        "roc": Plot([*roc_lines, Line("chance", [0, 1], [0, 1], "baseline")], *roc_axes),
        "precision": _create_plot(precision_lines, "Recall", "Precision", statistics.positive_rate),
        "lift": _create_plot(lift_lines, "Rows flagged", "Lift", 1),
    }
    return Section("Curves", "curves.html", context)


def build_thresholds(report: ReportData) -> Section | None:
    """Return the section with the classification metrics of `report`'s first candidate, or None for too few rows."""
    curve = ThresholdCurve.from_statistics(report.statistics, 0)
    shares = [share for share in FLAGGED_SHARES if share * report.statistics.row_count >= MIN_THRESHOLD_ROWS]
    indexes = list(dict.fromkeys(int(np.abs(curve.flagged_share - share).argmin()) for share in shares))
    is_weighted = not np.isclose(curve.flagged_weight[-1], report.statistics.row_count)
    context = {"curve": curve, "indexes": indexes, "is_weighted": is_weighted}
    return Section("Thresholds", "thresholds.html", context) if indexes else None


def _create_share_axis(title: str) -> Axis:
    return Axis(title, 0, 1, "{:.0%}".format)


def _create_plot(lines: Sequence[Line], x_title: str, y_title: str, baseline: float) -> Plot:
    y_axis = Axis(y_title, 0, 1.05 * max(np.max(line.y) for line in lines), "{:.3g}".format)
    return Plot([*lines, Line("chance", [0, 1], [baseline, baseline], "baseline")], _create_share_axis(x_title), y_axis)
