"""The models that a recipe trains, and the final run that gives its predictions."""

from collections.abc import Sequence

from zoo.artifacts.run import Run
from zoo.config.schema import EnsembleSpec
from zoo.workflow.ensemble import build_ensemble_run
from zoo.workflow.project import Project
from zoo_featurestore.errors import UserError


def list_run_models(project: Project) -> list[str]:
    """Return the models of `project` that get a run: all but those that only compute a feature."""
    ensemble = project.recipe.ensemble
    members = ensemble.members if ensemble else ()
    feature_models = project.selector.feature_models
    model_names = [name for name in project.recipe.models if name not in feature_models or name in members]
    if not model_names:
        raise UserError('The recipe has no model. Add one, like [models.trees] plugin = "gbrt", or use `zoo train`.')
    return model_names


def build_final_run(project: Project, spec: EnsembleSpec | None, runs: Sequence[Run]) -> Run:
    """Return the ensemble `spec` of `runs` of `project`, or without `spec`, the run that validates best."""
    if spec is None:
        return min(runs, key=lambda run: -run.auc if run.metric == "auc" else run.logloss)
    runs_by_name = {run.name: run for run in runs}
    member_names = spec.members or list(getattr(spec.params, "weights", None) or runs_by_name)
    for name in member_names:
        project.recipe.get_model_spec(name, "ensemble.weights")  # raises UserError for an unknown name
    members = {name: runs_by_name[name] for name in member_names}
    return build_ensemble_run(project.workspace, spec, members, "ensemble", project)
