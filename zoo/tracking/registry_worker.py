"""The process that answers a `RegistryClient`: one line of JSON for each request, until standard input closes."""

import gc
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zoo.tracking.outbox import Outbox
from zoo.tracking.worker import format_error
from zoo_featurestore.errors import UserError
lazy from zoo.tracking.connection import connect_to_store
lazy from zoo.tracking.registry_operations import RegistryOperations


class RequestHandler:
    """Executes requests for `workspace_directory`. It connects on the first, and again after a failure."""

    def __init__(self, workspace_directory: Path) -> None:
        self._outbox = Outbox(workspace_directory)
        self._operations: RegistryOperations | None = None

    def handle_request(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Return the `result` of `request`, or else its user `error`, or else MLflow's `failure`."""
        try:
            if self._operations is None:
                self._operations = RegistryOperations(connect_to_store(self._outbox.store), self._outbox)
            return {"result": getattr(self._operations, request["operation"])(**request["arguments"])}
        except UserError as error:
            return {"error": str(error)}
        except Exception as error:
            self._operations = None
            return {"failure": format_error(error)}


def main() -> None:
    """Answer the requests for the workspace named by the first argument."""
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # MLflow's own output must not mix with the responses
    handler = RequestHandler(Path(sys.argv[1]))
    gc.disable()  # until MLflow has been imported
    for line in sys.stdin:
        print(json.dumps(handler.handle_request(json.loads(line))), file=responses, flush=True)
        gc.enable()
    os._exit(0)


if __name__ == "__main__":
    main()
