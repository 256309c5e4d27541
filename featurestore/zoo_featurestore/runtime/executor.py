"""The executor interface: a partition map and a task graph runner, with an implementation that needs no Dask."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any

from zoo_featurestore.runtime.threads import map_ordered


@dataclass(frozen=True)
class Task:
    """The call `function(*arguments)`, which starts after the tasks whose keys are in `dependencies`.

    Tasks exchange data through the workspace's cache, because columns and models can exceed memory.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    dependencies: Sequence[str] = ()

    def __call__(self, *dependency_results: object) -> Any:
        """Run the task. Dask passes `dependency_results`, which only order the tasks."""
        return self.function(*self.arguments)


type TaskGraph = Mapping[str, Task]


@dataclass(frozen=True)
class RemoteFunction[R]:
    """A picklable equivalent of a partition function: `open()(partition, *arguments)`.

    A worker caches the result of `open`, so data that changes between maps belongs in `arguments`.
    """

    open: Callable[[], Callable[..., R]]
    arguments: tuple[Any, ...] = ()


class Executor:
    """Runs task graphs and partition maps on `thread_count` threads, which the running tasks share equally.

    `count_running_tasks` returns the number of those tasks. This class uses plain threads, so that local scoring
    imports no Dask; training substitutes a subclass that runs on a Dask scheduler.
    """

    def __init__(self, thread_count: int, count_running_tasks: Callable[[], int] = lambda: 1) -> None:
        self.thread_count = thread_count
        self._count_running_tasks = count_running_tasks

    @property
    def threads_per_task(self) -> int:
        """The threads that each running task may use. It changes as tasks start and finish."""
        return max(1, self.thread_count // max(1, self._count_running_tasks()))

    def get_worker_count(self, item_count: int) -> int:
        """Return the background thread count for `item_count` items; 0 means run inline."""
        worker_count = min(self.threads_per_task, item_count)
        return worker_count if worker_count > 1 else 0

    def map_partitions[R](
        self,
        function: Callable[[int], R],
        partitions: Sequence[int],
        *,
        max_workers: int | None = None,
        remote: RemoteFunction[R] | None = None,
    ) -> Iterator[R]:
        """Yield `function(partition)` for each of `partitions`, in order.

        At most `max_workers` threads run, and each holds one result, plus one in all. With `remote`, a cluster may
        compute partitions on other workers. An exception in any partition is raised to the caller.
        """
        item_count = len(partitions) if max_workers is None else min(len(partitions), max_workers)
        return self._map_on_threads(function, partitions, self.get_worker_count(item_count))

    def run_graph(self, graph: TaskGraph, on_result: Callable[[Any], object] = lambda result: None) -> None:
        """Run each task of `graph` after its dependencies, and pass each result to `on_result` on this thread."""
        for key in TopologicalSorter({key: task.dependencies for key, task in graph.items()}).static_order():
            on_result(graph[key]())

    def _map_on_threads[R](
        self, function: Callable[[int], R], partitions: Sequence[int], worker_count: int
    ) -> Iterator[R]:
        return map_ordered(function, partitions, worker_count)
