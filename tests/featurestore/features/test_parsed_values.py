"""The `ordinal` kind on codes that are not numbers."""

import numpy as np
import pyarrow as pa
import pytest

from tests.featurestore.stores import create_final_split, decode_column, open_store
from zoo_featurestore.errors import UserError
from zoo_featurestore.features.parsed_values import Ordinal, ParsingSettings


def compute_ordinals(directory, last_code, **keys):
    data = {"train": {"code": ["17", "", "1024", last_code], "click": [0, 1, 0, 1]}, "label": "click"}
    store = open_store(directory, data, {"order": {"kind": "ordinal", "of": "code", **keys}})
    return decode_column(store.load_columns(["order"], create_final_split(store))["order"])


@pytest.mark.parametrize("code", ["A17", "12-34", "1.2.3"])
def test_ordinal_is_missing_for_a_non_numeric_code_on_request(tmp_path, code):
    assert compute_ordinals(tmp_path, code, non_numeric="missing") == [17, None, 1024, None]


def test_ordinal_refuses_a_non_numeric_code_by_default(tmp_path):
    with pytest.raises(UserError, match=r"holds 'A17'.*non_numeric"):
        compute_ordinals(tmp_path, "A17")


def test_ordinal_refuses_a_number_with_the_other_decimal_mark(tmp_path):
    with pytest.raises(UserError, match="holds '1,5'"):
        compute_ordinals(tmp_path, "1,5", non_numeric="missing")


def test_ordinal_is_missing_for_a_non_numeric_code_under_a_format_1_state():
    parsed = Ordinal(of="code").parse_texts(pa.array(["17", "A17"]), ParsingSettings.deserialize({}))
    np.testing.assert_array_equal(parsed.values, [17, np.nan])
    assert not parsed.invalid.any()
