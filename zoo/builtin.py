"""Registers the built-in feature kinds and recipes, as any plugin would."""

from pathlib import Path

from zoo.core.hooks import hook
lazy from zoo.workflow.leaf_feature import Leaves
lazy from zoo.workflow.model_feature import ModelOutput
lazy from zoo_featurestore.features import builtin, events


@hook
def zoo_feature_kinds() -> dict[str, type]:
    """Return the built-in feature classes, by kind."""
    return {**builtin.KINDS, **events.KINDS, "model": ModelOutput, "leaves": Leaves}


@hook
def zoo_recipes() -> dict[str, Path]:
    """Return the built-in recipe files, by name."""
    return {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.toml"))}
