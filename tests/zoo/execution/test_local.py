"""The partition map and the task graph on Dask's threaded scheduler."""

import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zoo.execution.local import LocalExecutor
from zoo.workspace.session import open_workspace
from zoo_featurestore.runtime.executor import Task


def create_executor(workspace):
    executor = LocalExecutor(workspace)
    executor.install()
    return executor


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 200), st.integers(1, 4))
def test_map_partitions_is_ordered_and_bounded(partition_count, thread_count):
    started = []

    def square(index):
        started.append(index)
        return index * index

    with open_workspace({"threads": thread_count, "quiet": True}) as workspace:
        results = []
        for result in create_executor(workspace).map_partitions(square, range(partition_count)):
            results.append(result)
            assert len(started) <= len(results) + thread_count + 1
    assert results == [index * index for index in range(partition_count)]
    assert sorted(started) == list(range(partition_count))


@pytest.mark.parametrize("failing_index", [0, 41, 99])
def test_map_partitions_raises_the_exception_of_a_partition(failing_index):
    with open_workspace({"threads": 3, "quiet": True}) as workspace, pytest.raises(ZeroDivisionError):
        list(create_executor(workspace).map_partitions(lambda index: 1 / (index - failing_index), range(100)))


def test_run_graph_respects_dependencies_and_reports_on_the_calling_thread():
    calls = []
    graph = {
        "last": Task(calls.append, ("last",), ["first", "second"]),
        "second": Task(calls.append, ("second",), ["first"]),
        "first": Task(calls.append, ("first",)),
    }
    threads = []
    with open_workspace({"threads": 3, "quiet": True}) as workspace:
        create_executor(workspace).run_graph(graph, lambda _: threads.append(threading.current_thread()))
    assert calls == ["first", "second", "last"]
    assert threads == [threading.current_thread()] * 3
