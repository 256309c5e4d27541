"""`python accuracy_peers.py PEER TASK_DIRECTORY OUTPUT` fits one peer on one thread and saves its test predictions.

This file runs under the peer's own interpreter, so it imports nothing from the project. The CPU seconds cover reading
the files, training and predicting, and exclude imports.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

AUTOGLUON_TIME_LIMIT_SECONDS = float(os.environ.get("AUTOGLUON_TIME_LIMIT", "300"))
# Integer columns that are identifiers, as a user would declare them. Text columns are always categorical.
CATEGORICAL_PATTERNS = {
    "amazon_access": ".*",
    "avazu_10day": "(?!hour$).*",
    "flight_delays": "flight",
    "hotel_bookings": "agent|company",
    "repeat_journey": "merchant_id",
}
TIME_COLUMNS = {
    "avazu_10day": ("hour", "%y%m%d%H"),
    "flight_delays": ("time_hour", "ISO8601"),
    "hotel_bookings": ("arrival_date", "ISO8601"),
}


@dataclass(frozen=True)
class PeerInput:
    """The feature columns of the training and test rows, and the training labels."""

    train: pd.DataFrame
    labels: np.ndarray
    test: pd.DataFrame


def add_event_aggregates(pairs: pd.DataFrame, log_path: Path) -> pd.DataFrame:
    """Return `pairs` with aggregates of the Tmall-format log at `log_path` by pair, by user and by merchant."""
    log = pd.read_csv(log_path).rename(columns={"seller_id": "merchant_id"})
    aggregations = {"events": ("item_id", "size"), "first": ("time_stamp", "min"), "last": ("time_stamp", "max")}
    for column in ("user_id", "merchant_id", "item_id", "cat_id", "brand_id", "time_stamp"):
        aggregations[f"unique_{column}"] = (column, "nunique")
    for key in (["user_id", "merchant_id"], ["user_id"], ["merchant_id"]):
        pairs = pairs.join(log.groupby(key).agg(**aggregations).add_prefix(f"{'_'.join(key)}_"), on=key)
    pair_days = log.groupby(["user_id", "merchant_id"])["time_stamp"].nunique()
    for column in ("user_id", "merchant_id"):
        repeat_rates = pair_days.gt(1).groupby(column).mean()
        pairs[f"{column}_repeat_rate"] = pairs[column].map(repeat_rates)
    return pairs.drop(columns="user_id")


def read_task(directory: Path, expands_time: bool) -> PeerInput:
    """Return the task in `directory`. With `expands_time`, the hour and the weekday replace the time column."""
    train, test = (pd.read_csv(next(directory.glob(f"{name}*")), low_memory=False) for name in ("train", "test"))
    label_name = "click" if "click" in train else "label"
    rows = pd.concat([train, test], ignore_index=True).drop(columns=["id", label_name, "prob"], errors="ignore")
    if log_path := next(directory.glob("user_log*"), None):
        rows = add_event_aggregates(rows, log_path)
    is_declared = rows.columns.str.fullmatch(CATEGORICAL_PATTERNS.get(directory.name, ""))
    declared_names = set(rows.columns[is_declared])
    time_name, time_format = TIME_COLUMNS.get(directory.name, (None, None))
    for name in rows.columns:
        if name != time_name and (name in declared_names or not pd.api.types.is_numeric_dtype(rows[name])):
            rows[name] = pd.Categorical(pd.factorize(rows[name], use_na_sentinel=False)[0])
    if time_name:
        times = pd.to_datetime(rows.pop(time_name).astype(str), format=time_format)
        time_parts = {"hour_of_day": times.dt.hour, "weekday": times.dt.day_of_week}
        rows = rows.assign(**(time_parts if expands_time else {time_name: times}))
    return PeerInput(rows.iloc[: len(train)], train[label_name].to_numpy(), rows.iloc[len(train) :])


def load_catboost() -> Callable[[Path], np.ndarray]:
    """Import CatBoost, and return a function that fits it with its defaults."""
    from catboost import CatBoostClassifier

    def predict_task(directory: Path) -> np.ndarray:
        task = read_task(directory, expands_time=True)
        categorical_names = list(task.train.select_dtypes("category"))
        model = CatBoostClassifier(cat_features=categorical_names, thread_count=1, allow_writing_files=False)
        model.fit(task.train, task.labels, verbose=False)
        return model.predict_proba(task.test, thread_count=1)[:, 1]

    return predict_task


def load_lightgbm() -> Callable[[Path], np.ndarray]:
    """Import LightGBM, and return a function that fits it with its defaults."""
    import lightgbm

    def predict_task(directory: Path) -> np.ndarray:
        task = read_task(directory, expands_time=True)
        params = {"objective": "binary", "num_threads": 1, "verbose": -1}
        return lightgbm.train(params, lightgbm.Dataset(task.train, task.labels)).predict(task.test, num_threads=1)

    return predict_task


def load_autogluon() -> Callable[[Path], np.ndarray]:
    """Import AutoGluon, and return a function that fits its `best` preset: bagged, without stacking."""
    from autogluon.tabular import TabularPredictor

    def predict_task(directory: Path) -> np.ndarray:
        task = read_task(directory, expands_time=False)
        with tempfile.TemporaryDirectory() as model_directory:
            predictor = TabularPredictor("label", eval_metric="log_loss", path=model_directory, verbosity=1)
            predictor.fit(
                task.train.assign(label=task.labels),
                presets="best",
                time_limit=AUTOGLUON_TIME_LIMIT_SECONDS,
                num_stack_levels=0,
                dynamic_stacking=False,
                num_cpus=1,
                num_gpus=0,
                ag_args_ensemble={"fold_fitting_strategy": "sequential_local"},
            )
            print("AutoGluon trained", ", ".join(predictor.model_names()), file=sys.stderr)
            return predictor.predict_proba(task.test, as_multiclass=False).to_numpy()

    return predict_task


def get_cpu_seconds() -> float:
    """Return the user and system time of this process and of its finished children."""
    return sum(os.times()[:4])


PEER_LOADERS = {"CatBoost": load_catboost, "LightGBM": load_lightgbm, "AutoGluon": load_autogluon}

if __name__ == "__main__":
    peer_name, task_directory, output_path = sys.argv[1:]
    predict = PEER_LOADERS[peer_name]()
    start_seconds = get_cpu_seconds()
    probabilities = predict(Path(task_directory))
    np.savez(output_path, probabilities=probabilities, cpu_seconds=get_cpu_seconds() - start_seconds)
