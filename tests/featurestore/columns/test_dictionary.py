"""Dictionary encoding, against a Python dict."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zoo_featurestore.columns.dictionary import Dictionary, OverlayDictionary

TEXTS = st.lists(st.text("ab\0é", max_size=20) | st.sampled_from(["", "12345678", "123456789"]), max_size=30)


def encode_by_first_occurrence(keys, expected_codes):
    return [expected_codes.setdefault(key, len(expected_codes)) for key in keys]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(first=TEXTS, second=TEXTS)
def test_dictionary_encodes_by_first_occurrence_before_and_after_serialization(first, second):
    dictionary, expected_codes, sliced = Dictionary(), {}, pa.array(["cut off", *second])[1:]
    assert dictionary.add(pa.array(first, pa.string())).tolist() == encode_by_first_occurrence(first, expected_codes)
    stored = Dictionary.from_arrays({name: array.copy() for name, array in dictionary.to_arrays().items()})
    assert stored.find(sliced).tolist() == [expected_codes.get(text, -1) for text in second]
    for extended in (OverlayDictionary(stored), dictionary):
        codes = extended.add(sliced)
        assert codes.tolist() == encode_by_first_occurrence(second, expected_codes)
        assert extended.get_texts(codes).to_pylist() == second


@pytest.mark.parametrize("members", [1, 2, 3])
def test_dictionary_keeps_tuple_codes_when_resized(members):
    tuples = np.random.default_rng(0).integers(0, round(60_000 ** (1 / members)), (90_000, members), np.int32)
    dictionary = Dictionary(4 * members)
    codes = np.concatenate([dictionary.add(chunk) for chunk in np.split(tuples, [1, 500, 40_000])])
    assert codes.tolist() == encode_by_first_occurrence(map(bytes, tuples), {})
    assert (Dictionary.from_arrays(dictionary.to_arrays()).find(tuples) == codes).all()
