"""The array file format."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from zoo_featurestore.storage.array_file import CorruptFileError, Pack, PackWriter


@settings(max_examples=80, derandomize=True, deadline=None)
@given(values=arrays(st.sampled_from([np.int32, np.int64, np.float32, np.float64]), 1500))
def test_pack_narrowing_is_lossless(tmp_path_factory, values):
    directory = tmp_path_factory.mktemp("pack")
    with PackWriter(directory) as writer:
        writer.add("values", values, narrow=True)
        writer.publish(directory / "pack")
    np.testing.assert_array_equal(Pack.open(directory / "pack")["values"], values, strict=True)


def test_pack_detects_any_modified_byte_or_truncation(tmp_path):
    with PackWriter(tmp_path) as writer:
        writer.add("values", np.arange(4))
        content = writer.publish(tmp_path / "pack").path.read_bytes()
    for offset in range(len(content)):
        for corrupted in (content[:offset], content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]):
            (tmp_path / "pack").write_bytes(corrupted)
            with pytest.raises(CorruptFileError):
                Pack.open(tmp_path / "pack")
