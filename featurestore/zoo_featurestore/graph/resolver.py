"""Resolves column names to the features that produce them, and orders features by their dependencies."""

import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from zoo_featurestore.dataset.table import Table
from zoo_featurestore.errors import UserError, format_suggestion
from zoo_featurestore.features.base import Feature

MAX_DEPTH = 100


def is_internal_name(name: str) -> bool:
    """Return whether `name` is that of a column or a step that the user did not define.

    Such names contain a space, which a normalized name never does. The convention is part of the stored format.
    """
    return " " in name


def expand_dependencies(features: Mapping[str, Feature]) -> dict[str, Feature]:
    """Return `features` and, recursively, the internal features that they depend on."""
    expanded = dict(features)
    for feature in features.values():
        expanded |= expand_dependencies(feature.get_dependencies())
    return expanded


@dataclass(frozen=True)
class ColumnRef:
    """A resolved column name."""

    name: str
    producer: str | None  # the feature that outputs the column; None for a column of the table
    is_internal: bool
    source_columns: tuple[str, ...]  # the nearest user-visible columns that it derives from; itself if it is visible


class FeatureGraph:
    """The dependency graph of `features` over the columns of `table`. The constructor validates it."""

    def __init__(self, table: Table, features: Mapping[str, Feature]) -> None:
        self.table = table
        self.features = expand_dependencies(features)
        self._depends_on_split: dict[str, bool] = {}
        self._lock = threading.Lock()
        for name in features:
            if name in table.headers:
                raise UserError(
                    f"features.{name}: {table.training_sources[0].name} has a column of this name. Rename the feature."
                )
        self._register_features(features)

    def _register_features(self, names: Iterable[str]) -> None:
        for name in self.resolve_order(names, "features"):
            feature = self.features[name]
            producers = self.find_producers(feature.inputs())
            self._depends_on_split[name] = feature.per_split or any(map(self.depends_on_split, producers))

    def add_internal_feature(self, name: str, feature: Feature) -> str:
        """Add `feature` under the internal `name`, which must identify it uniquely, and return `name`."""
        if name not in self._depends_on_split:
            with self._lock:
                self.features = expand_dependencies({name: feature}) | self.features
                self._register_features([name])
        return name

    def has_feature(self, name: str) -> bool:
        """Return whether the graph contains the feature `name`."""
        return name in self.features

    def depends_on_split(self, name: str) -> bool:
        """Return whether the feature `name`, or any feature that it derives from, is fitted per split."""
        return self._depends_on_split.get(name, False)

    def find_producer(self, column: str, error_location: str = "") -> str | None:
        """Return the feature that outputs `column`, or None for a table column. Errors start with `error_location`."""
        if column in self.features:
            return column
        if column in self.table.column_names:
            return None
        if column in self.table.spec.outcome_columns:
            raise UserError(f"{error_location}: {column!r} gives the label away, so only a likelihood may use it.")
        candidates = [
            name for name, feature in self.features.items() if feature.multi_output and column.startswith(f"{name}_")
        ]
        if not candidates:
            visible = [name for name in (*self.table.headers, *self.features) if name and not is_internal_name(name)]
            raise UserError(
                f"{error_location}: there is no column or feature {column!r}. {format_suggestion(column, visible)}"
            )
        return max(candidates, key=len)

    def find_producers(self, columns: Iterable[str]) -> list[str]:
        """Return the distinct features that output `columns`."""
        return list(dict.fromkeys(filter(None, map(self.find_producer, columns))))

    def resolve_column(self, column: str) -> ColumnRef:
        """Return the provenance of `column`, or raise `UserError` if there is no such column."""
        producer = self.find_producer(column)
        if producer is None or not is_internal_name(producer):
            return ColumnRef(column, producer, False, (column,))
        inputs = map(self.resolve_column, self.features[producer].inputs())
        source_columns = dict.fromkeys(name for reference in inputs for name in reference.source_columns)
        return ColumnRef(column, producer, True, tuple(source_columns))

    def resolve_order(self, columns: Iterable[str], error_location: str = "") -> list[str]:
        """Return the features that `columns` derive from, in topological order. Errors start with `error_location`."""
        order: dict[str, None] = {}

        def visit_column(column: str, path: tuple[str, ...]) -> None:
            visible_path = [step for step in path if not is_internal_name(step)]
            name = self.find_producer(column, f"features.{visible_path[-1]}" if visible_path else error_location)
            if name in path:
                cycle = [*visible_path[visible_path.index(name) :], name] if name in visible_path else visible_path
                raise UserError(f"features: {' -> '.join(cycle)} is a cycle. Change the inputs of one of them.")
            if len(path) > MAX_DEPTH:
                raise UserError(f"features.{visible_path[0]}: features may be nested at most {MAX_DEPTH} deep.")
            if name and name not in order:
                for input_column in self.features[name].inputs():
                    visit_column(input_column, (*path, name))
                order[name] = None

        for column in columns:
            visit_column(column, ())
        return list(order)
