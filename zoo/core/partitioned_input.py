"""A model's training rows, as a sequence of partitions."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from zoo.core.inputs import Partition
from zoo.core.spill_cache import SpillCache
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.runtime.executor import RemoteFunction
from zoo_featurestore.runtime.threads import map_ordered


@dataclass(frozen=True, eq=False)
class Input[X]:
    """A sequence of partitions. Those that fit in the memory budget stay resident, so keep no reference to any.

    Attributes:
        sizes: The row count of each partition; none is 0.
        weight: The total weight of all rows.
        base_rate: The weighted positive rate, strictly between 0 and 1.
    """

    sizes: tuple[int, ...]
    weight: float
    base_rate: float
    _load_partition: Callable[[int], Partition[X]]
    _runtime: Runtime
    _cache: SpillCache
    _is_cached: bool = True
    _reopen: Callable[[], Input[Any]] | None = None  # picklable; rebuilds the underived input on a cluster's worker
    _transforms: tuple[Callable[..., Any], ...] = ()  # the arguments of the `derive` calls that led to this input
    _cache_namespace: object = field(default_factory=object)

    @classmethod
    def from_arrays(
        cls, x: Any, label: np.ndarray, weight: np.ndarray | None = None, threads: int = 1, rows: int = 1 << 16
    ) -> Input[Any]:
        """Return an input over in-memory arrays, in partitions of `rows` rows, for tests and benchmarks."""
        label = label.astype(np.float32)
        weight = np.ones_like(label) if weight is None else weight.astype(np.float32)
        slices = [slice(start, start + rows) for start in range(0, len(label), rows)]
        partitions: list[Any] = [Partition(x[span], label[span], weight[span]) for span in slices]
        total_weight = float(weight.sum(dtype=np.float64))
        base_rate = float((weight * label).sum(dtype=np.float64)) / total_weight
        runtime = Runtime.from_limits(threads, sys.maxsize)
        sizes = tuple(map(len, partitions))
        return cls(sizes, total_weight, base_rate, partitions.__getitem__, runtime, SpillCache(sys.maxsize), False)

    @property
    def rows(self) -> int:
        """The total row count."""
        return sum(self.sizes)

    @property
    def threads(self) -> int:
        """The thread count of this fit. It can change between steps, and results must not depend on it."""
        return self._runtime.executor.threads_per_task

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> Partition[X]:
        self._runtime.progress.check_cancelled()
        if not self._is_cached:
            return self._load_partition(index)
        return self._cache.get_or_create((self._cache_namespace, index), lambda: self._load_partition(index))

    def __iter__(self) -> Iterator[Partition[X]]:
        """Yield the partitions in order. With a spare thread, the next one is loaded in the background."""
        is_resident = self._cache.is_resident((self._cache_namespace, len(self) - 1))
        should_prefetch = self.threads > 1 and len(self) > 1 and not is_resident
        return map_ordered(self.__getitem__, range(len(self)), 1 if should_prefetch else 0)

    def map[R](self, function: Callable[..., R], *arguments: Any) -> Iterator[R]:
        """Yield `function(partition, *arguments)` for each partition, in order, computed on threads or workers.

        `function` must be importable and must not modify its arguments.
        """
        remote: RemoteFunction[R] | None = None
        if self._reopen is not None:
            remote = RemoteFunction(partial(_open_remote_input, self._reopen, self._transforms), (function, arguments))
        return self._runtime.executor.map_partitions(
            lambda index: function(self[index], *arguments), range(len(self)), remote=remote
        )

    def derive[Y](self, function: Callable[[X], Y]) -> Input[Y]:
        """Return the same rows with `function(x)` as features: arrays, in tuples or dataclasses. They are cached."""

        def load_partition(index: int) -> Any:
            is_in_cache = (self._cache_namespace, index) in self._cache
            partition = self[index] if is_in_cache else self._load_partition(index)
            return Partition(function(partition.x), partition.label, partition.weight)

        derived: Any = replace(
            self,
            _load_partition=load_partition,
            _is_cached=True,
            _transforms=(*self._transforms, function),
            _cache_namespace=object(),
        )
        return derived


def _open_remote_input(
    reopen: Callable[[], Input[Any]], transforms: Sequence[Callable[..., Any]]
) -> Callable[[int, Callable[..., Any], Sequence[Any]], Any]:
    data = reopen()
    for transform in transforms:
        data = data.derive(transform)
    return lambda index, function, arguments: function(data[index], *arguments)
