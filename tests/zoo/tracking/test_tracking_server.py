"""`zoo ui`, in a browser and as the tracking server of another workspace; slow and unreachable stores."""

import os
import re
import shutil
import socket
import threading
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
import sqlalchemy
from mlflow import MlflowClient, MlflowException

import zoo
from tests.zoo.tracking_setup import find_free_port, format_url, get_runs_by_name, start_command, write_recipe
from zoo.tracking import connection
from zoo.tracking.jobs import ExperimentRef, RunJob
from zoo.tracking.mlflow_logger import MlflowLogger
from zoo.tracking.outbox import Outbox
from zoo.tracking.store import TrackingStore


@pytest.fixture(scope="module")
def proxy_port():
    return find_free_port()


@pytest.fixture(scope="module")
def offline_run(tmp_path_factory, proxy_port):
    """A workspace whose runs were made while nothing listened on `proxy_port`, and the command's standard error."""
    workspace = tmp_path_factory.mktemp("offline")
    tracking_uri = format_url(proxy_port, "me:pw@")
    process = start_command("run", write_recipe(workspace), "--workspace", workspace, MLFLOW_TRACKING_URI=tracking_uri)
    stderr = process.communicate()[1]
    assert process.returncode == 0
    return workspace, stderr


@contextmanager
def run_slow_proxy(server_port, delay_seconds, proxy_port=0):
    """Yield the URL of a proxy for `server_port` that delays each experiment search, which is the health check."""

    class Handler(BaseHTTPRequestHandler):
        def forward_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if "experiments/search" in self.path:
                time.sleep(delay_seconds)
            upstream = HTTPConnection("127.0.0.1", server_port)
            upstream.request(self.command, self.path, body, {"Content-Type": "application/json"})
            with upstream.getresponse() as response:
                self.send_response(response.status)
                self.end_headers()
                self.wfile.write(response.read())
            upstream.close()

        do_GET = do_POST = forward_request

    with ThreadingHTTPServer(("127.0.0.1", proxy_port), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield format_url(proxy.server_port)
        finally:
            proxy.shutdown()


def test_unreachable_server_causes_one_warning_and_later_gets_runs_slowly(offline_run, server, proxy_port, monkeypatch):
    workspace, stderr = offline_run
    assert stderr.count("Warning: MLflow could not be reached") == 1
    assert "me:pw" not in stderr
    monkeypatch.setenv("MLFLOW_TRACKING_URI", format_url(proxy_port, "me:pw@"))
    assert len(Outbox(workspace).list_pending_jobs()) == 3
    with run_slow_proxy(server.port, delay_seconds=4, proxy_port=proxy_port):
        zoo.ui(sync_only=True, workspace=workspace)
    client = MlflowClient(format_url(server.port))

    def list_artifacts():
        runs = get_runs_by_name(client).items()
        return {name: {file.path for file in client.list_artifacts(run.info.run_id)} for name, run in runs}

    expected = {"plain": {"run.json", "model"}, "sorted (by shop)": {"run.json"}, "ensemble": {"run.json"}}
    assert list_artifacts() == expected
    job = RunJob(ExperimentRef("shops"), zoo.runs(workspace=workspace)[-1].run_id, upload_rows=True)
    MlflowLogger(client, Outbox(workspace)).execute_job(job)
    assert list_artifacts()["ensemble"] == {"run.json", "model", "predictions.parquet", "held_out"}


def test_health_check_prefers_timeout_variable_to_default(server, monkeypatch):
    monkeypatch.setattr(connection, "HEALTH_CHECK_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.delenv("MLFLOW_HTTP_REQUEST_TIMEOUT", raising=False)
    with run_slow_proxy(server.port, delay_seconds=1.5) as proxy_url:
        store = TrackingStore("key", proxy_url)
        with pytest.raises(TimeoutError, match="set MLFLOW_HTTP_REQUEST_TIMEOUT"):
            connection.check_store_health(store)
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "60")
        connection.check_store_health(store)
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        with pytest.raises(MlflowException, match="timed out"):
            connection.check_store_health(store)


def test_connection_to_unavailable_database_is_not_retried(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(connection, "MlflowClient", lambda _: pytest.fail("MLflow's retry loop was entered"))
    with pytest.raises(sqlalchemy.exc.OperationalError):
        connection.connect_to_store(TrackingStore("key", "sqlite:///missing/mlflow.db", tmp_path))


def test_sync_only_fails_when_runs_are_not_delivered(offline_run, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", format_url(find_free_port()))
    with pytest.raises(zoo.UserError, match="MLflow could not be reached"):
        zoo.ui(sync_only=True, workspace=offline_run[0], quiet=True)
    assert len(Outbox(offline_run[0]).list_pending_jobs()) == 3


def test_ui_listens_only_on_loopback_without_telemetry(server):
    processes = server.processes
    sockets = [entry for process in processes for entry in process.net_connections()]
    assert [tuple(entry.laddr) for entry in sockets if entry.status == psutil.CONN_LISTEN] == [
        ("127.0.0.1", server.port)
    ]
    assert all(process.environ()["MLFLOW_DISABLE_TELEMETRY"] == "true" for process in processes)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
def test_ui_lists_and_compares_runs_in_browser(server, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    runs = server.runs
    experiment_id = MlflowClient(format_url(server.port)).get_experiment_by_name("browser").experiment_id
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_viewport_size({"width": 2600, "height": 1000})  # only visible columns are rendered
        page.set_default_timeout(120_000)
        page.route(lambda url: not url.startswith(format_url(server.port)), lambda route: route.abort())
        page.goto(f"{format_url(server.port)}/#/experiments/{experiment_id}/runs")
        for run in runs:
            page.get_by_role("link", name=run.name, exact=True).wait_for()
        page.screenshot(path=tmp_path / "list.png")
        page.get_by_role("columnheader").get_by_role("checkbox").first.check()
        page.get_by_role("button", name="Compare", exact=True).click()
        page.get_by_text(f"Comparing {len(runs)} Runs").first.wait_for()
        page.get_by_role("link", name="logloss", exact=True).first.wait_for()
        page.screenshot(path=tmp_path / "comparison.png")
        displayed_numbers = [float(number) for number in re.findall(r"(?m)^0\.\d+$", page.inner_text("body"))]
    for run in runs:
        assert pytest.approx(run.logloss, abs=6e-4) in displayed_numbers
        assert pytest.approx(run.auc, abs=6e-4) in displayed_numbers


def test_ui_refuses_occupied_port_and_empty_workspace(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(zoo.UserError, match="Name another port"):
        zoo.ui(listener.getsockname()[1], workspace=tmp_path)
    with pytest.raises(zoo.UserError, match="holds no run"):
        zoo.ui(find_free_port(), workspace=tmp_path)
