"""Child processes that import MLflow and exit when their parent does."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

CHILD_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",  # otherwise the UI may download a catalog of language models
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # saves a dozen processes that runs do not use
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_UV_AUTO_DETECT": "false",  # otherwise a model includes files from the working directory
    "PYTHONIOENCODING": "utf-8",
    "PYTHONSAFEPATH": "1",
}


def start_module(
    module_name: str, *arguments: str, extra_environment: Mapping[str, str] = {}, **popen_options: Any
) -> subprocess.Popen[str]:
    """Start `python -m module_name arguments`. The module must exit when its standard input closes."""
    command = [sys.executable, "-m", module_name, *arguments]
    environment = {**os.environ, **CHILD_ENVIRONMENT, **extra_environment}
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, encoding="utf-8", **popen_options)


def watch_parent(on_parent_exit: Callable[[], object]) -> threading.Event:
    """Call `on_parent_exit` when standard input closes. Return an event that is set when the parent writes to it."""
    input_received = threading.Event()

    def read_input() -> None:
        while os.read(0, 1):
            input_received.set()
        on_parent_exit()

    threading.Thread(target=read_input, daemon=True).start()
    return input_received
