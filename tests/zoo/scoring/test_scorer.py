"""A stored model gives bit-identical predictions for every input type, batch size and thread count."""

import json
import multiprocessing
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo
from tests.zoo.logs import RECIPE, generate_click_log, write_click_dataset
from zoo.scoring.scorer import Scorer
from zoo_featurestore.runtime.context import Runtime

ROW_INDEPENDENT_RECIPE = RECIPE.replace('[models.batch]\nplugin = "ftrl_batch"\nsort_by = "site"\n', "")
HISTORY_RECIPE = {
    "features": {"rows": {"kind": "count", "by": "user", "window": "all"}},
    "models": {"batch": {"plugin": "ftrl_batch", "sort_by": ["site", "rows"]}, "ffm": {"epochs": 2}},
    "ensemble": {"plugin": "logit"},
}


class ScoringCase(NamedTuple):
    directory: Path
    runs: dict[str, zoo.Run]
    frame: pd.DataFrame  # the test rows


def read_test_predictions(run):
    return np.concatenate([batch["click"] for batch in run.iter_test_predictions()])


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scoring")
    result = zoo.run(
        write_click_dataset(directory, recipe=ROW_INDEPENDENT_RECIPE), workspace=directory / "w", quiet=True
    )
    frame = pd.read_csv(directory / "test.csv", dtype={"id": str})
    return ScoringCase(directory, {run.name: run for run in result.runs}, frame)


@pytest.fixture
def export_directory(case, tmp_path):
    return zoo.export(case.runs["ensemble"], tmp_path / "model", quiet=True)


@pytest.mark.parametrize("name", ["ftrl", "ffm", "gbrt", "lr", "ensemble"])
def test_predict_is_bit_identical_for_every_input_type(case, name, tmp_path):
    directory, runs, frame = case
    expected = read_test_predictions(runs[name])
    file = directory / "test.csv"
    table = zoo.predict(name, file, workspace=directory / "w", strict=True)
    assert table["id"].to_pylist() == frame["id"].tolist()
    np.testing.assert_array_equal(table["click"], expected)
    model = zoo.load(zoo.export(runs[name], tmp_path / "model", quiet=True))
    texts = pd.read_csv(file, dtype=str, keep_default_na=False)
    for data in (file, frame, texts, pl.read_csv(file), pa.table(frame), frame.to_dict("records")):
        np.testing.assert_array_equal(model.predict(data), expected)
    for row in range(0, 600, 37):
        single_row = frame.iloc[[row]]
        for row_data in (
            single_row,
            single_row.to_dict("records")[0],
            texts.iloc[row].to_dict(),
            pl.from_pandas(single_row),
            pa.table(single_row),
        ):
            assert model.predict(row_data).tolist() == [expected[row]]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 599), min_size=1, max_size=300))
def test_predict_scores_rows_independently(case, rows):
    _, runs, frame = case
    np.testing.assert_array_equal(
        zoo.load(runs["gbrt"]).predict(frame.iloc[rows]), read_test_predictions(runs["gbrt"])[rows]
    )


@pytest.mark.parametrize(
    ("column", "values"), [("ad", [[3], 3]), ("ad", [3, {"id": 3}]), ("tags", [["t1"], "t1"]), ("tags", ["t1", ["t1"]])]
)
def test_predict_refuses_a_column_that_mixes_lists_and_single_values(case, column, values):
    rows = [row | {column: value} for row, value in zip(case.frame[:2].to_dict("records"), values, strict=True)]
    with pytest.raises(zoo.UserError, match=f"'{column}' mixes lists or dicts"):
        zoo.load(case.runs["ftrl"]).predict(rows)


def test_predict_reads_a_list_of_strings_and_integers_as_its_text(case):
    model = zoo.load(case.runs["ftrl"])
    row = case.frame.iloc[0].to_dict()
    assert model.predict([row | {"tags": ["t1", 7]}]) == model.predict([row | {"tags": "t1 7"}])


def test_scorer_is_thread_safe(case):
    _, runs, frame = case
    model = zoo.load(runs["ensemble"])
    with ThreadPoolExecutor(6) as pool:
        scores = np.concatenate(list(pool.map(model.predict, frame.to_dict("records"))))
    np.testing.assert_array_equal(scores, read_test_predictions(runs["ensemble"]))


def test_scorer_uses_smaller_batches_under_small_budget_with_identical_scores(case, tmp_path):
    _, runs, frame = case
    file = tmp_path / "large.parquet"
    pd.concat([frame] * 120).to_parquet(file)
    batch_sizes = []
    for threads, memory in ((1, 1 << 32), (3, 36 << 20)):
        batches = list(Scorer(runs["ensemble"].model, Runtime.from_limits(threads, memory)).score_batches(file))
        batch_sizes.append(len(batches[0].probability))
        scores = np.concatenate([batch.probability for batch in batches])
        np.testing.assert_array_equal(scores, np.tile(read_test_predictions(runs["ensemble"]), 120))
    assert batch_sizes[0] > 4 * batch_sizes[1]
    with pytest.raises(zoo.UserError, match="needs --memory"):
        Scorer(runs["ensemble"].model, Runtime.from_limits(1, 1 << 20))


def test_predict_names_invalid_cell_among_concatenated_columns(tmp_path):
    train = generate_click_log(600).assign(cost=1.5)
    recipe = {"data": {"label": "click", "numeric": ["cost", "price"], "categorical": ["site"]}, "models": {"ftrl": {}}}
    model = zoo.load(zoo.run(recipe, train=train, workspace=tmp_path, quiet=True).final)
    with pytest.raises(zoo.UserError, match="row 2: 'price' holds 'invalid'"):
        model.predict([{"site": "s1", "cost": "1", "price": "2"}, {"site": "s1", "cost": "1", "price": "invalid"}])


def test_export_scores_without_workspace_mlflow_or_dask(case, export_directory, tmp_path):
    script = (
        "import sys, zoo; print(zoo.predict(sys.argv[1], sys.argv[2])['click'].to_pylist());"
        "assert not {'mlflow', 'dask', 'distributed'} & sys.modules.keys()"
    )
    command = [sys.executable, "-c", script, export_directory.name, case.directory / "test.csv"]
    output = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout
    assert json.loads(output) == read_test_predictions(case.runs["ensemble"]).tolist()
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    assert not [path for path in export_directory.iterdir() if path.suffix in (".rows", ".split")]


def test_scorer_with_events_works_after_workspace_removal(tmp_path):
    generate_click_log(2000, seed=3)[["user", "when", "site"]].to_csv(tmp_path / "log.csv", index=False)
    recipe = {
        "data": {"label": "click", "categorical": ["site"]},
        "events": {"log": {"file": "log.csv", "time": "when", "cutoff": "end"}},
        "features": {"past": {"kind": "activity", "events": "log", "by": ["user", "site"]}},
        "models": {"ftrl": {}},
    }
    rows = generate_click_log(200, seed=5)
    run = zoo.run(
        recipe, tmp_path, train=generate_click_log(1000), test=rows, workspace=tmp_path / "w", quiet=True
    ).final
    model = zoo.load(run)
    expected = read_test_predictions(run)
    shutil.rmtree(tmp_path / "w")
    np.testing.assert_array_equal(model.predict(rows), expected)


@pytest.mark.parametrize("suffix", ["json", "state", "model", "profile", "ensemble"])
@pytest.mark.parametrize("corruption", ["flip", "truncate", "remove"])
def test_load_refuses_corrupt_export(export_directory, suffix, corruption):
    path = min(export_directory.glob(f"*.{suffix}"))
    content = bytearray(path.read_bytes())
    content[content.index(b"logloss") if suffix == "json" else 9] ^= 1
    path.unlink()
    if corruption != "remove":
        path.write_bytes(content if corruption == "flip" else content[:20])
    with pytest.raises(zoo.UserError, match=f"{path.name} is (missing or )?damaged"):
        zoo.load(export_directory)


def test_load_refuses_newer_format(export_directory):
    manifest = export_directory / "model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(zoo.UserError, match="newer clickzoo"):
        zoo.load(export_directory)


def train_history_models(directory, test):
    data = {"train": "train.csv", "label": "click", "id": "id", "time": "when", "categorical": ["user", "site", "ad"]}
    recipe = HISTORY_RECIPE | {"data": data, "validation": {"last_periods": 1}}
    return zoo.run(recipe, directory, test=test, workspace=directory / "w", quiet=True)


def test_history_model_reproduces_run_and_replays_over_new_file(case, tmp_path, capsys):
    directory, _, frame = case
    other = generate_click_log(600, seed=11, days=1).assign(when=frame["when"])
    first = train_history_models(directory, frame)
    refitted = train_history_models(directory, other)
    for run, refitted_run in zip(first.runs, refitted.runs, strict=True):
        model = zoo.load(zoo.export(run, tmp_path / run.name))
        assert "holds the coded training rows" in capsys.readouterr().err
        np.testing.assert_array_equal(model.predict(frame), read_test_predictions(run))
        assert (
            np.abs(model.predict(other) - read_test_predictions(refitted_run)).mean()
            < 0.1 * read_test_predictions(refitted_run).std()
        )


def test_mixed_and_nested_ensembles_reproduce_their_runs(case):
    directory, runs, _ = case
    file = directory / "test.csv"
    options = {"workspace": directory / "w", "quiet": True}
    other = train_history_models(directory, file).runs[0]
    mixed = zoo.ensemble("geometric", [runs["gbrt"], other], name="mixed", **options).final
    nested = zoo.ensemble("logit", [mixed, runs["ensemble"], runs["lr"]], name="nested", **options).final
    for run in (mixed, nested):
        assert len(zoo.load(run).sources) == 2
        np.testing.assert_array_equal(zoo.predict(run, file, **options)["click"], read_test_predictions(run))
    large = pd.concat([case.frame] * 30)  # the two sources then use different batch sizes
    constrained_scorer = Scorer(nested.model, Runtime.from_limits(1, 72 << 20))
    constrained_scorer.sources[0]._batch_rows = 700
    np.testing.assert_array_equal(constrained_scorer.predict(large), zoo.load(nested).predict(large))
    explained = zoo.predict(nested, file, explain=True, **options)
    names = {f"{prefix}_{rank}" for prefix in ("feature", "contribution", "reason") for rank in (1, 2, 3)}
    assert set(explained.column_names) == {"id", "click", *names}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_scorer_works_in_forked_process(case):
    model = zoo.load(case.runs["ensemble"])
    rows = pd.concat([case.frame] * 120)
    expected = model.predict(rows)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(model.predict(rows), expected)
    )
    child.start()
    child.join(120)
    child.kill()
    assert child.exitcode == 0
