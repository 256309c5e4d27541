"""The memory budget that concurrent tasks share, and the check for disk space."""

import ctypes
import math
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

lazy import pyarrow as pa

from zoo_featurestore.errors import UserError

MB = 1 << 20


class MemoryBudget:
    """`budget_bytes` for data, which is `--memory` less the `overhead_bytes` of the interpreter and its libraries."""

    def __init__(self, budget_bytes: int, overhead_bytes: int = 0) -> None:
        self.budget_bytes = budget_bytes
        self.overhead_bytes = overhead_bytes
        self._reservations: list[int] = []
        self._released = threading.Condition()

    @property
    def reservation_count(self) -> int:
        """The number of tasks that hold a reservation."""
        return len(self._reservations)

    def check_fits(self, required_bytes: int, operation: str, remedy: str = "") -> None:
        """Raise UserError if `operation` needs more than the whole budget. `remedy` is an alternative to raising it."""
        if required_bytes <= self.budget_bytes:
            return
        budget_megabytes = (self.budget_bytes + self.overhead_bytes) / 1e6
        required_megabytes = math.ceil((required_bytes + self.overhead_bytes) / 1e8) * 100
        alternative = f", or {remedy}" if remedy else ""
        raise UserError(
            f"{operation} needs --memory {required_megabytes}MB, and the budget is {budget_megabytes:.0f}MB. "
            f"Raise --memory{alternative}."
        )

    @contextmanager
    def reserve(self, requested_bytes: int) -> Iterator[int]:
        """Block until `requested_bytes`, capped at the budget, are free, and yield the bytes granted.

        Nested reservations can deadlock.
        """
        granted_bytes = min(requested_bytes, self.budget_bytes)
        with self._released:
            self._released.wait_for(lambda: sum(self._reservations) + granted_bytes <= self.budget_bytes)
            self._reservations.append(granted_bytes)
        try:
            yield granted_bytes
        finally:
            if granted_bytes > self.budget_bytes // 8:
                _trim_allocators()
            with self._released:
                self._reservations.remove(granted_bytes)
                self._released.notify_all()


def check_disk_space(directory: Path, required_bytes: float, operation: str) -> None:
    """Raise UserError unless the file system of `directory` has `required_bytes` free for `operation`."""
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise UserError(
            f"{operation} needs at least {required_bytes / 1e6:,.0f}MB of disk, and {free_bytes / 1e6:,.0f}MB are "
            "free. Free some (`zoo clean`), or give a --workspace on a larger disk."
        )


def _trim_allocators() -> None:
    """Return freed pages to the operating system, since the next task may use a different allocator."""
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
