"""Describes what a model predicts, for which rows and over what horizon."""

from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.durations import describe_duration


def describe_target(spec: DataSpec) -> str:
    """Return a sentence on the label, the entities and the horizon of `spec`."""
    if spec.labels:
        return f"Predicts {spec.labels.describe()}."
    outcome = spec.label if isinstance(spec.label, str) else spec.label.expr
    if spec.positive is not None:
        outcome += f" = {spec.positive}"
    if spec.horizon_seconds:
        outcome += f" within {describe_duration(spec.horizon_seconds)}"
    subject = " and ".join(spec.entity) or ("trial" if spec.trials else "row")
    condition = f" where {spec.where}" if spec.where else ""
    return f"Predicts the probability of {outcome}, for each {subject}{condition}."
