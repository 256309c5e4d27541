"""Checks of one scoring input against a stored model's event logs, which need more than one batch."""

from collections.abc import Iterable, Sequence

from zoo_featurestore.errors import UserError
from zoo_featurestore.events import zones
from zoo_featurestore.features.base import Part
from zoo_featurestore.features.events.coverage import UNMATCHED_SHARE_KEY, KeyCoverage, UnmatchedKeyCounter
from zoo_featurestore.features.events.timeline import EventFeature, Timeline
from zoo_featurestore.graph.evaluator import Step
from zoo_featurestore.readers.raw_batch import RawBatch


def open_key_coverages(steps: Iterable[Step]) -> list[KeyCoverage]:
    """Return one `KeyCoverage` for each distinct log and first key among `steps`. Call it once per loaded model."""
    coverages: dict[tuple[str, tuple[str, str]], KeyCoverage] = {}
    for step in steps:
        feature = step.feature
        if isinstance(feature, EventFeature) and not isinstance(feature, Timeline):
            identity = (feature.events.digest, feature.keys[0])
            if identity not in coverages:
                reader = feature.open_reader(step.state, step.dependency_states)
                coverages[identity] = KeyCoverage(reader, step.state.meta.get(UNMATCHED_SHARE_KEY))
    return list(coverages.values())


class EventInputMonitor:
    """Call `update` with each batch of one input, then `finish`.

    A problem raises `UserError`. A model stored in format 1 keeps its scores, and reports by `get_warnings`.
    """

    def __init__(self, coverages: Sequence[KeyCoverage]) -> None:
        self._counters = [UnmatchedKeyCounter(coverage) for coverage in coverages]
        self._stale_warning: str | None = None

    def update(self, batch: RawBatch, part: Part) -> None:
        """Check one batch: `batch` as it was read, and `part` with the pipeline's columns."""
        required_kinds: set[str] = set()
        for counter in self._counters:
            counter.update(part)
            reader = counter.coverage.reader
            if not reader.events.row_time:
                continue
            required_kinds.update(reader.schema.required_time_kinds)
            if not reader.refuses_stale_rows:
                self._stale_warning = self._stale_warning or reader.describe_stale_rows(part)
        if required_kinds and (time := batch.source.spec.time):
            try:
                zones.check_time_kinds(required_kinds, zones.classify_times(batch, time), repr(time.column))
            except UserError as error:
                raise UserError(f"{batch.source.name}: {error}") from None

    def finish(self) -> None:
        """Raise `UserError` if no row of the input saw an event."""
        for counter in self._counters:
            if counter.coverage.unmatched_share is not None and (problem := counter.describe_problem()):
                raise UserError(problem)

    def get_warnings(self) -> list[str]:
        """Return, after `finish`, the problems that were not refused because the model is stored in format 1."""
        warnings = [f"Stale event history: {self._stale_warning}"] if self._stale_warning else []
        return [*warnings, *filter(None, (counter.describe_problem() for counter in self._counters))]
