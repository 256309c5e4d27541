"""Cross selection, segments, seen values, target encoding spans, and numbers parsed from text."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.featurestore.stores import concatenate_column, create_final_split, decode_column, open_store
from tests.zoo.logs import generate_click_log
from zoo_featurestore.features.cross_selection import PRIOR_VARIANCE, _score_cross, select_crosses


def compute_feature(directory, table, definition, **data):
    store = open_store(directory, {"train": table, "label": "y", **data}, {"f": definition})
    return store.load_columns(["f"], create_final_split(store))


def generate_crossed_codes(seed, *crosses, row_count=8000):
    random = np.random.default_rng(seed)
    codes = random.integers(6, size=(7, row_count), dtype=np.int32)
    score = sum(random.normal(0, 0.6, 6)[column] for column in codes)
    score = score + sum(random.normal(0, 1, [6] * len(cross))[tuple(codes[list(cross)])] for cross in crosses)
    return codes, (random.logistic(size=row_count) < score - 1).astype(float), np.arange(row_count + 1)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 1000), st.integers(2, 60), st.integers(1, 20))
def test_score_cross_matches_its_formula(seed, rows, span_length):
    random = np.random.default_rng(seed)
    codes = random.integers(3, size=(2, rows), dtype=np.int32)
    r = random.normal(size=rows)  # residuals
    h = random.random(rows)  # second derivatives
    is_same_cell = (codes[:, :, None] == codes[:, None]).all(axis=0)
    spans = np.arange(rows) // span_length
    span_starts = np.append(np.arange(0, rows, span_length), rows)
    w = (is_same_cell & (spans[:, None] < spans)) / (1 + PRIOR_VARIANCE * is_same_cell @ h) ** 2
    cells = np.zeros((1 << 18, 4))
    actual = _score_cross(
        codes, np.array([0, 1]), span_starts, r, h, np.full(rows, 0.5), cells, np.empty(rows, np.int32)
    )
    assert actual == pytest.approx((r @ w @ r + 0.5 * h @ w @ h) / np.sqrt(h @ w**2 @ h + 1e-12)) and not cells.any()


def test_select_crosses_finds_generated_pairs_and_triples():
    assert {(0, 3), (2, 5), (0, 3, 6)} <= set(
        list(select_crosses(*generate_crossed_codes(0, (0, 3), (2, 5), (0, 3, 6)), 3.5))[:5]
    )


@pytest.mark.parametrize("seed", range(3))
def test_select_crosses_ignores_additive_columns(seed):
    assert not list(select_crosses(*generate_crossed_codes(seed), 3.5))


def test_select_crosses_ignores_an_effect_that_lasts_one_span():
    random = np.random.default_rng(0)
    codes = random.integers(10, size=(3, 8000), dtype=np.int32)
    spans = np.arange(8000) // 2000
    score = random.normal(0, 1, (4, 10, 10))[spans, codes[0], codes[1]] + random.normal(0, 1, (10, 10))[*codes[1:]]
    labels = (random.logistic(size=8000) < score).astype(float)
    assert (0, 1) in select_crosses(codes, labels, np.arange(8001), 3.5)
    assert list(select_crosses(codes, labels, np.arange(0, 8001, 2000), 3.5)) == [(1, 2)]


def test_select_crosses_skips_a_cross_with_the_cells_of_a_selected_one():
    codes, labels, span_starts = generate_crossed_codes(0, (0, 1))
    assert len(list(select_crosses(np.array([codes[0], codes[1], 5 - codes[1]]), labels, span_starts, 1e-9))) == 1


def test_crosses_combine_a_number_by_value(tmp_path):
    codes, label, _ = generate_crossed_codes(0, (0, 1))
    table = pd.DataFrame({"a": codes[0], "b": np.array([np.nan, -1, 0, 0.5, 2, 1e9])[codes[1]], "y": label})
    actual = concatenate_column(
        compute_feature(tmp_path, table, {"kind": "crosses", "of": ["a", "b"]}, numeric="b")["f_a+b"]
    )
    assert actual.tolist() == pd.factorize(6 * codes[0] + codes[1])[0].tolist()


def test_segments_share_no_category(tmp_path):
    table = pd.DataFrame({"s": list("aabba"), "c": list("xyxxx"), "y": [0, 1, 0, 1, 0]})
    assert concatenate_column(
        compute_feature(tmp_path, table, {"kind": "segments", "by": "s", "of": "c"})["f_c"]
    ).tolist() == [
        0,
        1,
        2,
        2,
        0,
    ]


@pytest.mark.parametrize("window", ["past", "other_periods"])
def test_seen_holds_the_values_of_the_window(tmp_path, window):
    table = generate_click_log(400).rename(columns={"click": "y"})
    definition = {"kind": "seen", "by": "user", "of": "site", "window": window, "top": 100}
    actual = decode_column(compute_feature(tmp_path, table, definition, time="when")["f"])
    code = pd.factorize(table.site)[0]
    day = table.when.dt.day
    for row, pairs in enumerate(actual):
        is_in_window = day < day[row] if window == "past" else day != day[row]
        assert sorted(int(text) for text, _ in pairs) == sorted(
            set(code[is_in_window & (table.user == table.user[row])])
        )


def test_target_encoding_spans_merge_adjacent_periods(tmp_path):
    table = generate_click_log(600).rename(columns={"click": "y"})
    definition = {"kind": "likelihood", "by": "ad", "smoothing": 0, "spans": 3}
    span = (table.when.dt.day - 1) // 2
    expected = [
        table.y[(table.ad == ad) & (span != row_span)].mean() for ad, row_span in zip(table.ad, span, strict=True)
    ]
    np.testing.assert_allclose(
        concatenate_column(compute_feature(tmp_path, table, definition, time="when")["f"]), expected, 1e-6
    )


def test_ordinal_and_elapsed_parse_text_as_numbers(tmp_path):
    dates = {"at": ["2024-03-05 12:00"] * 3, "joined": ["01/03/2024", "", "soon"]}
    table = pd.DataFrame({"code": ["007", "x1", ""], "y": [0, 1, 0]} | dates)
    ordinal = compute_feature(tmp_path, table, {"kind": "ordinal", "of": "code"}, missing={"code": ["x1"]})
    assert decode_column(ordinal["f"]) == [7, None, None]
    definition = {"kind": "elapsed", "of": "joined", "format": "%d/%m/%Y", "until": "at"}
    assert decode_column(
        compute_feature(tmp_path, table, definition, time="at", missing={"joined": ["soon"]})["f"]
    ) == [4.5, None, None]
