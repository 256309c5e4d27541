"""`zoo init`: column types, invalid cells, labels and input layouts."""

import tomllib
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import zoo
from zoo.autoconfig import sampling

ROW_COUNT = 600


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def generator():
    return np.random.default_rng(4)


@pytest.fixture
def table(generator):
    """A table whose label depends on `price`."""
    price = generator.uniform(100, 9000, ROW_COUNT).round(2)
    label = (generator.random(ROW_COUNT) < price / 9000).astype(int)
    return pd.DataFrame({"color": generator.choice(["red", "blue", "gray"], ROW_COUNT), "price": price, "y": label})


@pytest.fixture
def dates(generator):
    return pd.Series(pd.Timestamp("2022-02-01") + pd.to_timedelta(generator.integers(0, 400 * 24, ROW_COUNT), "h"))


def init_recipe(table, **options):
    table.to_csv("train.csv", index=False)
    return zoo.init("train.csv", **{"label": "y"} | options)


def train_linear_model(recipe):
    return zoo.train(recipe, "lr", set={"validation.holdout": 0.4}, quiet=True)


def replace_cell(table, column, row, text):
    table = table.astype({column: object})
    table.loc[row, column] = text
    return table


@pytest.mark.parametrize("template", ["${:,.2f}", "£{:.0f}", "{:.2f} €", "₹{:,.2f}", "{:.1f}%"])
def test_init_types_formatted_amounts_as_numbers(table, template):
    recipe = init_recipe(table.assign(price=table.price.map(template.format)))
    assert recipe["data"]["numeric"] == ["price"]
    assert "id" not in recipe["data"]
    assert train_linear_model(recipe).final.auc > 0.75


def test_init_refuses_ambiguous_separator(table):
    table = table.assign(price=table.price.map("{:,.0f}".format))
    with pytest.raises(zoo.UserError, match=r"data\.decimal"):
        init_recipe(table)
    assert init_recipe(table, set=["data.decimal=."])["data"]["numeric"] == ["price"]


def test_init_completes_declared_numeric_list(table):
    data = init_recipe(table.assign(store_id=np.arange(ROW_COUNT) % 7), set={"data.numeric": ["store_id"]})["data"]
    assert data["numeric"] == ["price", "store_id"]


@pytest.mark.parametrize("text", ["#DIV/0!", "call us", "12..5"])
def test_init_reports_invalid_number_by_line(table, text, capsys):
    replace_cell(table.drop(columns="y"), "price", 3, "tbd").to_csv("test.csv", index=False)
    recipe = init_recipe(replace_cell(table, "price", 40, text), test="test.csv", output="recipe.toml")
    messages = capsys.readouterr().err
    assert recipe["data"]["numeric"] == ["price"]
    assert "train.csv, line 42" in messages
    assert "test.csv, line 5" in messages
    assert len(train_linear_model("recipe.toml").predictions()) == ROW_COUNT


def test_init_finds_invalid_number_outside_sample(table, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_ROWS", 60)
    table = replace_cell(replace_cell(table, "price", 301, "tbd"), "price", 302, "ask")
    assert init_recipe(table)["data"]["missing"] == {"price": ["tbd", "ask"]}


def test_init_keeps_recurring_text_among_few_numbers_as_category(table, generator):
    data = init_recipe(table.assign(rooms=generator.choice(["1", "2", "3", "4+"], ROW_COUNT)))["data"]
    assert "rooms" in data["categorical"]


@pytest.mark.parametrize(("text", "problem"), [("", "is empty"), ("04/31/2022", "holds '04/31/2022'")])
@pytest.mark.parametrize("options", [{}, {"time": "date"}, {"time": "date", "set": ["data.time.format=%m/%d/%Y"]}])
def test_init_refuses_invalid_row_time_by_line(table, dates, text, problem, options):
    table = table.assign(date=dates.dt.strftime("%m/%d/%Y"), joined=dates - pd.Timedelta(days=50))
    with pytest.raises(zoo.UserError, match=f"line 12: 'date' {problem}"):
        init_recipe(replace_cell(table, "date", 10, text), **options)


def test_init_accepts_empty_row_time_that_where_excludes(table, dates):
    recipe = init_recipe(replace_cell(table.assign(date=dates), "date", 10, ""), set=['data.where="date" IS NOT NULL'])
    assert recipe["data"]["time"]["column"] == "date"
    assert train_linear_model(recipe).final.auc > 0.7


def test_init_refuses_invalid_event_time_by_line(table, dates):
    log = pd.DataFrame({"color": table.color, "at": dates.dt.strftime("%d.%m.%Y")})
    replace_cell(log, "at", 20, "30.02.2022").to_csv("log.csv", index=False)
    with pytest.raises(zoo.UserError, match=r"log\.csv, line 22: 'at' holds '30\.02\.2022'"):
        init_recipe(table, events="log.csv", key="color", event_time="at", cutoff="end")


def test_init_reports_invalid_attribute_date_by_line(table, dates, capsys):
    recipe = init_recipe(replace_cell(table.assign(joined=dates.dt.strftime("%d/%m/%Y")), "joined", 0, "31/11/2022"))
    assert "line 2" in capsys.readouterr().err
    assert recipe["features"]["days_since_joined"]["format"] == "%d/%m/%Y"
    assert train_linear_model(recipe).final.auc > 0.7


def test_init_refuses_ambiguous_attribute_date(table, dates):
    table = table.assign(joined=dates.dt.strftime("01/%m/%Y"))
    with pytest.raises(zoo.UserError, match=r"features\.days_since_joined\.format"):
        init_recipe(table)
    recipe = init_recipe(table, set=["features.days_since_joined.format=%d/%m/%Y"])
    assert recipe["features"]["days_since_joined"] == {"kind": "elapsed", "of": "joined", "format": "%d/%m/%Y"}


def test_init_reads_mixed_year_widths(table, dates):
    texts = [f"{date.month}/{date.day}/{date.year % (100 if date.day % 2 else 10_000)}" for date in dates]
    assert init_recipe(table.assign(order_date=texts))["data"]["time"]["format"] == "%m/%d/%Y"


@pytest.mark.parametrize("zone_name", ["PDT", "CET", "UTC"])
def test_init_reads_time_with_zone_name(table, dates, zone_name):
    data = init_recipe(table.assign(logged=dates.dt.strftime(f"%Y-%m-%d %H:%M:%S {zone_name}")))["data"]
    assert data["time"]["column"] == "logged"


def test_init_refuses_ambiguous_zone_name(table, dates):
    table = table.assign(logged=dates.dt.strftime("%Y-%m-%d %H:%M:%S IST"))
    with pytest.raises(zoo.UserError, match=r"IST.*zone"):
        init_recipe(table)
    assert init_recipe(table, set=["data.time.zone=Asia/Kolkata"])["data"]["time"]["column"] == "logged"


def test_init_keeps_versions_as_categories(table, generator):
    versions = generator.choice(["1.2.10", "2.11.13", "3.1.14"], ROW_COUNT)
    assert "app_version" in init_recipe(table.assign(app_version=versions))["data"]["categorical"]


@pytest.mark.parametrize("header", ["CLIENTNUM", "policy_no", "x"])
def test_init_takes_unique_account_number_as_id(table, generator, header):
    numbers = 40_000_000 + generator.choice(10**7, ROW_COUNT, replace=False)
    data = init_recipe(table.assign(**{header: numbers, "salary": numbers + 1}))["data"]
    assert data["id"] == [header]
    assert data["numeric"] == ["price", "salary"]


def test_init_gives_ambiguous_integers_both_encodings(table, generator):
    routes = generator.choice(np.arange(200, 3000), 40, replace=False)
    table = table.assign(
        tenure=generator.integers(0, 400, ROW_COUNT),
        distance=routes[generator.zipf(1.3, ROW_COUNT) % 40],
        OperatingSystem=generator.integers(1, 6, ROW_COUNT),
        x=generator.integers(0, 9, ROW_COUNT),
    )
    recipe = init_recipe(table.assign(y=table.x % 2 * (generator.random(ROW_COUNT) < 0.8)))
    assert recipe["data"]["numeric"] == ["price", "tenure", "distance", "x"]
    assert recipe["data"]["categorical"] == ["color", "OperatingSystem"]
    assert recipe["features"]["x_category"] == {"kind": "block", "of": ["x"]}
    assert train_linear_model(recipe).final.auc > 0.85


def test_init_takes_positive_class_by_name(table):
    table = table.assign(y=table.y.map({1: "Lost", 0: "Kept"}))
    with pytest.raises(zoo.UserError, match=r"line 2.*--positive"):
        init_recipe(table)
    with pytest.raises(zoo.UserError, match=r"Lots"):
        init_recipe(table, positive="Lots")
    recipe = init_recipe(table, positive="Lost")
    assert recipe["data"]["categorical"] == ["color"]
    assert train_linear_model(recipe).final.auc > 0.75


def test_init_weights_statistics_by_trials(generator):
    shown = generator.integers(100, 5000, 60)
    clicks = generator.binomial(shown, generator.uniform(0.01, 0.2, 60))
    table = pd.DataFrame({"ad_id": np.arange(60), "site": list("abc") * 20, "shown": shown, "clicks": clicks})
    data = init_recipe(table, label="clicks", trials="shown", output="recipe.toml")["data"]
    assert data["categorical"] == ["ad_id", "site"]
    assert "numeric" not in data
    assert f"60 rows, {clicks.sum() / shown.sum():.2%} positive" in Path("recipe.toml").read_text()


def test_init_types_parquet_decimals(table):
    def to_decimals(values):
        return pa.array([Decimal(str(value)) for value in values], pa.decimal128(38, 10))

    columns = {
        "vip": to_decimals(np.arange(ROW_COUNT) % 2),
        "price": to_decimals(table.price),
        "y": to_decimals(table.y),
    }
    pq.write_table(pa.table(columns), "train.parquet")
    data = zoo.init("train.parquet", label="y")["data"]
    assert data["numeric"] == ["price"]
    assert data["categorical"] == ["vip"]


def test_init_reads_special_names_and_types(table, generator):
    table = table.rename(columns={"color": "utm=medium"}).assign(
        band=pd.cut(table.price, [0, 2000, 5000, 10_000]),
        wait=pd.to_timedelta(generator.random(ROW_COUNT), "h"),
        geo=[{"city": city} for city in generator.choice(["Rome", "Lima"], ROW_COUNT)],
        **{"two\nlines": generator.choice(["a", "b"], ROW_COUNT)},
    )
    recipe = zoo.init(table, label="y", output="recipe.toml")
    assert set(recipe["data"]["categorical"]) == {"utm=medium", "band", "geo.city", "two\nlines"}
    assert tomllib.loads(Path("recipe.toml").read_text())["data"]["categorical"] == recipe["data"]["categorical"]
    assert train_linear_model(recipe).final.auc > 0.7


def test_init_uses_partition_keys_and_columns_of_later_parts(table):
    for day in range(1, 7):
        directory = Path(f"log/dt=2025-05-0{day}/market={'ab'[day % 2]}")
        directory.mkdir(parents=True)
        part = table[day::6].assign(ts=pd.Timestamp(f"2025-05-0{day}") + pd.to_timedelta(day, "h"))
        (part if day > 2 else part.drop(columns="price")).to_parquet(directory / "part.parquet", index=False)
    data = zoo.init("log", label="y")["data"]
    assert data["time"]["column"] == "ts"
    assert data["numeric"] == ["price"]
    assert data["categorical"] == ["color", "market"]


def test_init_samples_all_of_many_small_parts_of_mixed_types(table):
    Path("parts").mkdir()
    Path("parts/empty.csv").touch()
    for index in range(60):
        part = table[index::60]
        if index % 2:
            part.to_csv(f"parts/{index}.csv", index=False)
        else:
            part.to_parquet(f"parts/{index}.parquet", index=False)
    assert zoo.init("parts", label="y", output="recipe.toml")["data"]["numeric"] == ["price"]
    assert f"from {ROW_COUNT} rows" in Path("recipe.toml").read_text()


def test_init_samples_blocks_of_json_lines(table, monkeypatch):
    for setting, value in {"EXCERPT_BYTES": 8000, "BLOCK_BYTES": 1000}.items():
        monkeypatch.setattr(sampling, setting, value)
    table.to_json("train.jsonl", orient="records", lines=True)
    data = zoo.init("train.jsonl", label="y")["data"]
    assert data["numeric"] == ["price"]
    assert data["categorical"] == ["color"]
