"""The one MLflow server of the tracking and registry tests."""

import json
from dataclasses import dataclass

import psutil
import pytest
from mlflow import MlflowClient

import zoo
from tests.zoo.tracking_setup import find_free_port, format_url, run_server, start_command, write_recipe
from zoo.tracking.registry_client import RegistryClient
from zoo.tracking.registry_worker import RequestHandler


@dataclass(frozen=True)
class Server:
    port: int
    runs: list[zoo.Run]
    processes: list[psutil.Process]


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """`zoo ui`, on a workspace whose runs were made with tracking off."""
    workspace = tmp_path_factory.mktemp("server")
    runs = zoo.run(write_recipe(workspace), workspace=workspace, quiet=True).runs
    port = find_free_port()
    process = start_command("ui", "--workspace", workspace, "--port", port, "--experiment", "browser")
    with run_server(process, format_url(port)) as processes:
        yield Server(port, runs, processes)
    assert process.returncode == 0


@pytest.fixture
def client(server, monkeypatch):
    """A client of `server`. Commands reach it from this process, which has already imported MLflow."""

    def exchange_in_process(registry_client, request):
        handler = RequestHandler(registry_client._workspace_directory)
        return json.loads(json.dumps(handler.handle_request(json.loads(json.dumps(request)))))

    monkeypatch.setenv("MLFLOW_TRACKING_URI", format_url(server.port))
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setattr(RegistryClient, "_exchange", exchange_in_process)
    return MlflowClient(format_url(server.port))
