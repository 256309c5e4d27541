"""The result of `report` and `evaluate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from zoo.evaluation.bootstrap import BootstrapStatistics
from zoo.evaluation.breakdown import ValueMetrics
from zoo.evaluation.estimates import CandidateMetrics, estimate_candidate_metrics
from zoo.evaluation.gates import GateResult
from zoo.evaluation.group_auc import GroupAuc
from zoo.evaluation.segments import Segment, compute_segments

MAX_REPORTED_SHIFTS = 5


@dataclass(frozen=True)
class Promotion:
    """The `alias` of the registered model `name` points to `version`. It was at `previous_version`, if it existed."""

    name: str
    alias: str
    version: int
    previous_version: int | None

    def __str__(self) -> str:
        if self.version == self.previous_version:
            return f"models:/{self.name}@{self.alias} is already this model, version {self.version}."
        previous = f", replacing version {self.previous_version}" if self.previous_version else ""
        return f"Promoted: models:/{self.name}@{self.alias} is version {self.version}{previous}."

    def serialize(self) -> dict[str, Any]:
        """Return the promotion under its `--json` keys."""
        return {
            "name": self.name,
            "alias": self.alias,
            "version": self.version,
            "previous_version": self.previous_version,
        }


@dataclass(frozen=True)
class Judgement:
    """The metrics of a model and of those it is compared with, on `rows` labelled rows, and the gate results."""

    rows: int
    standings: list[CandidateMetrics]  # of the evaluated model, of the other models, and of a constant, in this order
    segments: list[Segment]
    moved: Sequence[tuple[Segment, Segment]] = ()  # each shifted segment in validation, and in the evaluated rows
    warnings: Sequence[str] = ()
    checks: Sequence[GateResult] = ()
    group_auc: GroupAuc | None = None  # its values are in the order of `standings`
    breakdown: Sequence[ValueMetrics] = ()  # of each model, for each value of the `by` columns
    promotion: Promotion | None = None

    @classmethod
    def from_statistics(cls, statistics: BootstrapStatistics) -> Self:
        """Estimate the overall and the per-segment metrics from `statistics`."""
        return cls(statistics.row_count, estimate_candidate_metrics(statistics), compute_segments(statistics))

    @property
    def passed(self) -> bool:
        """Whether every gate passed."""
        return all(check.passed for check in self.checks)

    def leaderboard(self) -> list[dict[str, Any]]:
        """Return a row for each model, with its log loss `difference` from the first and that value's 95% interval."""
        rows = []
        for index, candidate in enumerate(self.standings):
            low, difference, high = candidate.logloss_difference if index else (None, None, None)
            rows.append(
                {
                    "name": candidate.name,
                    "logloss": candidate.logloss.value,
                    "auc": candidate.auc.value,
                    "calibration": candidate.calibration.value,
                    "normalized_entropy": candidate.normalized_entropy.value,
                    **({"group_auc": self.group_auc.values[index]} if self.group_auc else {}),
                    "difference": difference,
                    "low": low,
                    "high": high,
                }
            )
        return rows

    def remarks(self) -> list[str]:
        """Return a sentence for each of the most significant segment shifts, each gate, and the promotion."""
        shifts = [
            f"Moved: {new.column} = {new.level!r}, log loss {old.logloss.value:.4f} to {new.logloss.value:.4f}."
            for old, new in self.moved[:MAX_REPORTED_SHIFTS]
        ]
        return [*shifts, *map(str, self.checks), *([str(self.promotion)] if self.promotion else [])]

    def summary(self) -> dict[str, Any]:
        """Return the content that `--json` prints."""
        shifts = [
            {"column": new.column, "level": new.level, "before": old.logloss.value, "now": new.logloss.value}
            for old, new in self.moved
        ]
        group = {"column": self.group_auc.column, "count": self.group_auc.group_count} if self.group_auc else None
        return {
            "rows": self.rows,
            "models": self.leaderboard(),
            "group": group,
            "by": [metrics.serialize() for metrics in self.breakdown],
            "moved": shifts,
            "warnings": self.warnings,
            "checks": [check.serialize() for check in self.checks],
            "passed": self.passed,
            "promotion": self.promotion.serialize() if self.promotion else None,
        }
