"""Starts `zoo serve` on a free loopback port, and sends requests to it."""

import json
import queue
import signal
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families

from tests.zoo.logs import start_cli

TIMEOUT_SECONDS = 240  # the first start on a machine compiles kernels
TOKEN = "0123456789abcdef-test"


class ServerProcess:
    """The client of the running `process`."""

    def __init__(self, process):
        self.process = process
        self.log_lines = []
        self._unread_lines = queue.Queue()
        threading.Thread(target=self._read_log, daemon=True).start()
        self.port = None

    def _read_log(self):
        for line in self.process.stderr:
            self.log_lines.append(line)
            self._unread_lines.put(line)
        self._unread_lines.put(None)

    def wait_for_log(self, text):
        """Return the next line of the log that contains `text`."""
        while line := self._unread_lines.get(timeout=TIMEOUT_SECONDS):
            if text in line:
                return line
        raise AssertionError("".join(self.log_lines))

    def open_connection(self):
        return closing(HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS))

    def send_request(self, path, body=None, headers=None, connection=None):
        """Return the status and the content for a GET, or for a POST of `body`, as JSON if it is a dict."""
        if connection is None:
            with self.open_connection() as connection:
                return self.send_request(path, body, headers, connection)
        content = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {TOKEN}"} | (headers or {})
        connection.request("GET" if body is None else "POST", path, content, headers)
        response = connection.getresponse()
        text = response.read().decode()
        return response.status, json.loads(text) if response.getheader("content-type") == "application/json" else text

    def read_metrics(self):
        """Return each sample's value by its name and its label values."""
        families = text_string_to_metric_families(self.send_request("/metrics")[1])
        return {(item.name, *item.labels.values()): item.value for family in families for item in family.samples}


@contextmanager
def run_server(*arguments):
    """Yield a `ServerProcess` of `zoo serve` with `arguments`, once it is ready."""
    with start_cli("serve", *arguments, "--port", 0, environment={"ZOO_SERVE_TOKEN": TOKEN}) as process:
        try:
            server = ServerProcess(process)
            server.port = int(server.wait_for_log("Serving").rpartition(":")[2])
            yield server
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait(TIMEOUT_SECONDS)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
