"""Features whose state is a function of external files alone: event logs and side tables."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import pyarrow as pa

from zoo_featurestore.features.base import Feature, Part, Rows
from zoo_featurestore.features.context import DataContext
from zoo_featurestore.storage.array_file import Pack, PackWriter
from zoo_featurestore.storage.cache import compute_code_version, compute_content_key


class ExternalStateFeature(Feature):
    """A feature whose state reads no row and no label, so `build_external_state` can rebuild it from newer files."""

    has_refreshable_state: ClassVar[bool] = True

    @abstractmethod
    def write_state(
        self, data: DataContext, dependency_states: Mapping[str, Pack], state: PackWriter, reserved_bytes: int
    ) -> None:
        """Write `state` from the files under `data` and from `dependency_states`, within `reserved_bytes`."""

    def estimate_state_memory(self, data: DataContext, dependency_states: Mapping[str, Pack]) -> int:
        """Return the bytes that `write_state` needs for `data` and `dependency_states`."""
        return 0

    def estimate_memory(self, rows: Rows) -> int:
        """Return the bytes that `write_state` needs in the context `rows`."""
        assert rows.data
        return self.estimate_state_memory(rows.data, rows.dependency_states)

    def fit(self, rows: Rows) -> Mapping[str, np.ndarray]:
        """Call `write_state` on `rows.state`, without the columns of `rows`."""
        assert rows.data
        self.write_state(rows.data, rows.dependency_states, rows.state, rows.reserved_bytes)
        return {}


def build_external_state(
    feature: ExternalStateFeature, data: DataContext, dependency_states: Mapping[str, Pack]
) -> Pack:
    """Return the state of `feature` for the files under `data`, from `data.cache` if it was built before.

    `dependency_states` are this function's results for the feature's dependencies, under the same `data`. The state
    lacks what training adds from the rows: the dictionaries of the output columns, and the key coverage.
    """

    def write_file(state: PackWriter) -> None:
        with data.runtime.memory.reserve(feature.estimate_state_memory(data, dependency_states)) as reserved_bytes:
            feature.write_state(data, dependency_states, state, reserved_bytes)

    kind = [type(feature).__name__, compute_code_version(type(feature).__module__)]
    parameters = feature.model_dump(mode="json")
    key = compute_content_key("external state", kind, parameters, feature.describe_external_inputs(data))
    (state,) = data.cache.get_or_build(key, write_file, "state")
    return state


def read_key_texts(part: Part, column: str) -> pa.Array:
    """Return the join key `column` of `part` as strings. Raise `UserError` unless it is categorical."""
    part.of_type(column, "level")
    return part.decoded(column)
