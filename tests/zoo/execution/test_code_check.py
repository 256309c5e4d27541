"""A cluster whose scheduler or workers lack clickzoo, or have other code than the client."""

import os
import socket
import subprocess
import sys
import sysconfig
from contextlib import ExitStack

import pytest
from distributed import Client

import zoo
from zoo.core.distributions import find_package_files
from zoo.execution.cluster import ClusterExecutor
from zoo.execution.code_check import check_cluster_code, compute_code_digests
from zoo.workspace.session import open_workspace
from zoo_featurestore.runtime.executor import Task

LOOPBACK_ARGUMENTS = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
RUN_DASK = "from dask.__main__ import main; main()"


@pytest.fixture
def start_dask(tmp_path):
    """Return a function that starts a `dask` command with `code_directory` in front of its import path."""
    with ExitStack() as stack:

        def start_process(code_directory, *arguments):
            import_path = os.pathsep.join([str(code_directory), sysconfig.get_path("purelib")])
            environment = os.environ | {"PYTHONPATH": import_path}
            command = [sys.executable, "-c", RUN_DASK, *arguments, *LOOPBACK_ARGUMENTS]
            process = subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)

        yield start_process


def connect_to_new_scheduler(start_dask, code_directory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    start_dask(code_directory, "scheduler", "--port", str(port))
    return Client(f"tcp://127.0.0.1:{port}", timeout=120, set_as_default=False)


def copy_code(directory):
    for relative_path, path in find_package_files("clickzoo").items():
        (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (directory / relative_path).write_bytes(path.read_bytes())
    return directory


def hide_code(directory):
    """Make `import zoo` fail as it does where clickzoo is not installed."""
    directory.mkdir()
    (directory / "zoo.py").write_text("raise ModuleNotFoundError(\"No module named 'zoo'\")")
    return directory


def edit_plugin(directory):
    with next(copy_code(directory).glob("*/ftrl/__init__.py")).open("a") as file:
        file.write("LEARNING_RATE = 2\n")
    return directory


def test_code_digest_covers_core_and_plugin_packages():
    files = set(find_package_files("clickzoo").values())
    for module_name in (zoo.UserError.__module__, ClusterExecutor.__module__):
        assert any(path.samefile(sys.modules[module_name].__file__) for path in files)
    assert not any("tests" in relative_path.split("/") for relative_path in find_package_files("clickzoo"))
    assert "clickzoo" in compute_code_digests()


def test_code_check_refuses_scheduler_without_clickzoo(start_dask, tmp_path):
    with (
        connect_to_new_scheduler(start_dask, hide_code(tmp_path / "hidden")) as client,
        pytest.raises(zoo.UserError, match=r"The Dask scheduler \S+ cannot import"),
    ):
        check_cluster_code(client)


def test_code_check_refuses_worker_at_connection_and_after_joining_later(start_dask, tmp_path, monkeypatch):
    options = {"workspace": tmp_path / "workspace", "quiet": True}
    cases = {"different code for clickzoo": edit_plugin, r"worker \S+ cannot import": hide_code}
    with connect_to_new_scheduler(start_dask, copy_code(tmp_path / "same")) as client:
        for expected_message, prepare_code in cases.items():
            check_cluster_code(client)
            code_directory = prepare_code(tmp_path / prepare_code.__name__)
            with open_workspace({**options, "scheduler": client.scheduler.address}) as workspace:
                executor = ClusterExecutor(workspace)
                with monkeypatch.context() as patch:  # connect before any worker has joined
                    patch.setattr(Client, "wait_for_workers", lambda *_: None)
                    executor.run_graph({})
                start_dask(code_directory, "worker", client.scheduler.address, "--nthreads", "1", "--no-nanny")
                with pytest.raises(zoo.UserError, match=expected_message):
                    executor.run_graph({"sum": Task(sum, ([1, 2],))})
            with pytest.raises(zoo.UserError, match=expected_message):
                check_cluster_code(client)
            client.retire_workers(list(client.nthreads()), close_workers=True)
