"""Resolves the `features`, `exclude`, `select` and `sort_by` keys of a recipe's models to column names."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from zoo.config.recipe import Recipe
from zoo_featurestore.dataset.split import Split
from zoo_featurestore.errors import UserError, format_suggestion
from zoo_featurestore.graph.resolver import is_internal_name
from zoo_featurestore.graph.store import FeatureStore

_WILDCARD = re.compile(r"[*?]")


def get_sort_by(recipe: Recipe, model_name: str) -> tuple[str, ...]:
    """Return the `sort_by` parameter of the model `model_name`; empty if its plugin has none."""
    return getattr(recipe.models[model_name].params, "sort_by", ())


class ColumnSelector:
    """Selects the inputs of each model of `recipe`. A source is a table column or a feature, with all its outputs.

    `table_columns` are the table's default inputs. `model_features` maps each model or leaves feature to its model.
    """

    def __init__(self, recipe: Recipe, table_columns: Sequence[str], model_features: Mapping[str, str]) -> None:
        self._recipe = recipe
        self._model_features = model_features
        self.feature_models = frozenset(model_features.values())
        self.default_sources = [*table_columns, *(name for name in recipe.features if not is_internal_name(name))]

    def select_sources(self, model_name: str) -> list[str]:
        """Return the sources that match the `features` key of the model `model_name`, and not its `exclude` key."""
        spec = self._recipe.models[model_name]
        candidates = self.default_sources
        if model_name in self.feature_models:
            candidates = [name for name in candidates if name not in self._model_features]
        if spec.features is None:
            sources = candidates
        else:
            sources = [name for item in spec.features for name in self._match_sources(model_name, item, candidates)]
        return [name for name in dict.fromkeys(sources) if not _matches_any([name], spec.exclude)]

    def list_required_columns(self, model_name: str, path: tuple[str, ...] = ()) -> list[str]:
        """Return what must be materialized to fit `model_name`. `path` holds the models that select columns by it."""
        if model_name in path:
            raise UserError(f"models.{model_name}.select: {' -> '.join((*path, model_name))} is a cycle.")
        names = [*self.select_sources(model_name), *get_sort_by(self._recipe, model_name)]
        if selection := self._recipe.models[model_name].select:
            self._recipe.get_model_spec(selection.by, f"models.{model_name}.select.by")
            names += self.list_required_columns(selection.by, (*path, model_name))
        return list(dict.fromkeys(names))

    def select_columns(self, model_name: str, store: FeatureStore, split: Split) -> list[str]:
        """Return the sources of `model_name`, with each multi-output feature expanded to its selected columns.

        The features are materialized in `store` for `split`. The model's `select` key is not applied.
        """
        spec = self._recipe.models[model_name]
        columns = []
        for source in self.select_sources(model_name):
            for name in store.load_columns([source], split) or [source]:
                is_included = spec.features is None or _matches_any([source, name], spec.features)
                if is_included and not _matches_any([name], spec.exclude):
                    columns.append(name)
        return list(dict.fromkeys(columns))

    def check_names(self, store: FeatureStore) -> None:
        """Raise `UserError` if a model names a column or feature that `store` lacks."""
        for model_name, spec in self._recipe.models.items():
            excluded_names = [name for name in spec.exclude if not _WILDCARD.search(name)]
            store.resolve_order([*self.list_required_columns(model_name), *excluded_names], f"models.{model_name}")

    def _match_sources(self, model_name: str, pattern: str, candidates: Sequence[str]) -> list[str]:
        if pattern in candidates or not _WILDCARD.search(pattern):
            return [pattern]
        prefix = _WILDCARD.split(pattern)[0]
        matches = [name for name in candidates if fnmatchcase(name, pattern) or self._may_output(name, prefix)]
        ignored_names = [*self._recipe.data.ignore, *self._recipe.ignored_features]
        if not matches and not _matches_any(ignored_names, [pattern]):
            suggestion = format_suggestion(pattern, candidates)
            raise UserError(f"models.{model_name}.features: nothing matches {pattern!r}. {suggestion}")
        return matches

    def _may_output(self, source: str, prefix: str) -> bool:
        """Return whether `source` is a multi-output feature that can have a column starting with `prefix`."""
        feature = self._recipe.features.get(source)
        if feature is None or not feature.multi_output:
            return False
        return f"{source}_".startswith(prefix) or prefix.startswith(f"{source}_")


def _matches_any(names: Iterable[str], patterns: Sequence[str]) -> bool:
    return any(
        name == pattern or (("*" in pattern or "?" in pattern) and fnmatchcase(name, pattern))
        for name in names
        for pattern in patterns
    )
