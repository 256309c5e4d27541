"""The models that a backtest compares a recipe with."""

from collections.abc import Sequence

from zoo.config.recipe import Recipe
from zoo.workflow.final_run import list_run_models
from zoo.workflow.project import Project
from zoo_featurestore.errors import UserError, format_suggestion
from zoo_featurestore.features.events.timeline import EventFeature

RFM = "rfm"
CONSTANT = "constant"
RFM_FEATURE = "rfm_baseline"
RFM_WINDOWS = ("30d", "90d")
RFM_STATISTICS = ("recency", "tenure", "order_days", "spend_per_day", "recent_order_days", "recent_spend")


def select_baselines(project: Project, requested_names: Sequence[str]) -> list[str]:
    """Return `requested_names` without the constant, which is always compared. By default, `RFM` if there is a log."""
    model_names = list_run_models(project)
    has_rfm = RFM in model_names or _find_entity_feature(project.recipe) is not None
    if not requested_names:
        return [RFM] if has_rfm else []
    known_names = [RFM, CONSTANT, *model_names]
    for name in requested_names:
        if name not in known_names:
            raise UserError(
                f"--against must be {RFM}, {CONSTANT} or a model of the recipe, and is {name!r}. "
                f"{format_suggestion(name, known_names)}"
            )
        if name == RFM and not has_rfm:
            raise UserError("--against rfm needs an event log, and no feature of the recipe reads one. Omit it.")
    return [name for name in dict.fromkeys(requested_names) if name in model_names or name == RFM]


def add_rfm_model(recipe: Recipe) -> Recipe:
    """Return `recipe` with the model `RFM`: logistic regression on log recency, frequency and monetary value."""
    log_name, keys = _find_entity_feature(recipe) or ("", ())
    feature = {
        "kind": "rfm",
        "events": log_name,
        "by": list(keys),
        "horizon": RFM_WINDOWS[0],  # no statistic of `RFM_STATISTICS` depends on it
        "windows": RFM_WINDOWS,
        "amount": _find_amount_column(recipe, log_name),
        "statistics": RFM_STATISTICS,
    }
    tables = dict(recipe.tables)
    tables["features"] = {**tables.get("features", {}), RFM_FEATURE: feature}
    tables["models"] = {**tables["models"], RFM: {"plugin": "lr", "features": [RFM_FEATURE], "l2": 1, "patience": 0}}
    return Recipe.from_tables(tables, recipe.name, recipe.data_directory, recipe.path)


def _find_entity_feature(recipe: Recipe) -> tuple[str, Sequence[str]] | None:
    """Return the log and the keys of the predicted entity, or else those of the event feature with the most keys."""
    if labels := recipe.data.labels:
        return labels.events, labels.entity
    features = [feature for feature in recipe.features.values() if isinstance(feature, EventFeature)]
    if not features:
        return None
    entity = set(recipe.data.entity)
    best = max(features, key=lambda feature: ({key.row_column for key in feature.keys} == entity, len(feature.by)))
    assert best.events.name
    return best.events.name, best.by


def _find_amount_column(recipe: Recipe, log_name: str) -> str | None:
    """Return the `amount` of a feature of the log, or else its first numeric column, if any."""
    log = recipe.events[log_name]
    columns = [name for name in log.numeric if name not in log.ignore and not log.find_later_times(name)]
    amounts = [getattr(feature, "amount", None) for feature in recipe.features.values()]
    return next((name for name in amounts if name in columns), next(iter(columns), None))
