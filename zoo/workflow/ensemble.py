"""An ensemble's run: fitted on its members' held-out predictions, scored by cross-fitting, applied to their refits."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np

from zoo.artifacts.model_records import EnsembleRecord
from zoo.artifacts.run import Run
from zoo.artifacts.stored_model import StoredModel
from zoo.config.schema import EnsembleSpec
from zoo.core.model import Ensemble, State
from zoo.core.registry import get_registry
from zoo.metrics import compute_metrics
from zoo.scoring.ensemble_step import predict_ensemble
from zoo.workflow.ensemble_fitting import (
    DEFAULT_PLUGIN,
    HeldOutSample,
    choose_fallback_weights,
    cross_fit,
    fit_final_state,
    predict_cross_fitted,
)
from zoo.workflow.model_export import export_column
from zoo.workflow.project import ADJUSTMENT_FEATURE, Project
from zoo.workflow.publish import RUN_ID_LENGTH, publish_run
from zoo.workspace.session import Workspace
from zoo_featurestore.dataset.split import PREDICT, Split
from zoo_featurestore.errors import UserError
from zoo_featurestore.storage.array_file import Pack, PackWriter
from zoo_featurestore.storage.cache import compute_code_version, compute_content_key

MAX_SAMPLE_CELLS = 1 << 22  # rows times members that an ensemble trains on; more rows are sampled, with a fixed seed


@dataclass(frozen=True)
class _FittedEnsemble:
    """An ensemble with its final state, and the state that predicts each cross-fitting fold."""

    plugin: str
    model: Ensemble
    state: State
    fold_states: dict[int, State]

    @property
    def params(self) -> dict[str, Any]:
        return self.model.params.model_dump(mode="json")


@dataclass(frozen=True)
class EnsembleValidation:
    """The cross-fitted log loss, or negated AUC, of an ensemble, and its members' `weights` if it reports any."""

    loss: float
    weights: dict[str, float]


def validate_ensemble(
    spec: EnsembleSpec, member_scores: Mapping[str, Sequence[Pack]], rows: Pack, metric: str
) -> EnsembleValidation:
    """Cross-fit `spec` on the held-out `rows` without publishing a run. A member has one score file per split."""
    member_chunks = [chain(*(file.iter_chunks("scores") for file in files)) for files in member_scores.values()]
    matrices = map(np.column_stack, zip(*member_chunks, strict=True))
    sample = _sample_held_out_rows(rows, matrices, len(member_scores))
    model = get_registry().get_plugin("ensemble", spec.plugin)(spec.params, list(member_scores))
    probability = predict_cross_fitted(model, cross_fit(model, sample, rows), sample.predictions, sample.folds, 1.0)
    metrics = compute_metrics([(probability, sample.label, sample.weight)])
    weights = np.asarray(fit_final_state(model, sample, rows).get("weights", ())).tolist()
    loss = -metrics.auc if metric == "auc" else metrics.logloss
    return EnsembleValidation(loss, dict(zip(member_scores, weights, strict=False)))


def build_ensemble_run(
    workspace: Workspace, spec: EnsembleSpec, members: Mapping[str, Run], name: str, project: Project | None = None
) -> Run:
    """Return the run `name` that combines `members` as `spec` requests. `spec.adjust` requires their `project`."""
    first_member = next(iter(members.values()))
    _check_same_rows(first_member, members.values())
    member_ids = {member_name: run.run_id for member_name, run in members.items()}
    adjustment_key = None
    if project and spec.adjust:
        adjustment_key = project.store.get_cache_key(ADJUSTMENT_FEATURE, project.final_split)
    run_id = _compute_run_id(name, spec, member_ids, adjustment_key)
    if completed_run := workspace.repository.find_completed_run(run_id):
        return workspace.repository.record_completion(completed_run)
    workspace.hooks.zoo_run_started(name=name)

    rows = first_member.rows()
    member_scores = [run.scores() for run in members.values()]
    sample = _sample_held_out_rows(rows, _iter_matrices(member_scores, "held out"), len(members))
    fitted = _fit_ensemble(workspace, name, spec, list(members), sample, rows, first_member.metric)

    member_models = [StoredModel.from_directory(run.model) for run in members.values()]
    held_out_factors: Iterator[np.ndarray | float] = repeat(1.0)
    test_factors: Iterator[np.ndarray | float] = repeat(1.0)
    if project and adjustment_key:
        held_out_factors = _iter_adjustment_factors(project, project.validation.splits)
        test_factors = _iter_adjustment_factors(project, [project.scoring_split])
        member_models.append(export_column(project, ADJUSTMENT_FEATURE, adjustment_key))
    held_out_chunks = zip(
        _iter_matrices(member_scores, "held out"), rows.iter_chunks("cross"), held_out_factors, strict=False
    )
    held_out_scores = (
        predict_cross_fitted(fitted.model, fitted.fold_states, matrix, folds, factors)
        for matrix, folds, factors in held_out_chunks
    )
    test_scores = (
        predict_ensemble(fitted.model, fitted.state, matrix, factors)
        for matrix, factors in zip(_iter_matrices(member_scores, "test"), test_factors, strict=False)
    )

    record = EnsembleRecord(run_id, fitted.plugin, fitted.params, member_ids, adjustment_key, f"{run_id}.ensemble")
    stored_model = _export_ensemble(workspace, record, fitted.state, member_models)
    params = fitted.params
    if spec.adjust:
        params["adjust"] = [rule.model_dump() for rule in spec.adjust]
    create_run = partial(
        Run,
        name=name,
        run_id=run_id,
        plugin=fitted.plugin,
        recipe=first_member.recipe,
        params=params,
        validation=first_member.validation,
        metric=first_member.metric,
        fingerprints=first_member.fingerprints | {"recipe": compute_content_key(params, member_ids)},
        train_rows=len(sample.label),
        members=member_ids,
        weights=dict(zip(members, fitted.state["weights"].tolist(), strict=True)) if "weights" in fitted.state else {},
    )
    run = publish_run(workspace, create_run, rows, held_out_scores, test_scores, stored_model)
    return workspace.repository.record_completion(run)


def _check_same_rows(first: Run, runs: Iterable[Run]) -> None:
    for run in runs:
        if run.fingerprints["rows"] != first.fingerprints["rows"]:
            difference = "data" if run.fingerprints["data"] != first.fingerprints["data"] else "validation rows"
            raise UserError(
                f"{first.name} ({first.run_id}) and {run.name} ({run.run_id}) are runs over different {difference}. "
                "Combine runs with the same files, [validation] and --seed."
            )


def _compute_run_id(name: str, spec: EnsembleSpec, member_ids: Mapping[str, str], adjustment_key: str | None) -> str:
    ensemble_class = get_registry().get_plugin("ensemble", spec.plugin)
    code_versions = [compute_code_version(__name__), compute_code_version(ensemble_class.__module__)]
    params = spec.params.model_dump(mode="json")
    members = list(member_ids.items())
    key = compute_content_key("ensemble", name, spec.plugin, params, members, adjustment_key, code_versions)
    return key[:RUN_ID_LENGTH]


def _fit_ensemble(
    workspace: Workspace,
    name: str,
    spec: EnsembleSpec,
    member_names: list[str],
    sample: HeldOutSample,
    rows: Pack,
    metric: str,
) -> _FittedEnsemble:
    """Fit the ensemble of `spec` on `sample`, or the fixed weights of `choose_fallback_weights` if it gives any."""
    plugin = spec.plugin
    model: Ensemble = get_registry().get_plugin("ensemble", plugin)(spec.params, member_names)
    fold_states = cross_fit(model, sample, rows)
    fallback_weights = None
    if not getattr(spec.params, "weights", None):
        fallback_weights = choose_fallback_weights(plugin, model, fold_states, sample, rows, metric)
    if fallback_weights:
        plugin = DEFAULT_PLUGIN
        fallback_class = get_registry().get_plugin("ensemble", plugin)
        model = fallback_class(fallback_class.Params(weights=fallback_weights, calibrate=False), member_names)
        fold_states = cross_fit(model, sample, rows)
        used_members = [member for member, weight in fallback_weights.items() if weight]
        description = used_members[0] if len(used_members) == 1 else "the mean of the members' logits"
        workspace.log_message(f"{name} uses {description}: the fitted blend validates worse.")
    return _FittedEnsemble(plugin, model, fit_final_state(model, sample, rows), fold_states)


def _export_ensemble(
    workspace: Workspace, record: EnsembleRecord, state: State, member_models: Sequence[StoredModel]
) -> StoredModel:
    with PackWriter(workspace.temporary_directory) as writer:
        writer.update(state)
        state_path = writer.publish(workspace.temporary_directory / record.state_file).path
    union = StoredModel.from_members(member_models, record.output)
    file_paths = {**union.file_paths, record.state_file: state_path}
    return replace(union, ensembles=[*union.ensembles, record], file_paths=file_paths)


def _iter_adjustment_factors(project: Project, splits: Iterable[Split]) -> Iterator[np.ndarray]:
    """Yield the `ensemble.adjust` factors of the prediction rows of `splits`, for each partition that has some."""
    for split in splits:
        column = project.store.load_columns([ADJUSTMENT_FEATURE], split)[ADJUSTMENT_FEATURE]
        for index in np.flatnonzero(split.count_rows(PREDICT)).tolist():
            yield column.read_array(index)[split.read_roles(index) == PREDICT]


def _iter_matrices(member_scores: Sequence[Pack], array_name: str) -> Iterator[np.ndarray]:
    """Yield the (rows, members) matrix of each chunk of the array `array_name`."""
    return map(np.column_stack, zip(*(scores.iter_chunks(array_name) for scores in member_scores), strict=True))


def _sample_held_out_rows(rows: Pack, matrices: Iterable[np.ndarray], member_count: int) -> HeldOutSample:
    row_count = sum(map(len, rows.iter_chunks("label")))
    sampling_rate = MAX_SAMPLE_CELLS / member_count / row_count
    generator = np.random.default_rng(0)
    row_arrays = map(rows.iter_chunks, ("label", "weight", "cross"))
    chunks = []
    for arrays in zip(matrices, *row_arrays, strict=True):
        indexes: np.ndarray | slice = slice(None)
        if sampling_rate < 1:
            size = len(arrays[0])
            indexes = np.sort(generator.choice(size, math.ceil(size * sampling_rate), replace=False))
        chunks.append([array[indexes] for array in arrays])
    predictions, labels, weights, folds = (np.concatenate(arrays) for arrays in zip(*chunks, strict=True))
    return HeldOutSample(predictions, labels, weights, folds)
