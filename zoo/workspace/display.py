"""Writes progress and messages to standard error: progress bars on a terminal, and periodic lines otherwise."""

import sys
import threading
import time
from typing import Any, Self

lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from zoo.core.hooks import hook

BAR_DELAY_SECONDS = 0.5  # a shorter task shows nothing
LINE_INTERVAL_SECONDS = 20


class ProgressDisplay:
    """A listener for the message and progress hooks. Leaving its context removes the progress bars."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._start_times: dict[str, float] = {}  # by task; reset whenever a line is printed
        self._bar_ids: dict[str, Any] = {}
        self._progress: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._progress:
            self._progress.stop()

    @hook
    def zoo_message(self, text: str) -> None:
        """Print `text`."""
        with self._lock:
            print(text, file=sys.stderr, flush=True)

    @hook
    def zoo_progress(self, task: str, done: int, total: int) -> None:
        """Show that `task` has completed `done` of `total` items. A `total` of 0 is unknown."""
        with self._lock:
            now = time.monotonic()
            elapsed_seconds = now - self._start_times.setdefault(task, now)
            if done == total:
                del self._start_times[task]
                if task in self._bar_ids:
                    self._progress.remove_task(self._bar_ids.pop(task))
            elif sys.stderr.isatty() and elapsed_seconds > BAR_DELAY_SECONDS:
                self._update_bar(task, done, total)
            elif elapsed_seconds > LINE_INTERVAL_SECONDS:
                self._start_times[task] = now
                print(f"{task}: {done} of {total}" if total else f"{task}...", file=sys.stderr, flush=True)

    def _update_bar(self, task: str, completed_count: int, total_count: int) -> None:
        if not self._progress:
            columns = (
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                TaskProgressColumn(),
                TimeElapsedColumn(),
            )
            self._progress = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._progress.start()
        if task not in self._bar_ids:
            self._bar_ids[task] = self._progress.add_task(task, total=total_count or None)
        self._progress.update(self._bar_ids[task], completed=max(completed_count, 0))
