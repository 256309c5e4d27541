"""The event index, built without rows or labels."""

import subprocess
import sys

import numpy as np
import pandas as pd

from tests.featurestore.event_logs import LOG, generate_log
from zoo_featurestore.events import index
from zoo_featurestore.events.log import EventLog
from zoo_featurestore.events.log_schema import EventCodebook
from zoo_featurestore.events.queries import EventIndex
from zoo_featurestore.events.records import EPOCH, TIME
from zoo_featurestore.events.schema import EventsSpec
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.storage.array_file import PackWriter
from zoo_featurestore.storage.cache import Cache

IMPORT_SCRIPT = """
import importlib, pkgutil, sys
from zoo_featurestore import events
for module in pkgutil.iter_modules(events.__path__, "zoo_featurestore.events."):
    importlib.import_module(module.name)
print(*{name.split(".")[1] for name in sys.modules if name.startswith("zoo_featurestore.")})
"""


def test_index_sorts_an_unlabelled_log_by_key_and_time(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "EVENTS_PER_BLOCK", 150)
    events = generate_log(0)
    events.to_csv(tmp_path / "log.csv", index=False)
    runtime = Runtime.from_limits(1, 1 << 30)
    log = EventLog(EventsSpec.parse(LOG, "events"), tmp_path, Cache(tmp_path, tmp_path, print), runtime)
    with PackWriter(tmp_path) as writer:
        index.EventIndexBuilder(log, "user").write_index(writer, runtime.memory.budget_bytes)
        state = writer.publish(tmp_path / "index.state")

    codebook = EventCodebook(state)
    records = np.concatenate(list(EventIndex(state).iter_blocks()))
    codes = records[:, codebook.schema.get_field("user")].copy()
    users = codebook.load_dictionary("user").get_texts(codes).to_pylist()
    times = pd.to_datetime(records[:, TIME].astype(np.int64) + EPOCH, unit="s")
    groups = events[events["user"] != ""].groupby("user", sort=False)["at"]
    assert list(zip(users, times, strict=True)) == [(user, time) for user, group in groups for time in sorted(group)]
    assert state.get_chunk_count("blocks") > 1


def test_events_package_imports_no_higher_layer():
    result = subprocess.run([sys.executable, "-c", IMPORT_SCRIPT], capture_output=True, text=True, check=True)
    packages = set(result.stdout.split())
    assert "events" in packages
    assert not packages & {"dataset", "features", "graph"}
