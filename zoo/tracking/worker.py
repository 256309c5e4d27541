"""The process that delivers an outbox's jobs to MLflow. The command displays what it prints."""

import gc
import json
import os
import re
import sys
import threading
from pathlib import Path

from filelock import FileLock

from zoo.tracking.child_process import watch_parent
from zoo.tracking.jobs import parse_job
from zoo.tracking.outbox import Outbox
lazy from zoo.tracking.connection import check_store_health, connect_to_store
lazy from zoo.tracking.mlflow_logger import MlflowLogger

POLL_INTERVAL_SECONDS = 0.2
MAX_REPORTED_ERRORS = 3


def deliver_jobs(outbox: Outbox, command_finished: threading.Event) -> bool:
    """Deliver jobs until `command_finished` is set and none is left. Return True if every job was delivered.

    A failed job stays in the outbox for the next command, unless its error is permanent.
    """
    gc.disable()  # a fifth of MLflow's import time is garbage collection that frees nothing
    logger = MlflowLogger(connect_to_store(outbox.store), outbox)
    gc.freeze()
    gc.enable()
    outbox.directory.mkdir(parents=True, exist_ok=True)
    errors: dict[Path, str] = {}
    is_last_pass = False
    while not is_last_pass:
        is_last_pass = command_finished.wait(POLL_INTERVAL_SECONDS)
        with FileLock(outbox.directory / "lock"):
            for job_path in outbox.list_pending_jobs():
                if job_path not in errors and (error := _deliver_job(logger, job_path)):
                    errors[job_path] = error
    for error in sorted(set(errors.values()))[:MAX_REPORTED_ERRORS]:
        print(f"Warning: not everything was logged to MLflow: {error}")
    if logger.has_withheld_model:
        print("Models that hold rows of your data were not sent to MLflow. --upload-rows sends them.")
    return not errors


def _deliver_job(logger: MlflowLogger, job_path: Path) -> str | None:
    """Deliver one job and return its error message, if any. Raise if the store has become unreachable."""
    try:
        logger.execute_job(parse_job(json.loads(job_path.read_text())))
    except Exception as error:
        check_store_health(logger.outbox.store)
        if getattr(error, "error_code", None) == "INVALID_PARAMETER_VALUE":  # a retry cannot succeed
            job_path.unlink()
        return format_error(error)
    job_path.unlink()
    return None


def format_error(error: BaseException) -> str:
    """Return `error` as one line, without the credentials of any URI."""
    message = " ".join(str(error).split()) or repr(error)
    return re.sub(r"(?<=://)[^/\s]*@", "", message)[:300]


def main() -> None:
    """Deliver the jobs of the workspace named by the first argument, then exit."""
    command_finished = watch_parent(lambda: os._exit(1))
    try:
        is_delivered = deliver_jobs(Outbox(Path(sys.argv[1])), command_finished)
    except Exception as error:
        is_delivered = False
        reason = format_error(error)
        print(f"Warning: MLflow could not be reached; the next run or `zoo ui` logs what is left. {reason}")
    sys.stdout.flush()
    os._exit(0 if is_delivered else 1)  # a normal exit takes half a second to unload MLflow


if __name__ == "__main__":
    main()
