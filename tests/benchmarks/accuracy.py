"""`python -m tests.benchmarks.accuracy [PART...]` prints the figures of docs/accuracy.md. A missed target fails it.

`PARTS` lists the parts. Those of `accuracy_tasks`, and `builtin`, need ZOO_REAL_DATA.
"""

import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score

import zoo
from tests.benchmarks import accuracy_tasks, bar, logs
from tests.benchmarks.accuracy_tasks import create_recipe, get_task_directory, print_row
from zoo.datasets import avazu, tmall

LOSS_TOLERANCE = 0.003  # the sampling noise of a log loss on the smallest real tasks
# Each task's built-in recipe, and the recorded test log loss of the best tuned peer.
BUILTIN_RECIPES = {"avazu_10day": ("avazu", 0.3924), "criteo": ("criteo", 0.4653), "repeat_journey": ("tmall", 0.5549)}


@dataclass(frozen=True)
class RecipeMetrics:
    """Metrics on test rows. `calibration` is the mean prediction over the mean label."""

    logloss: float
    auc: float
    calibration: float
    seconds: float


def predict_test_rows(recipe: Any, data: Path | None = None, **options: Any) -> pd.DataFrame:
    """Return the test predictions of `recipe` on the directory `data`, from a new workspace."""
    with tempfile.TemporaryDirectory() as workspace:
        return zoo.run(recipe, data, workspace=workspace, quiet=True, **options).predictions().to_pandas()


def measure_recipe(recipe: Any, directory: Path, **options: Any) -> RecipeMetrics:
    """Return the metrics of `recipe` against the answers in `directory`. Rows are matched by their ids."""
    start_time = time.perf_counter()
    predictions = predict_test_rows(recipe, directory, **options)
    seconds = time.perf_counter() - start_time
    answers = pd.read_csv(next(directory.glob("answers*")), dtype=str)
    labels = predictions.merge(answers, on=list(answers.columns[:-1]), validate="1:1").iloc[:, -1].astype(int)
    probabilities = predictions.iloc[:, -1]
    calibration = probabilities.mean() / labels.mean()
    return RecipeMetrics(log_loss(labels, probabilities), roc_auc_score(labels, probabilities), calibration, seconds)


def create_frame_recipe(train: pd.DataFrame, test: pd.DataFrame) -> dict[str, Any]:
    """Return the `zoo init` recipe of `train` and `test`, whose label is `y`."""
    return zoo.init(train, label="y", test=test.drop(columns="y"), quiet=True)


def check_builtin_recipes() -> bool:
    """The built-in recipes beat the best tuned peer on average, and are nowhere behind it by more than the noise."""
    print_row("task", "recipe", "log loss", "AUC", "best tuned peer")
    differences = []
    for task_name, (recipe, peer_loss) in BUILTIN_RECIPES.items():
        metrics = measure_recipe(recipe, get_task_directory(task_name))
        print_row(task_name, recipe, metrics.logloss, metrics.auc, peer_loss)
        differences.append(metrics.logloss - peer_loss)
    return sum(differences) < 0 and max(differences) <= LOSS_TOLERANCE


def check_generated_logs() -> bool:
    """`zoo init` beats the blend of tuned CatBoost and LightGBM on average."""
    print_row("log", "`zoo init`", "CatBoost", "LightGBM", "their blend")
    ratios = []
    for name, generate_log in (logs.GENERATED | (logs.HELD_OUT if "ZOO_REAL_DATA" in os.environ else {})).items():
        train, test = generate_log()
        recipe = create_frame_recipe(train, test)
        peer_logits = bar.compute_peer_logits(train, test, recipe["data"])
        losses = [log_loss(test.y, predict_test_rows(recipe)["y"])]
        losses += [log_loss(test.y, 1 / (1 + np.exp(-logits))) for logits in peer_logits.values()]
        print_row(name, *losses)
        ratios.append(losses[0] / losses[-1])
    return bool(np.mean(ratios) < 1)


def check_paper_recipes() -> bool:
    """On a million generated rows, `avazu` beats its paper in a fifth of the time, and `tmall` beats its on AUC."""
    print_row("recipe", "log loss", "AUC", "prediction / label", "seconds")
    results = {}
    for name, generator in {"avazu": avazu, "tmall": tmall}.items():
        with tempfile.TemporaryDirectory() as small_directory, tempfile.TemporaryDirectory() as large_directory:
            generator.generate_dataset(Path(small_directory), 100_000 if name == "tmall" else 5000)
            generator.generate_dataset(Path(large_directory), 1_000_000)
            for recipe in (f"{name}-paper", name):
                predict_test_rows(recipe, Path(small_directory))  # compiles the kernels
                metrics = measure_recipe(recipe, Path(large_directory))
                print_row(recipe, metrics.logloss, metrics.auc, metrics.calibration, round(metrics.seconds))
                results[recipe] = metrics
    is_avazu_better = results["avazu"].logloss < results["avazu-paper"].logloss
    is_avazu_faster = 5 * results["avazu"].seconds <= results["avazu-paper"].seconds
    return is_avazu_better and is_avazu_faster and results["tmall"].auc > results["tmall-paper"].auc


def check_first_run_time() -> bool:
    """`zoo init` and its recipe take under a minute on 50,000 rows, with and without a time column."""
    print_row("validation", "seconds")
    durations = []
    with tempfile.TemporaryDirectory() as directory:
        avazu.generate_dataset(Path(directory), 50_000)
        for validation, overrides in {"by time": {}, "five folds": {"validation.folds": 5}}.items():
            start_time = time.perf_counter()
            predict_test_rows(create_recipe(Path(directory), set=overrides))
            durations.append(time.perf_counter() - start_time)
            print_row(validation, round(durations[-1]))
    return max(durations) < 60


def check_calibration() -> bool:
    """The mean prediction is within 3% of the mean label, with all negatives and with a fifth of them."""
    print_row("negatives", "prediction / label")
    train, test = logs.cut(pd.concat(logs.numeric(130_000)), 50_000)
    recipe = create_frame_recipe(train, test)
    sampled_rows = train[(train.y == 1) | (np.random.default_rng(0).random(len(train)) < 0.2)]
    options_by_case = {
        "all": {},
        "a fifth, by `keep_negatives`": {"set": {f"models.{name}.keep_negatives": 0.2 for name in recipe["models"]}},
        "a fifth in the log, with `negative_rate`": {"train": sampled_rows, "set": {"data.negative_rate": 0.2}},
    }
    ratios = []
    for case, options in options_by_case.items():
        ratios.append(predict_test_rows(recipe, **options)["y"].mean() / test.y.mean())
        print_row(case, ratios[-1])
    return all(abs(ratio - 1) <= 0.03 for ratio in ratios)


PARTS = {
    "catboost": accuracy_tasks.check_catboost,
    "lightgbm": accuracy_tasks.check_lightgbm,
    "autogluon": accuracy_tasks.check_autogluon,
    "time-limit": accuracy_tasks.check_time_limit,
    "builtin": check_builtin_recipes,
    "logs": check_generated_logs,
    "papers": check_paper_recipes,
    "minute": check_first_run_time,
    "calibration": check_calibration,
}

if __name__ == "__main__":
    os.environ["ZOO_TRACKING"] = "off"
    outcomes = []
    for check_part in [PARTS[name] for name in sys.argv[1:] or PARTS]:
        outcomes.append(check_part())
        print("Met:" if outcomes[-1] else "MISSED:", check_part.__doc__, end="\n\n")
    sys.exit(not all(outcomes))
