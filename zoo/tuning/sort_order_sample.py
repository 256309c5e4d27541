"""A seeded sample of a split, encoded once, on which a sorted FTRL pass estimates the loss of any sort order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from zoo.core.inputs import Fields, Layout, Partition
from zoo.core.spill_cache import SpillCache, compute_size_bytes
from zoo.encoding.sort_keys import expand_sort_keys
from zoo.metrics import compute_log_loss
from zoo.training.loader import PartitionLoader
from zoo.training.sorted_pass import build_sort_key, compute_pass_order, create_pass_input
from zoo.training.spec import FitSpec
from zoo.workflow.fits import FitStore
from zoo_featurestore.columns.column import PARTITION_ROWS, concatenate_values
from zoo_featurestore.columns.ragged import Ragged
from zoo_featurestore.columns.sorting import SORT_BYTES_PER_ROW, SortKey
from zoo_featurestore.dataset.split import PREDICT
from zoo_featurestore.runtime.memory import MB

# The expected row counts of a sample, if the split has more.
MAX_TRAINING_ROWS = 3 << 16
MAX_VALIDATION_ROWS = 1 << 16
PROXY_PLUGIN = "ftrl_batch"  # ranks the orders for any model, which may itself be a thousand times slower
BYTES_PER_LEVEL = 25


def estimate_sample_memory(loader: PartitionLoader, column_count: int) -> int:
    """Return the peak bytes of a sample of `loader` with `column_count` sort columns: in building it, or in a pass."""
    probe = loader.load_training_sample()
    row_count = min(MAX_TRAINING_ROWS, loader.training_row_count) + min(
        MAX_VALIDATION_ROWS, loader.prediction_row_count
    )
    row_bytes = 3 * compute_size_bytes(probe) // len(probe) + 4 * column_count + SORT_BYTES_PER_ROW
    return 16 * MB + loader.encoding.nbytes + BYTES_PER_LEVEL * loader.encoding.layout.levels + row_count * row_bytes


class SortOrderSample:
    """A sample of the rows of the validation fit `spec` of `fits`, which can be sorted by any of `column_names`.

    Validation rows have label 0 and weight 0 in a pass, as in any sorted input. Their labels only measure its loss.
    """

    def __init__(self, fits: FitStore, spec: FitSpec, column_names: Sequence[str]) -> None:
        split = spec.split
        loader = fits.create_loader(spec)
        config = fits.create_model_config(spec)
        params = config.params if config.plugin == PROXY_PLUGIN else {}
        self._config = replace(config, plugin=PROXY_PLUGIN, params={**params, "sort_by": column_names}, seed_count=1)
        self._totals = loader.totals
        self._runtime = fits.runtime

        masks = _sample_rows(loader)
        chunks = []
        for index, mask in masks.items():
            self._runtime.progress.check_cancelled()
            if mask.any():
                weights = loader.get_training_weights(index)[mask]
                chunks.append(Partition(loader.encode_rows(index, mask), split.read_labels(index)[mask], weights))
        self._fields, self._layout = _compact_levels([chunk.x for chunk in chunks], loader.encoding.layout)
        self._labels = np.concatenate([chunk.label for chunk in chunks], dtype=np.float32)
        self._weights = np.concatenate([chunk.weight for chunk in chunks], dtype=np.float32)
        self._validation_labels, self._validation_weights = _sample_validation_labels(fits, loader, masks)

        def build_key(name: str) -> SortKey:
            column = fits.store.load_columns([name], split)[name]
            values = np.concatenate([column.read_array(index)[mask] for index, mask in masks.items()])
            return build_sort_key(column, lambda: [values])

        self._group_keys = {
            name: [build_key(member) for member in expand_sort_keys([name], fits.store, split)] for name in column_names
        }
        time_spec = fits.recipe.data.time
        self._time_keys = [build_key(time_spec.column)] if time_spec else []

    def compute_loss(self, sort_order: Sequence[str]) -> float:
        """Return the validation log loss of one pass of a new model over the rows sorted by `sort_order`."""
        group_keys = [key for name in sort_order for key in self._group_keys[name]]
        destinations, prediction_order = compute_pass_order(group_keys, self._time_keys, self._weights == 0)
        source_rows = np.empty_like(destinations)
        source_rows[destinations] = np.arange(len(source_rows))

        def load_partition(index: int) -> Partition[Fields]:
            rows = source_rows[index * PARTITION_ROWS : (index + 1) * PARTITION_ROWS]
            return Partition(self._fields[rows], self._labels[rows], self._weights[rows])

        data = create_pass_input(len(source_rows), self._totals, load_partition, self._runtime, SpillCache(0))
        model = self._config.create_model(self._layout)
        probabilities = self._config.correct_probabilities(np.asarray(next(model.fit(data, range(1)))))
        labels = self._validation_labels[prediction_order]
        return compute_log_loss([(probabilities, labels, self._validation_weights[prediction_order])])


def _sample_rows(loader: PartitionLoader) -> dict[int, np.ndarray]:
    """Return the mask of the sampled rows for each partition of `loader` with training or validation rows."""
    split = loader.split
    training_rate = MAX_TRAINING_ROWS / loader.training_row_count
    validation_rate = MAX_VALIDATION_ROWS / loader.prediction_row_count
    masks = {}
    for index in sorted({*loader.training_row_counts, *loader.prediction_partitions}):
        is_training = loader.get_training_weights(index) > 0
        is_validation = split.read_roles(index) == PREDICT
        draws = np.random.default_rng([split.seed, index, *b"order"]).random(len(is_training))
        masks[index] = np.where(is_validation, draws < validation_rate, is_training & (draws < training_rate))
    return masks


def _sample_validation_labels(
    fits: FitStore, loader: PartitionLoader, masks: Mapping[int, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels and the weights of the validation rows that `masks` select."""
    label_chunks = []
    weight_chunks = []
    chunks = fits.splits.validation.iter_validation_labels(loader.split)
    for index, (labels, weights) in zip(loader.prediction_partitions, chunks, strict=True):
        is_sampled = masks[index][loader.split.read_roles(index) == PREDICT]
        label_chunks.append(labels[is_sampled])
        weight_chunks.append(weights[is_sampled])
    return np.concatenate(label_chunks), np.concatenate(weight_chunks)


def _compact_levels(chunks: Sequence[Fields], layout: Layout) -> tuple[Fields, Layout]:
    """Concatenate `chunks` and drop the unused levels of `layout`, so that a model's size follows the sample's."""
    levels = np.concatenate([chunk.levels for chunk in chunks])
    field_chunks = zip(*(chunk.multi for chunk in chunks), strict=True)
    multi_valued = [cast(Ragged, concatenate_values(field)) for field in field_chunks]
    is_used = np.zeros(layout.levels, bool)
    for used_levels in (layout.offsets[:-1], levels, *(field.levels for field in multi_valued)):
        is_used[used_levels] = True
    new_levels = is_used.cumsum(dtype=np.int32) - 1
    sizes = np.diff(new_levels[layout.offsets[:-1]], append=new_levels[-1] + 1)
    renumbered = tuple(replace(field, levels=new_levels[field.levels]) for field in multi_valued)
    return Fields(new_levels[levels], renumbered), replace(layout, sizes=tuple(sizes.tolist()))
