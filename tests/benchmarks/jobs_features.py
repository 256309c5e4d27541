"""The 48 features of the Avazu paper's Appendix B, from CSV. Ours are stored on disk; Polars' stay in memory."""

import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path

import numpy as np

from tests.benchmarks.harness import Job, Timing

RECIPE = tomllib.loads((files("zoo") / "recipes" / "avazu-paper.toml").read_text())
FEATURES = RECIPE["features"]


def compute_our_features(directory, workspace, threads):
    from tests.featurestore.stores import create_final_split, open_store

    data = RECIPE["data"] | {"train": directory / "train.csv", "test": directory / "test.csv"}
    store = open_store(workspace, data, FEATURES, threads, memory=8 << 30)
    split = create_final_split(store)  # includes the test rows, as Polars does
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda name: store.materialize_feature(name, split), store.resolve_order(FEATURES)))
    return store.load_columns(FEATURES, split)


def iter_polars_features(directory, last_days=(30,)):
    """A frame for each of `last_days`, without the labels of later days.

    Texts are read as categoricals and blocks are 64-bit hashes: the quickest forms that we found.
    """
    import polars as pl

    from zoo_featurestore.columns.binning import compute_cuts

    hexadecimal = [name for name in RECIPE["data"]["categorical"] if name.startswith(("site", "app"))]
    types = dict.fromkeys([*hexadecimal, "device_id", "device_ip", "device_model"], pl.Categorical) | {"id": pl.UInt64}
    scans = [pl.scan_csv(directory / name, schema_overrides=types) for name in ("train.csv", "test.csv")]
    rows = pl.concat(scans, how="diagonal").rename(str.lower).collect()
    day, click, in_app = pl.col("day"), pl.col("click"), pl.col("site_id") == "85f751fd"

    def select_features(kind):
        return {name: definition for name, definition in FEATURES.items() if definition["kind"] == kind}

    def hash_columns(names):
        return pl.struct([name.lower() for name in names]).hash() if len(names) > 1 else pl.col(names[0])

    def sum_window(frame, by, window):
        """Clicks and labelled rows with the row's key: on the other days, or on the day before."""
        keyed = frame.select(key=hash_columns(by), day=day, click=click)
        if window == "other_periods":
            sums = {"clicks": click.sum(), "rows": click.count()}
            return keyed.select(**{name: sum.over("key") - sum.over("key", "day") for name, sum in sums.items()})
        before = keyed.group_by("key", day + 1).agg(clicks=click.sum(), rows=click.count())
        return keyed.join(before, on=["key", "day"], how="left", maintain_order="left").fill_null(0)

    def encode_target(frame, definition):
        window = definition.get("window", "other_periods")
        rate = priors[window]
        for jump in definition.get("jumps", [None]):
            sums = sum_window(frame, definition["by"][:jump], window)
            count = pl.col("rows").cast(pl.Float64)
            key_weight = 1 / (1 + (20 - count).exp()) if jump else 1
            smoothed_rate = (1 - key_weight) * pl.lit(rate) + key_weight * pl.col("clicks") / count
            rate = sums.select(pl.when(count > 0).then(smoothed_rate).otherwise(pl.lit(rate))).to_series()
        return rate

    def bin_values(values, bins):
        """Bin `values` at our cut points, so that the values can be compared."""
        training_values = values.filter(rows["click"].is_not_null()).to_numpy()
        return pl.Series(compute_cuts(training_values[:: 1 + len(training_values) // 2**20], bins)).search_sorted(
            values.cast(pl.Float64)
        )

    rows = rows.with_columns(
        *(
            pl.when(in_app).then(f"app_{level}").otherwise(f"site_{level}").alias(f"place_{level}")
            for level in ("id", "domain", "category")
        ),
        day=pl.col("hour") // 100 % 100,
        hour_of_day=pl.col("hour") % 100,
        ad_position=~in_app,
        **{name: hash_columns(FEATURES[name]["of"]) for name in ("person", "ad")},
    )
    rows = rows.with_columns(
        **{name: pl.len().over(definition["by"]) for name, definition in select_features("count").items()},
        **{
            name: hash_columns(definition["of"]).n_unique().over(definition["by"])
            for name, definition in select_features("unique").items()
        },
        person_site_rate=pl.col("ad_position").mean().over("person"),
    )
    rows = rows.with_columns(
        **{
            name: bin_values(rows[definition["of"]], definition["bins"])
            for name, definition in select_features("bins").items()
        }
    )
    rows = rows.with_columns(
        **{
            name: hash_columns(definition["of"])
            for name, definition in select_features("block").items()
            if name not in rows
        }
    )
    for last_day in last_days:
        split = rows.with_columns(pl.when(day <= last_day).then(click))
        priors = {
            window: sum_window(split.with_columns(everyone=0), ["everyone"], window)
            .select(pl.col("clicks") / pl.col("rows"))
            .to_series()
            for window in ("other_periods", "previous_period")
        }
        split = split.with_columns(
            **{name: encode_target(split, definition) for name, definition in select_features("likelihood").items()}
        )
        yield split.with_columns(
            click_age=pl.when(day <= 25).then(1).otherwise(2),
            place_device_click_ratio=(pl.col("likeli1_place") - pl.col("likeli1_device")).sign(),
            person_hour_site_rate=pl.col("unique7") / (pl.col("unique7") + pl.col("unique8")),
        )


def check_agreement(directory):
    """Assert that both sides give equal numbers, and categories that partition the rows identically."""
    from tests.featurestore.stores import concatenate_column

    peer_result = next(iter_polars_features(directory))
    with tempfile.TemporaryDirectory() as workspace:
        for name, column in compute_our_features(directory, Path(workspace), 2).items():
            actual, expected = concatenate_column(column), peer_result[name].to_physical().to_numpy()
            if column.type == "number":
                np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-9, err_msg=name)
            else:
                first = [np.unique(codes, return_index=True, return_inverse=True)[1:] for codes in (actual, expected)]
                np.testing.assert_array_equal(*(rows[codes] for rows, codes in first), err_msg=name)


def prepare_inputs(directory, quick):
    from zoo.datasets.avazu import generate_dataset

    rows = 400_000 if quick else 4_000_000
    generate_dataset(directory, rows)
    generate_dataset(directory / "small", 30_000)
    check_agreement(directory / "small")
    return f"{rows:,} + {rows // 9:,} rows of CSV"


def time_ours(directory, threads):
    for data in (directory / "small", directory):
        with tempfile.TemporaryDirectory() as workspace:
            start = time.perf_counter()
            compute_our_features(data, Path(workspace), threads)
            seconds = time.perf_counter() - start
    return Timing(seconds)


def time_polars(directory, threads):
    for data in (directory / "small", directory):
        start = time.perf_counter()
        next(iter_polars_features(data))
    return Timing(time.perf_counter() - start)


JOBS = [Job("avazu_features", prepare_inputs, time_ours, {"Polars": (time_polars, 2)})]
