"""The `update` command."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

from zoo.api.arguments import PathLike, find_files, resolve_location
from zoo.api.export import write_export
from zoo.api.model_lookup import ModelLocation, find_model, is_export
from zoo.api.projects import open_training_workspace
from zoo.api.promotion import PromotionGate
from zoo.api.result import Result, create_result
from zoo.api.update_gate import evaluate_update
from zoo.artifacts.provenance import FileFingerprint, Provenance, read_export_inputs, read_provenance, write_provenance
from zoo.artifacts.run import Run
from zoo.artifacts.stored_model import StoredModel
from zoo.config.options import Options
from zoo.config.overrides import Overrides, parse_overrides
from zoo.warning_categories import emit_warnings
from zoo.workflow.update.inputs import UpdateRequest, read_update_input
from zoo.workflow.update.parent import ParentModel
from zoo.workflow.update.update_run import build_update_run, compute_update_id
from zoo.workspace.output_checks import is_workspace_path
from zoo.workspace.session import Workspace
from zoo_featurestore.errors import UserError
from zoo_featurestore.graph.event_inputs import list_inputs


@dataclass(frozen=True)
class UpdateResult(Result):
    """The run of an update, with `notes` on excluded rows and on the parts that keep their parameters."""

    notes: Sequence[str] = ()


def update(
    model: PathLike | Run,
    data: Any,
    *,
    output: PathLike | None = None,
    events: Any = None,
    tables: Any = None,
    label_from: PathLike | Sequence[PathLike] = (),
    skip_seen: bool = False,
    set: Overrides = (),
    against: Any = None,
    gate: str | Sequence[str] = (),
    promote: str | None = None,
    by: str | Sequence[str] = (),
    group: str | None = None,
    **options: Unpack[Options],
) -> UpdateResult:
    """Continue a run or an export on the new labelled rows `data`, as a new run that is exported to `output` if given.

    The run's metrics are those of `model` on `data`. `skip_seen` excludes rows that are not later than the model's
    training rows, which are otherwise refused. `set` may replace `data.where` and `data.origin`.

    `events` and `tables` are newer logs and side tables, as for `predict`. `label_from` is the table of outcomes, if
    the model's labels came from one. If they derive from its event log, `data` is the newer log.

    `against`, `gate`, `promote`, `by` and `group` are those of `evaluate`, on held-out new rows and a candidate that is
    trained without them. The run is trained on all rows. If the gate fails, nothing is promoted or written to `output`.
    """
    outcome_files = [os.fspath(location) for location in list_inputs(label_from)]
    request = UpdateRequest(resolve_location(data), events, tables, outcome_files, parse_overrides(set), skip_seen)
    with open_training_workspace(options) as workspace:
        promotion_gate = PromotionGate(workspace, against, gate, promote, by, group)
        location = find_model(workspace, model)
        target = None if output is None else _check_output_directory(workspace, output, location.directory)
        parent = ParentModel.from_directory(location.directory, location.run, workspace.runtime)
        inputs = read_update_input(workspace, parent, request)
        is_written = target is not None and is_export(target)
        if target and is_written and StoredModel.from_directory(target).output != compute_update_id(inputs):
            raise UserError(f"-o {output} holds another model. Name a new directory.")
        judgement = None
        if promotion_gate.has_comparison:
            judgement = evaluate_update(workspace, inputs, promotion_gate, request.get_events(parent))
        published = build_update_run(workspace, inputs)
        run = published.run
        for provenance in _create_provenance(parent, run, data):
            write_provenance(run, provenance, workspace.temporary_directory)
        workspace.repository.record_completion(run)
        emit_warnings(published.warnings)
        if target and not is_written and (judgement is None or judgement.passed):
            write_export(ModelLocation(run.model, run), target)
            workspace.log_message(f"Wrote {output}.")
        warnings = create_result(workspace, run, [run], None).warnings
        promotion = promotion_gate.promote_model(ModelLocation(run.model, run), judgement)
        return UpdateResult(run, [run], warnings, judgement, promotion, published.notes)


def _check_output_directory(workspace: Workspace, output: PathLike, parent_directory: Path) -> Path:
    """Return the path of `output`. It may hold an export, because a repeated command finds its own result there."""
    target = Path(output).expanduser().resolve()
    if target.is_relative_to(parent_directory.resolve()):
        raise UserError(
            f"-o {output} is the parent or is inside it, and an update never modifies its parent. Name a new directory."
        )
    if target.exists() and not is_export(target) and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"-o {output} exists and is not empty. Name a new directory.")
    if is_workspace_path(workspace, target):
        raise UserError(f"-o {output} is among the workspace's own files. Name another directory.")
    return target


def _create_provenance(parent: ParentModel, run: Run, data: Any) -> list[Provenance]:
    """Return the records of `parent` with the files of `data`, so that `run` counts as the same recipe's newest."""
    records = [Provenance(run.recipe, parent.model.describe_label(), input_files=read_export_inputs(parent.directory))]
    if parent.run:
        records = read_provenance(parent.run)
    new_files = {FileFingerprint.from_path(path) for path in find_files(data) if path.is_file()}
    return [
        replace(record, input_files=tuple(sorted(new_files.union(record.input_files))), test_overlap="")
        for record in records
    ]
