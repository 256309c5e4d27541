"""`python -m tests.benchmarks.churn [LOG...]` prints the figures of docs/backtest.md. A missed target fails it.

The logs are orders_journey and orders_cdnow, in the directory ZOO_REAL_DATA.
"""

import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score

import zoo
from tests.benchmarks.churn_peers import ChurnTask, aggregate_order_days

HORIZON_DAYS = 60
ACTIVE_DAYS = 90
MAX_AUC_GAP = 0.02


@dataclass(frozen=True)
class OrderLog:
    """A file of order lines, and its columns. Only the peers are told which column is the amount."""

    file: str
    customer: str
    time: str
    amount: str


LOGS = {
    "orders_journey": OrderLog("transactions.parquet", "household_id", "transaction_timestamp", "sales_value"),
    "orders_cdnow": OrderLog("orders.csv.gz", "customer_id", "date", "dollar_value"),
}


def run_backtest(path, log):
    """Return the backtest of the unedited churn recipe for `log`, at `path`."""
    with tempfile.TemporaryDirectory() as directory:
        options = {"workspace": Path(directory, "workspace"), "quiet": True, "tracking": False}
        recipe = Path(directory, "churn.toml")
        durations = {"horizon": f"{HORIZON_DAYS}d", "active": f"{ACTIVE_DAYS}d"}
        zoo.init(path, entity=log.customer, time=log.time, predict="churn", output=recipe, **durations, **options)
        return zoo.backtest(recipe, origins=4, step="30d", against="constant", output=None, **options)


def load_task(path, log):
    """Return the peers' task for `log`, at `path`."""
    columns = [log.customer, log.time, log.amount]
    lines = (
        pd.read_parquet(path, columns=columns)
        if path.suffix == ".parquet"
        else pd.read_csv(path, dtype={log.time: str})
    )
    return ChurnTask(aggregate_order_days(*(lines[column] for column in columns)), HORIZON_DAYS, ACTIVE_DAYS)


def compare_models(name):
    """Print each model's metrics on the log `name`, and return whether the recipe meets its targets."""
    log = LOGS[name]
    path = Path(os.environ["ZOO_REAL_DATA"], name, log.file)
    backtest = run_backtest(path, log)
    task = load_task(path, log)
    records = []
    for metrics in backtest.origins:
        origin = int(np.datetime64(metrics.origin, "D").astype(int))
        _, labels = task.build_snapshot(origin)
        assert (metrics.row_count, metrics.positive_count) == (len(labels), labels.sum())
        model = metrics.models[0]
        records.append((metrics.origin, "recipe", model.logloss.value, model.auc.value, model.calibration.value))
        for peer, scores in task.predict_peers(origin).items():
            calibration = scores.mean() / labels.mean()
            records.append((metrics.origin, peer, log_loss(labels, scores), roc_auc_score(labels, scores), calibration))
    results = pd.DataFrame(records, columns=["origin", "model", "logloss", "auc", "calibration"])
    means = results.drop(columns="origin").groupby("model", sort=False).mean()
    means["recipe_change"] = means["logloss"]["recipe"] / means["logloss"] - 1
    table = results.pivot(index="model", columns="origin", values="logloss").join(means, how="right")
    auc_gap = backtest.mean.validation_aucs[0] - means["auc"]["recipe"]
    print(f"{name}: {backtest.mean.row_count:,} rows, {backtest.mean.positive_count:,} positive")
    print(table.to_string(float_format="{:.4f}".format))
    print(f"validation AUC {backtest.mean.validation_aucs[0]:.4f}, gap {auc_gap:+.4f}", flush=True)
    return means["logloss"].idxmin() == "recipe" and auc_gap < MAX_AUC_GAP


if __name__ == "__main__":
    outcomes = [compare_models(name) for name in sys.argv[1:] or LOGS]
    sys.exit(0 if all(outcomes) else 1)
