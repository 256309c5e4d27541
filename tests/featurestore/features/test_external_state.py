"""Rebuilding the states of a stored pipeline from newer files."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from tests.featurestore.event_logs import KINDS, generate_log, generate_rows, materialize_frame, open_event_store
from zoo_featurestore.dataset.split import create_split
from zoo_featurestore.features.events import TableSpec, create_table_features
from zoo_featurestore.features.external_state import build_external_state
from zoo_featurestore.graph.export import describe_pipeline
from zoo_featurestore.graph.pipeline import Pipeline
from zoo_featurestore.readers.raw_batch import iter_raw_batches
from zoo_featurestore.readers.schema import FileSpec
from zoo_featurestore.readers.typed_sources import FrameSource
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.storage.array_file import Pack
from zoo_featurestore.storage.cache import Cache

SIDE_TABLE = TableSpec.parse({"file": "side.csv", "key": "user", "columns": "age", "numeric": "age"}, "tables.side")
FEATURES = {
    "single": {"by": "user", "overall": ["count", "last"]},
    "pair": {"by": ["user", "shop"], "overall": ["count", "distinct(item)"]},
    **create_table_features({"side": SIDE_TABLE}),
}


@dataclass(eq=False)
class FileContext:
    """The part of `DataContext` that external states read. It has no table."""

    data_directory: Path
    cache: Cache
    runtime: Runtime
    time: None = None


def open_versioned_store(directory, rows, log, first_age):
    directory.mkdir()
    pd.DataFrame({"user": range(12), "age": first_age + np.arange(12)}).to_csv(directory / "side.csv", index=False)
    return open_event_store(directory, rows, log, FEATURES)


def test_build_external_state_from_newer_files_equals_a_refit(tmp_path):
    rows = generate_rows(0)
    log = generate_log(0)
    old_store = open_versioned_store(tmp_path / "old", rows, log.sort_values("at")[:200], first_age=20)
    expected = materialize_frame(open_versioned_store(tmp_path / "new", rows, log, first_age=21), FEATURES)
    stored = describe_pipeline(old_store, FEATURES, create_split(old_store.table, None, None, 0), KINDS)
    pipeline = Pipeline(stored, KINDS.__getitem__, lambda name: Pack.open(old_store.cache.directory / name))

    data = FileContext(tmp_path / "new", Cache(tmp_path, tmp_path, print), Runtime.from_limits(1, 1 << 30))
    states = {}
    for step in pipeline.steps:
        if step.feature.has_refreshable_state:
            dependency_states = {name: states[name] for name in step.dependency_states}
            states[step.name] = build_external_state(step.feature, data, dependency_states)

    batch = next(iter_raw_batches(FrameSource(rows, FileSpec()), pipeline.raw_columns))
    actual = pipeline.with_states(states).transform_batch(batch)
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], name)
    assert not np.array_equal(pipeline.transform_batch(batch)["single_any_count"], expected["single_any_count"])
