"""A text that a dictionary lacks matches the level with the same value, and no other."""

import base64
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from zoo_featurestore.columns.dictionary import Dictionary
from zoo_featurestore.readers import cells
from zoo_featurestore.readers.level_matching import MAX_INDEXED_LEVELS, LevelMatcher


def find_levels(levels, texts, **options):
    dictionary = Dictionary()
    dictionary.add(pa.array(levels))
    codes = LevelMatcher(dictionary, **options).find(pa.array(texts))
    return [levels[code] if code >= 0 else None for code in codes]


@pytest.mark.parametrize("repeats", [1, 100])
@pytest.mark.parametrize(
    ("levels", "text", "expected"),
    [
        (["Paris", "Oslo"], "PARIS", "Paris"),
        (["Paris", "Oslo"], "Ｐａｒｉｓ", "Paris"),
        (["Paris", "paris", "Oslo"], "PARIS", None),
        (["Paris", "paris", "Oslo"], "paris", "paris"),
        (["Paris", "paris", "Oslo"], "OSLO", "Oslo"),
        (["New York", "NEW YORK"], "New\u00a0York", "New York"),
        (["New\u00a0York"], "new  york", "New\u00a0York"),
        (["Straße"], "STRASSE", "Straße"),
        (["PayPal", "iOS"], "PAYPAL", "PayPal"),
        (["PayPal", "iOS"], "ios", "iOS"),
        (["aB3xQ", "Zk9Lm"], "Ab3Xq", None),
        (["true", "false", ""], "1", "true"),
        (["0", "1"], "No", "0"),
        (["Y", "N"], "true", "Y"),
        (["Yes", "No", "No phone"], "false", "No"),
        (["0", "1", "2"], "true", None),
        (["F", "M"], "0", None),
        (["1", "true", "0"], "yes", None),
        (["0E-10", "1.5000"], "0", "0E-10"),
        (["0E-10", "1.5000"], "1.5", "1.5000"),
        (["0.00001", "2.5"], "1e-05", "0.00001"),
        (["0.00001", "2.5"], "2,50", "2.5"),
        (["1018", "7"], "1,018", "1018"),
        (["1018", "7"], "1.018", "1018"),
        (["1018", "0.5"], "1.018", None),
        (["100", "7"], "1e2", None),
        (["100", "7"], "007", None),
        (["02134", "90210"], "2134", "02134"),
        (["007", "12"], "7", None),
        (["2024-01-05"], "2024-01-05T00:00:00.000", "2024-01-05"),
        (["2024-01-05"], "5 Jan 2024", "2024-01-05"),
        (["2024-01-05T10:00:00+01:00"], "2024-01-05 09:00:00Z", "2024-01-05T10:00:00+01:00"),
        (["2024-01-05 09:00:00"], "2024-01-05 09:00:00Z", None),
        (["16/06/2024", "01/02/2024"], "2024-02-01", "01/02/2024"),
        (["06/16/2024 09:30", "01/02/2024 10:00"], "1/2/24 10:00", "01/02/2024 10:00"),
        (["01/02/2024", "01/03/2024"], "2024-02-01", None),
        (["9:30"], "09:30:00", "9:30"),
        (["None", "A"], "", "None"),
        (["", "a"], "nan", ""),
        (["", "A"], "NULL", ""),
        (["NA", "None"], "", None),
        (["", "NA"], "None", None),
    ],
)
def test_matcher_finds_the_equivalent_level(levels, text, expected, repeats):
    assert find_levels(levels, [text] * repeats) == [expected] * repeats


def test_matcher_never_matches_an_empty_join_key():
    assert find_levels(["NA", "FR"], ["", "fr"], match_nulls=False) == [None, "FR"]


def test_matcher_ignores_levels_past_level_count():
    assert find_levels(["true", "false", "2", "Lyon"], ["1", "Lyon", "LYON"], level_count=2) == ["true", "Lyon", None]


@pytest.mark.parametrize("level_count", [200, MAX_INDEXED_LEVELS + 1])
def test_matcher_ignores_case_in_uuids_but_not_in_base64(level_count):
    random = np.random.default_rng(0)
    content = random.bytes(16 * level_count)
    keys = [content[start : start + 16] for start in range(0, len(content), 16)]
    uuids = [str(uuid.UUID(bytes=key)) for key in keys]
    assert find_levels(uuids, [text.upper() for text in uuids[:100]]) == uuids[:100]
    tokens = [base64.b64encode(key).decode() for key in keys]
    assert set(find_levels(tokens, [text.lower() for text in tokens[:100]])) == {None}


def test_texts_formats_decimals_without_exponent_or_trailing_zeros():
    column = pa.array([*map(Decimal, ("0", "1.5", "100", "0.0000001")), None], pa.decimal128(38, 10))
    assert cells.read_texts(column).to_pylist() == ["0", "1.5", "100", "0.0000001", ""]
    assert cells.read_labels(pa.array([Decimal(0), Decimal(1)], pa.decimal128(38, 10))).tolist() == [0, 1]
