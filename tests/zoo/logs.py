"""A synthetic click log with known effects, a recipe for it, and functions that run the CLI in a subprocess."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd


def generate_click_log(rows, seed=0, days=6, rate=0.25):
    rng = np.random.default_rng(seed)
    effects = np.random.default_rng(99)
    user = rng.zipf(1.3, rows) % 2000
    site = rng.integers(0, 40, rows)
    ad = rng.integers(0, 8, rows)
    price = rng.lognormal(size=rows).round(2)
    score = effects.normal(0, 0.5, 2000)[user] + effects.normal(0, 0.7, (40, 8))[site, ad] - 0.4 * np.log(price + 0.01)
    score += effects.normal(0, 0.7, 40)[site]
    probability = rate * np.exp(score) / (1 - rate + rate * np.exp(score))
    return pd.DataFrame({
        "id": [f"{row:07d}" for row in range(seed * rows, (seed + 1) * rows)],
        "when": pd.Timestamp("2024-03-01") + pd.to_timedelta(np.sort(rng.integers(0, days * 24, rows)), "h"),
        "user": [f"u{value}" for value in user],
        "site": [f"s{value}" for value in site],
        "ad": ad,
        "price": np.where(rng.random(rows) < 0.05, np.nan, price),
        "tags": [f"t{site_id % 10} t{ad_id + 10}" if ad_id else "" for site_id, ad_id in zip(site, ad, strict=True)],
        "click": (rng.random(rows) < probability).astype(int),
    })  # fmt: skip


RECIPE = """
[data]
train = "train.csv"
test = "test.csv"
label = "click"
id = "id"
time = "when"
numeric = ["price"]
multi = { tags = " " }

[validation]
last_periods = 1

[features]
pair = { kind = "block", of = ["site", "ad"] }
seen = { kind = "count", by = "user", window = "past" }
rate = { kind = "likelihood", by = "pair" }

[models.ftrl]

[models.batch]
plugin = "ftrl_batch"
sort_by = "site"

[models.ffm]
epochs = 3

[models.gbrt]
trees = 30

[models.lr]
iterations = 30

[ensemble]
plugin = "logit"
"""


def write_click_dataset(directory, rows=3000, recipe=RECIPE):
    directory.mkdir(exist_ok=True)
    generate_click_log(rows).to_csv(directory / "train.csv", index=False)
    test = generate_click_log(rows // 5, seed=7, days=1).drop(columns="click")
    test.assign(when=test["when"] + pd.Timedelta(days=6)).to_csv(directory / "test.csv", index=False)
    (directory / "recipe.toml").write_text(recipe)
    return directory / "recipe.toml"


def start_cli(*arguments, environment=None, **keywords):
    command = [sys.executable, "-m", "cli", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | (environment or {}), **pipes, **keywords)


def run_cli(*arguments, **keywords):
    """Return the exit status, standard output and standard error of the CLI with `arguments`."""
    with start_cli(*arguments, **keywords) as process:
        stdout, stderr = process.communicate(timeout=300)
    return process.returncode, stdout, stderr


def get_prediction_bytes(result):
    """Return the bytes of every score array of every run of `result`."""
    return {run.name: {name: values.tobytes() for name, values in run.scores().items()} for run in result.runs}
