"""Statistics on the held-out rows of finished runs, computed from their directories alone."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from zoo.artifacts.profile import Profile
from zoo.artifacts.run import Run
from zoo.artifacts.stored_model import StoredModel
from zoo.evaluation.bootstrap import BootstrapStatistics, Candidate, disambiguate_names
from zoo.evaluation.group_auc import GroupAuc, compute_group_auc
from zoo.metrics import Metrics
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.errors import UserError
from zoo_featurestore.runtime.context import Runtime

MAX_RUNS = 30


def include_members(requested_runs: Sequence[Run]) -> list[Run]:
    """Return `requested_runs`, followed by those of their direct and indirect members that still exist."""
    if not requested_runs:
        raise UserError("Name the runs to report on; `zoo runs` lists them.")
    runs = list({run.run_id: run for run in requested_runs}.values())
    if len(runs) > MAX_RUNS:
        raise UserError(f"A report holds at most {MAX_RUNS} runs, and {len(runs)} were named.")
    for run in runs:  # the loop appends to `runs`: a breadth-first traversal
        if run.fingerprints["rows"] != runs[0].fingerprints["rows"]:
            raise UserError(
                f"{runs[0].name} ({runs[0].run_id}) and {run.name} ({run.run_id}) were validated on different rows. "
                "Report on each alone, or compare them on one file with `zoo evaluate --against`."
            )
        for member_id in run.members.values():
            directory = run.folder.with_name(member_id)
            if all(other.run_id != member_id for other in runs) and directory.is_dir():
                runs.append(Run.open(directory))
    return runs[:MAX_RUNS]


def compute_statistics(runs: Sequence[Run]) -> BootstrapStatistics:
    """Return the statistics of `runs`, which were validated on the same rows."""
    names = disambiguate_names([(run.name, run.run_id) for run in runs])
    return BootstrapStatistics(runs[0].rows(), list(map(_create_candidate, runs, names, strict=True)))


def compute_held_out_group_auc(
    run: Run, statistics: BootstrapStatistics, runtime: Runtime, spill_directory: Path
) -> GroupAuc | None:
    """Return the group AUC of `statistics` on the held-out rows of `run`, or None if they have no group."""
    rows = run.rows()
    if not statistics.group or "group" not in rows:
        return None
    return compute_group_auc(rows, "group", statistics.group, statistics.candidates, runtime, spill_directory)


def read_profile(run: Run) -> Profile:
    """Return the profile of the first source of the model of `run`."""
    model = StoredModel.from_directory(run.model)
    return model.open_profile(model.sources[0])


def read_data_spec(run: Run) -> DataSpec:
    """Return the `[data]` table of the first source of the model of `run`."""
    return StoredModel.from_directory(run.model).sources[0].parse_data_spec()


def _create_candidate(run: Run, name: str) -> Candidate:
    metrics = Metrics(run.logloss, run.auc, run.calibration, run.constant_logloss, run.mean)
    return Candidate(name, f"{run.plugin}, {run.run_id[:8]}", metrics, partial(run.scores().iter_chunks, "held out"))
