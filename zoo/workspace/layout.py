"""The workspace's directories, locks and cleanup. See docs/storage.md."""

import shutil
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout

from zoo_featurestore.storage.cache import Cache

MANAGED_ENTRIES = ("cache", "runs", "scratch", "locks", "tracking", "journal", "columns.json", "mlflow.db")


class WorkspaceLayout:
    """The files under `directory`, each created on first use. Closing `exit_stack` releases the temporary ones."""

    def __init__(self, directory: Path, log_message: Callable[[str], None]) -> None:
        self.directory = directory
        self.log_message = log_message
        self.exit_stack = ExitStack()

    def ensure_subdirectory(self, name: str) -> Path:
        """Create the subdirectory `name` if it is absent, and return its path."""
        path = self.directory / name
        path.mkdir(parents=True, exist_ok=True)
        return path

    @cached_property
    def temporary_directory(self) -> Path:
        """This command's private directory, created on first use and locked until the command or process ends."""
        path = self.ensure_subdirectory("scratch") / uuid.uuid4().hex
        with FileLock(self.ensure_subdirectory("locks") / "workspace"):
            self.remove_stale_directories()
            path.mkdir()
            self.exit_stack.callback(shutil.rmtree, path, ignore_errors=True)
            self.exit_stack.enter_context(FileLock(path / "lock", thread_local=False))
        return path

    @cached_property
    def cache(self) -> Cache:
        """The content-addressed cache, created on first use."""
        return Cache(self.ensure_subdirectory("cache"), self.temporary_directory, self.log_message)

    def remove_stale_directories(self) -> int:
        """Remove the temporary directories of terminated commands, and return the number of running commands.

        The caller must hold the workspace lock.
        """
        running_count = 0
        for path in self.ensure_subdirectory("scratch").glob("[0-9a-f]" * 32):
            try:
                with suppress(FileNotFoundError), FileLock(path / "lock", timeout=0):
                    shutil.rmtree(path, ignore_errors=True)
            except Timeout:
                running_count += 1
        return running_count

    def remove_directory(self, directory: Path) -> None:
        """Remove `directory` atomically for other commands, by renaming it first."""
        with suppress(FileNotFoundError):
            shutil.rmtree(directory.rename(self.temporary_directory / uuid.uuid4().hex))
