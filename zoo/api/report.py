"""The `report` command."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from zoo.api.arguments import PathLike
from zoo.api.model_lookup import find_run
from zoo.api.pages import write_page
from zoo.artifacts.run import Run
from zoo.config.options import Options
from zoo.evaluation import held_out
from zoo.evaluation.judgement import Judgement
from zoo.evaluation.leakage import describe_leakage
from zoo.reporting.page import render_report_page
from zoo.tracking import open_tracked_workspace
from zoo.workspace.output_checks import check_output_path


def report(
    runs: str | Run | Sequence[str | Run], *, output: PathLike = "report.html", **options: Unpack[Options]
) -> Judgement:
    """Write an HTML page to `output` on the held-out rows of `runs` and their members. The first is the reference."""
    references = [runs] if isinstance(runs, str | Run) else runs
    with open_tracked_workspace(options) as workspace:
        requested_runs = [find_run(workspace, reference) for reference in references]
        path = check_output_path(workspace, output, "page", model_directories=[run.model for run in requested_runs])
        reported_runs = held_out.include_members(requested_runs)
        statistics = held_out.compute_statistics(reported_runs)
        judgement = replace(Judgement.from_statistics(statistics), warnings=describe_leakage(reported_runs))
        group_auc = held_out.compute_held_out_group_auc(
            reported_runs[0], statistics, workspace.runtime, workspace.temporary_directory
        )
        judgement = replace(judgement, group_auc=group_auc)
        write_page(workspace, render_report_page(statistics, judgement, reported_runs), path, requested_runs)
        return judgement
