"""Refuses to compare times that have a UTC offset with naive times, unless the recipe sets `time.zone`."""

from collections.abc import Collection, Iterable
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo_featurestore.errors import UserError
from zoo_featurestore.readers import times
from zoo_featurestore.readers.raw_batch import RawBatch, iter_raw_batches
from zoo_featurestore.readers.schema import TimeSpec
from zoo_featurestore.readers.source import Source
from zoo_featurestore.storage.array_file import PackWriter
from zoo_featurestore.storage.cache import Cache, compute_code_version, compute_content_key

AWARE = "aware"  # has a UTC offset or a zone, or counts from the epoch
NAIVE = "naive"
_MIN_TIME_LENGTH = 8  # a shorter cell among longer ones is a missing value, not a time without its offset
_ZERO_DIGITS = str.maketrans("123456789", "0" * 9)


def is_zone_declared(*specs: TimeSpec | None) -> bool:
    """Return True if the recipe sets `zone` in any of `specs`, even to its default."""
    return any(spec is not None and "zone" in spec.model_fields_set for spec in specs)


def classify_times(batch: RawBatch, spec: TimeSpec) -> set[str]:
    """Return which of `AWARE` and `NAIVE` occur in the column `spec.column` of `batch`.

    An offset makes a text longer, so the shortest and the longest cell stand for all of them.
    """
    cells = batch.batch[spec.column].drop_null()
    if not len(cells):
        return set()
    if pa.types.is_temporal(cells.type) or pa.types.is_nested(cells.type):
        return {AWARE if times.has_utc_offset(cells, spec) else NAIVE}
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        return {AWARE if spec.format == "epoch" else NAIVE}
    texts = cells.cast(pa.large_string())
    lengths = pc.binary_length(texts).to_numpy()
    indices = {lengths.argmax(), np.where(lengths < _MIN_TIME_LENGTH, lengths.max() + 1, lengths).argmin()}
    return {classify_time_text(texts[int(index)].as_py(), spec) for index in indices if lengths[index]}


def classify_time_text(text: str, spec: TimeSpec) -> str:
    """Return `AWARE` or `NAIVE` for the time `text`, in the format of `spec`."""
    return _classify_time_pattern(text.translate(_ZERO_DIGITS), spec)


@lru_cache(maxsize=256)
def _classify_time_pattern(pattern: str, spec: TimeSpec) -> str:
    return AWARE if times.has_utc_offset(pa.array([pattern]), spec) else NAIVE


def classify_file_times(sources: Iterable[Source], content_key: str, spec: TimeSpec, cache: Cache) -> list[str]:
    """Return the union of `classify_times` over `sources`. The result is stored in `cache` under `content_key`."""

    def build_state(state: PackWriter) -> None:
        batches = (batch for source in sources for batch in iter_raw_batches(source, [spec.column]))
        state.meta["time_kinds"] = sorted({kind for batch in batches for kind in classify_times(batch, spec)})

    key = compute_content_key("time kinds", compute_code_version(__name__), content_key)
    (state,) = cache.get_or_build(key, build_state, "zones")
    return state.meta["time_kinds"]


def check_time_kinds(log_kinds: Collection[str], other_kinds: Collection[str], other_name: str) -> None:
    """Raise `UserError` if the log's times and those of `other_name` mix `AWARE` and `NAIVE`."""
    if len({*log_kinds, *other_kinds}) < 2:
        return
    if len(log_kinds) > 1:
        problem = "some times in the event log have a UTC offset and others have none"
    elif AWARE in log_kinds:
        problem = f"the event log's times have a UTC offset or count from the epoch, and {other_name} has no offset"
    else:
        problem = f"{other_name} has a UTC offset or counts from the epoch, and the event log's times have no offset"
    raise UserError(
        f"{problem}, so later events could leak into a row. Write an offset in both, or set time.zone in [data] and "
        "in [events] to the zone of the times that have none, such as 'Europe/Paris' or 'UTC', and train again."
    )
