"""Plain threads for work inside one task. Kernels release the GIL, so they run in parallel."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

# Threads start on demand. Those of `run_parallel` may wait for each other, so the limit must never be reached.
_MAX_THREADS = 4096


def get_thread_pool() -> ThreadPoolExecutor:
    """Return this process's shared thread pool. A forked child gets a new one, because threads do not survive."""
    return _create_thread_pool(os.getpid())


@cache
def _create_thread_pool(process_id: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max_workers=_MAX_THREADS, thread_name_prefix="zoo")


def submit_background[R](function: Callable[..., R], *arguments: object) -> Future[R]:
    """Start `function(*arguments)` on a thread of the shared pool."""
    return get_thread_pool().submit(function, *arguments)


def run_parallel[R](threads: int, work: Callable[[int], R]) -> list[R]:
    """Run `work(0)` ... `work(threads - 1)` concurrently, the first on this thread, and return their results."""
    futures = [submit_background(work, thread_index) for thread_index in range(1, threads)]
    return [work(0), *(future.result() for future in futures)]


def map_ordered[T, R](function: Callable[[T], R], items: Iterable[T], buffer_size: int) -> Iterator[R]:
    """Yield `function(item)` for `items` in order, computing `buffer_size` results ahead; 0 means run inline."""
    if buffer_size < 1:
        yield from map(function, items)
    else:
        yield from get_thread_pool().map(function, items, buffersize=buffer_size)


def read_ahead[T](items: Iterator[T]) -> Iterator[T]:
    """Yield `items`, none of which may be None, producing each in the background while the previous one is in use."""
    next_item = submit_background(lambda: next(items, None))
    while (item := next_item.result()) is not None:
        next_item = submit_background(lambda: next(items, None))
        yield item
