"""Prometheus metrics. Each worker writes counters to a file in PROMETHEUS_MULTIPROC_DIR, and a scrape sums them."""

import time
from collections.abc import Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from zoo.scoring.request import RequestScores
from zoo.serving.served_model import ServedModel

LATENCY_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0)


class ServerMetrics:
    """The counters of one worker."""

    def __init__(self) -> None:
        self._latency = Histogram(
            "zoo_request_duration_seconds",
            "Time from the headers of a successful scoring request to its response.",
            buckets=LATENCY_BUCKETS,
            registry=None,
        )
        self._rows = Counter("zoo_rows", "Scored rows.", registry=None)
        self._probability_sum = Counter("zoo_probability_sum", "Sum of the returned probabilities.", registry=None)
        self._warnings = Counter("zoo_warnings", "Responses with a warning.", registry=None)
        self._load_failures = Counter("zoo_model_load_failures", "Failed attempts to follow the model.", registry=None)
        requests = Counter("zoo_requests", "Scoring requests by HTTP status.", ["status"], registry=None)
        unseen_rows = Counter("zoo_unseen_rows", "Rows with a category not in training.", ["column"], registry=None)
        self._get_request_counter = cache(requests.labels)
        self._get_unseen_counter = cache(unseen_rows.labels)

    def register_model(self, model: ServedModel) -> None:
        """Create the series of each categorical column of `model`, so that its unseen rate is 0 and not absent."""
        for name, column_type in model.input_schema.items():
            if column_type == "level":
                self._get_unseen_counter(name)

    def record_response(self, status: int, duration_seconds: float) -> None:
        """Count a response to a scoring request, with `status`, that took `duration_seconds`."""
        self._get_request_counter(status).inc()
        if status == 200:
            self._latency.observe(duration_seconds)

    def record_scores(self, scores: RequestScores, probability_sum: float) -> None:
        """Count the rows, the unseen categories and the warnings of `scores`, which add up to `probability_sum`."""
        self._rows.inc(len(scores.probability))
        self._probability_sum.inc(probability_sum)
        for name, row_count in scores.unseen_counts.items():
            self._get_unseen_counter(name).inc(row_count)
        if scores.warnings:
            self._warnings.inc()

    def record_load_failure(self) -> None:
        """Count a failure to find or to load a new model."""
        self._load_failures.inc()


class _ModelCollector(Collector):
    def __init__(self, model: ServedModel) -> None:
        self._model = model

    def collect(self) -> Iterator[Metric]:
        identity = GaugeMetricFamily("zoo_model_info", "The model being served.", labels=list(self._model.identity))
        identity.add_metric(list(self._model.identity.values()), 1)
        yield identity
        ages = GaugeMetricFamily("zoo_feature_age_seconds", "Age of the newest row or event.", labels=["source"])
        for name, newest_time in self._model.feature_times.items():
            ages.add_metric([name], time.time() - newest_time)
        yield ages


def render_metrics(model: ServedModel | None) -> bytes:
    """Return the counters of all workers and the gauges of `model`, in the Prometheus text format."""
    registry = CollectorRegistry()
    MultiProcessCollector(registry)
    if model:
        registry.register(_ModelCollector(model))
    return generate_latest(registry)
