"""The sections on the models themselves: learning curves, importances, agreement and settings."""

import json
from collections import Counter

import numpy as np

from zoo.core.inputs import PAIR_SEPARATOR
from zoo.reporting.charts import Axis, Line, Plot
from zoo.reporting.column_descriptions import describe_columns
from zoo.reporting.rendering import Section
from zoo.reporting.report_data import ReportData

MAX_FEATURES = 12
MAX_CORRELATED_MODELS = 12


def build_learning_curves(report: ReportData) -> Section | None:
    """Return the section with a plot for each run of `report` that took several steps, or None."""
    plots = []
    for model in report.runs:
        run = model.run
        step_count = max(map(len, run.curves), default=0)
        if step_count < 2:
            continue
        lines = [
            Line(f"split {number}", np.arange(len(curve)) + 1, curve, model.style)
            for number, curve in enumerate(run.curves, 1)
        ]
        x_axis = Axis("Step", 1, max(step_count, run.steps), has_integer_ticks=True)
        y_axis = Axis.from_values("AUC" if run.metric == "auc" else "Log loss", run.curves)
        lines.append(Line("the refit's steps", [run.steps] * 2, [y_axis.low, y_axis.high], "baseline"))
        plots.append((model, Plot(lines, x_axis, y_axis)))
    return Section("Learning curves", "learning_curves.html", {"plots": plots}) if plots else None


def build_importances(report: ReportData) -> Section | None:
    """Return the section with the most important features and field pairs of the runs of `report`, or None."""
    rankings = []
    for model in report.runs:
        for subject, is_pair in (("features", False), ("field pairs", True)):
            importances = model.run.importance.items()
            values = {name: value for name, value in importances if (PAIR_SEPARATOR in name) == is_pair}
            if ranking := (+Counter(values)).most_common(MAX_FEATURES):
                descriptions = describe_columns(model.run)
                rows = [(name, descriptions.get(name), value / ranking[0][1]) for name, value in ranking]
                rankings.append((model, subject, rows))
    return Section("Importance", "importance.html", {"rankings": rankings}) if rankings else None


def build_agreement(report: ReportData) -> Section | None:
    """Return the section with the correlation matrix of the models of `report`, or None for one model."""
    names = [candidate.name for candidate in report.statistics.candidates[:-1]][:MAX_CORRELATED_MODELS]
    if len(names) < 2:
        return None
    matrix = report.statistics.compute_correlations()[: len(names), : len(names)]
    rows = [
        (name, report.get_style(index), [None if np.isnan(value) else value for value in matrix[index]])
        for index, name in enumerate(names)
    ]
    minimum = min(0.9, np.nan_to_num(matrix, nan=1).min())
    return Section("Agreement", "agreement.html", {"rows": rows, "minimum": minimum, "weights": report.member_weights})


def build_settings(report: ReportData) -> Section | None:
    """Return the section with the id and the parameters of each run of `report`, or None if there are none."""
    rows = []
    for model in report.runs:
        parameters = {key: value for key, value in model.run.params.items() if value not in (None, [])}
        rows.append((model, [f"{key} = {json.dumps(value)[:300]}" for key, value in parameters.items()]))
    return Section("Runs", "runs.html", {"rows": rows}) if rows else None
