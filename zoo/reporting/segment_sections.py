"""The sections on the loss by period and by segment, and on drift."""

import math
from itertools import groupby
from typing import Any

import numpy as np

from zoo.artifacts.profile import EMPTY_BIN, OTHER_BIN, SHARED_BIN_NAMES, UNSEEN_BIN, ColumnDistribution
from zoo.evaluation import held_out
from zoo.evaluation.bootstrap import MAX_PERIODS, Measure
from zoo.evaluation.segments import SIGNIFICANCE_Z_SCORE
from zoo.reporting.charts import Axis, Line, Plot, get_colour
from zoo.reporting.rendering import Section, format_percent
from zoo.reporting.report_data import ReportData
from zoo.scoring.drift_statistics import compute_total_variation, has_drifted
from zoo_featurestore.readers import times

MAX_ROWS = 15
MAX_COLUMNS = 25
_BIN_STYLES = [*(f"{get_colour(index)} pale" for index in range(OTHER_BIN)), "other", "ink pale", "empty"]


def build_periods(report: ReportData) -> Section | None:
    """Return the section with the loss and the rates of `report` over time, or None for fewer than two periods."""
    statistics = report.statistics
    if len(statistics.period_range) < 2:
        return None
    sums = statistics.periods
    indexes = np.flatnonzero(sums["weight"])

    def create_line(name: str, measure: Measure, style: str) -> Line:
        return Line(name, indexes, sums[measure][indexes] / sums["weight"][indexes], style, has_markers="main" in style)

    def format_tick(index: float) -> str:
        name = times.format_period(statistics.period_range[int(index)], statistics.period_unit)
        return f"{name[5:].replace('T', ' ')}h" if statistics.period_unit == "hour" else name

    losses = [create_line(name, ("loss", index), style) for index, name, style in report.iter_plotted_candidates()]
    losses.append(create_line("(constant)", ("loss", len(statistics.candidates) - 1), "baseline"))
    rates = [create_line("predicted", ("score", 0), "c0 main"), create_line("observed", "positive", "ink")]
    last_index = len(statistics.period_range) - 1
    x_axis = Axis(statistics.period_unit.title(), 0, last_index, format_tick, has_integer_ticks=True)
    plots = {
        title: Plot(lines, x_axis, Axis.from_values(y_title, [line.y for line in lines]))
        for title, y_title, lines in (("Log loss", "Log loss", losses), ("Predicted and observed", "Rate", rates))
    }
    return Section("Periods", "periods.html", {"plots": plots, "rows_per_period": statistics.row_count // len(indexes)})


def build_positive_rates(report: ReportData) -> Section | None:
    """Return the section with the positive rate in each training period of the first run of `report`, or None."""
    if not report.runs or "period counts" not in (rows := report.runs[0].run.rows()):
        return None
    periods, weights, positive_weights = rows["period counts"].astype(np.float64)
    spec = held_out.read_data_spec(report.runs[0].run)
    if len(periods) < 2 or not spec.time:
        return None
    unit = spec.time.period
    weights = positive_weights + (weights - positive_weights) / spec.negative_rate
    starts = np.arange(0, len(periods), math.ceil(len(periods) / MAX_PERIODS))
    rates = np.add.reduceat(positive_weights, starts) / np.add.reduceat(weights, starts)
    offsets = periods[starts] - periods[0]

    def format_tick(offset: float) -> str:
        return times.format_period(int(periods[0] + offset), unit)

    x_axis = Axis(unit.title(), 0, offsets[-1], format_tick, has_integer_ticks=True)
    y_axis = Axis("Positive rate", 0, 1.1 * rates.max(), format_percent)
    plot = Plot([Line("positive rate", offsets, rates, "ink", has_markers=True)], x_axis, y_axis)
    return Section("Positive rate", "positive_rates.html", {"plot": plot, "unit": unit})


def build_segments(report: ReportData) -> Section | None:
    """Return the section with one table for each segment column of `report`, or None if there are none."""
    segments = report.judgement.segments
    if not segments:
        return None
    columns = {name: list(group) for name, group in groupby(segments, lambda segment: segment.column)}
    max_rate = max(max(segment.observed, segment.predicted) for segment in segments)
    return Section("Segments", "segments.html", {"columns": columns, "max_rate": max_rate})


def build_shifted_segments(report: ReportData) -> Section | None:
    """Return the section on the segments that shifted since validation, or None unless `report` evaluates a run."""
    if report.kind != "evaluation" or not report.runs:
        return None
    context = {"pairs": report.judgement.moved[:MAX_ROWS], "z_score": SIGNIFICANCE_Z_SCORE}
    return Section("Segments that moved", "shifted_segments.html", context)


def build_differences(report: ReportData) -> Section | None:
    """Return the section on the segments where the first two models differ, or None unless `report` compares models."""
    if report.kind != "evaluation" or len(report.statistics.candidates) <= 2:
        return None
    segments = [segment for segment in report.judgement.segments if segment.has_significant_difference]
    segments.sort(key=lambda segment: -segment.difference.z_score)
    context = {"segments": segments[:MAX_ROWS], "z_score": SIGNIFICANCE_Z_SCORE}
    return Section("Where they differ", "differences.html", context)


def build_drift(report: ReportData) -> Section | None:
    """Return the section that compares the bin counts of `report` with its profile, or None for an empty profile."""
    rows = [_build_drift_row(name, column, report.bin_counts[name]) for name, column in report.columns.items()]
    rows.sort(key=lambda row: (row["has_drifted"], row["distance"]), reverse=True)
    context = {"rows": rows[:MAX_COLUMNS], "column_count": len(rows), "row_set": report.row_set}
    return Section("Drift", "drift.html", context) if rows else None


def _build_drift_row(name: str, column: ColumnDistribution, counts: np.ndarray) -> dict[str, Any]:
    training = np.array(column.training_counts)
    validation = np.array(column.validation_counts)
    unused_bin_names = [""] * (OTHER_BIN - len(column.bin_names))
    bin_names = [*column.bin_names, *unused_bin_names, *SHARED_BIN_NAMES.values()]
    rates = [
        (validation[index] / validation.sum(), counts[index] / counts.sum(), has_drifted(validation, counts, index))
        for index in (UNSEEN_BIN, EMPTY_BIN)
    ]
    return {
        "name": name,
        "distance": compute_total_variation(training, counts),
        "has_drifted": any(is_drifted for *_, is_drifted in rates),
        "rates": rates,
        "distributions": [
            list(zip(bin_names, _BIN_STYLES, histogram / histogram.sum(), strict=True))
            for histogram in (training, counts)
        ],
    }
