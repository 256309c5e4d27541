"""Detects a near-perfect validation score, the usual sign of leakage, and names the features responsible."""

from collections import Counter
from collections.abc import Sequence

from zoo.artifacts.fit_record import read_column_importance
from zoo.artifacts.run import Run
from zoo.evaluation.held_out import include_members

MIN_AUC = 0.98
MAX_LOSS_RATIO = 0.25  # log loss, relative to a constant's
MIN_RELATIVE_IMPORTANCE = 0.25  # relative to the most important feature
MAX_NAMED_FEATURES = 5


def is_near_perfect(run: Run) -> bool:
    """Return whether the validation AUC or log loss of `run` is near-perfect."""
    return run.auc >= MIN_AUC or run.logloss <= MAX_LOSS_RATIO * run.constant_logloss


def describe_leakage(runs: Sequence[Run]) -> list[str]:
    """Return one warning if any of `runs` has a near-perfect validation score, and otherwise none."""
    suspects = [run for run in runs if is_near_perfect(run)]
    if not suspects:
        return []
    best = max(suspects, key=lambda run: run.auc)
    features = _rank_features(suspects) or _rank_features(include_members([best]))
    if features:
        cause = f"The features responsible: {', '.join(map(repr, features))}."
    else:
        cause = "The model reports no importances; `zoo features` shows which feature predicts the label alone."
    return [
        f"The validation score is near-perfect ({best.name}: AUC {best.auc:.3f}, log loss {best.logloss:.4f}), which "
        f"usually means leakage. {cause} If a value is not known at prediction time, add its column to data.ignore "
        "or remove the feature."
    ]


def _rank_features(runs: Sequence[Run]) -> list[str]:
    """Return the features with the largest shares of importance, summed over `runs`."""
    shares = Counter[str]()
    for run in runs:
        importances = +read_column_importance(run)
        total = importances.total()
        shares.update({name: importance / total for name, importance in importances.items()})
    ranked = shares.most_common(MAX_NAMED_FEATURES)
    return [name for name, share in ranked if share >= MIN_RELATIVE_IMPORTANCE * ranked[0][1]]
