"""The cache keys of a model's training work. They depend on the test file only if a feature reads the test rows."""

from typing import Any

from zoo.config.recipe import Recipe
from zoo.core.registry import get_registry
from zoo.workflow.selection import ColumnSelector
from zoo_featurestore.dataset.split import Split
from zoo_featurestore.graph.store import FeatureStore
from zoo_featurestore.storage.cache import compute_code_version, compute_content_key


def get_model_settings(recipe: Recipe, model_name: str) -> dict[str, Any]:
    """Return the keys of the table `models.<model_name>` as JSON, with every default filled in."""
    spec = recipe.models[model_name]
    return spec.model_dump(mode="json", exclude={"params"}) | spec.params.model_dump(mode="json")


def compute_column_keys(model_name: str, selector: ColumnSelector, store: FeatureStore, split: Split) -> dict[str, str]:
    """Return the cache key in `store`, on `split`, of each column that the model `model_name` requires."""
    return {name: store.get_cache_key(name, split) for name in selector.list_required_columns(model_name)}


def compute_model_key(
    recipe: Recipe, model_name: str, selector: ColumnSelector, store: FeatureStore, final_split: Split
) -> str:
    """Return a digest of the code, settings and training data that determine the fits of `model_name`."""
    spec = recipe.models[model_name]
    model_class = get_registry().get_plugin("model", spec.plugin)
    code_versions = [compute_code_version(__name__), compute_code_version(model_class.__module__)]
    column_keys = compute_column_keys(model_name, selector, store, final_split)
    selection_key = None
    if spec.select:
        ranking_model_key = compute_model_key(recipe, spec.select.by, selector, store, final_split)
        selection_key = [ranking_model_key, recipe.validation.model_dump()]
    settings = get_model_settings(recipe, model_name)
    return compute_content_key(code_versions, settings, list(column_keys.items()), selection_key, final_split.key)
