"""The executor under `--scheduler`: task graphs and partition maps on dask.distributed."""

import operator
import pickle
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from distributed import Client, KilledWorker, as_completed

from zoo.config.options import Options
from zoo.execution.code_check import check_cluster_code
from zoo.execution.distributed_map import split_into_batches, submit_ahead
from zoo.execution.local import GRAPH_PROGRESS_LABEL, LocalExecutor
from zoo.execution.session import RecipeSpec, Session, SessionSpec
from zoo.execution.worker import close_session, serialize_remote_function, serialize_task
from zoo.workflow.project import Project
from zoo.workspace.session import Workspace
from zoo_featurestore.errors import UserError
from zoo_featurestore.runtime.executor import RemoteFunction, TaskGraph

CONNECT_TIMEOUT_SECONDS = 10


class ClusterExecutor(LocalExecutor):
    """Runs on the cluster that the `scheduler` option of `workspace` names, and connects on first use.

    Dask retries the tasks of a lost worker. An exception in a task is raised to the caller.
    """

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        options: Options = {**workspace.options, "workspace": workspace.directory, "scheduler": None, "quiet": True}
        self._session = Session(SessionSpec(uuid.uuid4().hex, options, None), workspace, None)
        self._client: Client | None = None

    def set_project(self, project: Project) -> None:
        """Make workers open `project`, so that tasks may refer to it. Raise UserError if its data is in memory."""
        if not all(source.file for source in (*project.table.training_sources, *project.table.test_sources)):
            raise UserError(
                "With --scheduler, data.train and data.test must be files on shared storage, got an in-memory table."
            )
        spec = SessionSpec(uuid.uuid4().hex, self._session.spec.options, RecipeSpec.from_recipe(project.recipe))
        self._session = Session(spec, self._workspace, project)

    def run_graph(self, graph: TaskGraph, on_result: Callable[[Any], object] = lambda result: None) -> None:
        """Run `graph` on the workers, and pass each result to `on_result` on this thread."""
        client = self._connect()
        suffix = f"-{uuid.uuid4().hex[:8]}"  # Dask would share equal keys between commands
        dask_graph = {}
        for key, task in graph.items():
            # Unpickled inside the task, so that a worker without clickzoo reports an ordinary task failure.
            load_function = (pickle.loads, serialize_task(self._session, task))
            dependencies = [dependency + suffix for dependency in task.dependencies]
            dask_graph[key + suffix] = (operator.call, load_function, *dependencies)
        with _translate_errors(client):
            futures = as_completed(client.get(dask_graph, list(dask_graph), sync=False), loop=client.loop)
            for future in self._progress.track_items(GRAPH_PROGRESS_LABEL, futures, len(graph)):
                on_result(future.result())

    def map_partitions[R](
        self,
        function: Callable[[int], R],
        partitions: Sequence[int],
        *,
        max_workers: int | None = None,
        remote: RemoteFunction[R] | None = None,
    ) -> Iterator[R]:
        """See `Executor.map_partitions`. With `remote`, the workers compute every partition."""
        if remote is None:
            return super().map_partitions(function, partitions, max_workers=max_workers)
        return self._map_on_workers(remote, partitions)

    def _map_on_workers[R](self, remote: RemoteFunction[R], partitions: Sequence[int]) -> Iterator[R]:
        client = self._connect()
        thread_count = max(1, sum(client.nthreads().values()))
        load_function = (pickle.loads, serialize_remote_function(self._session, remote))

        def submit_batch(batch: Sequence[int]) -> Any:
            key = f"partitions-{uuid.uuid4().hex}"
            return client.get({key: (operator.call, load_function, list(batch))}, key, sync=False)

        with _translate_errors(client):
            for future in submit_ahead(submit_batch, split_into_batches(partitions, thread_count), thread_count):
                yield from future.result()

    def _connect(self) -> Client:
        if self._client is None:
            workspace = self._workspace
            self._client = connect_to_cluster(workspace)
            workspace.exit_stack.callback(_close_worker_sessions, self._client, self._session.spec.session_id)
        return self._client


def connect_to_cluster(workspace: Workspace) -> Client:
    """Return a client that closes with `workspace`. Raise UserError unless the workers share its code and storage."""
    address = workspace.options["scheduler"]
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except OSError, ValueError:
        raise UserError(
            f"--scheduler {address}: no Dask scheduler responds at this address. Start one with `dask scheduler`."
        ) from None
    workspace.exit_stack.callback(client.close)
    if not client.nthreads():
        workspace.log_message(f"Waiting for a worker. Start one with `dask worker {address}`.")
        client.wait_for_workers(1)
    check_cluster_code(client)
    for worker_address, is_visible in client.run(workspace.temporary_directory.exists).items():
        if not is_visible:
            raise UserError(
                f"The worker {worker_address} cannot access {workspace.directory}. Put --workspace on shared storage."
            )
    return client


def _close_worker_sessions(client: Client, session_id: str) -> None:
    with suppress(OSError):
        client.run(close_session, session_id, on_error="ignore", callback_timeout=1)


@contextmanager
def _translate_errors(client: Client) -> Iterator[None]:
    try:
        yield
    except KilledWorker:
        raise UserError(
            "The same task has killed several workers. Increase their memory, or decrease --memory."
        ) from None
    except ImportError, SyntaxError, AttributeError:
        check_cluster_code(client)  # a worker without clickzoo may have joined
        raise
