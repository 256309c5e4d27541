"""Windowed sums of columns whose values span many orders of magnitude."""

import math
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.featurestore.stores import concatenate_column, create_final_split, open_store
from zoo_featurestore.errors import UserError
from zoo_featurestore.features.counts import Mean
from zoo_featurestore.features.fixed_point import find_bands, measure_magnitudes, to_fixed_point

SENTINEL = float(2**63)


class SingleUnitMean(Mean):
    """A kind that does not declare its linear sums."""

    linear_sums: ClassVar[tuple[int, ...]] = ()


def generate_sales(row_count=120):
    random = np.random.default_rng(0)
    return pd.DataFrame({
        "day": pd.Timestamp("2024-05-01") + pd.to_timedelta(np.arange(row_count) % 4, "D"),
        "shop": random.choice(["a", "b", "c"], row_count),
        "price": np.where(random.random(row_count) < 0.1, np.nan, random.integers(0, 5000, row_count) / 100),
        "label": np.arange(row_count) // 4 % 2,
    })  # fmt: skip


def compute_feature(directory, feature, train, threads=1, **data):
    data = {"train": train, "label": "label", "time": "day", "numeric": "price", **data}
    directory.mkdir(exist_ok=True)
    store = open_store(directory, data, {"result": feature}, threads)
    return concatenate_column(store.load_columns(["result"], create_final_split(store))["result"])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), max_size=30))
def test_bands_hold_each_value_once_precisely_and_without_overflow(numbers):
    values = np.array(numbers, np.float64)
    bands = find_bands(measure_magnitudes([values]))
    assert (np.sum([band.select(values) for band in bands], axis=0) == 1).all()
    for band in bands:
        selected = values[band.select(values)]
        multiples = to_fixed_point(selected, band.unit).to_pylist()
        assert sum(map(abs, multiples)) < 2**63
        for value, multiple in zip(selected, multiples, strict=True):
            assert math.isclose(multiple * band.unit, value, rel_tol=2**-22)


@pytest.mark.parametrize("window", ["all", "past", "other_periods"])
def test_mean_is_unaffected_by_huge_values_outside_its_key_and_window(tmp_path, window):
    sales = generate_sales()
    sales.loc[[2, 7, 11], "price"] = [SENTINEL, -1e250, 1e-200]
    feature = {"kind": "mean", "by": "shop", "of": "price", "window": window}
    expected = []
    for shop, day in zip(sales.shop, sales.day, strict=True):
        in_window = {"all": True, "past": sales.day < day, "other_periods": sales.day != day}[window]
        expected.append(sales.price[(sales.shop == shop) & in_window].mean())
    results = [compute_feature(tmp_path / str(threads), feature, sales, threads) for threads in (1, 2)]
    np.testing.assert_allclose(results[0], expected, rtol=1e-9)
    assert results[0].tobytes() == results[1].tobytes()


def test_mean_is_unaffected_by_a_huge_value_in_the_test_rows(tmp_path):
    sales = generate_sales()
    test = sales.head(3).drop(columns="label").assign(day=pd.Timestamp("2024-05-09"), price=SENTINEL)
    means = compute_feature(tmp_path, {"kind": "mean", "by": "shop", "of": "price"}, sales, test=test)
    np.testing.assert_allclose(means[-3:], sales.groupby("shop").price.mean()[test.shop], rtol=1e-9)


def test_single_unit_kind_refuses_a_value_that_would_round_the_others_away(tmp_path):
    sales = generate_sales()
    sales.loc[2, "price"] = SENTINEL
    with pytest.raises(UserError, match=r"'price' holds a value of magnitude 9.22337e\+18"):
        compute_feature(tmp_path, SingleUnitMean(by=("shop",), of="price"), sales)


def test_likelihood_refuses_a_weight_that_would_round_the_others_away(tmp_path):
    sales = generate_sales().assign(weight=1.0)
    sales.loc[2, "weight"] = 1e14
    with pytest.raises(UserError, match="weight"):
        compute_feature(tmp_path, {"kind": "likelihood", "by": "shop"}, sales, weight="weight")
