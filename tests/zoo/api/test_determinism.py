"""Predictions are bit-identical for any thread count, time zone, memory budget and scheduler."""

import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from distributed import Client

import zoo
from tests.zoo.api.reference_run import ReferenceRun
from tests.zoo.logs import generate_click_log, get_prediction_bytes, run_cli, start_cli
from zoo.execution import local
from zoo.execution.cluster import ClusterExecutor
from zoo.training import sorted_loader, trainer
from zoo.workspace.session import open_workspace
from zoo_featurestore.runtime.executor import RemoteFunction, Task


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Three partitions of training rows, on one thread."""
    return ReferenceRun.from_generated_data(tmp_path_factory.mktemp("determinism"), 135_000, threads=1)


def test_run_is_independent_of_threads_and_time_zone(reference, tmp_path):
    arguments = ("run", reference.recipe, "--workspace", tmp_path, "--threads", 3, "-o", tmp_path / "out.csv")
    assert run_cli(*arguments, environment={"TZ": "Asia/Kathmandu"})[0] == 0
    reference.assert_same_predictions(zoo.runs(workspace=tmp_path))
    assert (tmp_path / "out.csv").read_bytes() == reference.recipe.with_name("out.csv").read_bytes()


def test_run_is_independent_of_spilling_and_of_the_dask_partition_map(reference, tmp_path, monkeypatch):
    train_model = trainer.Trainer.train_model

    def train_without_memory(self, reserved_bytes, *arguments, **keywords):
        return train_model(self, 0, *arguments, **keywords)

    monkeypatch.setattr(trainer.Trainer, "train_model", train_without_memory)
    monkeypatch.setattr(local, "MIN_PARTITIONS_PER_TASK", 1)
    result = zoo.run(reference.recipe, workspace=tmp_path, memory="700MB", threads=2, quiet=True)
    reference.assert_same_predictions(result.runs)


def test_sorted_fit_does_not_spill_under_a_large_budget(tmp_path, monkeypatch):
    bucket_counts = []
    reorder_rows = sorted_loader.ReorderedRows

    def count_buckets(*arguments, **keywords):
        rows = reorder_rows(*arguments, **keywords)
        bucket_counts.append(len(rows))
        return rows

    monkeypatch.setattr(sorted_loader, "ReorderedRows", count_buckets)
    rows = {f"c{field}": np.random.default_rng(field).integers(2, size=140_000) for field in range(30)}
    recipe = {"data": {"label": "c0"}, "validation": {"holdout": 0.1}, "models": {"ftrl_batch": {"sort_by": ["c1"]}}}
    zoo.run(recipe, train=rows, workspace=tmp_path, memory="4GB", quiet=True)
    assert set(bucket_counts) == {1}


def test_train_depends_on_the_seed(reference):
    result = zoo.train(reference.recipe, "ffm", seed=1, **reference.options)
    assert get_prediction_bytes(result)["ffm"] != get_prediction_bytes(reference.result)["ffm"]


@pytest.fixture
def cluster(tmp_path):
    """A scheduler and two workers on loopback, started as a user would start them."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"tcp://127.0.0.1:{port}"
    dask = str(Path(sys.executable).with_name("dask"))
    loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    commands = [[dask, "scheduler", "--port", str(port), *loopback]]
    commands += [[dask, "worker", address, "--nthreads", "1", "--no-nanny", "--memory-limit", "2GB", *loopback]] * 2
    processes = [subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) for command in commands]
    try:
        with Client(address, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
            yield address, client, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def assert_worker_errors_propagate(address, workspace_directory):
    with open_workspace({"workspace": workspace_directory, "scheduler": address, "quiet": True}) as workspace:

        def map_inside_task():
            # Only the remote function fails, so a local fallback would hide the error.
            remote = RemoteFunction(lambda: lambda index: index / 0)
            return list(workspace.runtime.executor.map_partitions(abs, range(4), remote=remote))

        with pytest.raises(ZeroDivisionError):
            ClusterExecutor(workspace).run_graph({"map": Task(map_inside_task, ())})


def test_cluster_is_deterministic_even_when_a_worker_is_killed(reference, cluster, tmp_path):
    address, client, workers = cluster

    def list_task_prefixes():
        return client.run_on_scheduler(lambda dask_scheduler: set(dask_scheduler.task_prefixes))

    result = zoo.train(reference.recipe, "lr", workspace=tmp_path / "single", scheduler=address, quiet=True)
    assert get_prediction_bytes(result)["lr"] == get_prediction_bytes(reference.result)["lr"]
    assert "compute_partitions" in list_task_prefixes(), "the idle worker computed no partition"

    parts = tmp_path / "parts"
    parts.mkdir()
    for index in range(3):
        generate_click_log(500, seed=index + 1).to_csv(parts / f"{index}.csv", index=False)
    predictions = zoo.predict(result.final, parts, workspace=tmp_path / "single", scheduler=address)
    assert "partitions" in list_task_prefixes()
    assert predictions.equals(zoo.predict(result.final, parts))

    assert_worker_errors_propagate(address, tmp_path / "errors")

    workspace = tmp_path / "killed"
    with start_cli("run", reference.recipe, "--workspace", workspace, "--scheduler", address) as command:
        try:
            while command.poll() is None and not list(workspace.glob("cache/*.model")):
                time.sleep(0.01)
            assert len(list(workspace.glob("runs/*"))) < 5
            workers[0].kill()
            errors = command.communicate(timeout=200)[1]
        finally:
            command.kill()
    assert command.returncode == 0, errors
    reference.assert_same_predictions(zoo.runs(workspace=workspace))
