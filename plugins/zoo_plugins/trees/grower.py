"""Grows a tree in rounds. Each round splits several of the best leaves, in one pass over the partitions."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from zoo.kernels import aligned, run_parallel
from zoo.plugin import Binned, Input, Layout
from zoo_plugins.trees import gradients, histogram, splitting
from zoo_plugins.trees.forest import Forest
from zoo_plugins.trees.params import MAX_READER_COUNT, HistogramPlan
from zoo_plugins.trees.records import LANES, NODE_DTYPE, SPLIT_SETTINGS_DTYPE

MIN_RELATIVE_GAIN = 0.25  # a split with less than this fraction of the best gain is deferred to a later round
MIN_CELLS_PER_WORKER = 1 << 22  # rows x lanes; less work takes less time than waking another thread


def _find_varying_features(data: Input[Binned]) -> np.ndarray:
    """Return the indices of the features that have more than one bin in `data`."""
    minima = []
    maxima = []
    for partition in data:
        minima.append(partition.x.bins.min(axis=1))
        maxima.append(partition.x.bins.max(axis=1))
    return np.flatnonzero(np.min(minima, axis=0) < np.max(maxima, axis=0)).astype(np.int32)


class TreeGrower:
    """The buffers of one fit on `data`. Threads divide the partitions, and then the features of a partition.

    A *reader* is a thread that processes whole partitions and has separate histograms.
    """

    def __init__(self, params: Any, layout: Layout, data: Input[Binned]) -> None:
        params = params.resolve_tree_defaults(data.rows, data.base_rate, len(layout.sizes))
        self.params = params
        self.data = data
        self.packed_gradients = [np.empty(row_count, np.int64) for row_count in data.sizes]  # 0 for an unsampled row
        self._features = _find_varying_features(data)
        self._bin_counts = np.array(layout.sizes, np.int32)
        plan = HistogramPlan.from_params(params, layout, data.rows, len(self._features))
        self._plan = plan
        self._interleaved = None
        if plan.uses_subtraction:
            self._interleaved = data.derive(partial(histogram.interleave_features, self._features))
        self._tree = np.zeros(2 * plan.max_leaves - 1, NODE_DTYPE)
        self._settings = np.zeros(1, SPLIT_SETTINGS_DTYPE)
        self._settings["uses_subtraction"] = plan.uses_subtraction
        self._settings["max_depth"] = params.depth
        self._settings["min_leaf"] = params.min_leaf
        self._settings["max_cuts"] = params.cuts
        self._settings["inherit"] = params.inherit
        self._row_orders = [np.empty(row_count, np.uint16) for row_count in data.sizes]
        self._spans = np.zeros((len(data), len(self._tree), 2), np.int32)
        self._node_features = np.full((len(self._tree), plan.group_count * LANES), -1, np.int32)
        self._node_features[:, : plan.features_per_node] = self._features[: plan.features_per_node]
        self._cumulative_histograms = aligned((plan.slot_count, plan.group_count, plan.bin_count * LANES), np.int64)
        self._search_buffers = [splitting.allocate_search_buffers() for _ in range(MAX_READER_COUNT)]
        self._worker_count = 0
        self.update_worker_count()

    def update_worker_count(self) -> None:
        """Reallocate the per-reader buffers if `data.threads` has changed the useful number of workers."""
        plan = self._plan
        cell_count = self.data.rows * plan.group_count * LANES
        worker_count = max(1, min(self.data.threads, cell_count // MIN_CELLS_PER_WORKER))
        if worker_count == self._worker_count:
            return
        self._worker_count = worker_count
        self._reader_count = min(worker_count, len(self.data), MAX_READER_COUNT)
        shape = (self._reader_count, plan.max_histograms_per_round, plan.group_count, plan.bin_count * LANES)
        self._histograms = aligned(shape, np.int64)
        self._histograms.fill(0)
        self._row_buffers = np.empty((self._reader_count, max(self.data.sizes)), np.uint16)

    def map_partitions[R](self, function: Callable[[int, int], R]) -> list[R]:
        """Return `function(partition index, reader index)` for each partition, in partition order."""
        if self._reader_count == 1:
            return [function(index, 0) for index in range(len(self.data))]
        results = {}
        pending_indices = iter(range(len(self.data)))

        def run_reader(reader: int) -> None:
            try:
                for index in pending_indices:
                    results[index] = function(index, reader)
            finally:
                deque(pending_indices, 0)  # after an exception, exhausting the iterator stops the other readers

        run_parallel(self._reader_count, run_reader)
        return [results[index] for index in range(len(self.data))]

    def grow_tree(self, logits: Sequence[np.ndarray], gradient_norm: float, seed: int) -> Forest:
        """Return one tree, a Newton step from each partition's `logits`. `gradient_norm` is their total Σ |g|."""
        scale = gradients.PACKED_GRADIENT_NORM / gradient_norm
        unit = scale * self.data.weight / self.data.rows  # the packed value of a gradient of 1 at the mean row weight
        self._initialize_root(logits, scale, max(1.0, self.params.l2 * unit), seed)
        self._settings["cut_penalty"] = np.inf if self.params.cut_penalty is None else self.params.cut_penalty * unit
        node_count = 1
        parents = np.zeros(0, np.int64)
        histogram_nodes = np.zeros(1, np.int64)
        while node_count < len(self._tree):
            self._find_splits(parents, histogram_nodes, node_count, seed)
            parents = self._select_leaves(node_count)
            if not len(parents):
                break
            smaller_children = np.empty_like(parents)
            splitting.split_nodes(self._tree, parents, node_count, self._settings, smaller_children)
            if self._plan.uses_subtraction:
                histogram_nodes = smaller_children
            else:
                histogram_nodes = np.arange(node_count, node_count + 2 * len(parents))
            node_count += 2 * len(parents)
        return Forest.from_node_records(self._tree[:node_count], unit)

    def _initialize_root(self, logits: Sequence[np.ndarray], scale: float, l2: float, seed: int) -> None:
        """Sample the rows, pack their gradients, and reset the tree to a root that contains them."""
        # The cap leaves hundreds of rows, so that Σ |g| stays near its expectation and cannot overflow.
        min_magnitude = gradients.PACKED_GRADIENT_NORM * min(self.params.thinning / self.data.rows, 1 / 256)

        def pack_partition(index: int, reader: int) -> int:
            partition = self.data[index]
            sampled_count, partition_sums = gradients.pack_gradients(
                logits[index],
                partition.label,
                partition.weight,
                scale,
                self.params.row_sample,
                min_magnitude,
                gradients.hash_counter(~seed, index),
                self.packed_gradients[index],
                self._row_orders[index],
            )
            self._spans[index, 0, 1] = sampled_count
            return int(partition_sums)

        sums = sum(self.map_partitions(pack_partition))
        g, h = gradients.unpack_sums(sums)
        self._tree.view(np.uint8).fill(0)
        self._tree["sums"][0] = sums
        self._tree["value"][0] = g / (h + l2)
        self._settings["seed"] = seed
        self._settings["l2"] = l2

    def _find_splits(self, parents: np.ndarray, histogram_nodes: np.ndarray, node_count: int, seed: int) -> None:
        """Find the best split of each child of `parents`, or of the root if `parents` is empty."""
        plan = self._plan
        if plan.features_per_node < len(self._features):
            first_node = node_count - max(1, 2 * len(parents))
            is_compact = not plan.uses_subtraction
            splitting.sample_features(
                self._features, plan.features_per_node, is_compact, seed, self._node_features, first_node, node_count
            )
        self.map_partitions(partial(self._add_partition_histograms, parents, histogram_nodes))
        cost = len(histogram_nodes) * self._cumulative_histograms[0].size * 32  # a bin costs about 32 row cells
        worker_count = min(self._worker_count, MAX_READER_COUNT, len(histogram_nodes), cost // MIN_CELLS_PER_WORKER)
        worker_count = max(1, worker_count)

        def search_histograms(worker: int) -> None:
            splitting.find_splits(
                self._tree,
                histogram_nodes,
                self._histograms,
                self._cumulative_histograms,
                self._node_features,
                self._bin_counts,
                self._spans,
                self._settings,
                self._search_buffers[worker],
                worker,
                worker_count,
            )

        run_parallel(worker_count, search_histograms)

    def _add_partition_histograms(self, parents: np.ndarray, nodes: np.ndarray, index: int, reader: int) -> None:
        """Apply the splits of `parents` to partition `index`, and add its rows to `reader`'s histograms of `nodes`."""
        bins = self.data[index].x.bins
        order = self._row_orders[index]
        spans = self._spans[index]
        histogram.partition_rows(bins, self._tree, parents, order, spans, self._row_buffers[reader])
        if self._interleaved is None:
            add_rows = partial(histogram.add_sampled_features, bins, self._node_features)
        else:
            add_rows = partial(histogram.add_all_features, self._interleaved[index].x)
        packed = self.packed_gradients[index]
        histograms = self._histograms[reader]
        worker_count = self._worker_count // self._reader_count
        run_parallel(
            worker_count, lambda worker: add_rows(packed, order, spans, nodes, histograms, worker, worker_count)
        )

    def _select_leaves(self, node_count: int) -> np.ndarray:
        """Return the leaves to split in the next round.

        Low gains are deferred until the tree is nearly full, because the best leaves' children may have higher ones.
        """
        nodes = self._tree[:node_count]
        gains = np.where(nodes["child"], 0.0, nodes["gain"])
        remaining_splits = (len(self._tree) - node_count) // 2
        is_nearly_full = 4 * remaining_splits < self._plan.max_leaves
        split_count = remaining_splits if is_nearly_full else (remaining_splits + 1) // 2
        best = (-gains).argsort(kind="stable")[: min(split_count, self._plan.max_splits_per_round)]
        min_gain = 0 if is_nearly_full else MIN_RELATIVE_GAIN * gains[best[0]]
        return best[gains[best] > min_gain]
