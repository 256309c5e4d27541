"""Small random logs, a store over them, and pandas reference implementations of the measures."""

import json

import numpy as np
import pandas as pd

from tests.featurestore.stores import concatenate_column, open_store
from zoo_featurestore.dataset.split import create_split
from zoo_featurestore.features import builtin, events
from zoo_featurestore.graph.export import describe_pipeline
from zoo_featurestore.graph.pipeline import Pipeline
from zoo_featurestore.graph.stored_pipeline import StoredPipeline
from zoo_featurestore.readers.raw_batch import iter_raw_batches
from zoo_featurestore.readers.schema import FileSpec
from zoo_featurestore.readers.typed_sources import FrameSource
from zoo_featurestore.storage.array_file import Pack

KINDS = builtin.KINDS | events.KINDS
START = pd.Timestamp("2024-01-20")
DAY = pd.Timedelta(days=1)
DATA = {"train": "rows.csv", "label": "y"}
LOG = {"file": "log.csv", "time": {"column": "at", "period": "month"}, "action": "did", "numeric": ["paid"]}


def generate_log(seed, size=600, user_count=12):
    rng = np.random.default_rng(seed)
    log = pd.DataFrame({"user": rng.integers(0, user_count, size), "shop": rng.integers(0, 7, size) ** 2 // 5}).astype(
        str
    )
    log["item"] = np.where(rng.random(size) < 0.1, "", rng.integers(5, 25, size).astype(str))
    log["did"] = rng.choice(["buy", "view", ""], size, p=[0.3, 0.65, 0.05])
    log["paid"] = np.where(rng.random(size) < 0.2, np.nan, rng.integers(-40, 400, size) / 4)
    log["at"] = START + pd.to_timedelta(rng.integers(0, 70 * 24, size), "h")
    log.loc[rng.random(size) < 0.02, "user"] = ""
    return log


def generate_rows(seed, size=30, user_count=12):
    """Some keys are empty or not in the log, and some times precede it."""
    rng = np.random.default_rng([seed, 1])
    rows = pd.DataFrame({"user": rng.integers(0, user_count + 2, size), "shop": rng.integers(0, 8, size)}).astype(str)
    rows.loc[0, "user"] = ""
    return rows.assign(now=START + pd.to_timedelta(rng.integers(-48, 69 * 24, size), "h"), y=np.arange(size) % 2)


def open_event_store(directory, rows, log, features, spec=(), data=(), **runtime):
    """Return a store over `rows` and `log`. `spec` and `data` override `LOG` and `DATA`; None removes a log key."""
    directory.mkdir(exist_ok=True)
    rows.to_csv(directory / "rows.csv", index=False)
    if log is not None:
        log.to_csv(directory / "log.csv", index=False)
    default_cutoff = {} if "row_time" in spec else {"cutoff": "end"}
    spec = {key: value for key, value in (LOG | default_cutoff | dict(spec)).items() if value is not None}
    parsed = {name: _parse_feature(name, definition, spec) for name, definition in features.items()}
    time_keys = {"time": "now"} if "row_time" in spec else {}
    return open_store(directory, DATA | time_keys | dict(data), parsed, **runtime)


def _parse_feature(name, definition, spec):
    if not isinstance(definition, dict):
        return definition
    parameters = {"events": spec} | definition
    return KINDS[parameters.pop("kind", "activity")].parse(parameters, name)


def _decode_values(values, dictionary):
    if dictionary is None:
        return values
    if isinstance(values, np.ndarray):
        return dictionary.get_texts(values).to_pylist()
    return [dictionary.get_texts(row).to_pylist() for row in np.split(values.levels, values.starts[1:-1])]


def materialize_frame(store, names, split=None):
    """Return the decoded columns of the features `names` of `store`, on `split` or else on all training rows."""
    columns = store.load_columns(names, split or create_split(store.table, None, None, 0))
    return pd.DataFrame(
        {name: _decode_values(concatenate_column(column), column.load_dictionary()) for name, column in columns.items()}
    )


def export_pipeline(store, names):
    """Return a function of new rows that uses only the stored description and states, and that description as JSON."""
    split = create_split(store.table, None, None, 0)
    columns = list(store.load_columns(names, split))
    description = json.dumps(describe_pipeline(store, names, split, KINDS).serialize())
    stored = StoredPipeline.deserialize(json.loads(description))
    pipeline = Pipeline(stored, KINDS.__getitem__, lambda name: Pack.open(store.cache.directory / name))
    spec = FileSpec(time=store.time)

    def transform_rows(rows):
        part = pipeline.transform_batch(next(iter_raw_batches(FrameSource(rows, spec), pipeline.raw_columns)))
        return pd.DataFrame({name: _decode_values(part[name], pipeline.dictionaries.get(name)) for name in columns})

    return transform_rows, description


def select_matching_events(log, row, by, now):
    return log[(log["at"] < now) & np.all([(log[key] == row[key]) & (row[key] != "") for key in by], axis=0)]


def divide_or_zero(numerator, denominator):
    return numerator / denominator if denominator else 0


def compute_reference_measures(events, now, action_log):
    """Return every overall measure of `events` at `now`. `action_log` is the log's events of the same action."""
    ages = (now - events["at"]) / DAY
    items = events[events["item"] != ""]
    counts = items.groupby("item").size()
    by_item = items["at"].dt.floor("D").groupby(items["item"])
    values = {
        "count": len(events),
        "days": events["at"].dt.date.nunique(),
        "periods": events["at"].dt.month.nunique(),
        "first": ages.max(),
        "last": ages.min(),
        "span": ages.max() - ages.min() + 1,
        "age": ages.mean(),
        "distinct_item": len(counts),
        "days_over_1_item": (by_item.nunique() > 1).sum(),
        "days_over_3_item": (by_item.nunique() > 3).sum(),
        "periods_over_1_item": (items["at"].dt.month.groupby(items["item"]).nunique() > 1).sum(),
        "spread_item": counts.std(ddof=0),
        "share_item": divide_or_zero((counts**2 / action_log["item"].value_counts()).sum(), len(items)),
        "filled_paid": events["paid"].count(),
        "sum_paid": events["paid"].sum(),
        "mean_paid": events["paid"].mean(),
        "max_paid": events["paid"].max(),
    }
    return {name: 0 if pd.isna(value) else value for name, value in values.items()}
