"""The paper's recipe on generated rows."""

import time

import pandas as pd
import pytest

from tests.benchmarks.jobs_features import FEATURES, RECIPE, check_agreement
from tests.featurestore.stores import concatenate_column, create_final_split, open_store
from zoo.datasets.avazu import generate_dataset
from zoo_featurestore.features import partition_query


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("avazu")
    generate_dataset(directory, 70_000)
    return directory


def test_generated_files_match_the_contest_statistics(data_directory):
    train, test, answers = (
        pd.read_csv(data_directory / f"{name}.csv", dtype=str) for name in ("train", "test", "answers")
    )
    assert (train.shape, test.shape) == ((70_000, 24), (7_777, 23))
    assert (train.hour.min(), train.hour.max(), set(test.hour.str[:6])) == ("14102100", "14103023", {"141031"})
    assert answers.id.equals(test.id) and pd.concat([train.id, test.id]).is_unique
    assert max(map(int, train.id)) > 2**63
    assert 0.16 < (train.click == "1").mean() < 0.18
    assert 0.8 < (train.device_id == "a99f214a").mean() < 0.85
    assert ((train.site_id == "85f751fd") != (train.app_id == "ecad2386")).all()


def test_generated_rows_depend_only_on_the_seed(tmp_path):
    texts = []
    for seed in (1, 1, 2):
        generate_dataset(tmp_path, 100, seed)
        texts.append((tmp_path / "train.csv").read_text())
    assert texts[0] == texts[1] != texts[2]


def test_all_features_of_appendix_b_agree_with_polars(data_directory):
    assert len(FEATURES.keys() - {"day", "hour_of_day"}) == 48
    check_agreement(data_directory)


def test_features_are_identical_for_any_threads_budget_and_time_zone(data_directory, tmp_path_factory, monkeypatch):
    names = ["place_id", "unique6", "person_site_rate", "likeli21", "likeli1_device", "spend", "weekday"]
    features = FEATURES | {
        "cost": {"kind": "sql", "expr": "sqrt(C14::DOUBLE) / 7"},
        "spend": {"kind": "mean", "by": "site_id", "of": "cost", "window": "past"},
        "weekday": {"kind": "sql", "expr": "dayofweek(hour::TIMESTAMPTZ + INTERVAL 3 HOUR)"},
    }
    data = RECIPE["data"] | {
        "train": data_directory / "train.csv",
        "test": data_directory / "test.csv",
        "negative_rate": 0.3,
    }
    monkeypatch.setattr(partition_query, "MAX_IN_MEMORY_PARTITIONS", 0)

    def compute_feature_bytes(threads, memory, zone):
        monkeypatch.setenv("TZ", zone)
        time.tzset()
        store = open_store(tmp_path_factory.mktemp("bits"), data, features, threads, memory)
        return [concatenate_column(c).tobytes() for c in store.load_columns(names, create_final_split(store)).values()]

    try:
        assert compute_feature_bytes(1, 1 << 30, "UTC") == compute_feature_bytes(2, 100 << 20, "Pacific/Auckland")
    finally:
        monkeypatch.undo()
        time.tzset()
