"""Propagates `data.ignore` through the feature graph."""

from collections.abc import Collection, Mapping, Sequence

from zoo_featurestore.features.base import Feature
from zoo_featurestore.features.crosses import Crosses
from zoo_featurestore.features.events.timeline import EventFeature
from zoo_featurestore.graph.resolver import expand_dependencies


class IgnoredColumns:
    """The ignored `columns`, and those of `features` that derive from them, directly or through other features.

    A `crosses` feature only loses its ignored members, as long as two remain.
    """

    def __init__(self, columns: Collection[str], features: Mapping[str, Feature]) -> None:
        self._features = features
        self._ignored_names = set(columns)
        self.remaining_features = dict(features)
        for name, feature in features.items():
            if isinstance(feature, EventFeature):
                if remaining := feature.drop_ignored_columns():
                    self.remaining_features[name] = remaining
                else:
                    self._ignored_names.add(name)
        while self._remove_dependent_features():
            pass

    def __contains__(self, column: str) -> bool:
        if column in self._ignored_names or column in self._features:
            return column in self._ignored_names
        return any(column.startswith(f"{name}_") for name in self._ignored_names if self._is_multi_output(name))

    def is_read_by(self, feature: Feature) -> bool:
        """Return True if `feature`, or a feature that it depends on, reads an ignored column."""
        readers = [feature, *expand_dependencies(feature.get_dependencies()).values()]
        return any(column in self for reader in readers for column in reader.inputs())

    def filter_patterns(self, patterns: Sequence[str]) -> tuple[str, ...]:
        """Return `patterns` without those that name an ignored column, or members of an ignored feature."""
        return tuple(pattern for pattern in patterns if pattern not in self)

    def _is_multi_output(self, name: str) -> bool:
        return name in self._features and self._features[name].multi_output

    def _remove_dependent_features(self) -> bool:
        """Make one pass over the remaining features, and return True if any was removed."""
        feature_count = len(self.remaining_features)
        for name, feature in list(self.remaining_features.items()):
            if isinstance(feature, Crosses):
                members = tuple(column for column in feature.of if column not in self)
                if len(members) > 1:
                    feature = feature.model_copy(update={"of": members})
                    self.remaining_features[name] = feature
            if name in self._ignored_names or self.is_read_by(feature):
                self._ignored_names.add(name)
                del self.remaining_features[name]
        return len(self.remaining_features) < feature_count
