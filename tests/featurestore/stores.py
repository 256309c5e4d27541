"""Builds a feature store over data in memory or in files, without the `zoo` package."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from zoo_featurestore.columns.column import concatenate_values
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.dataset.split import Split, attach_test_rows, create_split
from zoo_featurestore.dataset.table import Table
from zoo_featurestore.features.base import Feature
from zoo_featurestore.features.builtin import KINDS
from zoo_featurestore.graph.resolver import expand_dependencies
from zoo_featurestore.graph.store import FeatureStore
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.storage.cache import Cache


def _parse_feature(name: str, definition: dict | Feature) -> Feature:
    if isinstance(definition, Feature):
        return definition
    parameters = {key: value for key, value in definition.items() if key != "kind"}
    return KINDS[definition["kind"]].parse(parameters, name)


def open_store(directory: Path, data: dict, features: dict | None = None, threads=1, memory=1 << 30) -> FeatureStore:
    """Return a store in `directory` for the `[data]` keys `data`. `features` holds recipe tables or `Feature`s."""
    for name in ("cache", "scratch"):
        (directory / name).mkdir(exist_ok=True)
    parsed = {name: _parse_feature(name, definition) for name, definition in (features or {}).items()}
    referenced_names = {name for feature in expand_dependencies(parsed).values() for name in feature.inputs()}
    cache = Cache(directory / "cache", directory / "scratch", print)
    runtime = Runtime.from_limits(threads, memory)
    return FeatureStore(Table(DataSpec.parse(data, "data"), directory, referenced_names, cache, runtime), parsed)


def create_final_split(store: FeatureStore, seed: int = 0) -> Split:
    """Return the split that trains on all training rows of `store`, with its test rows attached."""
    return attach_test_rows(store.table, create_split(store.table, "final", None, seed))


def concatenate_column(column) -> np.ndarray:
    """Return all partitions of `column` as one array."""
    return concatenate_values(list(column))


def decode_column(column) -> list:
    """Return `column` as texts for categories, None for a missing number, and (text, value) pairs if multi-valued."""
    values = concatenate_column(column)
    dictionary = column.load_dictionary()
    if column.type == "multi":
        pairs = list(zip(dictionary.get_texts(values.levels).to_pylist(), values.values.tolist(), strict=True))
        return [pairs[start:stop] for start, stop in pairwise(values.starts)]
    if dictionary is not None and not dictionary.width:
        return dictionary.get_texts(values).to_pylist()
    return [value if value == value else None for value in values.tolist()]


def read_table_columns(directory: Path, **data) -> dict[str, list]:
    """Return every stored column of the table with the `[data]` keys `data`: training rows, then test rows."""
    table = open_store(directory, data).table
    return {name: decode_column(column) for name, column in (table.test_rows or table).columns.items()}


def read_test_ids(table: Table) -> pa.Table:
    """Return the id columns of the test rows of `table`."""
    chunks = table.test_rows.read_id_chunks()
    return pa.concat_tables(pa.ipc.open_stream(pa.py_buffer(chunk)).read_all() for chunk in chunks)
