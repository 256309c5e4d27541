"""The content-addressed cache."""

from tests.featurestore.stores import decode_column, open_store
from zoo_featurestore.dataset.split import create_split


def compute_counts(directory, window="all"):
    data = {"train": {"x": list("aabac"), "y": [0, 1, 0, 1, 1]}, "label": "y"}
    store = open_store(directory, data, {"n": {"kind": "count", "by": "x", "window": window}})
    return decode_column(store.load_columns(["n"], create_split(store.table, "final", None, 0))["n"])


def test_cache_rebuilds_corrupt_files(tmp_path, capsys):
    compute_counts(tmp_path)
    for path in (tmp_path / "cache").iterdir():
        path.write_bytes(path.read_bytes().replace(b"\0", b"\1", 1))
    assert compute_counts(tmp_path) == [3, 3, 1, 3, 1]
    assert "Rebuilding" in capsys.readouterr().out


def test_cache_builds_only_changed_entries(tmp_path):
    def list_cached_files(window):
        compute_counts(tmp_path, window)
        return {(path.name, path.stat().st_ino) for path in (tmp_path / "cache").iterdir()}

    first = list_cached_files("all")
    assert list_cached_files("all") == first
    assert len({name.partition(".")[0] for name, _ in list_cached_files("other_periods") - first}) == 1
