"""The kernel cache: its key, and recovery from corrupt files."""

import os
import subprocess
import sys

import pytest

from zoo_featurestore.runtime.jit import KernelCache, kernel


def add_one(value):
    return value + 1


@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
@pytest.mark.parametrize("remaining_fraction", [0, 0.5])
def test_kernel_cache_recompiles_a_truncated_file(tmp_path, suffix, remaining_fraction):
    def count_cache_hits():
        dispatcher = kernel(add_one)
        dispatcher._cache = KernelCache(add_one, str(tmp_path))
        assert dispatcher(1) == 2
        return sum(dispatcher.stats.cache_hits.values())

    assert count_cache_hits() == 0
    [path] = tmp_path.rglob(f"*{suffix}")
    content = path.read_bytes()
    path.write_bytes(content[: int(remaining_fraction * len(content))])
    assert count_cache_hits() == 0
    assert count_cache_hits() == 1


CALLEE_SOURCE = """
from zoo_featurestore.runtime.jit import kernel

@kernel
def add_offset(value):
    return value + {offset}
"""
CALLER_SOURCE = """
from sample_package import callee
from zoo_featurestore.runtime.jit import kernel

@kernel
def call_callee(value):
    return callee.add_offset(value)

print(call_callee(0), sum(call_callee.stats.cache_hits.values()))
"""


def test_kernel_cache_depends_on_callee_sources_and_not_on_paths(tmp_path):
    def run_checkout(name, offset):
        package = tmp_path / name / "sample_package"
        package.mkdir(parents=True)
        (package / "callee.py").write_text(CALLEE_SOURCE.format(offset=offset))
        (package / "caller.py").write_text(CALLER_SOURCE)
        environment = os.environ | {"ZOO_KERNEL_CACHE": str(tmp_path / "cache")}
        command = [sys.executable, "-c", "import sample_package.caller"]
        result, hit_count = subprocess.check_output(command, cwd=package.parent, env=environment).split()
        return int(result), int(hit_count)

    assert run_checkout("original", offset=1) == (1, 0)
    assert run_checkout("copy", offset=1) == (1, 1)
    assert run_checkout("edited", offset=2) == (2, 0)
