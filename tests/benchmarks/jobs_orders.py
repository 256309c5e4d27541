"""Churn labels and every `rfm` column, from a CSV of order lines to files on disk, against the same in Polars.

Both sides filter returns, join the product table, compute the amount and take a snapshot every four weeks, with no
sampling. `prepare_inputs` checks on a small log that they give the same rows and values. `--quick` is a tenth of the
size; `python -m tests.benchmarks.jobs_orders LINES` prints both sides' CPU seconds for any size. The generated
logs stay in `INPUT_CACHE`.
"""

import math
import sys
import tempfile
import time
import zlib
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

from tests.benchmarks.harness import Job, Timing

INPUT_CACHE = Path.home() / ".cache" / "clickzoo-benchmarks"
HORIZON_DAYS = 60
ACTIVE_DAYS = 90
STEP_DAYS = 28
WINDOW_DAYS = (15, 30, 60, 120)
HALF_LIVES = {"fast": 30, "slow": 120}
ORIGIN = datetime(2025, 10, 5)
SNAPSHOTS = [ORIGIN - timedelta(HORIZON_DAYS + STEP_DAYS * index) for index in reversed(range(15))]
RECIPE = {
    "data": {"horizon": f"{HORIZON_DAYS}d", "origin": str(ORIGIN)},
    "labels": {
        "predict": "churn",
        "entity": "customer",
        "active": f"{ACTIVE_DAYS}d",
        "every": f"{STEP_DAYS}d",
        "history": "90d",
        "max_rows": 10**9,
    },
    "events": {
        "log": {
            "file": "orders.csv",
            "time": "ordered_at",
            "where": "quantity > 0",
            "computed": {"amount": "quantity * price"},
            "numeric": ["quantity", "price", "amount"],
            "ignore": ["delivered_at"],
            "tables": {"products": {"file": "products.csv", "key": "product_id", "columns": "category"}},
        }
    },
    "features": {
        "history": {
            "kind": "rfm",
            "events": "log",
            "by": "customer",
            "horizon": f"{HORIZON_DAYS}d",
            "amount": "amount",
            "order": "order_id",
            "breadth": "category",
        }
    },
}


def compute_our_columns(directory, output_directory, threads):
    from zoo.api.projects import create_project
    from zoo.config.recipe import Recipe
    from zoo.workspace.session import open_workspace
    from zoo_featurestore.dataset.table import LABEL

    options = {"workspace": output_directory, "threads": threads, "memory": "4GB", "quiet": True}
    with open_workspace(options) as workspace:
        project = create_project(Recipe.load(RECIPE, directory), workspace)
        columns = project.store.load_columns(["history"], project.final_split)
        features = {name.removeprefix("history_"): column for name, column in columns.items()}
        stored = project.table.columns
        return {"customer": stored["customer"], "as_of": stored["as_of"], "churn": stored[LABEL], **features}


def compute_polars_columns(directory, output_directory):
    """Reduce the lines to running totals by customer and day, then look those up at each snapshot and window start."""
    import polars as pl

    col = pl.col
    types = {"customer": pl.String, "ordered_at": pl.Datetime("us"), "quantity": pl.Int32}
    products = pl.scan_csv(directory / "products.csv").select("product_id", col("category").cast(pl.Categorical))
    lines = (
        pl.scan_csv(directory / "orders.csv", schema_overrides=types)
        .filter(col("quantity") > 0, col("customer").is_not_null())
        .join(products, on="product_id", how="left")
        .select(
            "order_id",
            col("customer").cast(pl.Categorical(pl.Categories("customers"))),
            col("category").to_physical(),
            time=col("ordered_at").dt.epoch("s") / 86_400,
            spend=col("quantity") * col("price"),
        )
        .with_columns(key=col("customer").to_physical(), day=col("time").floor().cast(pl.Int32))
        .collect()
    )
    # An order's lines share one time, so it lies in one day.
    days = (
        lines.lazy()
        .group_by("key", "day")
        .agg(
            col("customer").first(),
            lines=pl.len(),
            orders=col("order_id").n_unique(),
            last_spend=col("spend").sum(),
            first_time=col("time").min(),
            last_time=col("time").max(),
        )
        .sort("key", "day")
        .with_columns(interval=col("day").diff().over("key"), next_day=col("day").shift(-1).over("key"))
    )
    reference_day = (ORIGIN - datetime(1970, 1, 1)).days
    interval = col("interval").fill_null(0).cast(pl.Float64)
    running = {
        "order_days": col("day").cum_count(),
        "lines": col("lines").cum_sum(),
        "orders": col("orders").cum_sum(),
        "spend": col("last_spend").cum_sum(),
        "first_time": col("first_time").first(),
        "interval_sum": interval.cum_sum(),
        "interval_squares": (interval**2).cum_sum(),
        "longest_interval": col("interval").cum_max(),
        "lapsed_days": (interval - HORIZON_DAYS).clip(0).cum_sum(),
        **{name: (2.0 ** ((col("day") - reference_day) / life)).cum_sum() for name, life in HALF_LIVES.items()},
    }
    days = days.with_columns(**{name: total.over("key") for name, total in running.items()}).collect()
    categories = lines.group_by("key", "category").agg(col("day").min())

    def select_latest_days(end_day):
        """Each customer's last day before `end_day`. With `next_day` this needs no as-of join."""
        return days.lazy().filter(col("day") < end_day, col("next_day").fill_null(end_day) >= end_day)

    for index, snapshot in enumerate(SNAPSHOTS):
        today = (snapshot - datetime(1970, 1, 1)).days
        rows = select_latest_days(today).filter(col("day") >= today - ACTIVE_DAYS)
        totals = ("order_days", "lines", "orders", "spend")
        for window in WINDOW_DAYS:
            earlier = select_latest_days(today - window).select("key", col(*totals).name.suffix(f"_{window}d"))
            differences = {f"{name}_{window}d": col(name) - col(f"{name}_{window}d").fill_null(0) for name in totals}
            rows = rows.join(earlier, on="key", how="left").with_columns(**differences)
        overall = categories.lazy().filter(col("day") < today).group_by("key").agg(distinct_category=pl.len())
        recent = lines.lazy().filter(col("day").is_between(today - HORIZON_DAYS, today, "left"))
        recent = recent.group_by("key").agg(recent_distinct_category=col("category").n_unique())
        rows = rows.join(overall, on="key", how="left").join(recent, on="key", how="left")
        rows = rows.with_columns(recency=today - col("last_time"), tenure=today - col("first_time"))
        churn = col("next_day").fill_null(today + HORIZON_DAYS) >= today + HORIZON_DAYS
        features = {name: value.cast(pl.Float32) for name, value in define_features(today - reference_day).items()}
        rows.select("customer", as_of=snapshot, churn=churn, **features).sink_ipc(output_directory / f"{index}.arrow")


def define_features(days_after_reference):
    """Return the Polars expression of each `rfm` column, over the running totals."""
    import polars as pl

    col = pl.col
    recency = col("recency")
    tenure = col("tenure")
    day_count = col("order_days")
    mean_interval = col("interval_sum") / (day_count - 1)

    def compute_rate(total, window=math.inf):
        return total * HORIZON_DAYS / (tenure + 1).clip(upper_bound=window)

    copied = ["recency", "tenure", "order_days", "lines", "orders", "spend", "last_spend", "longest_interval"]
    features = {name: col(name) for name in [*copied, "distinct_category"]}
    variance = col("interval_squares") / (day_count - 1) - mean_interval**2
    lapsed_days = col("lapsed_days") + (recency - HORIZON_DAYS).clip(0)
    features |= {
        **{f"{name}_per_day": col(name) / day_count for name in ("lines", "orders", "spend")},
        "rate": compute_rate(day_count),
        "spend_rate": compute_rate(col("spend")),
        "mean_interval": mean_interval,
        "interval_spread": pl.when(day_count > 2).then(variance.clip(0).sqrt()),
        "last_interval": col("interval"),
        "overdue": recency / mean_interval,
        "overdue_longest": recency / col("longest_interval"),
        "missed_orders": day_count * ((tenure + HORIZON_DAYS) / (tenure - recency + HORIZON_DAYS)).log(),
        "lapse_share": pl.when(tenure > HORIZON_DAYS).then((lapsed_days / (tenure - HORIZON_DAYS)).clip(0, 1)),
        "recent_distinct_category": col("recent_distinct_category").fill_null(0),
        "recent_lines_per_category": col(f"lines_{HORIZON_DAYS}d") / col("recent_distinct_category"),
    }
    for name, life in HALF_LIVES.items():
        exposure = life / math.log(2) * (1 - 2.0 ** (-(tenure + 1) / life))
        features[f"{name}_rate"] = col(name) * 2.0 ** (-days_after_reference / life) * HORIZON_DAYS / exposure
    for window in WINDOW_DAYS:
        features |= {
            f"{name}_{window}d": col(f"{name}_{window}d") for name in ("order_days", "lines", "orders", "spend")
        }
        for trend, total in (("trend", "order_days"), ("spend_trend", "spend")):
            features[f"{trend}_{window}d"] = compute_rate(col(f"{total}_{window}d"), window) / compute_rate(col(total))
    return features


def compare_results(directory, output_directory):
    import polars as pl

    compute_polars_columns(directory, output_directory)
    expected = pl.read_ipc(output_directory / "*.arrow").sort("as_of", pl.col("customer").cast(pl.String))
    actual = compute_our_columns(directory, output_directory / "workspace", 1)
    assert actual.keys() == set(expected.columns), actual.keys() ^ set(expected.columns)
    customer = actual.pop("customer")
    customers = np.array(customer.load_dictionary().get_texts(np.concatenate(list(customer))).to_pylist())
    order = np.lexsort((customers, np.concatenate(list(actual.pop("as_of")))))
    assert customers[order].tolist() == expected["customer"].to_list()
    for name, column in actual.items():
        values = np.concatenate(list(column))[order]
        np.testing.assert_allclose(values, expected[name].to_numpy(), rtol=1e-4, atol=1e-4, err_msg=name)


def generate_cached_log(line_count):
    """Return the directory of the log with `line_count` lines, which is generated once per version of the generator."""
    from zoo.datasets import orders

    version = zlib.crc32(Path(orders.__file__).read_bytes())
    directory = INPUT_CACHE / f"orders-{line_count}-{version:08x}"
    if not directory.exists():
        INPUT_CACHE.mkdir(parents=True, exist_ok=True)
        unpublished = Path(tempfile.mkdtemp(dir=INPUT_CACHE))
        orders.generate_dataset(unpublished, line_count, 0)
        unpublished.rename(directory)
    return directory


def write_inputs(directory, line_count):
    (directory / "small").mkdir()
    for input_directory, count in ((directory, line_count), (directory / "small", 20_000)):
        for path in generate_cached_log(count).iterdir():
            (input_directory / path.name).symlink_to(path)
    with tempfile.TemporaryDirectory(dir=directory) as output_directory:
        compare_results(directory / "small", Path(output_directory))


def prepare_inputs(directory, quick):
    line_count = 2_000_000 if quick else 20_000_000
    write_inputs(directory, line_count)
    return f"{line_count // 1_000_000}M order lines"


def _time_after_warm_up(compute_columns, directory, clock=time.perf_counter):
    for input_directory in (directory / "small", directory):
        with tempfile.TemporaryDirectory(dir=directory) as output_directory:
            start = clock()
            compute_columns(input_directory, Path(output_directory))
            seconds = clock() - start
    return Timing(seconds)


def time_ours(directory, threads, clock=time.perf_counter):
    return _time_after_warm_up(lambda *paths: compute_our_columns(*paths, threads), directory, clock)


def time_polars(directory, threads, clock=time.perf_counter):
    return _time_after_warm_up(compute_polars_columns, directory, clock)


JOBS = [Job("orders", prepare_inputs, time_ours, {"Polars": (time_polars, 2)})]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="zoo-bench-") as name:
        write_inputs(Path(name), int(sys.argv[1]))
        for side, measure in (("ours", time_ours), ("Polars", time_polars)):
            print(f"{side}: {measure(Path(name), 1, time.process_time).seconds:.2f} CPU seconds")
