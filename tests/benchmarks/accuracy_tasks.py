"""Compares unedited `zoo init` recipes with the peers on the real tasks in ZOO_REAL_DATA."""

import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import zoo
from tests.benchmarks.accuracy_results import TaskResult, fetch_peer_result, fetch_result
from zoo.metrics import PROBABILITY_EPSILON

SMALL_TASKS = (  # under 100,000 training rows
    "avazu_10day",
    "criteo",
    "repeat_journey",
    "adult",
    "amazon_access",
    "bank_marketing",
    "kdd_upselling",
    "hotel_bookings",
)
LARGE_TASKS = ("criteo_attribution", "flight_delays", "criteo_large")
BOOTSTRAP_SAMPLE_COUNT = 1000
AUTOGLUON_TIME_LIMIT = "5m"


@dataclass(frozen=True)
class LossDifference:
    """Our log loss relative to a peer's, minus 1, with its 95% paired bootstrap interval."""

    estimate: float
    lower: float
    upper: float

    def __str__(self) -> str:
        return f"{self.estimate:+.1%} ({self.lower:+.1%} to {self.upper:+.1%})"


def print_row(*cells: object) -> None:
    """Print `cells` as a row of a Markdown table."""
    print("|", " | ".join(f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def get_task_directory(task_name: str) -> Path:
    """Return the directory of `task_name`."""
    return Path(os.environ["ZOO_REAL_DATA"], task_name)


def create_recipe(directory: Path, **options: Any) -> dict[str, Any]:
    """Return the `zoo init` recipe of the task in `directory`, under the API's `options`."""
    train_path = next(directory.glob("train*"))
    arguments: dict[str, Any] = {"test": next(directory.glob("test*")), "id": "id", "label": "label"}
    if log_path := next(directory.glob("user_log*"), None):
        arguments |= {"events": log_path, "key": ["user_id", "merchant_id=seller_id"], "event_time": "time_stamp"}
        arguments |= {"id": (), "group": "user_id", "cutoff": "end"}
    elif "click" in pd.read_csv(train_path, nrows=0):
        arguments["label"] = "click"
    return zoo.init(train_path, **arguments, quiet=True, **options)


def run_task(task_name: str, **run_arguments: Any) -> TaskResult:
    """Return the result of `zoo init` and `zoo run` with `run_arguments` on one thread, in a new workspace."""
    with tempfile.TemporaryDirectory() as workspace:
        start_seconds = time.process_time()
        recipe = create_recipe(get_task_directory(task_name), workspace=workspace, threads=1)
        predictions = zoo.run(recipe, workspace=workspace, threads=1, quiet=True, **run_arguments).predictions()
        return TaskResult(predictions.columns[-1].to_numpy(), time.process_time() - start_seconds)


@cache
def load_kernels() -> None:
    """Compile or load the kernels, which the CPU seconds exclude as they exclude the peers' imports."""
    run_task("avazu_10day")


def fetch_own_result(task_name: str, time_limit: str | None = None) -> TaskResult:
    """Return our result on `task_name`. It is cached only if ZOO_BENCHMARK_VERSION names the code under test."""

    def measure_task() -> TaskResult:
        load_kernels()
        return run_task(task_name, time_limit=time_limit) if time_limit else run_task(task_name)

    if version := os.environ.get("ZOO_BENCHMARK_VERSION"):
        return fetch_result(f"zoo-{version}-{time_limit or 'default'}", task_name, measure_task)
    return measure_task()


def compute_row_losses(task_name: str, result: TaskResult) -> np.ndarray:
    """Return the log loss of each test row of `task_name` under `result`."""
    directory = get_task_directory(task_name)
    answers = pd.read_csv(directory / "answers.csv.gz", dtype=str)
    id_names = list(answers.columns[:-1])
    test_ids = pd.read_csv(next(directory.glob("test*")), usecols=id_names, dtype=str)
    labels = test_ids.merge(answers, how="left", on=id_names, validate="1:1").iloc[:, -1].astype(int).to_numpy()
    probabilities = result.probabilities.astype(np.float64).clip(PROBABILITY_EPSILON, 1 - PROBABILITY_EPSILON)
    return -np.log(np.where(labels == 1, probabilities, 1 - probabilities))


def compare_losses(own_losses: np.ndarray, peer_losses: np.ndarray) -> LossDifference:
    """Return the relative difference of the mean losses. Each bootstrap sample draws the same rows for both."""
    generator = np.random.default_rng(0)
    ratios = []
    for _ in range(BOOTSTRAP_SAMPLE_COUNT):
        rows = generator.integers(len(own_losses), size=len(own_losses))
        ratios.append(own_losses[rows].sum() / peer_losses[rows].sum())
    lower, upper = np.quantile(ratios, [0.025, 0.975]) - 1
    return LossDifference(own_losses.sum() / peer_losses.sum() - 1, lower, upper)


def select_tasks(task_names: Sequence[str]) -> list[str]:
    """Return those of `task_names` that ZOO_BENCHMARK_TASKS lists, separated by commas, or all if it is not set."""
    selection = os.environ.get("ZOO_BENCHMARK_TASKS")
    return [name for name in task_names if not selection or name in selection.split(",")]


def compare_with_peer(peer_name: str, task_names: Sequence[str], time_limit: str | None = None) -> list[LossDifference]:
    """Print and return the comparison with `peer_name` on each of `task_names`. `time_limit` is that of `zoo run`."""
    own_name = f"`zoo run --time-limit {time_limit}`" if time_limit else "`zoo run`"
    print_row("task", own_name, "CPU seconds", peer_name, "CPU seconds", "difference (95% interval)")
    differences = []
    for task_name in select_tasks(task_names):
        own_result = fetch_own_result(task_name, time_limit)
        peer_result = fetch_peer_result(peer_name, get_task_directory(task_name))
        own_losses = compute_row_losses(task_name, own_result)
        peer_losses = compute_row_losses(task_name, peer_result)
        differences.append(compare_losses(own_losses, peer_losses))
        own_cells = (own_losses.mean(), round(own_result.cpu_seconds))
        print_row(task_name, *own_cells, peer_losses.mean(), round(peer_result.cpu_seconds), differences[-1])
    print(f"Mean difference: {np.mean([difference.estimate for difference in differences]):+.2%}")
    return differences


def check_catboost() -> bool:
    """`zoo init` has 1% less log loss than default CatBoost on average, and nowhere more beyond the interval."""
    differences = compare_with_peer("CatBoost", SMALL_TASKS + LARGE_TASKS)
    is_ahead = np.mean([difference.estimate for difference in differences]) <= -0.01
    return bool(is_ahead) and all(difference.lower <= 0 for difference in differences)


def check_lightgbm() -> bool:
    """`zoo init` nowhere has more log loss than default LightGBM beyond the interval."""
    return all(difference.lower <= 0 for difference in compare_with_peer("LightGBM", SMALL_TASKS + LARGE_TASKS))


def check_autogluon() -> bool:
    """`zoo init` nowhere has more log loss than five minutes of AutoGluon beyond the interval."""
    return all(difference.lower <= 0 for difference in compare_with_peer("AutoGluon", SMALL_TASKS))


def check_time_limit() -> bool:
    """With the same five minutes, `zoo run --time-limit` has less log loss than AutoGluon on average."""
    differences = compare_with_peer("AutoGluon", SMALL_TASKS, AUTOGLUON_TIME_LIMIT)
    return bool(np.mean([difference.estimate for difference in differences]) < 0)
