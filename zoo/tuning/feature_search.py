"""Greedy backward feature selection, in ascending order of importance."""

from zoo.training.spec import FitSpec
from zoo.tuning.trials import TrialRunner


def search_features(runner: TrialRunner, trial_count: int) -> None:
    """Run up to `trial_count` trials with `runner`, each of which excludes one more feature than the best so far.

    A round keeps the exclusion that helps most. Other exclusions that helped are tried again in the next round.
    """
    project = runner.project
    sources = project.selector.select_sources(runner.model_name)
    first_fit = project.fits.fetch_fit(FitSpec(runner.model_name, project.validation.splits[0]))
    importance = first_fit.record.column_importance
    output_importance = {column: value for column, value in importance.items() if column not in sources}

    def compute_source_importance(source: str) -> float:
        outputs = (value for column, value in output_importance.items() if column.startswith(f"{source}_"))
        return importance[source] + sum(outputs)

    pending_sources = sorted(sources, key=compute_source_importance)
    for round_size in runner.iter_round_sizes(trial_count):
        previous_best = runner.best_trial
        candidates = pending_sources[:round_size]
        excluded = previous_best.changes.get("exclude", project.recipe.models[runner.model_name].exclude)
        trials = runner.run_round([{"exclude": [*excluded, name]} for name in candidates])
        pending_sources[:round_size] = [
            name
            for name, trial in zip(candidates, trials, strict=True)
            if trial.loss < previous_best.loss and trial is not runner.best_trial
        ]
        if not pending_sources:
            return
