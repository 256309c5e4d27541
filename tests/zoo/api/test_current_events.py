"""Scoring with current events, for the eligible entities, and as a ranked list."""

import numpy as np
import pandas as pd
import pytest
from python_calamine import CalamineWorkbook

import zoo
from zoo.workspace import output_workbook

START = pd.Timestamp("2024-01-01")
TRAINING_END = START + pd.Timedelta(days=120)
AS_OF = START + pd.Timedelta(days=150)
PRODUCTS = pd.DataFrame({"product": range(12), "category": ["=1+1", "food", "toys"] * 4})
LOG = {
    "time": "at",
    "numeric": ["quantity", "price", "amount"],
    "computed": {"amount": "quantity * price"},
    "tables": {"products": {"file": "products.csv", "key": "product", "columns": "category"}},
}
FEATURES = {
    "of": {"kind": "rfm", "events": "log", "by": "customer", "horizon": "14d", "amount": "amount", "windows": "14d"},
    "top": {"kind": "favourite", "events": "log", "by": "customer", "of": "category"},
    "all": {"kind": "activity", "events": "log", "by": "customer", "overall": ["count", "distinct(product)"]},
}

pytestmark = pytest.mark.filterwarnings("ignore::zoo.InputWarning")


def generate_orders():
    generator = np.random.default_rng(0)
    customers = (generator.random(2_500) ** 2 * 200).astype(int)
    days = generator.integers(0, 150, len(customers))
    orders = pd.DataFrame({"customer": [f"{customer:05}" for customer in customers]})
    orders["at"] = START + pd.to_timedelta(days, "D")
    orders["product"] = generator.integers(0, np.where(days < 120, 10, 12))
    orders["quantity"] = generator.integers(1, 4, len(days))
    orders["price"] = generator.integers(4, 80, len(days)) / 4
    return orders[(days >= 120) | (customers % 10 > 0)]  # a tenth of the customers are new after training


ORDERS = generate_orders()


def run_recipe(directory, log, tables):
    PRODUCTS.to_csv(directory / "products.csv", index=False)
    log.to_csv(directory / "log.csv", index=False)
    recipe = {"events": {"log": {"file": "log.csv"} | LOG}, "features": FEATURES, "models": {"lr": {"iterations": 5}}}
    return zoo.run(recipe | tables, directory, workspace=directory / "workspace", quiet=True, tracking=False)


@pytest.fixture(scope="module")
def churn(tmp_path_factory):
    """An exported churn model whose training files are gone, and the options for scoring with it."""
    directory = tmp_path_factory.mktemp("churn")
    labels = {"predict": "churn", "entity": "customer", "active": "45d"}
    result = run_recipe(directory, ORDERS[ORDERS["at"] < TRAINING_END], {"data": {"horizon": "14d"}, "labels": labels})
    options = {"workspace": directory / "workspace", "quiet": True}
    zoo.export(result.final, directory / "model", **options)
    (directory / "products.csv").unlink()
    (directory / "log.csv").unlink()
    return directory / "model", options


def test_predict_with_events_equals_the_test_file_of_a_run(tmp_path):
    generator = np.random.default_rng(1)
    rows = pd.DataFrame({"customer": generator.choice(ORDERS["customer"], 400), "y": generator.integers(0, 2, 400)})
    rows["now"] = START + pd.to_timedelta(generator.integers(20, 120, 400), "D")
    test_rows = rows[["customer"]].assign(now=AS_OF)
    test_rows.loc[:20, "customer"] = "00010"
    data = {"train": rows, "label": "y", "time": "now", "horizon": "0d"}
    (tmp_path / "old").mkdir()
    expected = run_recipe(tmp_path, ORDERS, {"data": data | {"test": test_rows}}).predictions()
    run = run_recipe(tmp_path / "old", ORDERS[ORDERS["at"] < TRAINING_END], {"data": data}).final
    options = {"workspace": tmp_path / "old" / "workspace", "quiet": True}
    with pytest.raises(zoo.UserError, match="--events"):
        zoo.predict(run, test_rows, **options)
    assert zoo.predict(run, test_rows, events=tmp_path / "log.csv", **options) == expected
    latest = ORDERS[ORDERS["at"] >= TRAINING_END]
    assert zoo.predict(run, test_rows[["customer"]], events=latest, as_of=AS_OF.date(), **options) == expected
    model = zoo.load(run, **options)
    assert model.predict(test_rows, events=latest).tolist() == expected["y"].to_pylist()
    assert model.with_events(ORDERS).predict(test_rows[:1]).tolist() == expected["y"].to_pylist()[:1]


def test_predict_with_events_keeps_bags_and_replaces_a_side_table(tmp_path):
    rows = pd.DataFrame({"customer": ORDERS["customer"][:300], "product": ORDERS["product"][:300]})
    rows = rows.assign(now=TRAINING_END, y=np.arange(300) % 2)
    old_orders = ORDERS[ORDERS["at"] < TRAINING_END]
    PRODUCTS.assign(margin=range(12)).to_csv(tmp_path / "margins.csv", index=False)
    tables = {
        "data": {"train": rows, "label": "y", "time": "now", "horizon": "0d"},
        "tables": {"margins": {"file": "margins.csv", "key": "product", "columns": "margin", "numeric": "margin"}},
        "features": {"bag": {"kind": "bag", "events": "log", "by": ["customer", "product"]}},
        "models": {"mifm": {"epochs": 1}, "lr": {"iterations": 2}},
    }
    run_recipe(tmp_path, old_orders, tables)
    run = "mifm"
    options = {"workspace": tmp_path / "workspace", "quiet": True}
    assert zoo.predict(run, rows, events=ORDERS[::-1].sort_values("at", kind="stable"), **options)["y"].to_pylist() == (
        pytest.approx(zoo.predict(run, rows, **options)["y"].to_pylist(), abs=1e-6)
    )
    margins = pd.DataFrame({"product": [3, 4], "margin": [7.5, -1]})
    ranked = zoo.predict("lr", rows, tables=margins, value="margin", **options)["margin"].to_pylist()
    assert ranked[0] == 7.5 and ranked.count(None) == (~rows["product"].isin([3, 4])).sum() and ranked[-1] is None


def test_predict_lists_the_eligible_entities(churn):
    model, options = churn
    whole = zoo.predict(model, events=ORDERS, as_of="2024-05-30", **options)
    is_active = ORDERS["at"] >= AS_OF - pd.Timedelta(days=45)
    assert whole.column_names == ["customer", "churn"]
    assert whole["customer"].to_pylist() == sorted(set(ORDERS["customer"][is_active]))
    assert zoo.predict(model, events=ORDERS[ORDERS["at"] >= TRAINING_END], **options) == whole
    assert zoo.predict(model, **options) == zoo.predict(model, events=ORDERS, as_of=TRAINING_END, **options)
    with pytest.raises(zoo.UserError, match="recent events are missing"):
        zoo.predict(model, as_of=AS_OF, **options)


@pytest.mark.filterwarnings("error::zoo.InputWarning")
def test_predict_matches_padded_ids_and_accepts_the_unmatched_keys_of_training(tmp_path):
    orders = ORDERS.assign(customer=ORDERS["customer"].astype(int), product=ORDERS["product"].replace(0, 77))
    tables = {"data": {"horizon": "14d"}, "labels": {"predict": "churn", "entity": "customer", "every": "14d"}}
    run = run_recipe(tmp_path, orders[orders["at"] < TRAINING_END], tables).final
    model = zoo.load(run, workspace=tmp_path / "workspace", quiet=True)
    rows = pd.DataFrame({"customer": [1, 2, 3], "as_of": AS_OF})
    latest = orders[orders["at"] >= TRAINING_END]
    expected = model.predict(rows, events=latest).tolist()
    assert model.predict(rows, events=latest.assign(customer=ORDERS["customer"])).tolist() == expected
    with pytest.warns(zoo.InputWarning, match=f"{(latest['product'] == 1).sum()} events match no line"):
        model.with_events(latest.assign(product=latest["product"].replace(1, 78)))


def test_predict_refuses_an_overlap_that_matches_no_stored_event(churn):
    model, options = churn
    recent = ORDERS[ORDERS["at"] >= TRAINING_END - pd.Timedelta(days=10)]
    for events in (
        recent.assign(customer="C" + recent["customer"]),
        recent.assign(at=recent["at"] - pd.Timedelta(days=1)),
    ):
        with pytest.raises(zoo.UserError, match="would count twice"):
            zoo.predict(model, events=events, **options)


def test_predict_replaces_a_joined_table(churn):
    model, options = churn
    stored = zoo.predict(model, events=ORDERS, **options)
    assert zoo.predict(model, events=ORDERS, tables=PRODUCTS, **options) == stored
    with pytest.warns(zoo.InputWarning, match=f"{(ORDERS['product'] < 3).sum()} events match no line"):
        assert zoo.predict(model, events=ORDERS, tables=PRODUCTS[3:], **options) != stored


def test_predict_ranks_by_expected_value_with_reasons(churn, tmp_path):
    model, options = churn
    keywords = {"events": ORDERS, "explain": True, "top": 64, **options}
    expected = zoo.predict(model, **keywords).to_pandas()
    spend = ORDERS.eval("quantity * price").groupby(ORDERS["customer"]).sum()
    expected["expected_value"] = expected["churn"] * expected["customer"].map(spend)
    expected = expected.nlargest(10, "expected_value").reset_index(drop=True)
    zoo.predict(model, limit=10, value="of_spend", output=tmp_path / "list.xlsx", **keywords)
    header, *cells = (
        CalamineWorkbook.from_path(tmp_path / "list.xlsx").get_sheet_by_index(0, load_merged_cells=False).to_python()
    )
    actual = pd.DataFrame(cells, columns=header)
    assert header[:5] == ["customer", "churn", "of_spend", "expected_value", "feature_1"]
    pd.testing.assert_frame_equal(actual[expected.columns], expected)
    customer_orders = ORDERS[ORDERS["customer"] == actual["customer"][0]]
    assert f"days since last order: {(AS_OF - customer_orders['at'].max()).days}" in cells[0]
    assert f"distinct product: {customer_orders['product'].nunique()}" in cells[0]


def test_predict_refuses_more_rows_than_a_worksheet_holds(churn, tmp_path, monkeypatch):
    model, options = churn
    monkeypatch.setattr(output_workbook, "MAX_WORKBOOK_ROWS", 20)
    with pytest.raises(zoo.UserError, match="at most 20 rows"):
        zoo.predict(model, output=tmp_path / "list.xlsx", **options)
    assert not list(tmp_path.iterdir())
