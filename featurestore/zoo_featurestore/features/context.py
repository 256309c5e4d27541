"""What a feature may know about the data besides its input columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from zoo_featurestore.columns.column import Column
from zoo_featurestore.readers.schema import TimeSpec
from zoo_featurestore.readers.source import Source
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.storage.cache import Cache


class DataContext(Protocol):
    """The environment in which a feature opens its own files, such as an event log or a side table.

    There is one per feature store. It is hashable by identity and can be referenced weakly.
    """

    data_directory: Path | str  # the base of the recipe's relative paths
    cache: Cache
    runtime: Runtime
    time: TimeSpec | None  # of the rows
    decimal: str | None  # the rows' decimal separator, if the recipe sets it
    services: dict[type, Any]  # objects that a higher layer registers for its own feature kinds, by class

    def has_feature(self, name: str) -> bool:
        """Return whether the feature graph contains the feature `name`."""


@dataclass(frozen=True)
class RowFiles:
    """The files that a set of partitions was parsed from."""

    sources: Sequence[Source]
    key: str  # changes with the content of `sources` and with the settings that parse them
    times: Column | None  # the time column, indexed by partition
