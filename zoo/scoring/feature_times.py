"""The time of the newest data behind a model's features, from which a server reports their age."""

from collections.abc import Sequence
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from zoo.artifacts.coverage import read_coverage
from zoo.artifacts.stored_model import StoredModel
from zoo.scoring.row_source import RowSource
from zoo_featurestore.events.records import EPOCH
from zoo_featurestore.readers.schema import TimeSpec

TRAINING_ROWS = "training"


def read_feature_times(model: StoredModel, sources: Sequence[RowSource]) -> dict[str, float]:
    """Return the Unix time of the newest training row of `model`, and of the last event in each log of `sources`.

    Where several sources have an entry of one name, the oldest counts.
    """
    times: list[tuple[str, float]] = []
    for index, source in enumerate(sources):
        last_time = read_coverage(model, index).last_time
        if last_time is not None and source.spec.time:
            times.append((TRAINING_ROWS, _convert_to_unix_time(last_time, source.spec.time)))
        for coverage in source.key_coverages:
            events = coverage.reader.events
            last_event_time = _convert_to_unix_time(coverage.reader.schema.last_time + EPOCH, events.time)
            times.append((events.name or "events", last_event_time))
    return dict(sorted(times, reverse=True))


def _convert_to_unix_time(seconds: int, time: TimeSpec | None) -> float:
    """Return the Unix time of `seconds` since 1970 on the clock of the zone of `time`."""
    if time is None or time.zone == "UTC":
        return float(seconds)
    return datetime.fromtimestamp(seconds, UTC).replace(tzinfo=ZoneInfo(time.zone)).timestamp()
