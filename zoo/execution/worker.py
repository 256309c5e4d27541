"""The Dask worker's side: the task entry points, the open sessions, and the partition map inside a task."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import cycle
from typing import Any

import cloudpickle
from distributed import Client, Future, get_client, get_worker, secede, wait

from zoo.config.options import Options, get_memory_bytes
from zoo.execution.code_check import add_code_check
from zoo.execution.distributed_map import split_into_batches, submit_ahead
from zoo.execution.local import LocalExecutor
from zoo.execution.session import Session, SessionSpec
from zoo.workflow.project import Project
from zoo.workspace.session import Workspace
from zoo_featurestore.runtime.executor import RemoteFunction, Task

MAX_MEMORY_FRACTION = 0.7  # of a worker's memory limit, above which Dask would pause it
CACHED_FUNCTION_COUNT = 2  # opened remote functions per session; each may hold a fit's partitions
SECEDE_AFTER_SECONDS = 1


class _TaskState(threading.local):
    is_graph_task = False
    has_seceded = False


_task_state = _TaskState()
_seceded_thread_ids: set[int] = set()  # of the running tasks that seceded to wait for a batch


class WorkerExecutor(LocalExecutor):
    """Shares the partitions of a graph task between this worker's threads and those of idle workers."""

    session: Session

    def map_partitions[R](
        self,
        function: Callable[[int], R],
        partitions: Sequence[int],
        *,
        max_workers: int | None = None,
        remote: RemoteFunction[R] | None = None,
    ) -> Iterator[R]:
        """See `Executor.map_partitions`. Without `remote` or an idle worker, only this worker's threads run."""
        map_locally = partial(super().map_partitions, function, max_workers=max_workers)
        if remote is not None and len(partitions) > 1 and _task_state.is_graph_task:
            idle_threads = _list_idle_threads(get_client())
            if idle_threads:
                return self._map_across_workers(map_locally, remote, partitions, idle_threads)
        return map_locally(partitions)

    def _map_across_workers[R](
        self,
        map_locally: Callable[[Sequence[int]], Iterator[R]],
        remote: RemoteFunction[R],
        partitions: Sequence[int],
        idle_threads: Sequence[str],
    ) -> Iterator[R]:
        """Assign batches round-robin, so that an iterative fit finds each partition cached where it was last used.

        The assignment is only a preference: Dask moves the batch of a busy worker, and retries that of a lost one.
        """
        client = get_client()
        addresses = [None] * self.threads_per_task + list(idle_threads)  # None is this worker
        assignments = list(zip(split_into_batches(partitions, len(addresses)), cycle(addresses), strict=False))
        payload = serialize_remote_function(self.session, remote)
        [payload_future] = client.scatter([payload], workers=[get_worker().address], hash=False)

        def submit_batch(assignment: tuple[Sequence[int], str | None]) -> Future:
            batch, address = assignment
            placement = {"workers": [address], "allow_other_workers": True, "priority": 1}
            return client.submit(compute_partitions, payload_future, batch, pure=False, **placement)

        remote_assignments = [(batch, address) for batch, address in assignments if address is not None]
        futures = submit_ahead(submit_batch, remote_assignments, len(idle_threads))
        local_results = map_locally([index for batch, address in assignments if address is None for index in batch])
        for batch, address in assignments:
            if address is None:
                yield from (next(local_results) for _ in batch)
            else:
                yield from self._wait_for_batch(next(futures))

    def _wait_for_batch(self, future: Future) -> list[Any]:
        """Return the results of `future`. A long wait frees this thread, since Dask may move the batch here."""
        while not future.done():
            self._progress.check_cancelled()
            try:
                wait([future], timeout=SECEDE_AFTER_SECONDS)
            except TimeoutError:
                _seceded_thread_ids.add(threading.get_ident())
                _secede_once()
        return future.result()


def _secede_once() -> None:
    """Leave the worker's thread pool for the rest of this task. Rejoining would wait for another task to finish."""
    if not _task_state.has_seceded:
        _task_state.has_seceded = True
        secede()


def _list_idle_threads(client: Client) -> list[str]:
    """Return the address of every other worker, once for each of its threads that has no task."""
    tasks_by_worker = client.processing()
    addresses = []
    for address, thread_count in sorted(client.nthreads().items()):
        if address != get_worker().address:
            addresses += [address] * (thread_count - len(tasks_by_worker.get(address, ())))
    return addresses


@dataclass
class _OpenSession:
    session: Session
    open_function: Callable[[bytes], Callable[..., Any]]
    task_count: int = 0
    function_lock: threading.Lock = field(default_factory=threading.Lock)


_open_sessions: dict[str, _OpenSession] = {}
_sessions_lock = threading.RLock()


@contextmanager
def _use_session(spec: SessionSpec) -> Iterator[_OpenSession]:
    """Open the session on first use. That closes the idle ones, whose commands may have been killed."""
    with _sessions_lock:
        if spec.session_id not in _open_sessions:
            for session_id, entry in list(_open_sessions.items()):
                if entry.task_count == 0:
                    close_session(session_id)
            _open_sessions[spec.session_id] = _open_session(spec)
        entry = _open_sessions[spec.session_id]
        entry.task_count += 1
    try:
        yield entry
    finally:
        with _sessions_lock:
            entry.task_count -= 1


def _open_session(spec: SessionSpec) -> _OpenSession:
    workspace = Workspace(_apply_worker_limits(spec.options))
    executor = WorkerExecutor(workspace)
    executor.install()
    project = None if spec.recipe is None else Project(spec.recipe.parse_recipe(), workspace)
    session = Session(spec, workspace, project)
    executor.session = session

    @lru_cache(CACHED_FUNCTION_COUNT)
    def open_function(pickled_open: bytes) -> Callable[..., Any]:
        return session.deserialize(pickled_open)()

    workspace.exit_stack.callback(open_function.cache_clear)
    return _OpenSession(session, open_function)


def _apply_worker_limits(options: Options) -> Options:
    """Return `options` with this worker's threads, and with `--memory` capped by its memory limit."""
    worker = get_worker()
    budget_bytes = get_memory_bytes(options)
    if worker.memory_manager.memory_limit:
        budget_bytes = min(budget_bytes, int(MAX_MEMORY_FRACTION * worker.memory_manager.memory_limit))
    return {**options, "threads": worker.state.nthreads, "memory": budget_bytes}


def close_session(session_id: str) -> None:
    """Cancel the tasks of the session `session_id` on this worker and close its workspace, if it is open."""
    if entry := _open_sessions.pop(session_id, None):
        entry.session.workspace.runtime.progress.cancelled.set()
        entry.session.workspace.exit_stack.close()


def serialize_task(session: Session, task: Task) -> bytes:
    """Return a pickled function that runs `task` on a worker."""
    return cloudpickle.dumps(add_code_check(partial(_run_task, session.spec, session.serialize(task))))


def serialize_remote_function(session: Session, remote: RemoteFunction[Any]) -> bytes:
    """Return the `payload` for `compute_partitions`."""
    function = partial(_run_batch, session.spec, session.serialize(remote.open), session.serialize(remote.arguments))
    return cloudpickle.dumps(add_code_check(function))


def compute_partitions(payload: bytes, batch: Sequence[int]) -> list[Any]:
    """The Dask task that applies a serialized remote function to each partition of `batch`."""
    return cloudpickle.loads(payload)(batch)


def _run_task(spec: SessionSpec, pickled_task: bytes, *dependency_results: object) -> Any:
    _task_state.is_graph_task = True
    _task_state.has_seceded = False
    if _seceded_thread_ids:
        # This task could block on memory that a seceded one holds, in the thread that the latter's batches need.
        _secede_once()
    try:
        with _use_session(spec) as entry:
            return entry.session.deserialize(pickled_task)()
    finally:
        _task_state.is_graph_task = False
        _seceded_thread_ids.discard(threading.get_ident())


def _run_batch(spec: SessionSpec, pickled_open: bytes, pickled_arguments: bytes, batch: Sequence[int]) -> list[Any]:
    with _use_session(spec) as entry:
        with entry.function_lock:
            function = entry.open_function(pickled_open)
        arguments = entry.session.deserialize(pickled_arguments)
        return [function(partition, *arguments) for partition in batch]
