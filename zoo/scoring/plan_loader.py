"""Builds a model's compiled plan once it is worth its cost, so that loading and batch scoring do not pay for it."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from zoo.scoring.ensemble_step import EnsembleStep
from zoo.scoring.magnitude import MagnitudeCheck
from zoo.scoring.request import RequestScores, count_rows
from zoo.scoring.row_source import RowSource
lazy from zoo.scoring.plan.plan import ScoringPlan
lazy from zoo.scoring.plan.program import PlanMemoryError

REQUESTS_BEFORE_COMPILATION = 8


class PlanLoader:
    """Holds the `ScoringPlan` of the same parameters. It is thread-safe."""

    def __init__(
        self,
        sources: Sequence[RowSource],
        ensembles: Sequence[EnsembleStep],
        output: str,
        magnitude_check: MagnitudeCheck,
        max_bytes: int,
    ) -> None:
        self._sources = sources
        self._other_arguments = (ensembles, output, magnitude_check, max_bytes)
        self._plan: ScoringPlan | None = None
        self._is_pending = not any(source.pipeline.requires_history for source in sources)
        self._request_count = 0
        self._lock = threading.Lock()

    def with_sources(self, sources: Sequence[RowSource]) -> PlanLoader:
        """Return a loader of a new plan for `sources`."""
        return PlanLoader(sources, *self._other_arguments)

    def load_plan(self) -> ScoringPlan | None:
        """Return the plan, built on the first call, or None if the model replays history or the plan does not fit."""
        with self._lock:
            if self._is_pending:
                with suppress(PlanMemoryError):
                    self._plan = ScoringPlan(self._sources, *self._other_arguments)
                self._is_pending = False
        return self._plan

    def score_request(
        self, data: Any, context: Mapping[str, Any] | None, max_row_count: int, count_unseen: bool
    ) -> RequestScores | None:
        """Return `ScoringPlan.score_request` of the same parameters, or None while there is no plan."""
        if self._is_pending and 0 < (count_rows(data) or 0) <= max_row_count:
            self._request_count += 1
            if self._request_count > REQUESTS_BEFORE_COMPILATION and not self._lock.locked():
                self.load_plan()
        return self._plan.score_request(data, context, max_row_count, count_unseen) if self._plan else None
