"""The result of `backtest`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from zoo.evaluation.backtest.scoring import ScoredOrigin
from zoo.evaluation.estimates import CandidateMetrics, estimate_candidate_metrics
from zoo.evaluation.judgement import Judgement

MEAN = "mean"
_LOGGED_METRICS = ("logloss", "auc", "calibration", "validation_auc")


@dataclass(frozen=True)
class OriginMetrics:
    """The metrics on the rows that follow `origin`. For the mean over origins, counts are totals."""

    origin: str
    training_row_count: int
    row_count: int
    positive_count: int
    positive_rate: float
    models: list[CandidateMetrics]  # of the recipe, of each baseline, and of the training rate, in this order
    validation_aucs: list[float]  # of each of `models` but the last, in its own fit's validation

    @classmethod
    def from_origins(cls, name: str, origins: Sequence[ScoredOrigin]) -> Self:
        """Return the mean metrics of `origins`, under `name`."""
        # The last candidate is the evaluated rows' own rate, which production would not have.
        *models, _ = estimate_candidate_metrics(*(origin.statistics for origin in origins))
        runs_by_model = zip(*(origin.runs for origin in origins), strict=True)
        return cls(
            origin=name,
            training_row_count=sum(origin.training_row_count for origin in origins),
            row_count=sum(origin.row_count for origin in origins),
            positive_count=sum(origin.statistics.positive_count for origin in origins),
            positive_rate=fmean(origin.statistics.positive_rate for origin in origins),
            models=models,
            validation_aucs=[fmean(run.auc for run in runs) for runs in runs_by_model],
        )

    def list_model_rows(self) -> list[dict[str, Any]]:
        """Return `Judgement.leaderboard` of `models`, with each one's `validation_auc` after its `auc`."""
        leaderboard = Judgement(self.row_count, self.models, []).leaderboard()
        return [
            {key: row[key] for key in ("name", "logloss", "auc")} | {"validation_auc": validation_auc} | row
            for row, validation_auc in zip(leaderboard, [*self.validation_aucs, None], strict=True)
        ]

    def serialize(self) -> dict[str, Any]:
        """Return the JSON form."""
        return {
            "origin": self.origin,
            "training_rows": self.training_row_count,
            "rows": self.row_count,
            "positives": self.positive_count,
            "positive_rate": self.positive_rate,
            "models": self.list_model_rows(),
        }


@dataclass(frozen=True)
class Backtest:
    """What is predicted (`target`), the metrics at each of `origins`, oldest first, and their `mean`."""

    target: str
    origins: list[OriginMetrics]
    mean: OriginMetrics
    warnings: Sequence[str] = ()

    @classmethod
    def from_origins(cls, target: str, origins: Sequence[ScoredOrigin], warnings: Sequence[str]) -> Self:
        """Estimate the metrics of each of `origins` and their mean, with `target` and `warnings`."""
        metrics = [OriginMetrics.from_origins(origin.origin, [origin]) for origin in origins]
        return cls(target, metrics, OriginMetrics.from_origins(MEAN, origins), warnings)

    def leaderboard(self) -> list[dict[str, Any]]:
        """Return a row for each origin and model, and then a row for each model's mean."""
        return [
            {"origin": metrics.origin, "rows": metrics.row_count, "rate": metrics.positive_rate} | row
            for metrics in (*self.origins, self.mean)
            for row in metrics.list_model_rows()
        ]

    def summary(self) -> dict[str, Any]:
        """Return the content that `--json` prints."""
        return {
            "target": self.target,
            "origins": [metrics.serialize() for metrics in self.origins],
            "mean": self.mean.serialize(),
            "warnings": self.warnings,
        }

    def collect_metric_series(self) -> dict[str, list[float]]:
        """Return each metric by origin, and its mean as `mean_NAME`. A baseline's names start with its own."""
        series = defaultdict(list)
        for metrics in (*self.origins, self.mean):
            prefix = f"{MEAN}_" if metrics is self.mean else "origin_"
            series[f"{prefix}positive_rate"].append(metrics.positive_rate)
            for index, row in enumerate(metrics.list_model_rows()):
                model_prefix = f"{row['name'].strip('()')}." if index else ""
                for key in _LOGGED_METRICS:
                    if row[key] is not None:
                        series[f"{model_prefix}{prefix}{key}"].append(row[key])
        return dict(series)
