"""Work-stealing scheduler for threads that run phases of numbered tasks inside one kernel call.

A worker starts each phase at the same tasks, so their lines stay in its cache, and then claims any that remain. The
barrier at the end of a phase counts completed tasks instead of workers, so a preempted worker that holds no task
blocks no other.
"""

import sys
from typing import Any, NamedTuple, Self

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from zoo.vectors import inline_kernel, lower_intrinsic

MAX_SPIN_COUNT = 4000  # polls of the counter before a waiting thread starts to yield its core


class Scheduler(NamedTuple):
    """The state shared by the workers of one kernel call."""

    worker_count: int
    claims: np.ndarray  # int64 (tasks,): 1 + the completed count at the start of the last phase that claimed the task
    completed_count: np.ndarray  # int64 (1,): tasks completed in all phases

    @classmethod
    def allocate(cls, worker_count: int, max_task_count: int) -> Self:
        """Return a scheduler for `worker_count` workers and phases of up to `max_task_count` tasks."""
        return cls(worker_count, np.zeros(max_task_count, np.int64), np.zeros(1, np.int64))


@intrinsic
def _atomic_max(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Set `array[index]` to at least `value`, and return its previous value."""

    def emit_max(builder: Any, data: Any, index: Any, value: Any) -> Any:
        return builder.atomic_rmw("max", builder.gep(data, [index]), value, "monotonic")

    return lower_intrinsic(types.int64(array, types.int64, types.int64), emit_max)


@intrinsic
def _atomic_add(_: Any, counter: Any, value: Any) -> Any:
    """Add `value` to `counter[0]` with release ordering, which publishes this thread's earlier writes."""
    signature = types.void(counter, types.int64)
    return lower_intrinsic(signature, lambda builder, data, value: builder.atomic_rmw("add", data, value, "release"))


@intrinsic
def _atomic_load(_: Any, counter: Any) -> Any:
    """Return `counter[0]` with acquire ordering."""
    return lower_intrinsic(types.int64(counter), lambda builder, data: builder.load_atomic(data, "acquire", 8))


@intrinsic
def _yield_core(_: Any) -> Any:
    """Let the operating system run another thread."""

    def emit_call(builder: Any) -> Any:
        name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
        function_type = ir.FunctionType(ir.IntType(32), [])
        return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), [])

    return lower_intrinsic(types.void(), emit_call)


@inline_kernel
def claim_task(scheduler: Scheduler, worker: int, attempt: int, task_count: int, previous_count: int) -> int:
    """Return the task for `worker`'s `attempt` in a phase of `task_count` tasks, or -1 if another worker claimed it.

    `previous_count` is the total task count of the earlier phases.
    """
    if scheduler.worker_count == 1:
        return attempt
    task = (attempt + worker * task_count // scheduler.worker_count) % task_count
    return task if _atomic_max(scheduler.claims, task, previous_count + 1) <= previous_count else -1


@inline_kernel
def wait_for_phase(scheduler: Scheduler, claimed_count: int, expected_count: int) -> None:
    """Report this worker's `claimed_count` tasks as completed, and wait until the total is `expected_count`."""
    _atomic_add(scheduler.completed_count, claimed_count)
    spin_count = 0
    while _atomic_load(scheduler.completed_count) < expected_count:
        spin_count += 1
        if spin_count > MAX_SPIN_COUNT:
            _yield_core()
