"""Promotion gates: the conditions that a model must meet in `evaluate`, `run` and `update`."""

import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from zoo.evaluation.breakdown import ValueMetrics
from zoo.evaluation.estimates import CandidateMetrics
from zoo.evaluation.group_auc import GroupAuc
from zoo_featurestore.errors import UserError

MIN_SEGMENT_POSITIVES = 10  # observed or predicted; with fewer, a value's metrics are mostly noise
_NAMED_CONDITIONS = ("better", "not-worse", "no-warnings")
_SEGMENT_PREFIX = "segment_"
_METRICS = (
    *("logloss", "auc", "calibration", "normalized_entropy", "group_auc"),
    *("segment_logloss", "segment_calibration", "segment_normalized_entropy"),
)
_LIMIT_PATTERN = re.compile(rf"({'|'.join(_METRICS)})(<=?|>=?)(\d+\.?\d*|\.\d+)")
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class GateResult:
    """Whether the model `passed` one `condition`, and the `reason`."""

    condition: str
    passed: bool
    reason: str

    def __str__(self) -> str:
        return f"The gate {self.condition} {'passed' if self.passed else 'failed'}: {self.reason}."

    def serialize(self) -> dict[str, str | bool]:
        """Return the result under its `--json` keys."""
        return {"condition": self.condition, "passed": self.passed, "reason": self.reason}


@dataclass(frozen=True)
class GateEvidence:
    """What the conditions are tested on. The first of `candidates` is the model, and the last is the constant."""

    candidates: Sequence[CandidateMetrics]
    warnings: Sequence[str]
    overlaps: Mapping[int, str]  # by candidate index: the evidence that it was trained on the rows, or ""
    group_auc: GroupAuc | None
    breakdown: Sequence[ValueMetrics]


def parse_gate_conditions(gate: str | Sequence[str]) -> list[str]:
    """Return the conditions in `gate` in lower case and without spaces. Raise `UserError` for an invalid one."""
    texts = [gate] if isinstance(gate, str) else gate
    conditions = ["".join(text.lower().split()) for text in texts]
    for condition in conditions:
        if condition not in _NAMED_CONDITIONS and not _LIMIT_PATTERN.fullmatch(condition):
            raise UserError(
                f"--gate {condition}: write better, not-worse, no-warnings, or a limit in quotes, like 'auc>0.7', "
                f"on one of {', '.join(_METRICS)}."
            )
    return conditions


def check_gate_columns(conditions: Sequence[str], by_columns: Sequence[str], group_column: str | None) -> None:
    """Raise `UserError` if one of `conditions` needs `by_columns` or `group_column`, and it is not given."""
    for condition in conditions:
        if condition.startswith(_SEGMENT_PREFIX) and not by_columns:
            raise UserError(f"--gate {condition} needs --by COLUMN, the column whose values it tests.")
        if condition.startswith("group_auc") and not group_column:
            raise UserError(f"--gate {condition} needs --group COLUMN, since the recipe has no data.group.")


def check_condition(condition: str, evidence: GateEvidence) -> GateResult:
    """Test `condition` for the first candidate of `evidence` against every other model, or else the constant."""
    if evidence.overlaps[0]:
        return GateResult(condition, False, f"the rows are not held out. {evidence.overlaps[0]}")
    if match := _LIMIT_PATTERN.fullmatch(condition):
        metric, comparison, limit = match.groups()
        value, reason = _measure_metric(metric, comparison.startswith("<"), evidence)
        return GateResult(condition, value is not None and _COMPARISONS[comparison](value, float(limit)), reason)
    if condition == "no-warnings":
        warning_count = len(evidence.warnings)
        return GateResult(
            condition, not warning_count, "1 warning" if warning_count == 1 else f"{warning_count} warnings"
        )
    outcomes = []
    reasons = []
    for index, baseline in enumerate(evidence.candidates[1:-1] or evidence.candidates[-1:], 1):
        # Subtraction from 0.0 negates without producing -0.0.
        high, difference, low = (0.0 - value for value in baseline.logloss_difference)
        outcomes.append(high < 0 if condition == "better" else low <= 0)
        name = f"{baseline.name} (trained on these rows)" if evidence.overlaps.get(index) else baseline.name
        reasons.append(f"log loss minus that of {name} is {difference:+.5f}, 95% interval {low:+.5f} to {high:+.5f}")
    return GateResult(condition, all(outcomes), "; ".join(reasons))


def _measure_metric(metric: str, is_upper_limit: bool, evidence: GateEvidence) -> tuple[float | None, str]:
    """Return the value that a limit on `metric` applies to, or None if it is undefined, and its description."""
    if metric.startswith(_SEGMENT_PREFIX):
        return _measure_worst_segment(metric.removeprefix(_SEGMENT_PREFIX), is_upper_limit, evidence)
    if metric == "group_auc":
        assert evidence.group_auc
        value = evidence.group_auc.values[0]
        if value is None:
            return None, f"no value of {evidence.group_auc.column!r} has both classes"
    else:
        value = getattr(evidence.candidates[0], metric).value
    return value, f"{metric} is {value:.5f}"


def _measure_worst_segment(metric: str, is_upper_limit: bool, evidence: GateEvidence) -> tuple[float | None, str]:
    def get_value(segment: ValueMetrics) -> float:
        value = getattr(segment, metric)
        return math.inf if value is None else value

    segments = [segment for segment in evidence.breakdown if segment.model == evidence.candidates[0].name]
    tested = [
        segment
        for segment in segments
        if round(segment.sample_size * max(segment.observed, segment.predicted), 6) >= MIN_SEGMENT_POSITIVES
    ]
    if not tested:
        return None, f"no value of --by has {MIN_SEGMENT_POSITIVES} observed or predicted positives"
    worst = max(tested, key=get_value) if is_upper_limit else min(tested, key=get_value)
    extreme = "highest" if is_upper_limit else "lowest"
    reason = f"the {extreme} {metric} is {get_value(worst):.5f}, for {worst.column} = {worst.value!r}"
    if untested_count := len(segments) - len(tested):
        reason += f"; untested values, with under {MIN_SEGMENT_POSITIVES} positives: {untested_count}"
    return get_value(worst), reason
