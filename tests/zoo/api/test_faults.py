"""After a command is interrupted or its files are corrupted, the next one gives bit-identical predictions."""

import os
import random
import resource
import shutil
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest

import zoo
from tests.zoo.api.reference_run import ReferenceRun
from tests.zoo.logs import get_prediction_bytes, run_cli, start_cli
from zoo.training import trainer

KILL_COUNT = int(os.environ.get("ZOO_KILLS", "2"))


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return ReferenceRun.from_generated_data(tmp_path_factory.mktemp("faults"), 8_000)


@pytest.fixture
def copied_workspace(reference, tmp_path):
    return shutil.copytree(reference.options["workspace"], tmp_path / "moved")


def list_cache_entries(workspace):
    """Return the path and inode of each cached file. Rebuilding a file changes its inode."""
    paths = workspace.glob("cache/*")
    return {(path, path.stat().st_ino) for path in paths if path.suffix not in (".lock", ".snapshot")}


def assert_recovers(reference, workspace):
    assert get_prediction_bytes(zoo.run(reference.recipe, workspace=workspace, quiet=True)) == get_prediction_bytes(
        reference.result
    )
    assert not list((workspace / "scratch").iterdir())


@pytest.mark.parametrize("seed", range(KILL_COUNT))
def test_run_resumes_after_a_kill(reference, tmp_path, seed):
    progress_fraction = 0.9 * (seed + random.Random(seed).random()) / KILL_COUNT
    entry_count = max(1, int(progress_fraction * len(list_cache_entries(reference.options["workspace"]))))
    workspace = tmp_path / "w"
    output = tmp_path / "out.csv"
    with start_cli("run", reference.recipe, "--workspace", workspace, "-o", output) as command:
        while command.poll() is None and len(list_cache_entries(workspace)) < entry_count:
            time.sleep(0.005)
        command.kill()
    assert command.returncode == -signal.SIGKILL
    assert len(list(workspace.glob("runs/*"))) < len(reference.result.runs), "the kill did not interrupt the run"
    assert not output.exists()
    assert_recovers(reference, workspace)


def test_run_exits_without_a_traceback_on_sigint(reference, tmp_path):
    with start_cli("run", reference.recipe, "--workspace", tmp_path) as command:
        while "Validating" not in command.stderr.readline():
            assert command.poll() is None
        command.send_signal(signal.SIGINT)
        errors = command.communicate()[1]
    assert command.returncode == 130 and "Traceback" not in errors
    assert_recovers(reference, tmp_path)


def test_run_reports_a_full_disk_without_a_traceback(reference, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    status, _, errors = run_cli("run", reference.recipe, "--workspace", tmp_path, preexec_fn=limit_file_size)
    assert status == 2 and "disk is full" in errors and "Traceback" not in errors
    assert_recovers(reference, tmp_path)


def test_run_checks_disk_space_before_reading(reference, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1000, used=0, free=1000))
    with pytest.raises(zoo.UserError, match=r"Reading the data needs .* of disk"):
        zoo.run(reference.recipe, workspace=tmp_path, quiet=True)


def test_concurrent_commands_share_an_empty_workspace(reference, tmp_path):
    arguments = [
        ("run", reference.recipe),
        ("run", reference.recipe),
        ("train", reference.recipe, "gbrt"),
        ("features", reference.recipe),
    ]
    commands = [start_cli(*command_arguments, "--workspace", tmp_path / "w") for command_arguments in arguments]
    for command in commands:
        errors = command.communicate(timeout=200)[1]
        assert command.returncode == 0, errors
    assert_recovers(reference, tmp_path / "w")
    assert len(zoo.runs(workspace=tmp_path / "w")) == len(reference.result.runs)


@pytest.mark.parametrize("model", ["ffm", "gbrt", "lr"])
def test_train_resumes_from_a_checkpoint(reference, tmp_path, monkeypatch, capsys, model):
    write_checkpoint = trainer.write_checkpoint

    def write_then_interrupt(*arguments):
        write_checkpoint(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(trainer, "write_checkpoint", write_then_interrupt)
    for _ in range(40):
        try:
            result = zoo.train(reference.recipe, model, workspace=tmp_path, threads=1)
            break
        except KeyboardInterrupt:
            pass
    assert f"Resuming {model} after step 2" in capsys.readouterr().err
    assert get_prediction_bytes(result)[model] == get_prediction_bytes(reference.result)[model]
    assert not list(tmp_path.glob("cache/*.snapshot"))


def test_run_recomputes_nothing_in_a_copied_workspace(reference, copied_workspace):
    entries = list_cache_entries(copied_workspace)
    assert_recovers(reference, copied_workspace)
    assert list_cache_entries(copied_workspace) == entries


def test_run_recomputes_only_the_dependents_of_an_edit(reference, copied_workspace):
    entries = list_cache_entries(copied_workspace)
    zoo.run(reference.recipe, set={"models.ffm.l2": 0.001}, workspace=copied_workspace, quiet=True)
    new_suffixes = sorted(path.suffix for path, _ in list_cache_entries(copied_workspace) - entries)
    # Two fits with their optimizer state and scores, and the test scores.
    assert new_suffixes == [".model"] * 2 + [".optimizer"] * 2 + [".scores"] * 3


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_run_rebuilds_corrupt_files(reference, copied_workspace, capsys):
    for path in [*copied_workspace.glob("cache/*"), *copied_workspace.glob("runs/*/scores")]:
        if path.stat().st_size:
            flip_bit(path)
    assert get_prediction_bytes(zoo.run(reference.recipe, workspace=copied_workspace)) == get_prediction_bytes(
        reference.result
    )
    assert "Rebuilding it" in capsys.readouterr().err


def test_load_refuses_a_corrupt_model(reference, copied_workspace):
    flip_bit(next(zoo.runs(workspace=copied_workspace)[-1].model.glob("*.model")))
    with pytest.raises(zoo.UserError, match=r"damaged|corrupt"):
        zoo.load("ensemble", workspace=copied_workspace)


def test_clean_frees_the_cache_and_keeps_runs_usable(reference, tmp_path):
    options = {"workspace": tmp_path, "quiet": True}
    result = zoo.run(reference.recipe, **options)
    before = set(tmp_path.glob("cache/*"))
    removals = zoo.clean(dry_run=True, **options)
    assert set(tmp_path.glob("cache/*")) == before
    sizes = {path: path.stat().st_size for path in before}
    assert zoo.clean(**options) == removals
    assert (
        sum(removal.bytes for removal in removals) == sum(size for path, size in sizes.items() if not path.exists()) > 0
    )
    scored = zoo.load("ensemble", **options).predict(reference.recipe.with_name("test.csv"))
    np.testing.assert_array_equal(scored, result.predictions()["click"])
    with pytest.raises(zoo.UserError, match="is a member of ensemble"):
        zoo.clean(["ffm"], **options)
    zoo.clean(["ffm", "ensemble"], **options)
    assert {run.name for run in zoo.runs(**options)} == {"ftrl", "batch", "gbrt", "lr"}
    assert_recovers(reference, tmp_path)
