"""The `clean` command."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from filelock import FileLock

from zoo.artifacts.run import Run
from zoo.config.options import Options
from zoo.tracking.outbox import Outbox
from zoo.tracking.registry import DOWNLOADS_DIRECTORY
from zoo.workspace.session import open_workspace
from zoo_featurestore.errors import UserError

_CATEGORY_BY_SUFFIX = {
    ".state": "columns",
    ".rows": "columns",
    ".split": "splits",
    ".model": "fits",
    ".scores": "fits",
    ".optimizer": "fits",
}
_CACHE_FILE_NAME = re.compile(r"[0-9a-f]{32}\.\w+")


@dataclass(frozen=True)
class Removal:
    """A group of removed files: its description `what`, the number of `files`, and the `bytes` freed."""

    what: str
    files: int
    bytes: int


def clean(runs: Sequence[str | Run] = (), *, dry_run: bool = False, **options: Unpack[Options]) -> list[Removal]:
    """Remove `runs`, and the cached files that no remaining run references. With `dry_run`, only list them.

    A run's directory has a hard link to every file that it needs, so emptying the cache cannot damage it.
    """
    with open_workspace(options) as workspace:
        if not any((workspace.directory / name).is_dir() for name in ("cache", DOWNLOADS_DIRECTORY)):
            raise UserError(f"{workspace.directory} is not a workspace. Give one as --workspace.")
        removed_runs = {run.run_id: run for run in map(workspace.repository.find_run, runs)}
        _check_not_members(removed_runs, workspace.repository.list_runs())
        _ = workspace.temporary_directory  # registers this command, which must precede taking the lock
        with FileLock(workspace.directory / "locks" / "workspace"):  # blocks the start of other commands
            active_command_count = workspace.remove_stale_directories()
            if active_command_count > 1 and not dry_run:
                raise UserError(f"Another command is using {workspace.directory}. Clean it when that has ended.")
            groups = _group_removable_files(workspace.directory, removed_runs)
            link_counts = _count_links(groups.values())
            removals = [
                Removal(description, len(paths), _count_freed_bytes(paths, link_counts))
                for description, paths in sorted(groups.items())
            ]
            freed_bytes = sum(removal.bytes for removal in removals)
            workspace.log_message(f"{'Would free' if dry_run else 'Freeing'} {freed_bytes / 1e6:,.1f} MB.")
            if not dry_run:
                for run in removed_runs.values():
                    workspace.remove_directory(run.folder)
                for paths in groups.values():
                    for path in paths:
                        path.unlink(missing_ok=True)
        return removals


def _check_not_members(removed_runs: Mapping[str, Run], all_runs: Iterable[Run]) -> None:
    for run in all_runs:
        for member_id in run.members.values():
            if member_id in removed_runs and run.run_id not in removed_runs:
                raise UserError(
                    f"{removed_runs[member_id].name} ({member_id}) is a member of {run.name} ({run.run_id}). "
                    "Name both, or neither."
                )


def _group_removable_files(workspace_directory: Path, removed_runs: Mapping[str, Run]) -> dict[str, list[Path]]:
    outbox = Outbox(workspace_directory)
    groups = {
        f"run {run.name} ({run_id})": _list_files(run.folder) + outbox.list_removable_files(run_id)
        for run_id, run in removed_runs.items()
    }
    link_counts = _count_links(groups.values())
    for path in _list_files(workspace_directory / "cache"):
        status = path.stat()
        if _CACHE_FILE_NAME.fullmatch(path.name) and status.st_nlink <= 1 + link_counts[status.st_ino]:
            link_counts[status.st_ino] += 1
            category = _CATEGORY_BY_SUFFIX.get(path.suffix, "snapshots and locks")
            groups.setdefault(f"cached {category}", []).append(path)
    if downloads := _list_files(workspace_directory / DOWNLOADS_DIRECTORY):
        groups["downloaded models"] = downloads
    return groups


def _list_files(directory: Path) -> list[Path]:
    return [path for path in directory.rglob("*") if path.is_file()]


def _count_links(groups: Iterable[Iterable[Path]]) -> Counter[int]:
    """Return the number of paths in `groups` for each inode."""
    return Counter(path.stat().st_ino for paths in groups for path in paths)


def _count_freed_bytes(paths: Iterable[Path], link_counts: Counter[int]) -> int:
    """Sum the sizes of the files that lose all their links. Each inode is popped from `link_counts` to count once."""
    return sum(stat.st_size for stat in map(Path.stat, paths) if link_counts.pop(stat.st_ino, 0) >= stat.st_nlink)
