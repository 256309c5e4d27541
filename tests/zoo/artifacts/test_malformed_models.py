"""A stored model with valid checksums but malformed content is refused at load."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import xxhash

import zoo
from zoo.artifacts.manifest import read_manifest, write_manifest
from zoo_featurestore.storage.array_file import MAGIC, CorruptFileError, Pack, PackWriter

ARCHIVE_PATH = Path(__file__).parents[1] / "stored" / "format-1-complete.tar.xz"
INT32_MAX = 2**31 - 1


@pytest.fixture(scope="module")
def export_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(root, [member for member in archive if member.name.count("/") < 3], filter="data")
    return root


def find_array_file(directory, owner):
    """Return the path of the array file of `owner`: a step kind, or "table", "table rows", "split" or "profile"."""
    for source in read_manifest(directory / "model.json")["sources"]:
        pipeline = source["pipeline"]
        names = {step["kind"]: step["state"] for step in pipeline["steps"].values()}
        names |= {"table": pipeline["table"], "split": pipeline["split"], "profile": source["profile"]}
        names["table rows"] = pipeline["table"].replace(".state", ".rows")
        if owner in names:
            return directory / names[owner]
    raise AssertionError(f"no step of kind {owner}")


def rewrite_array(path, array_name, transform):
    """Rewrite the file at `path`, with `transform` applied to each chunk of `array_name`. None removes the array."""
    pack = Pack.open(path)
    assert array_name in pack
    with PackWriter(path.parent) as writer:
        writer.meta = pack.meta
        for name in pack:
            for chunk in pack.iter_chunks(name):
                if name != array_name:
                    writer.add(name, chunk)
                elif transform:
                    writer.add(name, transform(chunk))
        writer.publish(path)


def fill_with_maximum(array):
    return np.full_like(array, min(INT32_MAX, np.iinfo(array.dtype).max))


def truncate_array(array):
    return array[:-1]


def cast_to_float(array):
    return array.astype(np.float64)


def reverse_array(array):
    return array[::-1]


@pytest.mark.parametrize(
    ("case", "owner", "array_name", "transform"),
    [
        ("row_time", "table", "site/dictionary/starts", fill_with_maximum),
        ("row_time", "table", "site/dictionary/starts", cast_to_float),
        ("row_time", "table", "site/dictionary/data", truncate_array),
        ("row_time", "table", "site/dictionary/data", fill_with_maximum),
        ("row_time", "table", "site/dictionary/data", None),
        ("row_time", "profile", "site", fill_with_maximum),
        ("row_time", "profile", "site", truncate_array),
        ("row_time", "side table", "cells/region", fill_with_maximum),
        ("row_time", "side table", "cells/size", truncate_array),
        ("row_time", "side table", "starts", reverse_array),
        ("cutoff", "event timeline", "blocks", fill_with_maximum),
        ("cutoff", "event timeline", "blocks", truncate_array),
        ("cutoff", "event timeline", "blocks", reverse_array),
        ("cutoff", "event timeline", "starts", reverse_array),
        ("cutoff", "event timeline", "bounds", fill_with_maximum),
        ("cutoff", "event timeline", "log/slots", fill_with_maximum),
        ("cutoff", "similar", "nearest", fill_with_maximum),
        *(
            ("cutoff", "similar", name, fill_with_maximum)
            for name in ("walks", "reads", "ratios", "periods", "slots", "shape")
        ),
        ("cutoff", "similar", "reaches", truncate_array),
        ("cutoff", "similar", "weights", None),
        ("cutoff", "favourite", "ranks", truncate_array),
        ("cutoff", "bags input", "mean", truncate_array),
        ("history", "split", "period", fill_with_maximum),
        ("history", "split", "role", truncate_array),
        ("history", "table rows", "site/codes", fill_with_maximum),
        ("history", "table rows", "tags/lengths", fill_with_maximum),
        ("history", "table rows", "tags/values", lambda array: array.astype(np.float16)),
    ],
)
def test_load_refuses_array_of_wrong_shape_dtype_or_range(export_root, tmp_path, case, owner, array_name, transform):
    directory = shutil.copytree(export_root / case / "export", tmp_path / "export")
    rewrite_array(find_array_file(directory, owner), array_name, transform)
    with pytest.raises(CorruptFileError, match="damaged"):
        zoo.load(directory)


@pytest.mark.parametrize(
    "edit",
    [
        lambda manifest: manifest.pop("about"),
        lambda manifest: manifest.update(sources=[]),
        lambda manifest: manifest.update(output="absent"),
        lambda manifest: manifest["packs"].append("../outside.state"),
        lambda manifest: manifest["packs"].remove(manifest["sources"][0]["profile"]),
        lambda manifest: manifest["sources"][0]["pipeline"]["raw"].pop(),
        lambda manifest: manifest["sources"][0]["data"].update(numeric=["site"]),
        lambda manifest: manifest["ensembles"][0].update(members={"lr": "absent"}),
    ],
)
def test_load_refuses_malformed_manifest(export_root, tmp_path, edit):
    directory = shutil.copytree(export_root / "cutoff" / "export", tmp_path / "export")
    manifest = read_manifest(directory / "model.json")
    edit(manifest)
    write_manifest(directory / "model.json", manifest)
    with pytest.raises(CorruptFileError, match="damaged"):
        zoo.load(directory)


def write_array_file(path, chunk):
    """Write an array file with 16 bytes of data, whose index describes them as `chunk`."""
    index = json.dumps({"format": 1, "meta": {}, "chunks": {"values": [chunk]}}).encode()
    content = MAGIC + bytes(16) + index + len(index).to_bytes(8, "little")
    path.write_bytes(content + xxhash.xxh3_128_digest(content))
    return path


@pytest.mark.parametrize(
    "chunk",
    [
        [8, [3], "<i8", "<i8"],
        [-8, [2], "<i8", "<i8"],
        [8, [-1, -2], "<i8", "<i8"],
        [8, [2.0], "<i8", "<i8"],
        [8, [2], "|O", "|O"],
        [8, [2], "|O", "<i8"],
        [8, [2], "int65", "int65"],
        [8, [2]],
    ],
)
def test_array_file_refuses_chunk_that_is_outside_its_data_or_not_a_plain_array(tmp_path, chunk):
    assert Pack.open(write_array_file(tmp_path / "valid", [8, [2], "<i8", "<i8"]))["values"].tolist() == [0, 0]
    with pytest.raises(CorruptFileError, match="index is malformed"):
        Pack.open(write_array_file(tmp_path / "malformed", chunk))
