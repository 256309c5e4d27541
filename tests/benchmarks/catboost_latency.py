# /// script
# requires-python = ">=3.11,<3.13"
# dependencies = ["catboost==1.2.10"]
# ///
"""CatBoost's side of `latency.py`, which runs it with uv. Arguments and results are JSON on the standard streams."""

import json
import sys
import time


def measure_latencies(predict, requests):
    """Return the seconds that `predict` takes for each of `requests`, after one pass that is not timed."""
    for request in requests:
        predict(request)
    latencies = []
    for request in requests:
        start_time = time.perf_counter()
        predict(request)
        latencies.append(time.perf_counter() - start_time)
    return latencies


def measure_catboost(columns, labels, categorical, records, requests):
    """Return the latencies for `records` and for `requests` of CatBoost with defaults, stopped early on the last fifth.

    Its inputs are lists, the fastest form that it accepts from Python. They are built before the timing starts.
    """
    from catboost import CatBoostClassifier

    def convert_record(record):
        return [str(record[name]) if name in categorical else record[name] for name in columns]

    rows = [convert_record(dict(zip(columns, cells, strict=True))) for cells in zip(*columns.values(), strict=True)]
    split = len(rows) * 4 // 5
    indices = [index for index, name in enumerate(columns) if name in categorical]
    model = CatBoostClassifier(cat_features=indices, allow_writing_files=False, verbose=False)
    model.fit(rows[:split], labels[:split], eval_set=(rows[split:], labels[split:]), early_stopping_rounds=60)

    def predict(data):
        return model.predict_proba(data, thread_count=1)

    tables = [[convert_record(context | candidate) for candidate in candidates] for candidates, context in requests]
    return measure_latencies(predict, list(map(convert_record, records))), measure_latencies(predict, tables)


if __name__ == "__main__":
    json.dump(measure_catboost(*json.load(sys.stdin)), sys.stdout)
