"""`--against`, `--gate` and `--promote`, as `evaluate`, `run` and `update` share them. See docs/production.md."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from zoo.api.arguments import find_files
from zoo.api.comparison import (
    ComparisonSettings,
    LabelledRows,
    compare_models,
    create_seen_baseline_error,
    describe_time_overlap,
)
from zoo.api.model_lookup import ModelLocation, find_model, is_export
from zoo.artifacts.coverage import read_coverage
from zoo.artifacts.run import Run
from zoo.artifacts.stored_model import StoredModel
from zoo.evaluation.backtest.period_rows import PeriodRows
from zoo.evaluation.backtest.schedule import format_origin
from zoo.evaluation.gates import check_gate_columns, parse_gate_conditions
from zoo.evaluation.judgement import Judgement, Promotion
from zoo.evaluation.labelled_file import MetricColumns
from zoo.tracking.jobs import ExperimentRef
from zoo.tracking.model_uri import AliasUri, VersionUri, is_model_uri, parse_model_uri
from zoo.tracking.registry import get_model_registry
from zoo.tracking.registry_client import AliasNotFoundError, RegistryClient
from zoo.tracking.row_data import contains_rows
from zoo.workspace.session import Workspace
from zoo_featurestore.dataset.maturity import format_time
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers import locate


class PromotionGate:
    """The baselines `against`, the conditions `gate` and the alias `promote` of one command in `workspace`.

    The constructor validates them and reads the alias, so that an error precedes any training. `by` and `group` are
    the columns of the metrics by value and of the group AUC.
    """

    def __init__(
        self,
        workspace: Workspace,
        against: Any = None,
        gate: str | Sequence[str] = (),
        promote: str | None = None,
        by: str | Sequence[str] = (),
        group: str | None = None,
    ) -> None:
        self._workspace = workspace
        self._target = None if promote is None else AliasUri.from_option(promote)
        self._replaced_version: VersionUri | None = None
        conditions = parse_gate_conditions(gate)
        references = _list_baselines(against)
        if self._target and references and not conditions:
            raise UserError("--promote with --against needs a condition, such as --gate not-worse.")
        self.has_comparison = bool(references or conditions or by or group)
        if self._target:
            with suppress(AliasNotFoundError):
                self._replaced_version = get_model_registry(workspace).resolve_alias(self._target)
        baselines = [self._find_baseline(reference) for reference in references]
        self.baselines = [baseline for baseline in baselines if baseline is not None]
        self._conditions = conditions
        self._columns = MetricColumns.from_options(by, group)

    def evaluate_model(self, model: ModelLocation, rows: LabelledRows, page_path: Path | None = None) -> Judgement:
        """Compare `model` with the baselines on `rows`, test the conditions, and write a page to `page_path`."""
        self._check_uploadable(model)
        settings = ComparisonSettings(
            self.baselines, self._conditions, self._columns, "refuse" if self._target else "report"
        )
        return compare_models(self._workspace, model, rows, settings, page_path)

    def check_hold_out(self, rows: PeriodRows) -> None:
        """Raise `UserError` unless the held-out `rows` can test the conditions, and no baseline has seen them."""
        spec = rows.table.spec
        assert spec.time
        check_gate_columns(self._conditions, self._columns.by, self._columns.group or spec.group)
        if spec.fixed and (conditions := [name for name in self._conditions if "calibration" in name]):
            raise UserError(
                f"--gate {conditions[0]}: with data.fixed every row is scored at one value of {', '.join(spec.fixed)}, "
                "so the scores are not calibrated to the logged rows. Use not-worse and a limit on auc, or test "
                "calibration with `zoo evaluate` on rows that have the fixed value."
            )
        for baseline in self.baselines:
            if not isinstance(baseline, ModelLocation):
                raise UserError("--against takes another tool's predictions only in `zoo evaluate`. Name a model.")
            model = StoredModel.from_directory(baseline.directory)
            time = model.sources[0].parse_data_spec().time
            if not time or time.column != spec.time.column or read_coverage(model).last_time is None:
                raise UserError(
                    f"--against: {model.run_summary.name} has no record of its times in {spec.time.column!r}, so it "
                    "may have been trained on the held-out rows. Compare on a separate file with `zoo evaluate`."
                )
            if evidence := describe_time_overlap(model, rows.period.origin):
                raise create_seen_baseline_error(model, evidence)

    def evaluate_hold_out(
        self, candidate: ModelLocation, rows: PeriodRows, events: Any = None, training_warnings: Sequence[str] = ()
    ) -> Judgement:
        """Test the conditions for `candidate` on `rows`, the part of its training input that it was not trained on.

        The rows are filtered, weighted and sampled like its training rows. All models score them with `events`.
        The caller has passed them to `check_hold_out`. `training_warnings` also fail `no-warnings`.
        """
        self._check_uploadable(candidate)
        spec = rows.table.spec
        assert spec.time
        overrides = {f"data.{key}": getattr(spec, key) or False for key in ("trials", "weight", "where")}
        overrides["data.origin"] = format_origin(rows.period.stop + spec.horizon_seconds, spec.time)  # all are mature
        time_range = f"from {format_time(rows.period.origin)} to {format_time(rows.period.stop - 1)}"
        self._workspace.log_message(f"Gating on the held-out rows {time_range}.")
        labelled_rows = LabelledRows(rows, spec.negative_rate, overrides, events)
        settings = ComparisonSettings(self.baselines, self._conditions, self._columns, "none", training_warnings)
        return compare_models(self._workspace, candidate, labelled_rows, settings)

    def promote_model(self, model: ModelLocation, judgement: Judgement | None) -> Promotion | None:
        """Register `model` and move the alias to it. Do nothing without `--promote`, or if `judgement` has failed."""
        if self._target is None or (judgement and not judgement.passed):
            return None
        self._check_uploadable(model)
        with get_model_registry(self._workspace).connect() as client:
            mlflow_run_id = model.mlflow_run_id or self._upload_model(client, model)
            version = client.move_alias(self._target, self._replaced_version, mlflow_run_id).version
        replaced_version = self._replaced_version.version if self._replaced_version else None
        return Promotion(self._target.name, self._target.alias, version, replaced_version)

    def _find_baseline(self, reference: Any) -> Any:
        """Return the location or the predictions of `reference`, or None for the alias's first promotion."""
        if not _is_model(reference):
            return reference
        try:
            return find_model(self._workspace, reference)
        except AliasNotFoundError as error:
            if parse_model_uri(reference) != self._target:
                raise
            if error.is_near_match:
                raise UserError(f"{error} To create this alias, use --promote once without --against.") from None
        self._workspace.log_message(f"{self._target} does not exist yet: this is its first promotion.")
        return None

    def _check_uploadable(self, model: ModelLocation) -> None:
        if self._target is None or model.mlflow_run_id or self._workspace.options.get("upload_rows"):
            return
        is_server = get_model_registry(self._workspace).store.sqlite_path is None
        if is_server and contains_rows(StoredModel.from_directory(model.directory)):
            raise UserError(
                "--promote: this model holds rows of your data (training rows, an event log or a side table), "
                "which reach an MLflow server only with --upload-rows."
            )

    def _upload_model(self, client: RegistryClient, model: ModelLocation) -> str:
        options = self._workspace.options
        runs_directory = self._workspace.directory / "runs"
        run_directory = runs_directory / StoredModel.from_directory(model.directory).run_summary.run_id
        if run_directory.parent == runs_directory and run_directory.is_dir():
            run = Run.open(run_directory)
            if (run.model / "model.json").read_bytes() == (model.directory / "model.json").read_bytes():
                experiment = ExperimentRef.from_settings(options.get("experiment"), run.recipe)
                return client.log_run(experiment, run.run_id, options.get("upload_rows", False))
        assert self._target
        experiment = ExperimentRef.from_settings(options.get("experiment"), self._target.name)
        return client.log_export(experiment, model.directory)


def _list_baselines(against: Any) -> list[Any]:
    if not isinstance(against, list | tuple):
        return [] if against is None else [against]
    is_table = all(isinstance(row, Mapping) and all(np.ndim(cell) == 0 for cell in row.values()) for row in against)
    return [against] if against and is_table else list(against)


def _is_model(baseline: Any) -> bool:
    if not isinstance(baseline, str | os.PathLike):
        return isinstance(baseline, Run)
    if is_model_uri(baseline):
        return True
    if locate.is_url(baseline):
        return False
    return is_export(baseline) or not (find_files(baseline) or Path(baseline).suffix)
