"""The passes over bags: prediction, the full gradient, and an epoch of SGD."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from zoo.kernels import aligned, run_parallel
from zoo.plugin import Bags, Input, Partition
from zoo.vectors import LANES
from zoo_plugins.mifm import kernels

# These two bound the duration of a kernel call, which Ctrl-C cannot interrupt.
MAX_EVENTS_PER_CALL = 1 << 21
MAX_ROWS_PER_GROUP = 64
SAMPLE_ROW_COUNT = 512
SHARDS_PER_BATCH = 4  # gradients computed at the same weights, and so the maximum thread count of SGD
MAX_GROUPS_PER_SHARD = 256
TARGET_UPDATES_PER_EPOCH = 512  # a small data set uses smaller shards to approach this count
MIN_EVENTS_PER_THREAD = 4096  # a smaller shard takes less time than waking another thread


class GroupedBags:
    """The rows of `x`, grouped by the first event of their bag. `groups` has (start, stop) pairs into `bags.order`."""

    def __init__(self, x: Bags) -> None:
        order = np.lexsort((x.last, x.first))
        first_events = x.first[order]
        is_boundary = np.ones(len(x) + 1, bool)
        is_boundary[1:-1] = first_events[1:] != first_events[:-1]
        is_boundary[::MAX_ROWS_PER_GROUP] = True
        self.bags = kernels.BagArrays(order, x.first, x.last, x.match, x.levels, x.numbers)
        self.groups = is_boundary.nonzero()[0].repeat(2)[1:-1].reshape(-1, 2)
        self.max_bag_size = int((x.last - x.first).max(initial=1))

    def split_into_calls(self, groups: np.ndarray) -> Iterator[np.ndarray]:
        """Return consecutive slices of `groups`, each small enough for one kernel call."""
        feature_count = self.bags.levels.shape[1] + self.bags.numbers.shape[1]
        groups_per_call = max(1, MAX_EVENTS_PER_CALL // (self.max_bag_size * (1 + feature_count // 8)))
        return (groups[start : start + groups_per_call] for start in range(0, len(groups), groups_per_call))

    def allocate_activations(self, table: np.ndarray) -> kernels.Activations:
        """Return one thread's buffers for the forward and backward passes with `table`."""
        masks = np.zeros((2, LANES), np.float32)
        masks[0, 0] = 1
        masks[1, 1 : table.shape[1]] = 1
        by_event = np.zeros((5, self.max_bag_size), np.float32)
        return kernels.Activations(
            masks=masks,
            sums=aligned((self.max_bag_size, LANES), np.float32),
            logits=by_event[0],
            odds=by_event[1:3],
            hazard_gradients=by_event[3:],
            hazards=np.empty(len(self.bags.order)),
        )

    def allocate_gradient(self, table: np.ndarray, group_count: int) -> kernels.SparseGradient:
        """Return a zero gradient of `table`, with enough slots for any `group_count` groups."""
        fixed_count = kernels.FIRST_FEATURE + self.bags.numbers.shape[1]
        capacity = min(len(table), fixed_count + group_count * self.max_bag_size * self.bags.levels.shape[1] + 1)
        table_rows = np.empty(capacity, np.int32)
        table_rows[:fixed_count] = np.arange(fixed_count)
        # np.zeros, aligned by slicing, costs nothing for pages that are never accessed; filling an array would.
        buffer = np.zeros((capacity + 1) * LANES, np.float32)
        aligned_start = -buffer.ctypes.data % 64 // 4
        values = buffer[aligned_start : aligned_start + capacity * LANES].reshape(-1, LANES)
        return kernels.SparseGradient(table_rows, values, np.zeros(len(table), np.int32), np.array([fixed_count]))


def estimate_event_weights(partition: Partition[Bags]) -> np.ndarray:
    """Return Σ weight · event count over `partition`, of unflagged and of flagged events; the latter from a sample."""
    x = partition.x
    sample = range(0, len(partition), math.ceil(len(partition) / SAMPLE_ROW_COUNT))
    flagged_counts = [np.count_nonzero(x.levels[x.first[row] : x.last[row], :1] == x.match[row]) for row in sample]
    total_weight = ((x.last - x.first) * partition.weight).sum()
    flagged_weight = (partition.weight[sample] * flagged_counts).mean() * len(partition)
    return np.array([total_weight - flagged_weight, flagged_weight])


def compute_hazards(table: np.ndarray, x: Bags) -> np.ndarray:
    """Return the hazard H of each row of `x`, for the parameters in `table`."""
    grouped = GroupedBags(x)
    activations = grouped.allocate_activations(table)
    for groups in grouped.split_into_calls(grouped.groups):
        kernels.run_forward_pass(table, grouped.bags, groups, activations)
    return activations.hazards


def compute_log_loss(table: np.ndarray, data: Input[Bags]) -> tuple[float, np.ndarray]:
    """Return the summed weighted loss on `data` and its gradient in `table`, by a map-reduce over partitions."""
    loss = 0.0
    gradient = np.zeros_like(table)
    for partition_loss, table_rows, values in data.map(_compute_partition_loss, table):
        loss += partition_loss
        kernels.scatter_add(gradient, table_rows, values)
    return loss, gradient


def _compute_partition_loss(partition: Partition[Bags], table: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the loss on `partition`, the table rows that it uses, and their gradient."""
    grouped = GroupedBags(partition.x)
    activations = grouped.allocate_activations(table)
    gradient = grouped.allocate_gradient(table, len(grouped.groups))
    loss = sum(
        kernels.accumulate_log_loss(
            table, grouped.bags, groups, partition.label, partition.weight, activations, gradient
        )
        for groups in grouped.split_into_calls(grouped.groups)
    )
    slot_count = gradient.slot_count[0]
    return loss, gradient.table_rows[:slot_count], gradient.values[:slot_count]


@dataclass(frozen=True)
class MiniBatchAdaGrad:
    """Updates `table` in place. The gradients of a batch's shards are computed in parallel and applied in order."""

    table: np.ndarray
    squared_gradients: np.ndarray
    learning_rate: float
    damping: np.ndarray

    def run_epoch(self, data: Input[Bags], rng: np.random.Generator) -> None:
        """Train once on every row of `data`, with partitions and groups shuffled by `rng`."""
        shard_size = min(MAX_GROUPS_PER_SHARD, math.ceil(data.rows / TARGET_UPDATES_PER_EPOCH))
        for index in rng.permutation(len(data)):
            self._train_partition(data[int(index)], shard_size, data.threads, rng)

    def _train_partition(
        self, partition: Partition[Bags], shard_size: int, thread_count: int, rng: np.random.Generator
    ) -> None:
        grouped = GroupedBags(partition.x)
        shuffled_groups = grouped.groups[rng.permutation(len(grouped.groups))]
        shards = [shuffled_groups[start : start + shard_size] for start in range(0, len(shuffled_groups), shard_size)]
        events_per_shard = shard_size * (partition.x.last - partition.x.first).mean()
        worker_count = min(thread_count, SHARDS_PER_BATCH) if events_per_shard >= MIN_EVENTS_PER_THREAD else 1
        activations = [grouped.allocate_activations(self.table) for _ in range(worker_count)]
        gradients = [grouped.allocate_gradient(self.table, shard_size) for _ in range(SHARDS_PER_BATCH)]
        fixed_count = gradients[0].slot_count[0]

        def compute_gradients(batch: Sequence[np.ndarray], worker: int) -> None:
            for shard, gradient in zip(batch[worker::worker_count], gradients[worker::worker_count], strict=False):
                for groups in grouped.split_into_calls(shard):
                    kernels.accumulate_log_loss(
                        self.table,
                        grouped.bags,
                        groups,
                        partition.label,
                        partition.weight,
                        activations[worker],
                        gradient,
                    )

        for start in range(0, len(shards), SHARDS_PER_BATCH):
            batch = shards[start : start + SHARDS_PER_BATCH]
            run_parallel(worker_count, partial(compute_gradients, batch))
            for gradient in gradients[: len(batch)]:
                kernels.apply_adagrad(self.table, self.squared_gradients, gradient, self.learning_rate, self.damping)
                gradient.slot_count[0] = fixed_count
