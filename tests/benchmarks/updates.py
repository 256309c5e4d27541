"""`python -m tests.benchmarks.updates TASK` compares nightly updates of the `init` recipe with a retrain.

A model is trained on the history, and updated with each of the next seven days. A retrain reads the same days. Both
times include reading the files, and writing an export. The models are then compared on the days that follow.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import zoo
from zoo.datasets import avazu
from zoo.metrics import compute_row_losses

HISTORY_DAYS = 30
UPDATE_DAYS = 7
EVALUATION_DAYS = 7
BOOTSTRAP_SAMPLE_COUNT = 1000


def generate_days(directory: Path, rows_per_day: int, seed: int) -> list[pd.DataFrame]:
    """Return the generated click log, whose publishers drift and whose ads come and go, as one table per day."""
    day_count = HISTORY_DAYS + UPDATE_DAYS + EVALUATION_DAYS
    with mock.patch.object(avazu, "DAY_COUNT", day_count + 1):
        avazu.generate_dataset(directory, rows_per_day * day_count, seed)
    rows = pd.read_csv(directory / "train.csv", dtype=str).rename(columns={"click": "label"})
    days, hours = divmod(rows.pop("hour").astype(int) - 14_102_100, 100)
    rows["time"] = pd.Timestamp("2025-01-01") + pd.to_timedelta(24 * days + hours, "h")
    return [day for _, day in rows.groupby(days)]


def read_flight_days(uses_test_rows: bool) -> list[pd.DataFrame]:
    """Return the flights of each day: the training file's, then with `uses_test_rows` the test file's first days."""
    directory = Path(os.environ["ZOO_REAL_DATA"], "flight_delays")
    train, test, answers = (
        pd.read_csv(directory / f"{name}.csv.gz", dtype=str, keep_default_na=False)
        for name in ("train", "test", "answers")
    )
    rows = pd.concat([train, test.merge(answers, on="id")]) if uses_test_rows else train
    days = [day for _, day in rows.groupby(rows["time_hour"].str[:10])]
    return days[: train["time_hour"].str[:10].nunique() + UPDATE_DAYS + EVALUATION_DAYS]


def write_days(days: list[pd.DataFrame], path: Path) -> Path:
    """Write `days` as one CSV file at `path`."""
    pd.concat(days).to_csv(path, index=False)
    return path


def measure_seconds(function, *arguments, **keywords) -> tuple[float, float]:
    """Return the wall-clock and the CPU seconds of calling `function`."""
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    function(*arguments, **keywords)
    return time.perf_counter() - wall_start, time.process_time() - cpu_start


def train_export(recipe: dict, train: Path, output: Path, threads: int) -> None:
    """Run `recipe` on the file `train` in a new workspace, and export the result to `output`."""
    options = {"workspace": output.with_suffix(".workspace"), "threads": threads, "quiet": True, "tracking": False}
    zoo.export(zoo.run(recipe, train=train, **options).final, output, **options)


def compare_losses(models: dict[str, Path], rows: pd.DataFrame, path: Path) -> str:
    """Return the log loss of `models` on `rows`, and the updated model's relative to the retrained one's."""
    write_days([rows], path)
    labels = rows["label"].astype(int).to_numpy()
    losses = {name: compute_row_losses(zoo.load(model).predict(path), labels) for name, model in models.items()}
    generator = np.random.default_rng(0)
    samples = (generator.integers(len(rows), size=len(rows)) for _ in range(BOOTSTRAP_SAMPLE_COUNT))
    ratios = [losses["updated"][sample].mean() / losses["retrained"][sample].mean() - 1 for sample in samples]
    lower, upper = np.quantile(ratios, [0.025, 0.975])
    ratio = losses["updated"].mean() / losses["retrained"].mean() - 1
    means = ", ".join(f"{name} {values.mean():.5f}" for name, values in losses.items())
    return f"{len(rows):,} rows: {means}; updated / retrained {ratio:+.2%} ({lower:+.2%} to {upper:+.2%})"


def run_benchmark(days: list[pd.DataFrame], directory: Path, threads: int) -> None:
    """Print the timings and the losses for `days`, of which the last are the update and the evaluation days."""
    history = days[: -UPDATE_DAYS - EVALUATION_DAYS]
    options = {"workspace": directory / "workspace", "threads": threads, "quiet": True, "tracking": False}
    history_path = write_days(history, directory / "history.csv")
    recipe = zoo.init(history_path, label="label", id="id", **options)
    models = {"frozen": directory / "frozen", "retrained": directory / "retrained", "updated": directory / "frozen"}
    train_export(recipe, history_path, models["frozen"], threads)  # also loads the kernels
    update_seconds = []
    for index, day in enumerate(days[len(history) : -EVALUATION_DAYS]):
        day_path = write_days([day], directory / f"day{index}.csv")
        output = directory / f"updated{index}"
        update_seconds.append(measure_seconds(zoo.update, models["updated"], day_path, output=output, **options))
        models["updated"] = output
    retrain_path = write_days(days[:-EVALUATION_DAYS], directory / "all.csv")
    retrain_seconds = measure_seconds(train_export, recipe, retrain_path, models["retrained"], threads)
    print(f"{sum(map(len, history)):,} rows of history in {len(history)} days, {threads} threads")
    for clock, retrain, *updates in zip(("wall-clock", "CPU"), retrain_seconds, *update_seconds, strict=True):
        update = statistics.median(updates)
        print(f"{clock} seconds: retrain {retrain:.2f}, median update {update:.2f}, ratio {retrain / update:.1f}")
    print("next day,", compare_losses(models, days[-EVALUATION_DAYS], directory / "next.csv"))
    print("next week,", compare_losses(models, pd.concat(days[-EVALUATION_DAYS:]), directory / "next.csv"))


def main() -> None:
    """Run the benchmark that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["generated", "flight_delays"])
    parser.add_argument("--rows-per-day", type=int, default=30_000, help="of the generated log")
    parser.add_argument("--seed", type=int, default=0, help="of the generated log")
    parser.add_argument("--validation", action="store_true", help="use only the training file of flight_delays")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--directory", type=Path, help="keep the files and the models here")
    options = parser.parse_args()
    warnings.simplefilter("ignore", zoo.InputWarning)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.directory or Path(temporary_directory)
        directory.mkdir(exist_ok=True)
        if options.task == "generated":
            days = generate_days(directory, options.rows_per_day, options.seed)
        else:
            days = read_flight_days(not options.validation)
        run_benchmark(days, directory, options.threads)


if __name__ == "__main__":
    main()
