"""Verifies that a cluster runs the same clickzoo and plugin code as the client."""

import hashlib
import pickle
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import cloudpickle
from distributed import Client, get_worker

from zoo.core.distributions import find_package_files, list_plugin_distributions
from zoo_featurestore.errors import UserError

_ADVICE = "Install the client's versions of clickzoo and its plugins there, then restart that process."


@cache
def compute_code_digests() -> dict[str, str]:
    """Return a digest of the Python sources of clickzoo and of each plugin distribution, by distribution name.

    The result is cached because a process keeps its imported code when the files change.
    """
    digests = {}
    for name in list_plugin_distributions():
        digest = hashlib.sha256()
        for relative_path, path in find_package_files(name).items():
            if path.suffix == ".py":
                digest.update(relative_path.encode() + b"\0" + path.read_bytes() + b"\0")
        digests[name] = digest.hexdigest()
    return digests


def check_cluster_code(client: Client) -> None:
    """Raise UserError unless the scheduler can import clickzoo and each connected worker has the client's code."""
    try:
        client.run_on_scheduler(list_plugin_distributions)
    except (ImportError, SyntaxError, AttributeError) as error:
        raise _create_import_error(f"scheduler {client.scheduler.address}", error) from None
    for address, response in client.run(compute_code_digests, on_error="return").items():
        if isinstance(response, OSError):  # the worker has disconnected
            continue
        if isinstance(response, Exception):
            raise _create_import_error(f"worker {address}", response)
        _compare_digests(address, compute_code_digests(), response)


def add_code_check(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the task `function` so that a worker with other code refuses it, even one that joins later."""
    return partial(_call_after_check, compute_code_digests(), cloudpickle.dumps(function))


def _call_after_check(expected_digests: Mapping[str, str], pickled_function: bytes, *arguments: Any) -> Any:
    _compare_digests(get_worker().address, expected_digests, compute_code_digests())
    return pickle.loads(pickled_function)(*arguments)


def _compare_digests(address: str, expected: Mapping[str, str], actual: Mapping[str, str]) -> None:
    different_names = sorted(name for name in {*expected, *actual} if expected.get(name) != actual.get(name))
    if different_names:
        raise UserError(
            f"The Dask worker {address} and the client have different code for {', '.join(different_names)}. {_ADVICE}"
        )


def _create_import_error(process_name: str, error: Exception) -> UserError:
    return UserError(f"The Dask {process_name} cannot import this version of clickzoo ({error}). {_ADVICE}")
