"""Estimates the memory that a fit needs, before it starts."""

from dataclasses import dataclass
from typing import Any

from zoo.artifacts.model_config import ENCODERS
from zoo.core.inputs import Partition
from zoo.core.model import Model
from zoo.core.spill_cache import compute_size_bytes
from zoo.training.loader import PartitionLoader
from zoo.training.sorted_loader import estimate_resident_row_bytes
from zoo_featurestore.columns.column import PARTITION_ROWS, get_flat_values
from zoo_featurestore.columns.sorting import SORT_BYTES_PER_ROW
from zoo_featurestore.runtime.memory import MB

BASE_BYTES = 16 * MB
USABLE_FRACTION = 15 / 16  # of the bytes available for partitions; the rest is allocator overhead
CHEAP_ENCODER_ROW_BYTES = 32
PARTITIONS_IN_FLIGHT = 5
BYTES_PER_PREDICTION = 24  # float64 probabilities: raw, corrected, and at the best step
CACHED_COPY_COUNT = 2.1  # the encoded partitions, and the layout that a model derives from them
DESTINATION_BYTES = 4  # a row's index after sorting
SORTED_PREDICTION_BYTES = 20
MULTI_VALUED_ENTRY_BYTES = 16


@dataclass(frozen=True)
class MemoryEstimate:
    """A fit needs `minimum_bytes`, and spills no partition if it has `requested_bytes`."""

    fixed_bytes: int  # everything but the cached partitions
    minimum_bytes: int
    requested_bytes: int
    caches_partitions: bool

    def compute_cache_bytes(self, reserved_bytes: int) -> int:
        """Return the part of `reserved_bytes` that is available for cached partitions."""
        return int(USABLE_FRACTION * max(0, reserved_bytes - self.fixed_bytes))


def estimate_fit_memory(
    model: Model[Any],
    input_form: str,
    loader: PartitionLoader,
    sample: Partition[Any],
    step_count: int,
    is_sorted: bool,
) -> MemoryEstimate:
    """Estimate the memory for `step_count` steps of `model` on the rows of `loader`, from a `sample` of them."""
    training_row_count = loader.training_row_count
    prediction_row_count = loader.prediction_row_count
    row_count = training_row_count + prediction_row_count
    is_cheap = ENCODERS[input_form].is_cheap
    row_bytes = CHEAP_ENCODER_ROW_BYTES if is_cheap else compute_size_bytes(sample) / len(sample)
    has_many_passes_per_step = input_form != "fields"
    caches_partitions = (step_count > 1 or has_many_passes_per_step) and not is_cheap

    in_flight_bytes = PARTITIONS_IN_FLIGHT * row_bytes * min(training_row_count, PARTITION_ROWS)
    in_flight_bytes += BYTES_PER_PREDICTION * prediction_row_count
    fixed_bytes = int(BASE_BYTES + loader.encoding.nbytes + in_flight_bytes + model.memory(training_row_count))
    minimum_bytes = fixed_bytes
    cached_row_bytes = CACHED_COPY_COUNT * row_bytes if caches_partitions or has_many_passes_per_step else 0

    if is_sorted:
        unspillable_bytes = _estimate_unspillable_bytes(loader)
        fixed_bytes += unspillable_bytes
        sorting_bytes = (SORT_BYTES_PER_ROW + 1) * row_count + unspillable_bytes
        training_peak_bytes = fixed_bytes + DESTINATION_BYTES * training_row_count
        minimum_bytes = max(training_peak_bytes, int(BASE_BYTES + in_flight_bytes + sorting_bytes))
        cached_row_bytes = estimate_resident_row_bytes(loader)

    requested_bytes = minimum_bytes + int(cached_row_bytes * row_count / USABLE_FRACTION)
    return MemoryEstimate(fixed_bytes, minimum_bytes, requested_bytes, caches_partitions)


def _estimate_unspillable_bytes(loader: PartitionLoader) -> int:
    """Return the bytes that a sorted fit never spills: the prediction rows' indexes, and multi-valued fields."""
    multi_valued_columns = (column for column in loader.columns.values() if column.type == "multi")
    entry_count = sum(
        len(values) + len(get_flat_values(values)) for column in multi_valued_columns for values in column
    )
    return SORTED_PREDICTION_BYTES * loader.prediction_row_count + MULTI_VALUED_ENTRY_BYTES * entry_count
