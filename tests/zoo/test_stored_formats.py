"""Runs, exports, workspaces and MLflow models stored by release 0.1.0 still load and give the recorded predictions.

`stored/generate_format_1.py` describes the archives; never regenerate an archive to make a test pass.
"""

import json
import shutil
import tarfile
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import zoo
from zoo.artifacts.stored_model import StoredModel
from zoo.warning_categories import InputWarning
from zoo_featurestore.events.schema import FileSetSpec

ARCHIVE_DIRECTORY = Path(__file__).with_name("stored")
RELATIVE_TOLERANCE = 1e-3  # Floating-point rounding differs between processors.

CASES = ["row_time", "cutoff", "whole_log", "history", "init", "libsvm", "libffm"]

RELEASE_MODELS = {"ffm", "ftrl", "ftrl_batch", "gbrt", "lr", "mifm", "rf"}
RELEASE_ENSEMBLES = {"geometric", "logit", "stacking"}
RELEASE_FEATURE_KINDS = {
    *("sql", "block", "crosses", "segments", "bins", "clock", "elapsed", "ordinal"),
    *("count", "unique", "mean", "since", "rare", "seen", "likelihood", "history"),
    *("activity", "visited", "favourite", "similar", "bag", "event timeline", "side table", "side column"),
    *("model", "leaves"),
}


@pytest.fixture(scope="module")
def fixture_root(tmp_path_factory):
    """Extract the directories of `CASES`."""
    root = tmp_path_factory.mktemp("format-1")
    with tarfile.open(ARCHIVE_DIRECTORY / "format-1-complete.tar.xz") as archive:
        archive.extractall(root, [member for member in archive if member.name.split("/")[0] in CASES], filter="data")
    return root


@pytest.fixture
def case_directory(case, fixture_root, tmp_path):
    """Return a copy of the directory of `case` that the test may modify."""
    return shutil.copytree(fixture_root / case, tmp_path / case)


def get_options(directory):
    return {"workspace": directory / "workspace", "quiet": True, "tracking": False}


def find_file(directory, stem):
    [path] = directory.glob(f"{stem}.*")
    return path


def read_expected(directory):
    return json.loads((directory / "expected.json").read_text())


def read_expected_run(directory, name=None):
    """Return the recorded values of the run called `name`, by default the final run."""
    expected = read_expected(directory)
    [run] = [run for run in expected["runs"] if run["name"] == (name or expected["final"])]
    return run


def read_recipe(directory):
    return tomllib.loads((directory / "recipe.toml").read_text())


def assert_predictions_match(actual, expected_run):
    np.testing.assert_allclose(
        actual, expected_run["predictions"], rtol=RELATIVE_TOLERANCE, err_msg=f"run {expected_run['name']}"
    )


@pytest.mark.parametrize("case", CASES)
def test_stored_runs_have_recorded_metrics_and_predictions(case_directory):
    options = get_options(case_directory)
    test_file = find_file(case_directory, "test")
    for run, expected in zip(zoo.runs(**options), read_expected(case_directory)["runs"], strict=True):
        for field in ("name", "run_id", "plugin", "logloss", "auc"):
            assert getattr(run, field) == expected[field]
        assert_predictions_match(zoo.predict(run.name, test_file, **options)["click"], expected)


@pytest.mark.parametrize("case", CASES)
def test_stored_export_gives_recorded_predictions_without_workspace(case, fixture_root, tmp_path):
    directory = fixture_root / case
    model = zoo.load(shutil.copytree(directory / "export", tmp_path / "export"))
    assert_predictions_match(model.predict(find_file(directory, "test")), read_expected_run(directory))


@pytest.mark.parametrize("case", CASES)
def test_new_export_of_stored_run_gives_recorded_predictions(case_directory, tmp_path):
    expected = read_expected_run(case_directory)
    zoo.export(expected["run_id"], tmp_path / "export", **get_options(case_directory))
    assert_predictions_match(zoo.load(tmp_path / "export").predict(find_file(case_directory, "test")), expected)


@pytest.mark.parametrize("case", CASES)
def test_evaluate_gives_recorded_logloss(case_directory):
    expected = read_expected(case_directory)
    options = get_options(case_directory) | {"negative_rate": read_recipe(case_directory)["data"].get("negative_rate")}
    result = zoo.evaluate(expected["final"], find_file(case_directory, "later"), **options)
    assert result.leaderboard()[0]["logloss"] == pytest.approx(expected["later_logloss"], rel=RELATIVE_TOLERANCE)


@pytest.mark.parametrize("case", ["row_time", "cutoff"])
def test_report_includes_stored_ensemble_and_members(case_directory, tmp_path):
    options = get_options(case_directory)
    [ensemble] = [run for run in zoo.runs(**options) if run.name == "ensemble"]
    result = zoo.report("ensemble", output=tmp_path / "report.html", **options)
    assert {entry["name"] for entry in result.leaderboard()} >= {"ensemble", *ensemble.members}
    assert ensemble.run_id in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("case", ["row_time"])
def test_new_ensemble_of_stored_runs_combines_recorded_predictions(case_directory):
    options = get_options(case_directory)
    weights = {"ffm": 0.75, "gbrt": 0.25}
    result = zoo.ensemble("geometric", list(weights), name="combined", set={"weights": weights}, **options)
    factors = [np.power(read_expected_run(case_directory, name)["predictions"], weights[name]) for name in weights]
    expected = {"name": "combined", "predictions": np.prod(factors, axis=0)}
    assert result.predictions().num_rows == len(expected["predictions"])
    assert_predictions_match(zoo.predict("combined", case_directory / "test.csv", **options)["click"], expected)


@pytest.mark.parametrize("case", ["row_time"])
def test_stored_run_gives_recorded_predictions_after_clean(case_directory):
    options = get_options(case_directory)
    assert zoo.clean(**options)
    predictions = zoo.predict("ensemble", case_directory / "test.csv", **options)
    assert_predictions_match(predictions["click"], read_expected_run(case_directory))


def test_format_1_model_with_stale_log_keeps_recorded_predictions_and_warns(tmp_path):
    """The test rows of `format-1.tar.xz` are later than its event log, which a model trained today refuses."""
    with tarfile.open(ARCHIVE_DIRECTORY / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    expected = read_expected(tmp_path)
    options = get_options(tmp_path)
    test_file = tmp_path / "test.csv"
    assert [run.name for run in zoo.runs(**options)] == list(expected)
    with pytest.warns(InputWarning):
        predictions = {name: zoo.predict(name, test_file, **options)["click"] for name in expected}
    for name, probabilities in expected.items():
        np.testing.assert_allclose(predictions[name], probabilities, rtol=RELATIVE_TOLERANCE, err_msg=name)
    model = zoo.load(tmp_path / "export")
    with pytest.warns(InputWarning):
        np.testing.assert_allclose(model.predict(test_file), expected["ensemble"], rtol=RELATIVE_TOLERANCE)
    last_row = pd.read_csv(test_file, dtype=str).tail(1)
    with pytest.warns(InputWarning, match=f"{last_row['when'].item()}, but the event log ends at .* --events"):
        model.predict(last_row)
    with pytest.raises(zoo.UserError, match="Stale event history"):
        zoo.predict("ensemble", test_file, strict=True, **options)
    assert len(zoo.report("ensemble", output=tmp_path / "report.html", **options).leaderboard()) > 6
    assert zoo.ensemble("logit", ["ffm", "gbrt"], name="new", **options).predictions().num_rows == len(probabilities)


def test_migration_gives_log_without_cutoff_or_row_time_the_cutoff_end(fixture_root):
    for case, expected_cutoff in {"whole_log": "end", "cutoff": "2024-03-07", "row_time": None}.items():
        sources = StoredModel.from_directory(fixture_root / case / "export").sources
        params = [step.parameters for source in sources for step in source.pipeline.steps.values()]
        owners = [step_params.get("bag", step_params) for step_params in params]
        logs = [owner["events"] for owner in owners if "events" in owner]
        assert {log["cutoff"] for log in logs} == {expected_cutoff}


def test_stored_model_separates_feature_state_from_parameters(fixture_root):
    model = StoredModel.from_directory(fixture_root / "row_time" / "export")
    kinds = {step.state_file: step.kind for source in model.sources for step in source.pipeline.steps.values()}
    kinds |= {ensemble.state_file: "ensemble" for ensemble in model.ensembles}
    assert {kinds[name] for name in model.list_feature_state_files()} >= {"count", "likelihood"}
    assert {kinds[name] for name in model.list_parameter_files()} >= {"model", "fields input", "ensemble"}
    assert sorted([*model.list_feature_state_files(), *model.list_parameter_files()]) == sorted(kinds)


def test_new_ensemble_of_stored_runs_is_written_in_format_2(fixture_root, tmp_path):
    options = get_options(shutil.copytree(fixture_root / "whole_log", tmp_path / "case"))
    run = zoo.ensemble("logit", ["lr", "mifm"], name="combined", **options).final
    for path in (run.folder / "run.json", run.model / "model.json"):
        assert json.loads(path.read_text())["format"] == 2
    test_file = tmp_path / "case" / "test.csv"
    np.testing.assert_allclose(zoo.load(run).predict(test_file), run.scores()["test"], rtol=RELATIVE_TOLERANCE)


def test_new_defaulted_field_of_log_and_table_specs_keeps_stored_models_loading(fixture_root, monkeypatch):
    """A later release's field changes the dump of a spec, and so the digest in the names of implied steps."""
    dump_spec = FileSetSpec.model_dump
    monkeypatch.setattr(FileSetSpec, "model_dump", lambda spec, **options: dump_spec(spec, **options) | {"lag": 0})
    directory = fixture_root / "row_time"
    predictions = zoo.load(directory / "export").predict(directory / "test.csv")
    assert_predictions_match(predictions, read_expected_run(directory))


def test_stored_mlflow_model_gives_recorded_predictions(fixture_root):
    import mlflow.pyfunc

    directory = fixture_root / "row_time"
    model = mlflow.pyfunc.load_model(str(directory / "mlflow_model"))
    rows = pd.read_csv(directory / "test.csv", dtype=str)
    assert_predictions_match(model.predict(rows), read_expected_run(directory))


def test_fixture_covers_every_feature_kind_of_release(fixture_root):
    """Read the archived manifests, because a model need not store every feature that its recipe declares."""
    stored_kinds = {
        step["kind"]
        for path in fixture_root.glob("*/workspace/runs/*/model/model.json")
        for source in json.loads(path.read_text())["sources"]
        for step in source["pipeline"]["steps"].values()
    }
    assert stored_kinds >= RELEASE_FEATURE_KINDS


def test_fixture_covers_every_model_and_ensemble_of_release(fixture_root):
    assert {path.name for path in fixture_root.iterdir()} == set(CASES)
    plugins = {run["plugin"] for case in CASES for run in read_expected(fixture_root / case)["runs"]}
    assert plugins == RELEASE_MODELS | RELEASE_ENSEMBLES


def test_fixture_covers_row_options_and_event_time_modes(fixture_root):
    recipes = {case: read_recipe(fixture_root / case) for case in CASES}
    assert {key for recipe in recipes.values() for key in recipe["data"]} >= {"weight", "negative_rate", "group"}
    for case, expected_keys in {"row_time": {"row_time"}, "cutoff": {"cutoff"}, "whole_log": set()}.items():
        assert recipes[case]["events"]["log"].keys() & {"row_time", "cutoff"} == expected_keys
    assert "time" not in recipes["whole_log"]["data"]
