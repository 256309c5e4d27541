"""The partition map on dask.distributed: batches of partitions as tasks, with their results in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched, islice

from distributed import Future

# A distributed task costs about 2 ms, so it computes several partitions where there are enough of them.
MAX_PARTITIONS_PER_TASK = 8
PENDING_TASKS_PER_THREAD = 4


def split_into_batches(partitions: Sequence[int], thread_count: int) -> list[tuple[int, ...]]:
    """Return `partitions` in consecutive batches, small enough to balance the load of `thread_count` threads."""
    balanced_size = len(partitions) // (PENDING_TASKS_PER_THREAD * thread_count)
    batch_size = min(max(balanced_size, 1), MAX_PARTITIONS_PER_TASK)
    return list(batched(partitions, batch_size, strict=False))


def submit_ahead[T](submit: Callable[[T], Future], batches: Iterable[T], thread_count: int) -> Iterator[Future]:
    """Submit the first `batches` now, and return their futures in order. Taking a future submits one more batch.

    The number of results that the cluster holds is therefore proportional to `thread_count`.
    """
    futures = map(submit, batches)
    pending = deque(islice(futures, PENDING_TASKS_PER_THREAD * thread_count))

    def iter_futures() -> Iterator[Future]:
        while pending:
            pending.extend(islice(futures, 1))
            yield pending.popleft()

    return iter_futures()
