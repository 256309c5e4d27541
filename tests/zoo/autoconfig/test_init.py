"""`zoo init`: sampling, the written recipe, and that it runs unedited."""

import gzip
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo
from tests.zoo import logs
from tests.zoo.logs import run_cli
from zoo.autoconfig import sampling
from zoo.autoconfig.recipe_writer import RecipeBuilder

ROW_COUNT = 1200
FAST_MODELS = {
    "models.gbrt.trees": 20,
    "models.gbrt.refit_seeds": 1,
    "models.ffm.epochs": 2,
    "models.lr.iterations": 20,
}
FAST_SETTINGS = FAST_MODELS | {"validation": {"holdout": 0.3}}


def make_click_log(*arguments, **keywords):
    return logs.generate_click_log(*arguments, **keywords).assign(tags=lambda table: table.tags.str.replace(" ", "|"))


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init_recipe(table, **options):
    table.to_csv("train.csv", index=False)
    return zoo.init("train.csv", label="click", **options)


def run_recipe(recipe, **options):
    return zoo.run(recipe, set=FAST_SETTINGS, quiet=True, **options)


def test_init_writes_recipe_that_runs_from_another_directory(tmp_path):
    (tmp_path / "recipes").mkdir()
    make_click_log(ROW_COUNT).to_csv("train.csv", index=False)
    make_click_log(200, seed=9).drop(columns="click").to_csv("test.csv", index=False)
    command = ("init", "train.csv", "--label", "click", "--test", "test.csv", "-o", "recipes/r.toml")
    assert run_cli(*command)[0] == 0
    text = (tmp_path / "recipes/r.toml").read_text()
    data = tomllib.loads(text)["data"]
    assert (data["train"], data["id"], data["numeric"], data["multi"]) == (
        "../train.csv",
        ["id"],
        ["price"],
        {"tags": "|"},
    )
    assert '"all"' not in text and "sort_by" not in text
    result = run_recipe("recipes/r.toml")
    assert result.final.auc > 0.6 and result.predictions()["id"][0].as_py() == "0001800"
    status, _, message = run_cli(*command)
    assert status == 2 and "never overwrites" in message and (tmp_path / "recipes/r.toml").read_text() == text


@pytest.mark.parametrize("convert", [lambda table: table.astype({"site": "category"}), pl.from_pandas])
def test_init_accepts_in_memory_table(convert):
    assert run_recipe(zoo.init(convert(make_click_log(ROW_COUNT)), label="click", output="r.toml")).final.auc > 0.6


def test_init_selects_ffm_columns_on_wide_data(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(2000, 70)).round(2)).add_prefix("x")
    rows["y"] = rng.random(2000) < 1 / (1 + np.exp(-2 * rows["x69"]))
    recipe = zoo.init(rows, label="y", set=FAST_MODELS | {"validation.holdout": 0.2}, quiet=True)
    run = zoo.train(recipe, "ffm", workspace=tmp_path, quiet=True).final
    assert len(zoo.load(run).columns) == 40 and "x69" in zoo.load(run).columns


def test_init_separates_codes_from_quantities():
    random = np.random.default_rng(0)
    codes = {
        "padded": [f"{value:04d}" for value in random.poisson(20, ROW_COUNT)],
        "storeID": random.poisson(20, ROW_COUNT),
        "a": random.permutation(300)[random.zipf(1.4, ROW_COUNT) % 300],
        "b": random.choice([320, 728, 1024], ROW_COUNT),
    }
    amounts = {
        "c": random.poisson(3, ROW_COUNT),
        "d": random.lognormal(3, 2, ROW_COUNT).astype(int),
        "e": random.random(ROW_COUNT),
    }
    data = init_recipe(pd.DataFrame(codes | amounts).assign(click=random.integers(2, size=ROW_COUNT)))["data"]
    assert (data["categorical"], data["numeric"]) == (list(codes), list(amounts))


def test_init_excludes_unusable_and_leaking_columns(tmp_path):
    table = make_click_log(ROW_COUNT)
    noise = np.random.default_rng(0).random(ROW_COUNT)
    table = table.assign(same=1, serial=range(ROW_COUNT), later=noise, blank=noise, near=table.click + 1.02 * noise)
    table = table.assign(paid_at=table.when.where((table.click == 1) & (noise < 0.1)), spent=table.click * noise)
    table.drop(columns=["click", "later"]).assign(blank=None).to_csv("test.csv")
    table.to_csv("train.csv")
    data = zoo.init("train.csv", label="click", test="test.csv", output="r.toml")["data"]
    assert {*data["numeric"], *data["categorical"]} == {"user", "site", "ad", "price"}
    reasons = {
        "same": "it is constant",
        "serial": "it only identifies",
        "later": "the test file lacks",
        "near": "it alone",
    }
    reasons |= {"blank": "it is empty in", "paid_at": "it is filled only for", "spent": "it varies only for"}
    for column, reason in reasons.items():
        assert f"{column!r}: {reason}" in (tmp_path / "r.toml").read_text()


@pytest.mark.parametrize("format", ["%y%m%d%H", "%Y%m%d", "%d/%m/%Y %H:%M", "%m/%d/%Y", "%d.%m.%Y", "%d %b %y"])
def test_init_infers_time_format(format):
    table = make_click_log(ROW_COUNT, days=20)
    assert init_recipe(table.assign(when=table.when.dt.strftime(format)))["data"]["time"]["format"] == format


def test_init_reports_spreadsheet_error_by_line(capsys):
    table = make_click_log(ROW_COUNT).astype({"price": object})
    table.loc[7, "price"] = "#DIV/0!"
    init_recipe(table)
    messages = capsys.readouterr().err
    assert "'#DIV/0!' in" in messages and "line 9" in messages


def test_init_reads_epoch_and_day_counts():
    table = make_click_log(ROW_COUNT)
    assert init_recipe(table.assign(when=table.when.dt.as_unit("ms").astype(int)))["data"]["time"]["format"] == "epoch"
    assert init_recipe(table.assign(when=table.when.dt.day), time="when")["data"]["time"]["format"] == "days"


def test_init_refuses_ambiguous_day_month_order():
    table = make_click_log(ROW_COUNT).assign(when=lambda table: table.when.dt.strftime("%d/%m/%Y"))
    with pytest.raises(zoo.UserError, match=r"data\.time\.format"):
        init_recipe(table)
    assert init_recipe(table, set=["data.time.format=%d/%m/%Y"])["data"]["time"]["period"] == "day"


def test_init_mirrors_split_of_test_file():
    table = make_click_log(ROW_COUNT).assign(
        user=np.arange(ROW_COUNT) % 100, joined=lambda table: table.when[::-1].values - np.timedelta64(3, "D")
    )
    table[table.user >= 80].to_csv("test.csv", index=False)
    recipe = init_recipe(table[table.user < 80], test="test.csv")
    assert (recipe["data"]["group"], recipe["data"]["time"]) == ("user", {"column": "when", "period": "none"})
    assert recipe["features"]["days_since_joined"] == {"kind": "elapsed", "of": "joined", "until": "when"}
    assert run_recipe(recipe).final.auc > 0.55


@pytest.mark.parametrize("name", ["train.csv", "train.csv.gz"])
def test_init_samples_throughout_sorted_file(tmp_path, monkeypatch, name):
    for setting, value in {"EXCERPT_BYTES": 40_000, "BLOCK_BYTES": 1000, "MAX_ROWS": 400}.items():
        monkeypatch.setattr(sampling, setting, value)
    table = make_click_log(20_000).sort_values("click").assign(late=["1.5"] * 9000 + ["x"] * 2000 + ["2.5"] * 9000)
    text = table.to_csv(index=False).encode()
    (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith("gz") else text)
    assert "late" in zoo.init(name, label="click", output="r.toml")["data"]["categorical"]
    assert "a sample of" in (tmp_path / "r.toml").read_text()


def test_init_quotes_special_names_and_reads_decimal_commas():
    names = {"site": 'the "site"; DROP', "price": "Größe [€]", "user": "a\\b*", "ad": "cross", "click": "Click me"}
    make_click_log(ROW_COUNT).rename(columns=names).to_csv(
        "a b.csv", sep=";", decimal=",", index=False, encoding="cp1252"
    )
    with pytest.raises(zoo.UserError, match="--set"):
        zoo.init("a b.csv", label="click me")
    recipe = zoo.init("a b.csv", label="click me", set=["data.encoding=cp1252"], output="r.toml")
    assert "Größe [€]" in recipe["data"]["numeric"] and run_recipe("r.toml").final.auc > 0.6


@pytest.mark.parametrize("entries", ["0:{}:1 1:{}:1 2:99:{}", "{}:1 10{}:1 999:{}"])
def test_init_reads_sparse_text(tmp_path, entries):
    rows = make_click_log(ROW_COUNT).fillna(0).itertuples()
    lines = (f"{row.click} {entries.format(row.site[1:], row.ad, row.price)}\n" for row in rows)
    (tmp_path / "train.txt").write_text("".join(lines))
    assert run_recipe(zoo.init("train.txt", label="y", test="train.txt")).final.auc > 0.6


def test_init_takes_column_names_from_set():
    table = make_click_log(ROW_COUNT)
    table.to_csv("train.tsv", sep="\t", header=False, index=False)
    assert zoo.init("train.tsv", label="click", set={"data.names": list(table)})["data"]["numeric"] == ["price"]


def test_init_aggregates_events_as_of_row_time():
    log = make_click_log(4000, seed=3).rename(columns={"site": "place", "when": "at", "ad": "event_type"})
    log.drop(columns="click").to_csv("log.csv", index=False)
    recipe = init_recipe(make_click_log(ROW_COUNT), events="log.csv", key=["user", "site=place"], event_time="at")
    expected = {"row_time": "when", "action": "event_type", "numeric": ["price"], "ignore": ["id", "tags"]}
    assert {key: recipe["events"]["log"][key] for key in expected} == expected
    assert sum(line["kind"] == "activity" for line in recipe["features"].values()) == 3
    assert run_recipe(recipe).final.auc > 0.58


def test_init_derives_keys_from_event_attributes():
    names = {"user": "buyer (web)", "ad": "category"}
    log, rows = (make_click_log(ROW_COUNT, seed=seed).rename(columns=names) for seed in (3, 0))
    log.drop(columns="click").assign(category=log["category"].map("c{}".format)).to_csv("log.csv", index=False)
    options = {"events": "log.csv", "key": ["buyer (web)", "site"], "event_time": "when", "cutoff": "end"}
    recipe = init_recipe(rows.drop(columns="when"), **options)
    assert {"top_category", "in_top_category", "of_top_category", "similar"} < recipe["features"].keys()
    assert run_recipe(recipe).final.auc > 0.58


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "clik"}, "click"),
        ({"label": "site"}, "--positive"),
        ({"label": "click", "key": "user"}, "together"),
    ],
)
def test_init_names_invalid_option(options, message):
    with pytest.raises(zoo.UserError, match=message):
        zoo.init(make_click_log(50), **options)


@settings(derandomize=True, max_examples=30)
@given(st.lists(st.text(max_size=40), max_size=8), st.text())
def test_recipe_writer_round_trips_any_text(names, comment):
    builder = RecipeBuilder({"data": {"names": names, "multi": dict.fromkeys(names, "|")}}, {("data",): [comment]})
    assert tomllib.loads(builder.format_toml(Path())) == builder.tables
