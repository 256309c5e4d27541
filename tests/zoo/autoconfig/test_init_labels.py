"""`zoo init` and `zoo run` with labels that derive from events, come from a second table, or have a horizon."""

import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import zoo
from zoo.datasets.orders import generate_dataset

START = pd.Timestamp("2025-01-01")
CHURN = {"entity": "customer", "time": "ordered_at", "predict": "churn", "horizon": "60d", "quiet": True}
PRODUCTS = {"table": "products.csv", "table_key": "product_id"}


@pytest.fixture(autouse=True)
def write_orders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generate_dataset(tmp_path, 2000, 0)


def read_orders():
    return pd.read_csv("orders.csv", dtype={"customer": str}, parse_dates=["ordered_at", "delivered_at"])


def train_small_model(recipe, overrides=None, **options):
    overrides = {"trees": 5, "seeds": 1, "patience": 0} | (overrides or {})
    return zoo.train(recipe, "gbrt", set=overrides, quiet=True, **options)


def make_snapshots():
    generator = np.random.default_rng(0)
    customers = read_orders().customer.dropna().unique()
    dates = pd.date_range(START, periods=10, freq="14D")
    rows = pd.MultiIndex.from_product([dates, customers], names=["as_of", "customer"]).to_frame(index=False)
    return rows.assign(visits=generator.lognormal(2, 1, len(rows)), lapsed=generator.integers(2, size=len(rows)))


def test_init_assigns_the_roles_of_order_columns():
    orders = read_orders()
    orders = orders.assign(
        customer=orders.customer.fillna("NULL"),
        courier=np.where(orders.delivered_at.isna(), None, np.where(orders.order_id % 3, "north", "south")),
        status=np.where(orders.order_id % 5, "complete", "refunded"),
        last_order_date=orders.groupby("customer").ordered_at.transform("max"),
        week=orders.ordered_at.dt.isocalendar().week,
    )
    orders.to_csv("orders.csv", index=False)
    customers = pd.DataFrame({"customer": read_orders().customer.dropna().unique()})
    customers.assign(region=customers.index % 3, lifetime_value=customers.index * 1.5).to_csv("people.csv", index=False)
    tables = {"table": ["products.csv", "people.csv"], "table_key": ["product_id", "customer"]}
    zoo.init("orders.csv", **CHURN, **tables, where="quantity > 0", lag="1h", output="recipe.toml")

    recipe = tomllib.loads(Path("recipe.toml").read_text())
    log = recipe["events"]["log"]
    assert recipe["data"] == {"horizon": "60d", "lag": "1h"}
    assert log["computed"] == {"amount": "quantity * price"}
    assert log["later_times"] == {"delivered_at": ["courier"]}
    assert log["missing"] == {"customer": ["NULL"]}
    assert log["ignore"] == ["status", "last_order_date", "week"]
    assert log["tables"]["products"]["columns"] == ["category", "brand"]
    assert recipe["tables"]["people"]["columns"] == ["region"]
    assert recipe["features"]["of_customer"]["order"] == "order_id"


def test_init_does_not_sum_an_order_total_over_its_lines():
    orders = read_orders()
    orders["order_total"] = (orders.quantity * orders.price).groupby(orders.order_id).transform("sum")
    orders.to_csv("orders.csv", index=False)
    assert zoo.init("orders.csv", **CHURN)["events"]["log"]["computed"] == {"amount": "quantity * price"}


def test_init_reads_the_conventions_of_an_accounting_export():
    orders = read_orders()
    orders.assign(
        customer=orders.customer.where(orders.order_id % 4 > 0).fillna("0"),
        ordered_at=orders.ordered_at.dt.strftime("%d/%m/%Y %H:%M"),
        delivered_at=orders.delivered_at.dt.strftime("%d/%m/%Y"),
        quantity=[f"{-count}-" if count < 0 else count for count in orders.quantity],
    ).to_csv("orders.csv", index=False)
    log = zoo.init("orders.csv", **CHURN, where="quantity > 0")["events"]["log"]
    assert log["later_times"] == {"delivered_at": []}
    assert log["missing"] == {"customer": ["0"]}
    assert "quantity" in log["numeric"]


def test_init_excludes_the_customer_columns_that_reveal_later_orders():
    by_customer = read_orders().groupby("customer")
    points = 10 * by_customer.size()
    segments = np.where(by_customer.ordered_at.max() < "2025-07-01", "lost", "loyal")
    customers = pd.DataFrame({"points": points, "segment": segments, "region": np.arange(len(points)) % 3})
    customers.to_csv("crm.csv")
    options = CHURN | {"table": "crm.csv", "table_key": "customer"}
    assert zoo.init("orders.csv", **options)["tables"]["crm"]["columns"] == ["region"]
    customers.drop(columns="region").to_csv("crm.csv")
    assert "tables" not in zoo.init("orders.csv", **options)
    listed = zoo.init("orders.csv", **options, set={"tables.crm.columns": ["segment"]})
    assert listed["tables"]["crm"]["columns"] == ["segment"]
    assert listed["tables"]["crm"]["key"] == ["customer"]


def test_run_scores_the_pairs_that_are_eligible_at_the_end_of_the_log():
    options = CHURN | PRODUCTS | {"entity": ["customer", "category"], "predict": "repeat", "active": "90d"}
    recipe = zoo.init("orders.csv", **options, where="quantity > 0", set={"labels.every": "56d"})
    train_small_model(recipe, output="scores.csv")
    scores = pd.read_csv("scores.csv", dtype={"customer": str})
    orders = read_orders().query("quantity > 0").merge(pd.read_csv("products.csv"))
    recent = orders[orders.ordered_at > orders.ordered_at.max() - pd.Timedelta(days=90)].dropna(subset="customer")
    assert list(scores.columns) == ["customer", "category", "repeat"]
    assert sorted(zip(scores.customer, scores.category, strict=True)) == sorted(
        set(zip(recent.customer, recent.category, strict=True))
    )


def test_events_from_the_origin_on_change_no_prediction():
    origin = pd.Timestamp("2025-06-02")
    overrides = {"data.origin": str(origin), "labels.every": "42d"}
    recipe = zoo.init("orders.csv", **CHURN, **PRODUCTS, where="quantity > 0", set=overrides)
    expected = train_small_model(recipe)

    generator = np.random.default_rng(0)
    orders = read_orders()
    earlier = orders[orders.ordered_at < origin].copy()
    earlier.loc[earlier.delivered_at >= origin, "delivered_at"] = origin + pd.Timedelta(days=1)
    delays = pd.to_timedelta([0, *generator.integers(400 * 86_400, size=499)], "s")
    later = orders.sample(500, random_state=0).assign(ordered_at=origin + delays, price=99.5, quantity=3)
    later = later.assign(delivered_at=later.ordered_at, customer=later.customer.mask(generator.random(500) < 0.3, "0"))
    pd.concat([later[:250], earlier, later[250:]]).to_csv("orders.csv", index=False)
    actual = train_small_model(recipe)

    assert actual.final.run_id != expected.final.run_id
    assert (actual.final.logloss, actual.final.auc) == (expected.final.logloss, expected.final.auc)
    assert actual.predictions().equals(expected.predictions())


def test_labels_from_a_second_table_are_calibrated():
    generator = np.random.default_rng(0)
    row_count = 8000
    shown_at = START + pd.to_timedelta(np.sort(generator.integers(10 * 86_400, size=row_count)), "s")
    impressions = pd.DataFrame(
        {"id": np.arange(row_count), "at": shown_at, "ad": generator.choice(["a", "b"], row_count)}
    )
    impressions.to_csv("impressions.csv", index=False)
    converted = impressions[generator.random(row_count) < 0.3]
    delays = pd.to_timedelta(generator.integers(3 * 86_400, size=len(converted)), "s")
    conversions = pd.DataFrame({"id": converted.id, "paid_at": converted["at"] + delays})
    conversions[conversions.paid_at <= shown_at.max()].to_csv("conversions.csv", index=False)
    outcomes = {"label_from": "conversions.csv", "label_time": "paid_at", "horizon": "3d"}
    zoo.init("impressions.csv", id="id", time="at", **outcomes, output="recipe.toml", quiet=True)

    result = train_small_model("recipe.toml", test=impressions[-500:])
    assert np.mean(result.predictions()["converted"].to_numpy()) == pytest.approx(0.3, abs=0.02)


def test_snapshots_need_a_horizon():
    snapshots = make_snapshots()
    with pytest.raises(zoo.UserError, match=r"one row per 'customer' and date.*--horizon 60d.*--horizon 0d"):
        zoo.init(snapshots, label="lapsed", quiet=True)
    assert "entity" not in zoo.init(snapshots, label="lapsed", horizon="0d", quiet=True)["data"]
    impressions = snapshots.sample(frac=1, replace=True, random_state=0)
    assert "horizon" not in zoo.init(impressions, label="lapsed", quiet=True)["data"]


def test_snapshots_with_a_horizon_get_the_order_features():
    log = {"events": "orders.csv", "key": "customer", "event_time": "ordered_at", "lag": "1h"}
    recipe = zoo.init(make_snapshots(), label="lapsed", time="as_of", horizon="30d", **log, **PRODUCTS, quiet=True)
    assert recipe["data"]["entity"] == recipe["data"]["id"] == ["customer"]
    assert not recipe["data"]["categorical"]
    assert "group" not in recipe["data"]
    assert recipe["features"]["of_customer"]["kind"] == "rfm"
    assert "purging" in train_small_model(recipe).final.validation


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Say what to predict"),
        ({"predict": "churn"}, "--predict needs --entity, --time and --horizon"),
        (CHURN | {"label": "y"}, "--predict cannot be combined with --label"),
        (CHURN | {"predict": "lapse"}, "must be churn or repeat"),
        (CHURN | {"horizon": "60"}, "--horizon: '60' is not a duration"),
        (CHURN | {"horizon": "0d"}, "longer than 0"),
        (CHURN | {"active": "9d", "new_within": "7d"}, "--active cannot be combined with --new-within"),
        (CHURN | {"entity": "costumer"}, "--entity: .* no column 'costumer'.*'customer'"),
        (CHURN | {"where": "qty > 0"}, "--where: .* no column 'qty'"),
        (CHURN | {"amount": "product_id"}, "does not hold numbers"),
        (CHURN | {"table": "products.csv"}, "--table needs --table-key"),
        ({"label_from": "outcomes.csv", "id": "id"}, "--label-from needs --label-time, --time and --horizon"),
        ({"label": "y", "lag": "1h"}, "--lag applies to an event log"),
    ],
)
def test_init_refuses_invalid_options(options, message):
    with pytest.raises(zoo.UserError, match=message):
        zoo.init("orders.csv", **options)
