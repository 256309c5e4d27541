"""The keys of the stored format. A Python name may change; a key listed here may not, or stored models stop loading."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from zoo.artifacts.held_out_rows import HeldOutMetadata
from zoo.artifacts.manifest import read_manifest, write_manifest
from zoo.artifacts.model_config import ModelConfig
from zoo.artifacts.model_records import EnsembleRecord, RunSummary
from zoo.artifacts.profile import ProfileRecord
from zoo.artifacts.run import Run
from zoo.artifacts.stored_model import get_step_class
from zoo_featurestore.dataset.schema import DataSpec, LabelExpression
from zoo_featurestore.events.plan_storage import deserialize_plan, serialize_plan
from zoo_featurestore.events.schema import EventsSpec, NestedEventsSpec, TableSpec
from zoo_featurestore.readers.schema import TimeSpec

STEP_KEYS = {
    "sql": "expr",
    "block": "of",
    "crosses": "of top evidence",
    "segments": "by of",
    "bins": "of bins",
    "clock": "of part",
    "elapsed": "of format until",
    "ordinal": "of",
    "count": "by window last spans",
    "unique": "by window last spans of",
    "mean": "by window last spans of",
    "since": "by window last spans time",
    "rare": "of below window",
    "seen": "by of window top",
    "likelihood": "by window last spans smoothing jumps alpha",
    "history": "by window last spans time length",
    "activity": "events by overall each_period recent windows actions",
    "visited": "events by of action least top",
    "favourite": "events by of action least",
    "similar": "events by top action",
    "event timeline": "events by",
    "side table": "table",
    "side column": "table column",
    "bag": "events by of",
    "model": "model folds of sorted",
    "leaves": "model folds of sorted",
    "fields input": "of numbers multi min_count bins",
    "binned input": "of multi bins max_levels",
    "sparse input": "of numbers multi min_count knots",
    "bags input": "of bag min_count",
}
FILE_KEYS = "format names aliases separator decimal encoding sheet time numeric multi missing"
SPEC_KEYS = {
    DataSpec: f"{FILE_KEYS} label positive trials id prediction categorical ignore group weight where context_label "
    "negative_rate last_periods",
    EventsSpec: f"{FILE_KEYS} file action actions cutoff row_time nested ignore where retime smallest",
    TableSpec: f"{FILE_KEYS} file key columns",
    TimeSpec: "column format period zone",
    NestedEventsSpec: "column fields separator field_separator",
    LabelExpression: "expr",
}
RUN_KEYS = (
    "name run_id plugin recipe created params validation fingerprints logloss auc calibration constant_logloss mean "
    "metric train_rows epochs train_seconds steps curves importance members weights"
)
MODEL_CONFIG_KEYS = "plugin params seed seeds keep_negatives negative_rate input encoder sort_by"
PLAN_KEYS = "walks reads ratios reaches periods slots weights shape"


def get_stored_keys(settings_class):
    """Return the keys under which `settings_class` is stored: a renamed field keeps its key as an alias."""
    return {field.alias or name for name, field in settings_class.model_fields.items()}


def make_distinct_values(keys):
    return {key: index for index, key in enumerate(keys.split())}


@pytest.mark.parametrize("kind", STEP_KEYS)
def test_step_kind_keeps_its_stored_keys(kind):
    assert get_stored_keys(get_step_class(kind)) >= set(STEP_KEYS[kind].split())


@pytest.mark.parametrize("spec_class", SPEC_KEYS)
def test_spec_keeps_its_stored_keys(spec_class):
    assert get_stored_keys(spec_class) >= set(SPEC_KEYS[spec_class].split())


def test_run_round_trips_through_its_stored_keys(tmp_path):
    stored = make_distinct_values(f"{RUN_KEYS} parent")
    write_manifest(tmp_path / "run.json", stored)
    run = Run.open(tmp_path)
    assert set(run.serialize().values()) == {value for value in vars(run).values() if not isinstance(value, Path)}
    replace(run, name="renamed").write_manifest_file(tmp_path)
    assert read_manifest(tmp_path / "run.json") == stored | {"name": "renamed"}


def test_model_config_round_trips_through_its_stored_keys():
    stored = make_distinct_values(MODEL_CONFIG_KEYS)
    assert ModelConfig.deserialize(stored).serialize() == stored


def test_plan_round_trips_through_its_stored_keys():
    stored = {key: np.array(value) for key, value in make_distinct_values(PLAN_KEYS).items()}
    assert serialize_plan(deserialize_plan(stored)) == stored


@pytest.mark.parametrize(
    ("record_class", "keys"),
    [
        (EnsembleRecord, "output plugin params members factor state"),
        (RunSummary, "name run_id plugin logloss auc mean recipe metric"),
        (HeldOutMetadata, "group segments folds identity header latest expanding aggregated"),
    ],
)
def test_record_round_trips_through_its_stored_keys(record_class, keys):
    stored = make_distinct_values(keys)
    assert record_class.deserialize(stored).serialize() == stored


def test_profile_round_trips_through_its_stored_keys():
    column = make_distinct_values("names levels training validation test") | {"magnitude": {"max": 2.5, "test": [1, 3]}}
    stored = make_distinct_values("segments digests rows") | {"bins": {"price": column}}
    assert ProfileRecord.deserialize(stored).serialize() == stored
