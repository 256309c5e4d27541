"""Measures and reads the record of which rows a model has been trained on."""

import numpy as np

from zoo.artifacts.model_records import TrainingCoverage
from zoo.artifacts.profile import ProfileRecord
from zoo.artifacts.stored_model import StoredModel
from zoo_featurestore.dataset.metadata import PeriodCounts
from zoo_featurestore.dataset.table import Table
from zoo_featurestore.readers.schema import TimeSpec
from zoo_featurestore.readers.times import SECONDS_PER_DAY
from zoo_featurestore.storage.array_file import Pack

_PERIOD_SECONDS = {"hour": 3600, "day": SECONDS_PER_DAY, "week": 7 * SECONDS_PER_DAY}


def measure_coverage(table: Table) -> TrainingCoverage:
    """Return the coverage of a model that is trained on all rows of `table`."""
    first_time = None
    last_time = None
    if table.spec.time:
        chunks = map(np.asarray, table.columns[table.spec.time.column])
        ranges = np.array([(times.min(), times.max()) for times in chunks])
        first_time = int(ranges.min())
        last_time = int(ranges.max())
    return TrainingCoverage(table.metadata.row_count, first_time, last_time, table.training_digests, [])


def read_coverage(model: StoredModel, source_index: int = 0) -> TrainingCoverage:
    """Return the coverage of source `source_index` of `model`. For format 1, its times are the bounds of periods."""
    source = model.sources[source_index]
    if source.coverage:
        return source.coverage
    profile = ProfileRecord.deserialize(Pack.open(model.file_paths[source.profile_file]).meta)
    time = source.parse_data_spec().time
    first_time = None
    last_time = None
    if time and time.period != "none":
        periods = read_period_counts(Pack.open(model.file_paths[source.pipeline.table_file]))
        first_time = compute_period_start(periods[0].period, time)
        last_time = compute_period_start(periods[-1].period + 1, time) - 1
    return TrainingCoverage(profile.training_row_count, first_time, last_time, profile.training_digests, [])


def read_period_counts(table_state: Pack) -> list[PeriodCounts]:
    """Return the training periods in `table_state`, of any format, in time order."""
    return [PeriodCounts(*counts) for counts in table_state.meta["periods"]]


def compute_period_start(period: int, time: TimeSpec) -> int:
    """Return the first second of `period`, an index as `compute_periods` gives it for the period length of `time`."""
    if time.period == "month":
        return int(np.datetime64(period, "M").astype("datetime64[s]").astype(np.int64))
    offset = 3 * SECONDS_PER_DAY if time.period == "week" else 0
    return period * _PERIOD_SECONDS[time.period] - offset
