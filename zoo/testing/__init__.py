"""The conformance suite, which checks the contract of a model or an ensemble. See docs/plugins.md."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from zoo.core.model import Ensemble, Model
from zoo.core.registry import Role, get_registry
from zoo.testing import ensemble_checks, model_checks
from zoo.testing.harness import ModelHarness
from zoo.workspace.session import open_workspace

__all__ = ["check_ensemble", "check_model"]


def check_model(plugin: str | type[Model[Any]], /, **params: Any) -> None:
    """Train a model on a few thousand generated rows, and raise `AssertionError` naming every check that fails.

    `plugin` is a registered name or a class, and `params` are keys of the model's table in a recipe. Check a model
    that supports sorting both with and without `sort_by="shop"`.
    """
    with (
        _register_plugin("model", plugin) as name,
        tempfile.TemporaryDirectory(prefix="zoo-") as directory,
        open_workspace({"workspace": Path(directory, "workspace"), "quiet": True, "tracking": False}) as workspace,
    ):
        _run_checks(name, model_checks.CHECKS, ModelHarness(name, params, Path(directory), workspace))


def check_ensemble(plugin: str | type[Ensemble], /, **params: Any) -> None:
    """Fit an ensemble on generated predictions, and raise `AssertionError` naming every check that fails.

    `plugin` is a registered name or a class, and `params` are keys of the ensemble's table in a recipe. The members
    are named `a`, `b` and `c`.
    """
    with _register_plugin("ensemble", plugin) as name:
        ensemble_class = get_registry().get_plugin("ensemble", name)
        ensemble = ensemble_class(ensemble_class.Params.parse(params, name), ensemble_checks.MEMBERS)
        _run_checks(name, ensemble_checks.CHECKS, ensemble)


def _register_plugin(role: Role, plugin: str | type) -> AbstractContextManager[str]:
    """Return a context in which `plugin` is registered, and which yields its name."""
    if isinstance(plugin, str):
        get_registry().get_plugin(role, plugin)
        return nullcontext(plugin)
    return get_registry().register_temporarily(role, plugin)


def _run_checks(name: str, checks: Sequence[Callable[[Any], None]], subject: Any) -> None:
    failures = {}
    for check in checks:
        try:
            check(subject)
        except Exception as error:
            failures[check.__name__] = error
    if failures:
        lines = (f"\n  {check_name}: {type(error).__name__}: {error}" for check_name, error in failures.items())
        causes = ExceptionGroup("The tracebacks of the failed checks", list(failures.values()))
        raise AssertionError(f"{name} fails {len(failures)} of {len(checks)} checks:{''.join(lines)}") from causes
