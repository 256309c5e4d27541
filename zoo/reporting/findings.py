"""The sentences that summarize a page."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from zoo.evaluation.estimates import CandidateMetrics, Interval
from zoo.reporting.rendering import format_percent
from zoo.reporting.report_data import ReportData

MIN_POSITIVE_COUNT = 100
CALIBRATION_TOLERANCE = 0.03


@dataclass(frozen=True)
class Finding:
    """A sentence, and the CSS class that colours it."""

    style: Literal["better", "worse", "within"]
    text: str


def get_verdict(difference: Interval) -> str:
    """Return "worse", "better" or "within noise" for a `difference` in log loss."""
    if difference.low > 0:
        return "worse"
    return "better" if difference.high < 0 else "within noise"


def generate_findings(report: ReportData) -> Iterator[Finding]:
    """Yield the gate results of `report`, then its conclusions on accuracy and calibration."""
    judgement = report.judgement
    for check in judgement.checks:
        yield Finding("better" if check.passed else "worse", str(check))
    model, *other_models, constant = judgement.standings
    if get_verdict(constant.logloss_difference) != "worse":
        yield Finding("worse", f"{model.name} is not clearly better than a constant.")
    if other_models:
        yield _compare_models(model, min(other_models, key=lambda metrics: metrics.logloss.value))
    yield _describe_calibration(model.calibration, report.statistics.positive_rate)
    if miscalibrated := [segment for segment in judgement.segments if segment.is_miscalibrated]:
        worst = max(miscalibrated, key=lambda segment: segment.bias.z_score)
        yield Finding(
            "within",
            f"Predictions are miscalibrated in {len(miscalibrated)} of {len(judgement.segments)} segments, most "
            f"significantly {worst.column[:40]} = {worst.level[:40]} ({format_percent(worst.predicted)} predicted, "
            f"{format_percent(worst.observed)} observed).",
        )
    positive_count = report.statistics.positive_count
    if positive_count < MIN_POSITIVE_COUNT:
        yield Finding("within", f"Only {positive_count} rows are positive, so every estimate here is imprecise.")


def _compare_models(model: CandidateMetrics, other: CandidateMetrics) -> Finding:
    low, difference, high = map(abs, other.logloss_difference)
    verdict = get_verdict(other.logloss_difference)
    if verdict == "within noise":
        return Finding("within", f"{model.name} and {other.name} are within noise: {difference:.4f} apart in log loss.")
    margin = f"by {difference:.4f} in log loss ({min(low, high):.4f} to {max(low, high):.4f})"
    if verdict == "worse":
        return Finding("better", f"{model.name} beats {other.name} {margin}.")
    return Finding("worse", f"{other.name} beats {model.name} {margin}.")


def _describe_calibration(calibration: Interval, positive_rate: float) -> Finding:
    low, ratio, high = calibration
    if low <= 1 <= high or abs(ratio - 1) < CALIBRATION_TOLERANCE:
        mean_prediction = format_percent(ratio * positive_rate)
        return Finding("better", f"The mean prediction, {mean_prediction}, agrees with the observed rate.")
    return Finding("worse", f"Predictions are {abs(ratio - 1):.0%} too {'high' if ratio > 1 else 'low'} on average.")
