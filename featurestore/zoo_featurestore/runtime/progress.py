"""Messages, progress reports and cancellation."""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field


class CancelledError(Exception):
    """The command was interrupted, or another task failed."""


@dataclass(frozen=True)
class ProgressReporter:
    """Passes messages to `log_message` and progress to `report`. Setting `cancelled` stops every task."""

    log_message: Callable[[str], None] = lambda text: None
    report: Callable[[str, int, int], None] = lambda task, done, total: None
    cancelled: threading.Event = field(default_factory=threading.Event)

    def check_cancelled(self) -> None:
        """Raise CancelledError if the command has been cancelled."""
        if self.cancelled.is_set():
            raise CancelledError

    def track_items[T](self, task: str, items: Iterable[T], total: int) -> Iterator[T]:
        """Yield `items`, reporting the progress of `task` and stopping on cancellation. `total` is 0 if unknown."""
        try:
            for completed_count, item in enumerate(items):
                self.check_cancelled()
                self.report(task, min(completed_count, total - 1) if total else -1, total)
                yield item
        finally:
            self.report(task, total, total)
