"""The commands, end to end through the CLI and the Python API."""

import gzip
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score
from typer.testing import CliRunner

import zoo
from tests.zoo.api.reference_run import ReferenceRun
from tests.zoo.logs import RECIPE, generate_click_log, run_cli
from zoo.cli import app


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return ReferenceRun.from_generated_data(tmp_path_factory.mktemp("commands"), 3000)


@pytest.fixture
def invoke_cli(reference):
    def invoke(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--workspace", str(reference.options["workspace"])])
        assert result.exit_code == 0, result.exception
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return invoke


def test_run_output_keeps_the_ids_and_their_order(reference):
    written, test = (
        pd.read_csv(reference.recipe.with_name(name), dtype={"id": str}) for name in ("out.csv", "test.csv")
    )
    assert list(written) == ["id", "click"] and written["id"].equals(test["id"])
    assert roc_auc_score(generate_click_log(600, seed=7, days=1)["click"], written["click"]) > 0.68


def test_run_metrics_match_sklearn_on_the_validation_rows(reference):
    train = generate_click_log(3000)
    for run in reference.result.runs:
        held_out = train.iloc[run.rows()["position"]]
        assert held_out.index.equals(train.index[train["when"].dt.day == 6])
        assert run.logloss == pytest.approx(log_loss(held_out["click"], run.scores()["held out"]))
        assert run.auc == pytest.approx(roc_auc_score(held_out["click"], run.scores()["held out"]))
        assert run.logloss < run.constant_logloss


def test_run_json_lists_the_runs_and_the_final_id(reference, invoke_cli):
    result = invoke_cli("run", reference.recipe, "--json")
    assert result["final"] == result["runs"][-1]["run_id"] == reference.result.final.run_id
    keys = {"name", "run_id", "plugin", "logloss", "auc", "train_rows", "epochs", "train_seconds"}
    assert all(keys <= set(run) for run in result["runs"])
    assert "ensemble" in invoke_cli("run", reference.recipe).splitlines()[-1]


def test_train_accepts_any_plugin_and_ensemble_finds_runs_by_name_or_prefix(reference, invoke_cli):
    trained = invoke_cli(
        "train", reference.recipe, "rf", "--set", "trees=10", "--set", "validation.metric=auc", "--json"
    )
    combined = invoke_cli("ensemble", "geometric", trained["final"][:6], "ftrl", "--name", "pair", "--json")
    assert [run["name"] for run in combined["runs"]] == ["rf", "ftrl", "pair"]
    assert invoke_cli("runs", "--json")[-1]["run_id"] == combined["final"]


def test_ensemble_with_fixed_weights_is_the_weighted_geometric_mean(reference):
    result = zoo.ensemble(
        "geometric", ["ffm", "lr"], name="fixed", set={"weights": {"ffm": 0.7, "lr": 0.3}}, **reference.options
    )
    ffm, lr, both = (run.scores()["test"] for run in result.runs)
    np.testing.assert_allclose(both, ffm**0.7 * lr**0.3)


def test_ensemble_refuses_runs_with_different_validation_rows(reference):
    other = zoo.train(reference.recipe, "rf", set={"trees": 10, "validation.last_periods": 2}, **reference.options)
    with pytest.raises(zoo.UserError, match="different validation rows"):
        zoo.ensemble("logit", [other.final, "ftrl"], **reference.options)


def test_ensemble_adjustment_scales_the_matching_rows(reference):
    rule = {"ensemble.adjust": [{"when": "site = 's3'", "factor": 0.9}]}
    adjusted = zoo.run(reference.recipe, set=rule, **reference.options)
    test = pd.read_csv(reference.recipe.with_name("test.csv"))
    expected = reference.result.final.scores()["test"] * np.where(test["site"] == "s3", 0.9, 1)
    np.testing.assert_allclose(adjusted.predictions()["click"], expected)
    np.testing.assert_allclose(zoo.load(adjusted.final).predict(test), expected)


def test_features_agree_with_pandas(reference):
    table, train = (
        zoo.features(reference.recipe, **reference.options).to_pandas().set_index("feature"),
        generate_click_log(3000),
    )
    training, validation = train[train["when"].dt.day < 6], train[train["when"].dt.day == 6]
    prior, sites = training["click"].mean(), training.groupby("site")["click"]
    likelihood = validation["site"].map((sites.sum() + 10 * prior) / (sites.size() + 10))
    assert table.loc["site", "logloss"] == pytest.approx(log_loss(validation["click"], likelihood))
    assert table.loc["user", "levels"] == train["user"].nunique()


def test_sql_queries_columns_and_predictions(reference, invoke_cli):
    zoo.run(reference.recipe, **reference.options)
    rows = invoke_cli(
        "sql", "SELECT site, sum(label)::INT AS clicks FROM rows WHERE part = 'train' GROUP BY 1", "--json"
    )
    assert {row["site"]: row["clicks"] for row in rows} == generate_click_log(3000).groupby("site")[
        "click"
    ].sum().to_dict()
    query = f"SELECT avg(probability) AS mean FROM predictions WHERE run_id = '{reference.result.final.run_id}'"
    assert zoo.sql(query, **reference.options)["mean"][0].as_py() == pytest.approx(reference.result.final.mean)
    with pytest.raises(zoo.UserError, match="syntax error"):
        zoo.sql("SELEC 1", **reference.options)


@pytest.mark.parametrize("extension", ["csv", "csv.gz", "parquet"])
def test_train_output_preserves_special_ids(reference, tmp_path, extension):
    ids = ["007", 'say "hi"', "a,b", "1.00E+19", "é\nè", " x "]
    test = generate_click_log(6).drop(columns="click").assign(id=ids)
    zoo.train(reference.recipe, "ftrl", test=test, output=tmp_path / f"out.{extension}", **reference.options)
    read = pd.read_parquet if extension == "parquet" else lambda path: pd.read_csv(path, dtype=str)
    assert read(tmp_path / f"out.{extension}")["id"].tolist() == ids


@pytest.mark.parametrize("overrides", [{"models.lr.keep_negatives": 0.2}, {"data.negative_rate": 0.2}])
def test_train_corrects_for_negative_sampling(reference, overrides):
    train, test = generate_click_log(40_000, rate=0.05), generate_click_log(20_000, seed=3, rate=0.05)
    if "data.negative_rate" in overrides:
        train = train[(train["click"] == 1) | (np.random.default_rng(0).random(len(train)) < 0.2)]
    result = zoo.train(
        reference.recipe, "lr", train=train, test=test, set=overrides | {"features": "site"}, **reference.options
    )
    assert result.final.calibration == pytest.approx(1, abs=0.1)
    assert np.mean(result.predictions()["click"]) == pytest.approx(test["click"].mean(), rel=0.07)


def test_train_is_invariant_to_the_weight_scale(reference):
    train, overrides = generate_click_log(3000).assign(w=2.0**-11), {"data.weight": "w"}
    assert (
        zoo.train(reference.recipe, "ftrl", train=train, set=overrides, **reference.options).final.logloss
        == reference.result.runs[0].logloss
    )


def test_train_averages_seeds(reference):
    result = zoo.train(reference.recipe, "ffm", set={"seeds": 3}, **reference.options)
    single = reference.result.runs[2].scores()["test"]
    averaged = result.final.scores()["test"]
    assert 0 < np.abs(averaged - single).mean() < 0.05
    np.testing.assert_array_equal(zoo.load(result.final).predict(reference.recipe.with_name("test.csv")), averaged)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.train": "trian.csv"}, "There is no file .*trian.csv. Did you mean 'train.csv'"),
        ({"data.label": "clik"}, "no column 'clik'. Did you mean 'click'"),
        ({"data.label": "ad", "data.ignore": "click", "features": {}}, "line .*: 'ad' holds"),
        ({"data.where": "ad = 'none'"}, "no rows that pass"),
        ({"validation.fold": 3}, "validation: unknown key 'fold'. Did you mean 'folds'"),
        ({"validation.last_periods": 6}, "leaves no training period"),
        ({"model.ffm.k": 3}, "unknown key 'model'. Did you mean 'models'"),
        ({"models.ffm.epoch": 3}, "models.ffm: unknown key 'epoch'. Did you mean 'epochs'"),
        ({"models.ffm.k": -1}, "models.ffm: k: "),
        ({"models.ffm.plugin": "fmm"}, "models.ffm.plugin: there is no model 'fmm'"),
        ({"models.ffm.features": ["sight"]}, "models.ffm: there is no column or feature 'sight'"),
        ({"models.ffm.features": ["z*"]}, "nothing matches"),
        ({"models.ffm.exclude": ["usr"]}, "Did you mean 'user'"),
        ({"models.ffm.select": {"by": "ffm", "top": 2}}, "is a cycle"),
        ({"models.ffm.learning_rate": 10, "data.weight": "ad"}, "models.ffm: ffm diverged. Lower learning_rate"),
        ({"models.mifm": {}}, "models.mifm: it requires a bag of events for each row"),
        ({"features.pair.of": ["site", "rate"]}, "pair -> rate -> pair is a cycle"),
        ({"features.pair.kind": "blok"}, "Did you mean 'block'"),
        ({"ensemble.members": ["ffn"]}, "Did you mean 'ffm'"),
    ],
)
def test_run_error_names_the_key_and_keeps_the_existing_output(reference, overrides, message):
    before = reference.recipe.with_name("out.csv").read_bytes()
    with pytest.raises(zoo.UserError, match=message):
        zoo.run(reference.recipe, set=overrides, output=reference.recipe.with_name("out.csv"), **reference.options)
    assert reference.recipe.with_name("out.csv").read_bytes() == before


def test_run_refuses_a_model_that_exceeds_the_memory_budget(reference):
    wide = pd.DataFrame(np.random.default_rng(0).integers(0, 500, (2000, 90))).add_prefix("c").assign(y=[0, 1] * 1000)
    recipe = {"data": {"train": wide, "label": "y"}, "models": {"ffm": {"k": 32, "min_count": 1}}}
    with pytest.raises(zoo.UserError, match=r"models.ffm: .* needs --memory \d+MB, and the budget is 700MB"):
        zoo.run(recipe, memory="700MB", **reference.options)


@pytest.mark.parametrize("name", ["train.csv", "test.csv", "recipe.toml"])
def test_run_refuses_to_overwrite_an_input(reference, name):
    with pytest.raises(zoo.UserError, match="one of this command's inputs"):
        zoo.run(reference.recipe, output=reference.recipe.with_name(name), **reference.options)


def test_cli_error_is_one_line_with_exit_code_2(reference, tmp_path):
    (tmp_path / "train.gz").write_bytes(gzip.compress(reference.recipe.with_name("train.csv").read_bytes())[:-100])
    status, out, errors = run_cli("run", reference.recipe, "--data", tmp_path, "--workspace", tmp_path / "w")
    assert (status, out, len(errors.splitlines())) == (2, "", 1) and "train.gz" in errors


def test_run_accepts_a_recipe_with_bom_and_crlf(reference, tmp_path):
    (tmp_path / "recipe.toml").write_bytes(RECIPE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert (
        zoo.run(tmp_path / "recipe.toml", reference.recipe.parent, **reference.options).final == reference.result.final
    )


@pytest.mark.skipif("ZOO_REAL_DATA" not in os.environ, reason="needs the real samples")
def test_avazu_paper_recipe_beats_a_constant_on_real_rows(tmp_path):
    real, options = Path(os.environ["ZOO_REAL_DATA"]), {"workspace": tmp_path, "quiet": True, "set": {"models.fm.k": 4}}
    head = zoo.train("avazu-paper", "ftrlb3", real / "avazu_head", **options).final
    assert head.logloss < head.constant_logloss and "5 seeded folds" in head.validation
    written = zoo.run("avazu-paper", real / "avazu_10day", **options).predictions().to_pandas()
    answers = pd.read_csv(real / "avazu_10day" / "answers.csv.gz", dtype={"id": str})
    assert written["id"].tolist() == answers["id"].tolist()
    assert log_loss(answers["label"], written["click"]) < 0.42
