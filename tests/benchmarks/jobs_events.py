"""Table 4 of the Tmall paper, from CSV to a column per feature, against the same in Polars.

Both sides clean the log as in section 2.3. `prepare_inputs` checks on a small log that they give the same values.
"""

import tempfile
import time
from pathlib import Path

import numpy as np

from tests.benchmarks.harness import Job, Timing

FAMILIES = ("pair", "user", "merchant")
ACTIONS = {0: "click", 1: "cart", 2: "buy", 3: "favourite"}
MONTHS = range(5, 12)
PAIR = ["user_id", "merchant_id"]
PERIOD_SUFFIXES = {"A": [""], "M": [f"_2000{month:02}" for month in MONTHS]}  # Table 4: all periods, and monthly


def compute_our_columns(directory, workspace, threads):
    from tests.featurestore.stores import create_final_split, open_store
    from zoo.config.recipe import Recipe
    from zoo_featurestore.runtime.threads import map_ordered

    recipe = Recipe.load("tmall-paper", directory)
    data = recipe.tables["data"] | {key: str(directory / recipe.tables["data"][key]) for key in ("train", "test")}
    (workspace / "user_log_format1.csv").symlink_to(directory / "user_log_format1.csv")
    store = open_store(workspace, data, {name: recipe.features[name] for name in FAMILIES}, threads, 3 << 30)
    split = create_final_split(store)  # includes the test rows, as Polars does
    families = map_ordered(lambda name: store.load_columns([name], split), FAMILIES, threads - 1)
    return {name: column for aggregate_family in families for name, column in aggregate_family.items()}


def compute_polars_columns(directory):
    """The log is reduced to one row per user, merchant, action and day; each family groups that, then pivots."""
    import polars as pl

    def divide_or_zero(numerator, denominator):
        return pl.when(denominator > 0).then(numerator / denominator).otherwise(0)

    def pivot_measures(long, key, measures, monthly):
        """A column for each measure and action, and for each month too if `monthly`."""
        cells = [(action, month) for action in ACTIONS for month in (MONTHS if monthly else [0])]
        long = long.with_columns(cell=pl.col("action_type") * 100 + (pl.col("month") if monthly else 0))
        table = long.pivot("cell", on_columns=[100 * a + m for a, m in cells], index=key, values=measures)
        suffix = {month: f"_2000{month:02}" for month in MONTHS} | {0: ""}
        return table.rename({f"{x}_{100 * a + m}": f"{ACTIONS[a]}_{x}{suffix[m]}" for x in measures for a, m in cells})

    c, action, month = pl.col, "action_type", "month"
    rows = pl.concat([pl.scan_csv(directory / f"{part}_format1.csv").select(PAIR) for part in ("train", "test")])
    types = dict.fromkeys(["user_id", "item_id", "seller_id", "brand_id"], pl.Int32)
    types |= dict.fromkeys(["time_stamp", action], pl.Int16)
    stamp = c("time_stamp").replace(1112, 1111)
    log = (
        pl.scan_csv(directory / "user_log_format1.csv", schema_overrides=types)
        .select("user_id", "item_id", "brand_id", action, merchant_id="seller_id", day=stamp, month=stamp // 100)
        .collect()
        .lazy()
    )
    rows = rows.cast(pl.Int32).collect().lazy()
    daily = log.group_by(*PAIR, action, month, "day").agg(count=pl.len()).collect().lazy()
    visits = daily.group_by(*PAIR, action).agg(days=pl.len(), periods=c(month).n_unique()).collect().lazy()

    def compute_days_before_cutoff(day):
        return (pl.date(2000, 11, 12) - pl.date(2000, day // 100, day % 100)).dt.total_days()

    def add_life_cycle(long):
        long = long.with_columns(
            first=compute_days_before_cutoff(c("first")), last=compute_days_before_cutoff(c("last"))
        )
        return long.with_columns(span=c("first") - c("last") + 1)

    def aggregate_family(name, key, events, other, count, ratios, limits):
        measures = {"count": count, "days": c("day").n_unique(), f"distinct_{other}": c(other).n_unique()}
        ends = {"first": c("day").min(), "last": c("day").max()}
        overall = add_life_cycle(events.group_by(*key, action).agg(**measures, **ends))
        repeat_counts = {f"{unit}_over_{k}_{other}": (c(unit) > k).sum() for unit, ks in limits.items() for k in ks}
        if repeat_counts:
            overall = overall.join(visits.group_by(*key, action).agg(**repeat_counts), on=[*key, action])
        table = pivot_measures(overall, key, [*measures, *repeat_counts, "first", "last", "span"], False)
        table = table.join(
            pivot_measures(events.group_by(*key, action, month).agg(**measures), key, list(measures), True), on=key
        )
        any_action = overall.group_by(key).agg(any_first=c("first").max(), any_last=c("last").min())
        table = table.join(any_action.with_columns(any_span=c("any_first") - c("any_last") + 1), on=key)
        derived = {}
        ratios = ratios + [(measure, f"distinct_{other}", "A") for measure in repeat_counts]
        for numerator, denominator, periods in ratios:
            for action_name in ACTIONS.values():
                for suffix in [suffix for period in periods for suffix in PERIOD_SUFFIXES[period]]:
                    numerator_column = numerator if numerator.startswith("buy_") else f"{action_name}_{numerator}"
                    denominator_column = (
                        denominator
                        if denominator.startswith("buy_")
                        else f"{action_name}_{denominator.removeprefix('all_')}"
                    )
                    ratio = divide_or_zero(
                        c(numerator_column + suffix),
                        c(denominator_column + suffix * (not denominator.startswith("all_"))),
                    )
                    derived[f"{action_name}_{numerator}_per_{denominator}{suffix}"] = ratio
        derived |= {f"one_per_any_{end}": divide_or_zero(1, c(f"any_{end}")) for end in ("first", "last", "span")}
        table = table.with_columns(pl.exclude(key).fill_null(0)).with_columns(**derived)
        return table.select(*key, pl.exclude(key).cast(pl.Float32).name.prefix(f"{name}_"))

    days, share, total = ("count", "days", "AM"), ("count", "all_count", "M"), c("count").sum()
    users = "distinct_user_id"
    pair = [days, share, ("distinct_item_id", "count", "A")]
    user = [days, share, ("count", "buy_count", "M"), ("distinct_merchant_id", "count", "A")]
    merchant = [("count", users, "AM"), (users, "days", "AM"), (f"buy_{users}", "count", "A")]
    merchant += [(users, f"all_{users}", "M")]
    brands = log.group_by("item_id").agg(c("brand_id").min())
    sold = (
        log.filter(c(action) == 2)
        .drop("brand_id")
        .join(brands, on="item_id")
        .group_by("merchant_id")
        .agg(c("brand_id", "item_id").drop_nulls().n_unique().name.prefix("merchant_buy_distinct_"))
    )
    tables = [
        (PAIR, aggregate_family("pair", PAIR, log.join(rows, on=PAIR, how="semi"), "item_id", pl.len(), pair, {})),
        (
            "user_id",
            aggregate_family("user", PAIR[:1], daily, PAIR[1], total, user, {"days": (2, 5), "periods": (2, 3)}),
        ),
        (
            "merchant_id",
            aggregate_family(
                "merchant", PAIR[1:], daily, PAIR[0], total, merchant, {"days": (1, 5, 10), "periods": (1, 2, 3)}
            ),
        ),
        ("merchant_id", sold),
    ]
    for key, table in tables:
        rows = rows.join(table, on=key, how="left", maintain_order="left")
    return rows.fill_null(0).collect()


def compare(directory, workspace):
    peer_result = compute_polars_columns(directory)
    for name, column in compute_our_columns(directory, workspace, 1).items():
        np.testing.assert_allclose(np.concatenate(list(column)), peer_result[name].to_numpy(), rtol=1e-6, err_msg=name)


def prepare_inputs(directory, quick):
    from zoo.datasets.tmall import generate_dataset

    rows = 1_000_000 if quick else 10_000_000
    generate_dataset(directory, rows)
    generate_dataset(directory / "small", 20_000)
    with tempfile.TemporaryDirectory(dir=directory) as workspace:
        compare(directory / "small", Path(workspace))
    return f"{rows // 1_000_000}M log rows"


def _time_after_warm_up(run, directory):
    run(directory / "small")
    start = time.perf_counter()
    run(directory)
    return Timing(time.perf_counter() - start)


def time_ours(directory, threads):
    def run(data):
        with tempfile.TemporaryDirectory(dir=directory) as workspace:
            compute_our_columns(data, Path(workspace), threads)

    return _time_after_warm_up(run, directory)


def time_polars(directory, threads):
    return _time_after_warm_up(compute_polars_columns, directory)


JOBS = [Job("table-4", prepare_inputs, time_ours, {"Polars": (time_polars, 2)})]
