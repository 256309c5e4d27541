"""Materialization, cache keys, provenance and stored pipelines."""

import numpy as np
import pandas as pd
import pytest

from tests.featurestore.stores import create_final_split, decode_column, open_store
from zoo_featurestore.features.builtin import KINDS
from zoo_featurestore.graph.export import describe_pipeline
from zoo_featurestore.graph.pipeline import Pipeline
from zoo_featurestore.graph.replay import HistoryReplay
from zoo_featurestore.graph.resolver import ColumnRef
from zoo_featurestore.graph.stored_pipeline import StoredPipeline
from zoo_featurestore.readers import locate
from zoo_featurestore.storage.array_file import Pack

FEATURES = {
    "pair": {"kind": "block", "of": ["site", "ad"]},
    "upper": {"kind": "sql", "expr": "upper(site)"},
    "views": {"kind": "count", "by": "site"},
    "rate": {"kind": "likelihood", "by": "site"},
    "all_views": {"kind": "count", "by": "site", "window": "all"},
    "view_bins": {"kind": "bins", "of": "all_views", "bins": 3},
}
TRAINING_ROWS = pd.DataFrame({"site": list("aabc") * 30, "ad": list("xyz") * 40, "y": [0, 1, 1, 0, 0] * 24})


def open_test_store(directory, test_sites, training_rows=TRAINING_ROWS):
    test_rows = pd.DataFrame({"site": test_sites, "ad": "x"}) if test_sites else None
    return open_store(directory, {"train": training_rows, "test": test_rows, "label": "y"}, FEATURES)


def load_pipeline(store, columns):
    stored = describe_pipeline(store, columns, create_final_split(store), KINDS)
    assert StoredPipeline.deserialize(stored.serialize()) == stored
    return Pipeline(stored, KINDS.__getitem__, lambda name: Pack.open(store.cache.directory / name))


def read_batches(store, sites):
    spec = store.table.spec
    (source,) = locate.open_sources(pd.DataFrame({"site": sites, "ad": "x"}), "", spec, ["site"])
    return spec.read_batches(source, ["site", "ad"])


def test_training_keys_depend_on_the_test_file_only_through_history(tmp_path):
    keys = []
    for test_sites in (["a", "new"], ["b"], None):
        store = open_test_store(tmp_path, test_sites)
        split = create_final_split(store).without_test_rows()
        keys.append({name: store.get_cache_key(name, split) for name in ["site", *FEATURES]} | {"split": split.key})
    distinct_counts = {name: len({store_keys[name] for store_keys in keys}) for name in keys[0]}
    assert {name: count for name, count in distinct_counts.items() if count > 1} == {"all_views": 3, "view_bins": 3}


def test_load_columns_extends_cached_training_values_with_each_test_file(tmp_path):
    many_sites = [f"new site {index}" for index in range(1000)]
    for test_sites in (["a", "new", "new"], ["c", *many_sites, "c"]):
        store = open_test_store(tmp_path, test_sites)
        split = create_final_split(store)
        columns = {
            name: decode_column(column) for name, column in store.load_columns(["site", *FEATURES], split).items()
        }
        sites = pd.Series([*TRAINING_ROWS["site"], *test_sites])
        pairs = sites + "/" + pd.Series([*TRAINING_ROWS["ad"], *["x"] * len(test_sites)])
        training_counts = TRAINING_ROWS["site"].value_counts()
        assert columns["site"] == sites.tolist()
        assert columns["upper"] == sites.str.upper().tolist()
        assert columns["pair"] == pd.factorize(pairs)[0].tolist()
        assert columns["all_views"] == sites.map(sites.value_counts()).tolist()
        assert columns["views"][len(TRAINING_ROWS) :] == [training_counts.get(site, 0) for site in test_sites]


def test_history_replay_counts_the_new_rows_and_not_the_test_file(tmp_path):
    store = open_test_store(tmp_path, ["a", "b"])
    with HistoryReplay(load_pipeline(store, ["all_views", "views"]), store.runtime, tmp_path) as replay:
        replay.compute_columns(read_batches(store, ["a", "new", "new"]))
        values = replay.read_batch(0, ["all_views", "views"])
    assert values["all_views"].tolist() == [61, 2, 2]
    assert values["views"].tolist() == [60, 0, 0]


def test_resolve_column_gives_the_visible_sources_of_an_internal_column(tmp_path):
    store = open_test_store(tmp_path, None)
    name = store.add_internal_feature("count of pair", KINDS["count"](by=("pair",)))
    assert store.resolve_column("site") == ColumnRef("site", None, False, ("site",))
    assert store.resolve_column("views") == ColumnRef("views", "views", False, ("views",))
    assert store.resolve_column(name) == ColumnRef(name, name, True, ("pair",))


def test_with_states_replaces_feature_state_and_refuses_parameters(tmp_path):
    store = open_test_store(tmp_path, None)
    larger_store = open_test_store(tmp_path, None, pd.concat([TRAINING_ROWS, TRAINING_ROWS.assign(site="b")]))
    newer_state = larger_store.load_state("views", create_final_split(larger_store))
    pipeline = load_pipeline(store, ["views", "pair"])
    (batch,) = read_batches(store, ["a", "b"])
    refreshed = pipeline.with_states({"views": newer_state}).transform_batch(batch)
    original = pipeline.transform_batch(batch)
    assert original["views"].tolist() == [60, 30]
    assert refreshed["views"].tolist() == [60, 150]
    assert np.array_equal(refreshed["pair"], original["pair"])
    with pytest.raises(ValueError, match=r"refreshable steps.*'pair'"):
        pipeline.with_states({"pair": newer_state})
