"""Hyperparameter search with Optuna, over the space that a plugin declares."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from zoo.core.model import Range
from zoo.core.registry import get_registry
from zoo.tuning.trials import TrialRunner
from zoo.workflow.cache_keys import get_model_settings
from zoo_featurestore.errors import UserError

RANDOM_TRIAL_COUNT = 8  # before the TPE sampler fits its model


def get_search_space(plugin: str, fixed_names: Collection[str]) -> dict[str, Range | Sequence[Any]]:
    """Return the values to try for each tunable parameter of `plugin`, except those in `fixed_names`."""
    declared_space = get_registry().get_plugin("model", plugin).search
    space = {name: values for name, values in declared_space.items() if name not in fixed_names}
    if not space:
        raise UserError(f"{plugin} declares no parameter to tune, beside those that --set fixes.")
    return space


def search_parameters(space: Mapping[str, Range | Sequence[Any]], runner: TrialRunner, trial_count: int) -> None:
    """Run up to `trial_count` trials over `space` with `runner`.

    The sampler is seeded and every trial is cached, so a repeated search resumes without training again.
    """
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=runner.project.workspace.seed, n_startup_trials=RANDOM_TRIAL_COUNT)
    study = optuna.create_study(sampler=sampler)
    distributions = {name: _create_distribution(values) for name, values in space.items()}
    settings = get_model_settings(runner.project.recipe, runner.model_name)
    initial_params = {name: settings[name] for name in space if _is_in_space(space[name], settings[name])}
    initial_trial = optuna.trial.create_trial(
        params=initial_params,
        distributions={name: distributions[name] for name in initial_params},
        value=runner.finished_trials[0].loss,
    )
    study.add_trial(initial_trial)
    for round_size in runner.iter_round_sizes(trial_count):
        proposals = [study.ask(distributions) for _ in range(round_size)]
        trials = runner.run_round([_round_params(proposal.params) for proposal in proposals], prune=True)
        for proposal, trial in zip(proposals, trials, strict=True):
            if trial.stopped:
                study.tell(proposal, state=optuna.trial.TrialState.PRUNED)
            else:
                study.tell(proposal, trial.loss)


def _create_distribution(values: Range | Sequence[Any]) -> BaseDistribution:
    if not isinstance(values, Range):
        return CategoricalDistribution(values)
    if isinstance(values.low, int) and isinstance(values.high, int):
        return IntDistribution(values.low, values.high, log=values.log)
    return FloatDistribution(values.low, values.high, log=values.log)


def _is_in_space(values: Range | Sequence[Any], value: Any) -> bool:
    if not isinstance(values, Range):
        return value in values
    return isinstance(value, int | float) and values.low <= value <= values.high


def _round_params(params: Mapping[str, Any]) -> dict[str, Any]:
    """Round floats to the digits that are printed, so that the printed recipe lines reproduce the trial."""
    return {name: float(f"{value:.3g}") if isinstance(value, float) else value for name, value in params.items()}
