"""The `ensemble` command."""

from collections import Counter
from collections.abc import Sequence
from typing import Unpack

from zoo.api.arguments import PathLike
from zoo.api.model_lookup import find_run
from zoo.api.projects import open_training_workspace
from zoo.api.result import Result, create_result
from zoo.artifacts.provenance import read_provenance, write_provenance
from zoo.artifacts.run import Run
from zoo.config.options import Options
from zoo.config.overrides import Overrides, apply_overrides
from zoo.config.schema import EnsembleSpec
from zoo.workflow.ensemble import build_ensemble_run
from zoo.workspace.output_checks import check_output_path
from zoo_featurestore.errors import UserError


def ensemble(
    plugin: str,
    runs: Sequence[str | Run],
    *,
    name: str = "ensemble",
    output: PathLike | None = None,
    set: Overrides = (),
    **options: Unpack[Options],
) -> Result:
    """Combine `runs` over the same rows into the new run `name`. `set` gives the parameters of `plugin`.

    The test rows' probabilities are written to `output` if given.
    """
    with open_training_workspace(options) as workspace:
        spec = EnsembleSpec.from_table("ensemble", apply_overrides({"plugin": plugin}, set), "ensemble")
        if spec.adjust or spec.members:
            raise UserError("adjust and members belong in a recipe's [ensemble], where its columns and models are.")
        named_runs = [find_run(workspace, reference) for reference in runs]
        member_runs = list({run.run_id: run for run in named_runs}.values())
        if not member_runs:
            raise UserError("runs is empty. Name the runs to combine; `zoo runs` lists them.")
        name_counts = Counter(run.name for run in member_runs)
        members = {
            run.name if name_counts[run.name] == 1 else f"{run.name}_{run.run_id[:6]}": run for run in member_runs
        }
        output_path = None
        if output is not None:
            directories = [run.model for run in member_runs]
            output_path = check_output_path(workspace, output, "table", model_directories=directories)
            if "test" not in member_runs[0].scores():
                raise UserError("-o needs test rows, and these runs have none. Use `zoo predict` on the new run.")
        final = build_ensemble_run(workspace, spec, members, name)
        for member in member_runs:
            for provenance in read_provenance(member):
                write_provenance(final, provenance, workspace.temporary_directory)
        return create_result(workspace, final, [*member_runs, final], output_path)
