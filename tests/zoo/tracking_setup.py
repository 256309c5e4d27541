"""Setup for the tracking tests: a small recipe, command-line processes, and servers on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from mlflow import MlflowClient

WAIT_TIMEOUT_SECONDS = 180
RECIPE = """
[data]
train = "train.csv"
test = "test.csv"
label = "y"
id = "id"
numeric = ["price"]

[validation]
holdout = 0.25

[models.plain]
plugin = "ftrl"
epochs = 3
patience = 0

[models."sorted (by shop)"]
plugin = "ftrl_batch"
sort_by = ["shop"]

[ensemble]
plugin = "geometric"
"""


def write_recipe(directory):
    """Write a recipe and its data. The codes `007` and `7` have opposite effects, so a lost zero changes a score."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"id": range(900), "Zip Code": rng.choice(["007", "7", "0123", ""], 900)})
    rows["shop"] = rng.integers(5, size=900)
    rows["price"] = rng.choice([1.5, 2.0, 30.0, np.nan], 900)
    rows["y"] = (rng.random(900) < np.where(rows["Zip Code"] == "007", 0.8, 0.1)).astype(int)
    rows[:860].to_csv(directory / "train.csv", index=False)
    rows[860:].drop(columns="y").to_csv(directory / "test.csv", index=False)
    (directory / "shops.toml").write_text(RECIPE)
    return directory / "shops.toml"


def create_client(workspace):
    return MlflowClient(f"sqlite:///{workspace}/mlflow.db")


def get_runs_by_name(client, experiment_name="shops"):
    runs = client.search_runs([client.get_experiment_by_name(experiment_name).experiment_id])
    assert len({run.info.run_name for run in runs}) == len(runs), "a run was logged twice"
    assert {run.info.status for run in runs} <= {"FINISHED"}
    return {run.info.run_name: run for run in runs}


def start_command(*arguments, program="zoo", **extra_environment):
    environment = os.environ | {"ZOO_TRACKING": "on", **extra_environment}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    command = [program, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def format_url(port, credentials=""):
    return f"http://{credentials}127.0.0.1:{port}"


def wait_until(condition):
    deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def run_server(process, ready_message):
    """Yield the children of `process` once it prints `ready_message`. Then send SIGINT, which must stop them all."""
    with process:
        try:
            assert any(ready_message in line for line in process.stderr)
            children = psutil.Process(process.pid).children(recursive=True)
            yield children
        finally:
            os.killpg(process.pid, signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    wait_until(lambda: all(map(has_exited, children)))
