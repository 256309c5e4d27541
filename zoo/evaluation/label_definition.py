"""Resolves the one definition of labels, weights and rows that an evaluation applies to every model."""

from collections.abc import Sequence
from typing import Any

from zoo.config.overrides import Overrides, parse_overrides
from zoo.scoring.scorer import Scorer
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.errors import UserError
from zoo_featurestore.settings import normalize_name

LABELLING_KEYS = ("label", "positive", "trials", "weight", "where")
MATURITY_KEYS = ("horizon", "origin")  # they describe the file, so the models need not agree on them


def resolve_labelling(scorers: Sequence[Scorer], negative_rate: float | None, overrides: Overrides) -> DataSpec:
    """Return the spec of the first of `scorers`, with the evaluation file's `negative_rate` and `overrides`.

    Raise `UserError` if the recipes disagree on one of `LABELLING_KEYS` that `overrides` does not set.
    """
    values = _parse_labelling_overrides(overrides)
    first, *others = scorers
    for other in others:
        for key in (*LABELLING_KEYS, "context_label"):
            first_value = _get_value(first.spec, key)
            other_value = _get_value(other.spec, key)
            if key in values or first_value == other_value:
                continue
            advice = f"State what applies to this file with --set data.{key}=VALUE (set= in Python)"
            if key == "context_label":
                advice = "They score different rows, so pass the other model's predictions file to --against"
            elif key != "label":
                advice += f", or --set data.{key}=false for none"
            raise UserError(
                f"The models differ in data.{key}: {first.name} has {first_value or 'none'!r}, and "
                f"{other.name} has {other_value or 'none'!r}. {advice}."
            )
    defaults = {key: getattr(first.spec, key) for key in (*LABELLING_KEYS, "time")}
    parsed = DataSpec.parse({"train": None} | defaults | values, "data")
    update = {key: getattr(parsed, key) for key in (*values, "origin")}  # the model's origin is that of its training
    return first.spec.model_copy(update=update | {"negative_rate": _resolve_negative_rate(scorers, negative_rate)})


def _get_value(spec: DataSpec, key: str) -> Any:
    value = getattr(spec, key)
    if key == "label":
        return normalize_name(value) if isinstance(value, str) else value.expr
    return value


def _parse_labelling_overrides(overrides: Overrides) -> dict[str, Any]:
    values = {}
    for name, value in parse_overrides(overrides).items():
        key = name.removeprefix("data.")
        if key not in (*LABELLING_KEYS, *MATURITY_KEYS):
            allowed = ", ".join(f"data.{key}" for key in (*LABELLING_KEYS, *MATURITY_KEYS))
            raise UserError(f"--set {name}: evaluate accepts only {allowed}. The sampling rate is --negative-rate.")
        values[key] = None if value is False else value
    return values


def _resolve_negative_rate(scorers: Sequence[Scorer], negative_rate: float | None) -> float:
    if negative_rate is not None:
        if not 0 < negative_rate <= 1:
            raise UserError(f"--negative-rate must be above 0 and at most 1, and is {negative_rate}.")
        return negative_rate
    for scorer in scorers:
        training_rate = min(source.spec.negative_rate for source in scorer.sources)
        if training_rate < 1:
            raise UserError(
                f"{scorer.name} was trained on down-sampled negatives (data.negative_rate = {training_rate:g}). "
                "State the share of negatives that the evaluation file keeps with --negative-rate (negative_rate= "
                f"in Python): 1 if it is complete, or {training_rate:g} if it was sampled like the training file."
            )
    return 1.0
