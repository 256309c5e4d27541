"""The executor for training on one machine: task graphs and partition maps on Dask's threaded scheduler."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any

lazy import dask.threaded

from zoo.workspace.session import Workspace
from zoo_featurestore.runtime.executor import Executor, TaskGraph
from zoo_featurestore.runtime.progress import CancelledError
from zoo_featurestore.runtime.threads import get_thread_pool, submit_background

GRAPH_PROGRESS_LABEL = "all steps"

# A Dask task costs 0.3 ms and a partition's gradient a few ms. A task therefore computes a batch of partitions, and a
# map that is too short to amortize one task per thread goes directly to the thread pool.
MAX_PARTITIONS_PER_TASK = 32
MIN_PARTITIONS_PER_TASK = 4


class LocalExecutor(Executor):
    """Runs on Dask's threaded scheduler, with the threads, memory budget and progress reporter of `workspace`."""

    def __init__(self, workspace: Workspace) -> None:
        runtime = workspace.runtime
        super().__init__(runtime.executor.thread_count, lambda: runtime.memory.reservation_count)
        self._workspace = workspace
        self._progress = runtime.progress
        self._open_buffers: set[_ResultBuffer[Any]] = set()

    def install(self) -> None:
        """Become the executor of the workspace's runtime until it closes. Call this before creating a project."""
        self._workspace.runtime = replace(self._workspace.runtime, executor=self)
        self._workspace.exit_stack.callback(self._abort_open_maps)

    def run_graph(self, graph: TaskGraph, on_result: Callable[[Any], object] = lambda result: None) -> None:
        """Run `graph`, and pass each result to `on_result` on this thread. A failure cancels the other tasks."""
        completed_count = 0

        def handle_result(key: str, result: Any, *scheduler_state: object) -> None:
            nonlocal completed_count
            completed_count += 1
            self._progress.report(GRAPH_PROGRESS_LABEL, completed_count, len(graph))
            on_result(result)

        dask_graph = {key: (task, *task.dependencies) for key, task in graph.items()}
        callbacks = [(None, None, None, handle_result, None)]  # start, start_state, pretask, posttask, finish
        pool = ThreadPoolExecutor(self.thread_count)
        try:
            dask.threaded.get(dask_graph, list(dask_graph), pool=pool, callbacks=callbacks)
        except BaseException as error:
            self._progress.cancelled.set()
            pool.shutdown(wait=not isinstance(error, KeyboardInterrupt), cancel_futures=True)
            raise
        pool.shutdown()

    def _abort_open_maps(self) -> None:
        """Stop the tasks of maps that were not consumed to the end, which would otherwise block the process's exit."""
        for buffer in list(self._open_buffers):
            buffer.abort(CancelledError())

    def _map_on_threads[R](
        self, function: Callable[[int], R], partitions: Sequence[int], worker_count: int
    ) -> Iterator[R]:
        if worker_count == 0 or len(partitions) < MIN_PARTITIONS_PER_TASK * worker_count:
            return super()._map_on_threads(function, partitions, worker_count)
        return self._map_on_dask(function, partitions, worker_count)

    def _map_on_dask[R](
        self, function: Callable[[int], R], partitions: Sequence[int], worker_count: int
    ) -> Iterator[R]:
        """Run `worker_count` chains of tasks. Chain `c` computes the indices `c, c + worker_count, ...`.

        A task hands over each result as soon as it exists, so the batch size does not affect memory use.
        """
        buffer = _ResultBuffer[R](worker_count + 1)

        def compute_batch(indices: Sequence[int], *previous_batch: None) -> None:
            for index in indices:
                buffer.wait_for_capacity(index)
                buffer.put(index, function(partitions[index]))

        def propagate_failure(scheduler: Future[Any]) -> None:
            if (error := scheduler.exception()) is not None:
                buffer.abort(error)

        dask_graph: dict[Any, Any] = {}
        for chain in range(worker_count):
            dependencies: list[Any] = []
            for indices in batched(range(chain, len(partitions), worker_count), MAX_PARTITIONS_PER_TASK, strict=False):
                key = f"partitions-{indices[0]}"
                dask_graph[key] = (partial(compute_batch, indices), *dependencies)
                dependencies = [key]
        run_scheduler = partial(dask.threaded.get, dask_graph, list(dask_graph), pool=get_thread_pool(), callbacks=())
        self._open_buffers.add(buffer)
        try:
            submit_background(run_scheduler).add_done_callback(propagate_failure)
            for _ in partitions:
                yield buffer.take_next()
        finally:
            buffer.abort(CancelledError())
            self._open_buffers.discard(buffer)


class _ResultBuffer[R]:
    """Returns results in index order, and blocks a producer that is `capacity` or more indices ahead."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._results: dict[int, R] = {}
        self._next_index = 0
        self._error: BaseException | None = None
        self._changed = threading.Condition()

    def wait_for_capacity(self, index: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._error is not None or index < self._next_index + self._capacity)
            if self._error is not None:
                raise CancelledError

    def put(self, index: int, result: R) -> None:
        with self._changed:
            self._results[index] = result
            if index == self._next_index:
                self._changed.notify_all()

    def take_next(self) -> R:
        with self._changed:
            self._changed.wait_for(lambda: self._error is not None or self._next_index in self._results)
            if self._error is not None:
                raise self._error
            result = self._results.pop(self._next_index)
            self._next_index += 1
            self._changed.notify_all()
            return result

    def abort(self, error: BaseException) -> None:
        with self._changed:
            if self._error is None:
                self._error = error
            self._changed.notify_all()
