"""Level frequencies, which weight a field's importance by its rows instead of by its many rare levels."""

from typing import NamedTuple

import numpy as np

from zoo.plugin import Fields, Layout, Partition

SAMPLE_ROW_COUNT = 1 << 15


class LevelFrequencies(NamedTuple):
    """The levels of one field that occur in the sample, and their relative frequencies, which sum to 1."""

    levels: np.ndarray
    frequencies: np.ndarray


def add_sample_counts(counts: np.ndarray, partition: Partition[Fields], total_row_count: int) -> None:
    """Add the weights of the sampled rows of `partition` to `counts`, float32 (levels,).

    The stride samples about `SAMPLE_ROW_COUNT` of the `total_row_count` rows in all partitions.
    """
    sample = slice(None, None, max(1, total_row_count // SAMPLE_ROW_COUNT))
    x = partition.x[sample]
    weight = partition.weight[sample]
    np.add.at(counts, x.levels.ravel(), weight.repeat(x.levels.shape[1]))
    for field in x.multi:
        np.add.at(counts, field.levels, weight.repeat(np.diff(field.starts)))


def compute_frequencies(counts: np.ndarray, layout: Layout) -> list[LevelFrequencies]:
    """Return the frequencies of the levels with nonzero `counts`, for each field of `layout`."""
    sampled_levels = np.flatnonzero(counts)
    levels_by_field = np.split(sampled_levels, np.searchsorted(sampled_levels, layout.offsets[1:-1]))
    return [
        LevelFrequencies(levels, counts[levels] / counts[levels].sum(dtype=np.float64)) for levels in levels_by_field
    ]
