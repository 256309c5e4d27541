"""The sections on normalized entropy and group AUC, and on every value of the `--by` columns."""

from itertools import groupby

from zoo.reporting.rendering import Section
from zoo.reporting.report_data import ReportData


def build_ad_metrics(report: ReportData) -> Section:
    """Return the section with the normalized entropy of each model of `report`, and its group AUC if there is one."""
    group_auc = report.judgement.group_auc
    rows = [
        {
            "metrics": metrics,
            "style": report.get_style(index),
            "group_auc": group_auc.values[index] if group_auc else None,
        }
        for index, metrics in enumerate(report.judgement.standings[:-1])
    ]
    title = "Normalized entropy and group AUC" if group_auc else "Normalized entropy"
    return Section(title, "ad_metrics.html", {"rows": rows, "group_auc": group_auc})


def build_breakdown(report: ReportData) -> Section | None:
    """Return the section with one table for each `--by` column of `report`, or None if there is none."""
    columns = {name: list(rows) for name, rows in groupby(report.judgement.breakdown, lambda metrics: metrics.column)}
    return Section("By value", "breakdown.html", {"columns": columns}) if columns else None
