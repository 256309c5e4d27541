"""Logging to the workspace's SQLite store."""

import json
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from urllib.request import Request, urlopen

import mlflow
import numpy as np
import pandas as pd
import psutil
import pytest
from click.testing import CliRunner
from mlflow.cli import cli as mlflow_cli

import zoo
from tests.zoo.tracking_setup import (
    create_client,
    find_free_port,
    get_runs_by_name,
    has_exited,
    run_server,
    start_command,
    wait_until,
    write_recipe,
)
from zoo.tracking import child_process, log_file, log_trial, mlflow_logger, open_tracked_workspace
from zoo.tracking.jobs import ExperimentRef, FileJob, RunJob, TrialJob, parse_job, serialize_job
from zoo.tracking.mlflow_logger import MlflowLogger
from zoo.tracking.outbox import Outbox
from zoo.tracking.store import TrackingStore
from zoo_featurestore.storage.cache import compute_content_key


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return write_recipe(tmp_path_factory.mktemp("shops"))


@pytest.fixture(scope="module")
def original_workspace(recipe):
    """Created by two concurrent commands, after a third was killed while it created the store."""
    workspace = recipe.parent / "workspace"
    with start_command("run", recipe, "--workspace", workspace) as killed_command:
        wait_until((workspace / ".mlflow.db.tmp").exists)
        (worker,) = psutil.Process(killed_command.pid).children()
        killed_command.kill()
    wait_until(lambda: has_exited(worker))
    for process in [start_command("run", recipe, "--workspace", workspace) for _ in range(2)]:
        assert "Warning" not in process.communicate()[1]
        assert process.returncode == 0
    client = create_client(workspace)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
        mlflow.register_model(f"runs:/{get_runs_by_name(client)['plain'].info.run_id}/model", "shops")
    return workspace


@pytest.fixture
def workspace(original_workspace, tmp_path, monkeypatch):
    """A copy of the workspace, opened once at its new path."""
    copy = shutil.copytree(original_workspace, tmp_path / "a copy #2")
    zoo.ui(sync_only=True, workspace=copy)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", create_client(copy).tracking_uri)
    return copy


def get_artifact_directory(mlflow_run):
    return Path.from_uri(mlflow_run.info.artifact_uri)


def deliver_pending_jobs(workspace):
    """Do the worker's job in this process, which has already imported MLflow."""
    logger = MlflowLogger(create_client(workspace), Outbox(workspace))
    for job_path in logger.outbox.list_pending_jobs():
        logger.execute_job(parse_job(json.loads(job_path.read_text())))
        job_path.unlink()


def test_logger_logs_each_run_once_with_params_metrics_and_fingerprints(original_workspace):
    client = create_client(original_workspace)
    runs = {run.name: run for run in zoo.runs(workspace=original_workspace)}
    mlflow_runs = get_runs_by_name(client)
    assert mlflow_runs.keys() == runs.keys()
    for name, run in runs.items():
        data = mlflow_runs[name].data
        assert data.params["plugin"] == run.plugin
        assert all(data.metrics[metric] == getattr(run, metric) for metric in ("logloss", "auc", "calibration"))
        assert all(data.tags[f"zoo.fingerprint.{key}"] == run.fingerprints[key] for key in ("data", "recipe"))
        assert (data.tags["zoo.recipe"], data.tags["zoo.validation"]) == (run.recipe, run.validation)
    assert mlflow_runs["plain"].data.params["epochs"] == "3"
    curve = client.get_metric_history(mlflow_runs["plain"].info.run_id, "validation_logloss")
    assert sorted((point.step, point.value) for point in curve) == list(enumerate(runs["plain"].curves[0], 1))


def test_logger_links_ensemble_to_member_ids_that_commands_accept(original_workspace):
    mlflow_runs = get_runs_by_name(create_client(original_workspace))
    tags = mlflow_runs.pop("ensemble").data.tags
    member_ids = {value for key, value in tags.items() if "member" in key}
    assert member_ids == {run.info.run_id for run in mlflow_runs.values()}
    assert f"/runs/{tags['zoo.member.plain']})" in tags["mlflow.note.content"]
    assert zoo.load(tags["zoo.member.plain"], workspace=original_workspace).name == "plain"


def test_logger_logs_ensemble_after_gc_removed_a_member(workspace):
    client = create_client(workspace)
    mlflow_runs = get_runs_by_name(client)
    client.delete_run(mlflow_runs["plain"].info.run_id)
    gc_result = CliRunner().invoke(mlflow_cli, ["gc", "--backend-store-uri", client.tracking_uri])
    assert "permanently deleted" in gc_result.output
    run_ids = {run.name: run.run_id for run in zoo.runs(workspace=workspace)}
    outbox = Outbox(workspace)
    outbox.add_job(RunJob(ExperimentRef("after gc"), run_ids["ensemble"]))
    outbox.add_job(FileJob(ExperimentRef("shops"), run_ids["plain"], "staged.file", "report.html"))
    (outbox.directory / "staged.file").write_text("<p>scores")
    deliver_pending_jobs(workspace)
    ensemble = get_runs_by_name(client, "after gc")["ensemble"]
    member_ids = [value for key, value in ensemble.data.tags.items() if "member" in key]
    assert member_ids == [mlflow_runs["sorted (by shop)"].info.run_id]
    assert (get_artifact_directory(ensemble) / "model/MLmodel").exists()
    assert "plain" not in get_runs_by_name(client)


def test_logger_uses_experiment_id_variable(workspace, monkeypatch):
    client = create_client(workspace)
    experiment_id = client.create_experiment("chosen", (workspace / "chosen").as_uri())
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment_id)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "ignored")
    run = zoo.runs(workspace=workspace)[0]
    Outbox(workspace).add_job(RunJob(ExperimentRef.from_settings(None, run.recipe), run.run_id))
    deliver_pending_jobs(workspace)
    assert list(get_runs_by_name(client, "chosen")) == [run.name]
    assert ExperimentRef.from_settings("option", run.recipe) == ExperimentRef("option")
    with pytest.raises(mlflow.MlflowException, match="MLFLOW_EXPERIMENT_ID=987 is not an experiment"):
        MlflowLogger(client, Outbox(workspace)).execute_job(RunJob(ExperimentRef("987", is_id=True), run.run_id))


@pytest.mark.parametrize(
    "uri", ["sqlite+pysqlite:///db/a.db", "sqlite:///db/a.db?timeout=9", "sqlite:///file:db/a.db?mode=rwc&uri=true"]
)
def test_store_keeps_artifacts_beside_sqlite_file_for_any_uri_spelling(uri, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    store = TrackingStore.from_environment(tmp_path / "workspace")
    assert store.sqlite_path == tmp_path / "db/a.db"
    assert Path.from_uri(store.get_artifact_location("shops")).parent == tmp_path / "db/mlruns"


@pytest.mark.parametrize("scheme", ["postgresql", "postgresql+psycopg", "mysql+pymysql", "mssql+pyodbc"])
def test_store_keeps_artifacts_in_workspace_for_database_server(scheme, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"{scheme}://127.0.0.1/mlflow")
    store = TrackingStore.from_environment(tmp_path)
    assert store.sqlite_path is None
    assert Path.from_uri(store.get_artifact_location("shops")).parent == tmp_path / "mlruns"


@pytest.mark.parametrize(
    ("kind", "arguments", "job"),
    [
        ("run", {"run_id": "r", "rows": True}, RunJob(ExperimentRef("e"), "r", True)),
        ("file", {"run_id": "r", "copy": "c", "name": "n"}, FileJob(ExperimentRef("e"), "r", "c", "n")),
        (
            "trial",
            {"study": "s", "number": 1, "params": {}, "metrics": {}},
            TrialJob(ExperimentRef("e"), "s", 1, {}, {}),
        ),
    ],
)
def test_jobs_keep_format_1_keys(kind, arguments, job):
    document = {"kind": kind, "arguments": {"experiment": "e", **arguments}}
    assert parse_job(document) == job
    assert serialize_job(job) == document


def test_sync_marker_keeps_format_1_name(tmp_path):
    expected_path = tmp_path / "tracking" / f"r.own.{compute_content_key('shops', False)[:12]}.id"
    assert Outbox(tmp_path).get_sync_marker("r", ExperimentRef("shops"), False) == expected_path


def test_listener_starts_no_worker_when_every_run_is_reused(workspace, recipe, monkeypatch):
    monkeypatch.setattr(child_process, "start_module", lambda *_, **__: pytest.fail("MLflow was started"))
    result = zoo.run(recipe, workspace=workspace, tracking=True)
    assert len(result.runs) == len(get_runs_by_name(create_client(workspace)))


def test_logged_model_has_hard_links_and_no_pickle(original_workspace):
    mlflow_runs = get_runs_by_name(create_client(original_workspace))
    for run in zoo.runs(workspace=original_workspace):
        model_directory = get_artifact_directory(mlflow_runs[run.name]) / "model"
        assert all(path.samefile(model_directory / "data/model" / path.name) for path in run.model.iterdir())
        assert not list(model_directory.rglob("*.pkl"))


@pytest.mark.parametrize("dtype", [str, {"Zip Code": str}])
def test_logged_model_gives_same_probabilities_in_copied_workspace(workspace, recipe, dtype):
    client = create_client(workspace)
    test_path = recipe.with_name("test.csv")
    assert Path.from_uri(client.get_model_version_download_uri("shops", 1)).is_relative_to(workspace)
    ensemble = get_runs_by_name(client)["ensemble"]
    assert get_artifact_directory(ensemble).is_relative_to(workspace)
    for name, uri in {"plain": "models:/shops/1", "ensemble": f"runs:/{ensemble.info.run_id}/model"}.items():
        model = mlflow.pyfunc.load_model(uri)
        expected = zoo.load(name, workspace=workspace).predict(test_path)
        np.testing.assert_array_equal(model.predict(pd.read_csv(test_path, dtype=dtype)), expected)
    with pytest.raises(mlflow.MlflowException, match="Zip Code"):
        model.predict(pd.read_csv(test_path))  # pandas has converted 007 to 7


def test_served_model_keeps_leading_zeros_in_csv_and_json(workspace, recipe):
    port = find_free_port()
    test_path = recipe.with_name("test.csv")
    model = zoo.load("plain", workspace=workspace)

    def request_predictions(body, content_type):
        request = Request(f"http://127.0.0.1:{port}/invocations", body.encode(), {"Content-Type": content_type})
        with urlopen(request) as response:
            return json.load(response)["predictions"]

    arguments = ("models", "serve", "-m", "models:/shops/1", "--env-manager", "local", "--port", port)
    with run_server(start_command(*arguments, program="mlflow"), "running on"):
        assert request_predictions(test_path.read_text(), "text/csv") == model.predict(test_path).tolist()
        rows = [{"Zip Code": code, "shop": 3, "price": None} for code in ("007", "7", None)]
        bodies = [json.dumps({"dataframe_records": [row]}) for row in rows]
        predictions = [request_predictions(body, "application/json")[0] for body in bodies]
    assert predictions == model.predict(rows).tolist()
    assert predictions[0] > 2 * predictions[1]


def test_logger_completes_job_interrupted_at_any_call_without_duplicate(workspace, monkeypatch):
    client = create_client(workspace)
    model_directory = get_artifact_directory(get_runs_by_name(client)["ensemble"]) / "model"
    monkeypatch.setattr(mlflow_logger, "save_model", lambda _, target, __: shutil.copytree(model_directory, target))
    run = zoo.runs(workspace=workspace)[-1]

    class InterruptedClient:
        def __getattr__(self, name):
            if next(call_counter) == failing_call_index:
                raise KeyboardInterrupt
            return getattr(client, name)

    for failing_call_index in count():
        call_counter = count()
        job = RunJob(ExperimentRef(f"interrupted at {failing_call_index}"), run.run_id)
        with suppress(KeyboardInterrupt):
            MlflowLogger(InterruptedClient(), Outbox(workspace)).execute_job(job)
            break
        MlflowLogger(client, Outbox(workspace)).execute_job(job)
        (mlflow_run,) = get_runs_by_name(client, job.experiment.value).values()
        assert len(client.get_metric_history(mlflow_run.info.run_id, "auc")) == 1
        assert (get_artifact_directory(mlflow_run) / "model/MLmodel").exists()
    assert failing_call_index > 5


def test_worker_delivers_files_and_trials_after_a_failed_job(workspace, tmp_path, capsys, monkeypatch):
    client = create_client(workspace)
    client.delete_experiment(client.create_experiment("deleted"))
    report_path = tmp_path / "report.html"
    report_path.write_text("<p>scores")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "deleted")
    with open_tracked_workspace({"workspace": workspace, "tracking": True, "memory": "700MB"}) as open_workspace:
        log_trial(open_workspace, "shops", "study", 0, {}, {})
        monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
        open_workspace.hooks.zoo_run_started(name="plain")
        assert not any("zoo.tracking.worker" in process.cmdline() for process in psutil.Process().children())
        log_file(open_workspace, open_workspace.repository.find_run("plain"), report_path)
        report_path.unlink()
        for number in (0, 1, 1):
            log_trial(open_workspace, "shops", "study", number, {"k": number}, {"logloss": 0.5 - number / 4})
    assert "the experiment 'deleted' is deleted" in capsys.readouterr().err
    assert not Outbox(workspace).list_pending_jobs()
    mlflow_runs = get_runs_by_name(client)
    assert (get_artifact_directory(mlflow_runs["plain"]) / "report.html").read_text() == "<p>scores"
    trial = mlflow_runs["trial 1"].data
    assert trial.tags["mlflow.parentRunId"] == mlflow_runs["study"].info.run_id
    assert trial.params == {"k": "1"}
    assert trial.metrics == {"logloss": 0.25}


def test_clean_removes_logged_models_unless_registered(workspace):
    zoo.clean(zoo.runs(workspace=workspace), workspace=workspace)
    mlflow_runs = get_runs_by_name(create_client(workspace))
    kept_names = [name for name, run in mlflow_runs.items() if any(get_artifact_directory(run).rglob("*.state"))]
    assert kept_names == ["plain"]


def test_disabled_tracking_creates_no_mlflow_files(recipe, tmp_path):
    zoo.train(recipe, "plain", workspace=tmp_path)
    assert not {"mlflow.db", "mlruns", "tracking"} & {path.name for path in tmp_path.iterdir()}
