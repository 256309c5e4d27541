"""One table gets the same scores in every file type and spelling, or a refusal that names the cell."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo
from tests.featurestore.stores import decode_column, open_store
from zoo_featurestore.dataset.split import create_split
from zoo_featurestore.errors import UserError

FEATURES = {
    "tenure": {"kind": "elapsed", "of": "joined", "until": "seen"},
    "shop_number": {"kind": "ordinal", "of": "shop"},
    "city_rate": {"kind": "likelihood", "by": "city"},
}
HISTORY_FEATURES = FEATURES | {"city_rows": {"kind": "count", "by": "city", "window": "all"}}
# For each column, functions that rewrite it without changing its values. The first keeps training's spelling.
SPELLINGS = {
    "city": [str, str.upper, str.lower, lambda city: city.replace(" ", "\u00a0"), lambda city: city.replace("o", "ｏ")],
    "member": [bool, int, float, lambda flag: "Yes" if flag else "No", lambda flag: Decimal(flag) * Decimal("1.000")],
    "offer": [str, lambda offer: None if offer == "None" else offer],
    "size": [float, "{:.2f}".format, lambda size: Decimal(f"{size:.10f}")],
    "shop": [int, float, "{:,}".format],
    "price": [float, "${:,.2f}".format, "{:.2f} EUR".format, lambda price: Decimal(f"{price:.2f}")],
    "joined": [lambda day: day.date(), pd.Timestamp, "{:%d %b %Y}".format, "{:%Y-%m-%dT%H:%M:%S}".format],
    "seen": [pd.Timestamp, "{:%B %d, %Y %I:%M %p}".format, "{:%Y-%m-%d %H:%M:%S} UTC".format],
}
TRAINING_SPELLINGS = dict.fromkeys(SPELLINGS, 0)


def generate_rows(row_count, seed):
    random = np.random.default_rng(seed)
    rows = pd.DataFrame({
        "city": random.choice(["New York", "Oslo", "Porto"], row_count),
        "member": random.random(row_count) < 0.4,
        "offer": random.choice(["None", "A", "B"], row_count),
        "size": random.choice([0, 0.5, 1.25], row_count),
        "shop": random.integers(1000, 1010, row_count),
        "price": random.integers(100, 300_000, row_count) / 100,
        "joined": pd.Timestamp("2023-01-10") + pd.to_timedelta(random.integers(0, 8, row_count), "D"),
        "seen": pd.Timestamp("2024-03-01") + pd.to_timedelta(np.sort(random.integers(0, 144, row_count)), "h"),
    })  # fmt: skip
    rate = 0.1 + 0.2 * rows.member + 0.2 * (rows.offer == "None") + 0.2 * (rows.city == "Oslo") + 0.2 * rows["size"]
    return rows.assign(click=(random.random(row_count) < rate).astype(int))


def apply_spellings(rows, choices):
    return rows.assign(**{name: list(map(SPELLINGS[name][index], rows[name])) for name, index in choices.items()})


def save_csv(rows, path):
    rows.to_csv(path, index=False)
    return path


def train_model(directory, features, train, test=None):
    recipe = {
        "data": {"train": str(save_csv(train, directory / "train.csv")), "label": "click", "time": "seen"},
        "features": features,
        "models": {"lr": {"iterations": 10}},
    }
    recipe["data"]["numeric"] = ["price"]
    if test is not None:
        recipe["data"]["test"] = str(save_csv(test, directory / "test.csv"))
    return zoo.run(recipe, directory, workspace=directory / "workspace", quiet=True).final


TRAIN = apply_spellings(generate_rows(600, 0), TRAINING_SPELLINGS)
NEW_ROWS = generate_rows(24, 1).drop(columns="click")


@pytest.fixture(scope="module", params=[FEATURES, HISTORY_FEATURES], ids=["pipeline", "history replay"])
def run(request, tmp_path_factory):
    test = apply_spellings(NEW_ROWS, dict.fromkeys(SPELLINGS, 1))
    return train_model(tmp_path_factory.mktemp("spellings"), request.param, TRAIN, test)


@pytest.fixture(scope="module")
def model(run):
    return zoo.load(run)


@pytest.fixture(scope="module")
def expected(model):
    return model.predict(apply_spellings(NEW_ROWS, TRAINING_SPELLINGS))


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    choices=st.fixed_dictionaries({name: st.integers(0, len(options) - 1) for name, options in SPELLINGS.items()}),
    container=st.sampled_from(["csv", "parquet", "xlsx", "pandas", "dicts"]),
)
def test_predict_is_the_same_in_every_type_and_spelling(model, expected, tmp_path_factory, choices, container):
    rows = apply_spellings(NEW_ROWS, choices)
    data = tmp_path_factory.mktemp("rows") / f"rows.{container}"
    if container == "csv":
        save_csv(rows, data)
    elif container == "parquet":
        pq.write_table(pa.Table.from_pandas(rows), data)
    elif container == "xlsx":
        rows.to_excel(data, index=False, engine="xlsxwriter")
    else:
        data = rows if container == "pandas" else rows.to_dict("records")
    np.testing.assert_array_equal(model.predict(data), expected)


def test_run_codes_a_respelled_test_file_like_training(run, expected):
    assert len(set(expected)) == len(NEW_ROWS)
    np.testing.assert_array_equal(np.concatenate([batch["click"] for batch in run.iter_test_predictions()]), expected)


@pytest.mark.parametrize(("column", "cell"), [("joined", "01/12/2023"), ("joined", "soon"), ("shop", "1.024")])
def test_predict_refuses_an_unreadable_cell_by_line(model, tmp_path, column, cell):
    rows = apply_spellings(NEW_ROWS, TRAINING_SPELLINGS).astype({column: str})
    rows.loc[5, column] = cell
    with pytest.raises(UserError, match=f"rows.csv, line 7: '{column}' holds '{cell}'"):
        model.predict(save_csv(rows, tmp_path / "rows.csv"))


@pytest.mark.parametrize("file_name", ["train", "test"])
def test_run_refuses_an_unreadable_date_by_line(tmp_path, file_name):
    tables = {"train": TRAIN.astype({"joined": str}), "test": NEW_ROWS.astype({"joined": str})}
    tables[file_name].loc[5, "joined"] = "2023-02-29"
    with pytest.raises(UserError, match=f"{file_name}.csv, line 7: 'joined' holds '2023-02-29'"):
        train_model(tmp_path, FEATURES, tables["train"], tables["test"])


def test_predict_refuses_a_nan_that_may_be_either_of_two_levels(tmp_path):
    model = zoo.load(train_model(tmp_path, {}, TRAIN.replace({"offer": {"A": "NA"}})))
    path = save_csv(NEW_ROWS.replace({"offer": {"A": "NA"}}), tmp_path / "rows.csv")
    np.testing.assert_array_equal(model.predict(pd.read_csv(path, keep_default_na=False)), model.predict(path))
    with pytest.raises(UserError, match=r"'offer' is NaN.*keep_default_na"):
        model.predict(pd.read_csv(path))


def test_missing_blanks_listed_cells_and_where_excludes_rows_without_a_time(tmp_path):
    columns = {
        "seen": ["2024-03-05 12:00", "", "never", "2024-03-06 00:00"],
        "born": ["3/5/55", "", "", "unknown"],
        "price": ["TBD", "1", "2", "-999.0"],
        "click": [0, 1, 0, 1],
    }
    missing = {"seen": ["never"], "born": ["unknown"], "price": ["TBD", "-999"]}
    data = {"train": columns, "label": "click", "time": "seen", "numeric": "price", "missing": missing}
    age = {"kind": "elapsed", "of": "born", "format": "%m/%d/%y", "until": "seen"}
    store = open_store(tmp_path, data | {"where": "seen IS NOT NULL"}, {"age": age})
    stored = store.load_columns(["age", "price"], create_split(store.table, "final", None, 0))
    assert decode_column(stored["age"]) == [(pd.Timestamp("2024-03-05") - pd.Timestamp("1955-03-05")).days + 0.5, None]
    assert decode_column(stored["price"]) == [None, None]
