"""Assembles a recipe's table, features, splits, column selection and fits."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zoo.config.recipe import Recipe
from zoo.workflow.data_end import open_origin_logs
from zoo.workflow.fits import FitStore
from zoo.workflow.label_resolution import resolve_labels
from zoo.workflow.model_feature import ModelOutput
from zoo.workflow.selection import ColumnSelector, get_sort_by
from zoo.workflow.splits import ProjectSplits
from zoo.workflow.validation import Validation
from zoo.workspace.session import Workspace
from zoo_featurestore.dataset.split import Split
from zoo_featurestore.dataset.table import Table
from zoo_featurestore.features.base import Feature
from zoo_featurestore.features.rowwise import Sql
from zoo_featurestore.graph.resolver import expand_dependencies
from zoo_featurestore.graph.store import FeatureStore
from zoo_featurestore.readers import locate

ADJUSTMENT_FEATURE = "ensemble adjustment"


class Project:
    """`recipe` opened in `workspace`. The constructor checks the recipe against the files' headers.

    It reads rows only to resolve `[labels]`. With `base`, a project whose recipe differs only in its models, the
    table, features and splits are shared with it.
    """

    def __init__(self, recipe: Recipe, workspace: Workspace, base: Project | None = None) -> None:
        self.recipe = recipe
        self.workspace = workspace
        self.runtime = workspace.runtime
        self.table: Table = base.table if base else _open_table(recipe, workspace)
        self.selector = ColumnSelector(recipe, self.table.default_columns, _find_model_features(recipe))
        self.store: FeatureStore = base.store if base else _create_feature_store(recipe, self.table, self.selector)
        self.splits: ProjectSplits = (
            base.splits if base else ProjectSplits(self.table, recipe.validation, workspace.seed)
        )
        self.fits = FitStore(recipe, self.store, self.selector, self.splits)
        if base:
            return
        self.store.services[FitStore] = self.fits
        self.selector.check_names(self.store)
        if recipe.ignored_features:
            names = ", ".join(recipe.ignored_features)
            workspace.log_message(f"Removed the features that derive from ignored columns: {names}.")

    @property
    def validation(self) -> Validation:
        """The validation splits and their held-out rows."""
        return self.splits.validation

    @property
    def final_split(self) -> Split:
        """The split that trains on every labelled row. It does not depend on the test file."""
        return self.splits.final

    @property
    def scoring_split(self) -> Split:
        """The final split, with the test rows as its prediction rows."""
        return self.splits.scoring

    def create_variant(self, model_name: str, overrides: Mapping[str, Any]) -> Project:
        """Return a project over the same data and features, with `overrides` applied to the model `model_name`."""
        return Project(self.recipe.with_model(model_name, overrides), self.workspace, base=self)

    def list_input_files(self) -> list[Path]:
        """Return the recipe file and every local file that the recipe reads."""
        paths = [self.recipe.path]
        for location in self.recipe.list_input_locations():
            if isinstance(location, str | Path):
                paths += locate.find_local_files(location, self.recipe.data_directory)
        return [path for path in paths if path]


def _collect_features(recipe: Recipe) -> dict[str, Feature]:
    """Return the features of `recipe`, and the product of the factors of its `ensemble.adjust` rules."""
    features: dict[str, Feature] = dict(recipe.features)
    if recipe.ensemble and recipe.ensemble.adjust:
        # The newline ends a trailing SQL comment in a rule's condition.
        factors = (f"if(({rule.when}\n), {rule.factor!r}::DOUBLE, 1)" for rule in recipe.ensemble.adjust)
        features[ADJUSTMENT_FEATURE] = Sql(expr=" * ".join(factors))
    return features


def _open_table(recipe: Recipe, workspace: Workspace) -> Table:
    features = expand_dependencies(_collect_features(recipe))
    referenced_names = {name for feature in features.values() for name in feature.inputs()}
    for model_name, spec in recipe.models.items():
        referenced_names.update(spec.features or (), get_sort_by(recipe, model_name))
    data = resolve_labels(recipe, workspace)
    event_logs = [] if data.origin else open_origin_logs(recipe, features.values(), workspace)
    return Table(data, recipe.data_directory, referenced_names, workspace.cache, workspace.runtime, event_logs)


def _find_model_features(recipe: Recipe) -> dict[str, str]:
    """Return the model name of each feature that is computed by a model."""
    return {name: feature.model for name, feature in recipe.features.items() if isinstance(feature, ModelOutput)}


def _create_feature_store(recipe: Recipe, table: Table, selector: ColumnSelector) -> FeatureStore:
    features = _collect_features(recipe)
    for name, model_name in _find_model_features(recipe).items():
        recipe.get_model_spec(model_name, f"features.{name}")
        required_columns = tuple(selector.list_required_columns(model_name))
        is_sorted = bool(get_sort_by(recipe, model_name))
        features[name] = features[name].model_copy(update={"of": required_columns, "sorted": is_sorted})
    return FeatureStore(table, features)
