"""`python -m tests.benchmarks.widths [--rows N] [SHAPE...]` times every command, in a shell, on plain shapes of data.

Each shape has a constant column and one that is all distinct. Models take few steps, so that sizes can be compared.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from tests.benchmarks.harness import ZOO_COMMAND

SHAPES = {"5": (5, 0, 2), "39": (26, 13, 8), "100": (100, 0, 10), "2000": (2, 2000, 2)}  # categories, numbers, k
COMMANDS = {
    "init": "init train.csv --label y --test test.csv --set validation.holdout=0.1",
    "features": "features recipe.toml",
    "ftrl": "train recipe.toml ftrl",
    "ffm": "train recipe.toml ffm --set k={k} --set epochs=1",
    "gbrt": "train recipe.toml gbrt --set trees=50",
    "rf": "train recipe.toml rf --set trees=10",
    "lr": "train recipe.toml lr --set iterations=10",
    "ensemble": "ensemble logit ftrl gbrt rf lr",
    "predict": "predict ensemble test.csv -o out.csv",
    "evaluate": "evaluate ensemble later.csv",
    "report": "report ensemble",
    "export": "export ensemble model",
    "sql": "sql 'SELECT avg(label) FROM rows'",
    "clean": "clean",
}


def generate_dataset(directory, rows, categories, numbers):
    rng, total = np.random.default_rng(0), rows + rows // 10
    columns, score = {"same": np.ones(total, np.int8), "own": rng.permutation(total)}, np.full(total, -2.0)
    for index, levels in enumerate(np.resize([3, 40, 1000, 100_000, 12], categories)):
        codes = ((levels + 1.0) ** rng.random(total)).astype(np.int32) - 1
        columns[f"c{index}"] = "v" + pl.Series(codes).cast(pl.String)
        score += rng.normal(0, categories**-0.5, levels)[codes]
    for index in range(numbers):
        columns[f"x{index}"] = values = rng.standard_normal(total, np.float32).round(2)
        score += np.tanh(values) / (2 + index)
    table = pl.DataFrame(columns | {"y": (rng.random(total) < 1 / (1 + np.exp(-score))).astype(np.int8)})
    for name, part in {"train": table[:rows], "later": table[rows:], "test": table[rows:].drop("y")}.items():
        part.write_csv(directory / f"{name}.csv")


def time_command(command, directory):
    start_time, arguments = time.perf_counter(), [*ZOO_COMMAND, *shlex.split(command), "--no-tracking"]
    process = subprocess.run(arguments, cwd=directory, capture_output=True, text=True)
    if process.returncode:
        print(process.stderr[-500:], file=sys.stderr)
    return {0: f"{time.perf_counter() - start_time:.1f}", 2: "refused"}.get(process.returncode, "FAILED")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=f"of {', '.join(SHAPES)} columns")
    parser.add_argument("--rows", type=int, default=10_000)
    options = parser.parse_args()
    print("| rows | columns |", " | ".join(COMMANDS), "|\n" + "|---" * (len(COMMANDS) + 2) + "|")
    for shape in options.shapes:
        with tempfile.TemporaryDirectory() as temporary_directory:
            generate_dataset(Path(temporary_directory), options.rows, *SHAPES[shape][:2])
            times = [
                time_command(command.format(k=SHAPES[shape][2]), temporary_directory) for command in COMMANDS.values()
            ]
            print(f"| {options.rows:,} | {shape} |", " | ".join(times), "|", flush=True)
