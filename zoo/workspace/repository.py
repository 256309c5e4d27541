"""Looks up a workspace's runs, and publishes new ones atomically."""

import uuid
from collections.abc import Callable
from pathlib import Path

from zoo.artifacts.provenance import Provenance, read_provenance
from zoo.artifacts.run import Run
from zoo.core.registry import get_registry
from zoo.workspace.layout import WorkspaceLayout
from zoo_featurestore.errors import UserError, format_suggestion
from zoo_featurestore.storage.array_file import CorruptFileError


class RunRepository:
    """The runs in `layout`. `on_completion` is called with each run that a command builds or reuses."""

    def __init__(self, layout: WorkspaceLayout, on_completion: Callable[[Run], object]) -> None:
        self._layout = layout
        self._on_completion = on_completion
        self._journal_path = layout.directory / "journal"

    def list_runs(self) -> list[Run]:
        """Return the readable runs, in the order in which commands last built or reused them."""
        journal = self._journal_path.read_text().split() if self._journal_path.exists() else []
        journal_indexes = {run_id: index for index, run_id in enumerate(journal)}
        runs = []
        for directory in self._layout.directory.glob("runs/*"):
            try:
                runs.append(Run.open(directory))
            except UserError as error:
                self._layout.log_message(f"Warning: {error}")
        return sorted(runs, key=lambda run: (journal_indexes.get(run.run_id, -1), run.created))

    def find_run(self, reference: str | Run) -> Run:
        """Return the run for `reference`: an id, a unique id prefix, an MLflow run id, or one recipe's model name."""
        if isinstance(reference, Run):
            return reference
        runs = self.list_runs()
        if not runs:
            raise UserError(
                f"{self._layout.directory} holds no run. Create one with `zoo run`, or give another --workspace."
            )
        if named_runs := [run for run in runs if run.name == reference]:
            return _select_newest_run(named_runs)
        marker_paths = self._layout.directory.glob("tracking/*.id")
        tracked_ids = {path.name.partition(".")[0] for path in marker_paths if path.read_text() == reference}
        matches = [run for run in runs if (reference and run.run_id.startswith(reference)) or run.run_id in tracked_ids]
        if len(matches) > 1:
            raise UserError(f"{reference!r} is a prefix of {len(matches)} run ids. Give a longer prefix.")
        if not matches:
            suggestion = format_suggestion(reference, {run.name for run in runs})
            raise UserError(f"There is no run {reference!r}. {suggestion}")
        return matches[0]

    def find_completed_run(self, run_id: str) -> Run | None:
        """Return the run `run_id`, or None if it is absent. A corrupt run is removed, so that it is rebuilt."""
        directory = self._layout.directory / "runs" / run_id
        if not directory.exists():
            return None
        try:
            run = Run.open(directory)
            run.verify_files()
        except CorruptFileError as error:
            cause = str(error).partition(". ")[0].rstrip(".")
            self._layout.log_message(f"{cause}. Making the run again.")
            self._layout.remove_directory(directory)
            return None
        return run

    def publish_run(self, run_id: str, write_files: Callable[[Path], None]) -> Run:
        """Call `write_files` on a temporary directory, rename that to the run `run_id`, and return the run."""
        temporary_path = self._layout.temporary_directory / uuid.uuid4().hex
        temporary_path.mkdir()
        write_files(temporary_path)
        directory = self._layout.ensure_subdirectory("runs") / run_id
        try:
            temporary_path.rename(directory)
        except OSError:
            if not directory.is_dir():  # otherwise another command has just published the same run
                raise
        return Run.open(directory)

    def record_completion(self, run: Run) -> Run:
        """Append `run` to the journal, notify the listeners, and return it."""
        with self._journal_path.open("a") as journal:
            journal.write(f"{run.run_id}\n")
        self._on_completion(run)
        return run


def _select_newest_run(runs: list[Run]) -> Run:
    """Return the last of `runs`, which share a name. Raise `UserError` if another recipe's newest run differs.

    A run of the user's own recipe supersedes those of built-in recipes, such as the demo's.
    """
    if len(runs) == 1:
        return runs[0]
    built_in_names = get_registry().get_registrations("recipe")
    newer_records: list[Provenance] = []
    candidates: dict[str, str] = {}
    for run in reversed(runs):
        try:
            records = read_provenance(run)
        except CorruptFileError:
            if run is runs[-1]:
                raise
            continue
        if any(record.recipe_name not in built_in_names for record in newer_records):
            records = [record for record in records if record.recipe_name not in built_in_names]
        for record in records:
            if not any(map(record.is_same_recipe, newer_records)):
                details = f"recipe {record.recipe_name}, label {record.label!r}, created {run.created[:19]}"
                candidates.setdefault(run.run_id, f"{run.run_id[:8]} ({details})")
        newer_records += records
    if len(candidates) > 1:
        raise UserError(
            f"{runs[0].name!r} names runs of different recipes, labels or tables: {'; '.join(candidates.values())}. "
            "Give one of these run ids."
        )
    return runs[-1]
