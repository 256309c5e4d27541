"""Recipe jobs: batch FTRL against plain FTRL, and a reduced `avazu-paper` against a script of peer tools.

The whole job validates on the last day, refits, and writes a submission, with four FTRLs and a 22-field k=4 FFM of
two epochs, in place of the recipe's 71 fields and k=20. Neither side is timed writing scores for training rows.
"""

import tempfile
import time
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np

import zoo
from tests.benchmarks.harness import Job, Timing, older_peer
from tests.benchmarks.jobs_features import FEATURES, RECIPE, iter_polars_features
from tests.benchmarks.jobs_fields import redirect_output
from zoo.datasets.avazu import generate_dataset

BASIC = [*map(str.lower, RECIPE["data"]["categorical"]), "hour_of_day"]
FFM = {"features": BASIC, "k": 4, "epochs": 2, "patience": 0, "learning_rate": 0.2}


def prepare_inputs(full, small, directory, quick):
    generate_dataset(directory, rows := small if quick else full)
    generate_dataset(directory / "small", 20_000)
    return f"{rows:,} + {rows // 9:,} rows of CSV"


def time_training(model, directory, threads):
    """Return the time of the validation fit of `model`, which includes encoding and sorting its input."""
    for data in (directory / "small", directory):
        with tempfile.TemporaryDirectory() as workspace:
            options = {"workspace": workspace, "threads": threads, "quiet": True, "tracking": False}
            changes = {
                "features": BASIC,
                **({"sort_by": ["app_id", "site_id", "banner_pos"]} if model != "ftrl" else {}),
            }
            run = zoo.train("avazu-paper", model, data, set=changes, **options).final
    return Timing(run.train_seconds, run.logloss)


def compute_submission_loss(directory):
    import polars as pl

    label, probability = (
        pl.read_csv(directory / name, columns=[1])[:, 0].to_numpy() for name in ("answers.csv", "out.csv")
    )
    return float(-np.log(np.where(label == 1, probability, 1 - probability)).mean())


def time_our_pipeline(directory, threads):
    changes = {f"models.fm.{key}": value for key, value in FFM.items()}
    for data in (directory / "small", directory):
        with tempfile.TemporaryDirectory() as workspace:
            start = time.perf_counter()
            options = {"workspace": workspace, "threads": threads, "quiet": True, "tracking": False}
            zoo.run("avazu-paper", data, output=data / "out.csv", set=changes, **options)
            seconds = time.perf_counter() - start
    return Timing(seconds, compute_submission_loss(directory))


def run_vowpal_wabbit(rows, hashed, order, untimed):
    """One pass, in which the rows that have no label are only predicted.

    Its `-p` writes a score for every training row too, so the timed pass writes nothing. The seconds to start its
    process, to repeat the pass with `-p` and to read that file are appended to `untimed`.
    """
    import polars as pl

    scored = pl.col("click").is_null()
    row_indices = rows.select(pl.arg_sort_by([*order, scored, "hour"], maintain_order=True)).to_series()
    hashed[row_indices].write_csv("rows.vw", include_header=False, separator=" ", quote_style="never")
    options = "-b 24 --ftrl --ftrl_alpha 0.07 --ftrl_beta 1 --l1 0.01 --l2 1 --loss_function logistic --link logistic"
    start = time.perf_counter()
    timed_pass, _ = older_peer("vowpal_wabbit", f"-d rows.vw {options}", f"-d rows.vw -p scores {options}")
    scores = pl.read_csv("scores", has_header=False, new_columns=["p"], schema_overrides=[pl.Float64])
    scores = scores.with_columns(row_index=row_indices).filter(rows["click"].is_null().gather(row_indices))
    untimed.append(time.perf_counter() - start - sum(timed_pass))
    return scores.sort("row_index")["p"].to_numpy()


def run_xlearn(rows, threads):
    import polars as pl
    import xlearn

    training_rows, first, tokens = rows.filter(pl.col("click").is_not_null()), 0, []
    for field, name in enumerate(BASIC):
        common = training_rows[name].value_counts().filter(pl.col("count") >= 100)[name].to_physical()
        words = [f"{field}:{first + level}:1" for level in range(len(common) + 1)]
        tokens.append(pl.col(name).to_physical().replace_strict(common, words[1:], default=words[0]))
        first += len(words)
    for name, part in {"learn": training_rows, "score": rows.filter(pl.col("click").is_null())}.items():
        part.lazy().select(pl.col("click").fill_null(0), *tokens).sink_csv(name, include_header=False, separator=" ")
    model = xlearn.create_ffm()
    model.setTrain("learn")
    model.setTest("score")
    model.setQuiet()
    model.setSigmoid()
    with redirect_output(Path("printed")):
        model.fit(
            {"task": "binary", "nthread": threads, "log": "log", "k": 4, "epoch": 2, "lr": 0.2, "lambda": 2e-5}, "ffm"
        )
        model.predict("ffm", "scores")
    return pl.read_csv("scores", has_header=False).to_series().to_numpy()


def time_peer_pipeline(directory, threads):
    """Vowpal Wabbit gets hashed levels, with no threshold for rare ones, which saves it a count of every column."""
    import polars as pl

    start, untimed, columns = time.perf_counter(), [], list(dict.fromkeys([*BASIC, *FEATURES]))
    for last_day, rows in zip((29, 30), iter_polars_features(directory, (29, 30)), strict=True):
        rows = rows.filter(pl.col("day") <= last_day + 1)
        sample, levels = rows.gather_every(1 + len(rows) // 2**16), []
        for seed, name in enumerate(columns):
            level = pl.col(name)
            if rows[name].dtype.is_float() or FEATURES.get(name, {}).get("kind") in ("count", "unique"):
                cuts = np.unique(np.nanquantile(sample[name].to_numpy(), np.linspace(0, 1, 32)))
                level = pl.lit(pl.Series(name, cuts)).search_sorted(level.cast(pl.Float64))
            levels.append((level.hash(seed) % 2**24).cast(pl.UInt32).alias(name))
        hashed = rows.select(pl.col("click").replace_strict({0: "-1 |", 1: "1 |"}, default="|"), *levels)
        with tempfile.TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
            models = {name: settings for name, settings in RECIPE["models"].items() if name != "fm"}
            scores = {
                name: run_vowpal_wabbit(rows, hashed, settings.get("sort_by", []), untimed)
                for name, settings in models.items()
            }
            scores["fm"] = run_xlearn(rows, threads)
        blend = np.prod([scores[name] ** weight for name, weight in RECIPE["ensemble"]["weights"].items()], axis=0)
    rows.filter(pl.col("click").is_null()).select("id", click=blend).write_csv(directory / "out.csv")
    return Timing(time.perf_counter() - start - sum(untimed), compute_submission_loss(directory))


JOBS = [
    Job(
        "ftrl_batch",
        partial(prepare_inputs, 4_444_444, 600_000),
        partial(time_training, "ftrlb1"),
        {"our ftrl": (partial(time_training, "ftrl"), 0.5)},
    ),
    Job(
        "whole",
        partial(prepare_inputs, 4_000_000, 200_000),
        time_our_pipeline,
        {"Polars + xLearn + Vowpal Wabbit": (time_peer_pipeline, 5)},
    ),
]
