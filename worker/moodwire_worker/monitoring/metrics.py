"""Every metric that a worker exports. Label values come from fixed sets, or its partitions, models and subjects."""

import threading
from collections.abc import Iterator, Sequence
from itertools import product
from typing import override

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from moodwire.jit.decorators import Float64Array, Int64Array
from moodwire.kafka.codec.records import MAX_BATCH_RECORDS


class BulkCounter(Collector):
    """A counter with a series for each combination of label values, all of which are incremented by one array."""

    def __init__(self, name: str, documentation: str, labels: Sequence[str], registry: CollectorRegistry) -> None:
        self._name = name
        self._documentation = documentation
        self._labels = labels
        self._lock = threading.Lock()
        self.initialize_series(*([] for _ in labels))
        registry.register(self)

    def initialize_series(self, *label_values: Sequence[str]) -> None:
        """Set the values of each label, and reset every series to zero."""
        with self._lock:
            self._label_values = label_values
            self._counts = np.zeros([len(values) for values in label_values], np.int64)

    def add_counts(self, counts: Int64Array) -> None:
        """Add `counts`, which has an axis for each label, ordered as in `initialize_series`."""
        with self._lock:
            self._counts += counts

    @override
    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily(self._name, self._documentation, labels=self._labels)
        with self._lock:
            series = zip(product(*self._label_values), self._counts.ravel().tolist(), strict=True)
        for label_values, count in series:
            family.add_metric(label_values, count)
        yield family


class BulkHistogram(Collector):
    """A histogram that observes an array per call. prometheus_client's takes a microsecond for each value."""

    def __init__(
        self,
        name: str,
        documentation: str,
        labels: Sequence[str],
        buckets: Sequence[float],
        registry: CollectorRegistry,
    ) -> None:
        self._name = name
        self._documentation = documentation
        self._labels = labels
        self._buckets = buckets
        self._series: dict[tuple[str, ...], tuple[Int64Array, float]] = {}  # Cumulative bucket counts, and the sum.
        self._lock = threading.Lock()
        registry.register(self)

    def observe(self, values: Float64Array, *label_values: str) -> None:
        """Add `values` to the series with `label_values`."""
        counts = np.array([*(np.count_nonzero(values <= bound) for bound in self._buckets), len(values)])
        with self._lock:
            previous_counts, previous_sum = self._series.get(label_values, (0, 0.0))
            self._series[label_values] = (previous_counts + counts, previous_sum + float(values.sum()))

    def remove_by_labels(self, labels: dict[str, str]) -> None:
        """Remove one series. `labels` must contain a value for every label."""
        with self._lock:
            self._series.pop(tuple(labels[name] for name in self._labels), None)

    @override
    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._documentation, labels=self._labels)
        bounds = [*(str(float(bound)) for bound in self._buckets), "+Inf"]
        with self._lock:
            for label_values, (counts, total) in self._series.items():
                family.add_metric(label_values, list(zip(bounds, counts.tolist(), strict=True)), total)
        yield family


disable_created_metrics()  # type: ignore[no-untyped-call]
REGISTRY = CollectorRegistry(auto_describe=True)
ProcessCollector(registry=REGISTRY)

_DURATION_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
CONFIDENCE_BUCKETS = tuple(tenth / 10 for tenth in range(1, 11))


def _create_counter(name: str, documentation: str, *labels: str) -> Counter:
    return Counter(f"moodwire_{name}", documentation, labels, registry=REGISTRY)


def _create_gauge(name: str, documentation: str, *labels: str) -> Gauge:
    return Gauge(f"moodwire_{name}", documentation, labels, registry=REGISTRY)


def _create_histogram(name: str, documentation: str, buckets: Sequence[float], *labels: str) -> Histogram:
    return Histogram(f"moodwire_{name}", documentation, labels, buckets=buckets, registry=REGISTRY)


def _create_bulk_histogram(name: str, documentation: str, buckets: Sequence[float], *labels: str) -> BulkHistogram:
    return BulkHistogram(f"moodwire_{name}", documentation, labels, buckets, REGISTRY)


# Messages, counted once they are committed.
MESSAGES = _create_counter("messages", "Input records by outcome: event, skip or dead_letter.", "outcome")
EVENTS = _create_counter("events", "Events by label.", "label")
SUBJECT_EVENTS = BulkCounter(
    "moodwire_subject_events",
    "Events that mention a subject, by their label toward it. Reposts are excluded.",
    ("subject", "label"),
    REGISTRY,
)
SKIPS = _create_counter("skips", "Skipped records by reason.", "reason")
DELETIONS = _create_counter(
    "deletions",
    "Deletions by outcome: written, dropped (the deletion topic is not writable) or no_id (the record names no post).",
    "outcome",
)
DEAD_LETTERS = _create_counter("dead_letters", "Dead letters by reason.", "reason")
LATENCY = _create_bulk_histogram(
    "latency_seconds",
    "Time from a source record's timestamp to its commit.",
    (*_DURATION_BUCKETS[2:], 30, 60, 300, 3600),
)

# The poll loop.
BATCH_RECORDS = _create_histogram(
    "batch_records", "Records in a micro-batch.", (1, 4, 16, 64, 256, 1024, 4096, MAX_BATCH_RECORDS)
)
STAGE_SECONDS = _create_histogram(
    "stage_seconds", "Duration of each stage of a micro-batch or commit.", _DURATION_BUCKETS, "stage"
)
LAG = _create_gauge(
    "lag_records", "Unprocessed offsets in each partition assigned to this worker.", "topic", "partition"
)
READY = _create_gauge("ready", "1 while the worker has a broker connection and a model, as /readyz reports.")
RESTARTS = _create_counter("restarts", "Restarts of the Kafka clients after an error.")
LOST_OFFSETS = _create_counter("lost_offsets", "Offsets that Kafka deleted before they were labelled.")

# Models.
MODEL_INFO = _create_gauge("model_info", "1 for each model in use.", "model", "role", "source", "recipe")
MODEL_FALLBACK = _create_gauge(
    "model_fallback", "1 while the model in use is not the store's current one, which was rejected or is missing."
)
REJECTED_MODELS = _create_counter(
    "models_refused", "Stored models that were rejected as corrupt, too new or incompatible."
)
STORE_REACHABLE = _create_gauge("store_reachable", "0 while the model store cannot be read.")

# Drift: live statistics of a model, and the reference values from its card.
MODEL_EVENTS = _create_counter("model_events", "The model's labels, before any second opinion.", "model", "label")
TOKENS = _create_counter("model_tokens", "Tokens scored.", "model")
UNKNOWN_TOKENS = _create_counter("model_unknown_tokens", "Out-of-vocabulary tokens.", "model")
CONFIDENCE = _create_bulk_histogram("model_confidence", "Confidence of labelled events.", CONFIDENCE_BUCKETS, "model")
REFERENCE_UNKNOWN = _create_gauge(
    "reference_unknown_token_share", "The model card's fraction of out-of-vocabulary tokens.", "model"
)
REFERENCE_LABELS = _create_gauge("reference_label_share", "The model card's fraction of each label.", "model", "label")
REFERENCE_CONFIDENCE = _create_gauge(
    "reference_confidence_share", "The model card's fraction of confidences up to each bound.", "model", "le"
)
DRIFT_METRICS = (
    MODEL_EVENTS,
    TOKENS,
    UNKNOWN_TOKENS,
    CONFIDENCE,
    REFERENCE_UNKNOWN,
    REFERENCE_LABELS,
    REFERENCE_CONFIDENCE,
)

# The second opinion.
SECOND_OPINIONS = _create_counter("second_opinions", "Texts scored by the second opinion.")
SECOND_OPINION_DISAGREEMENTS = _create_counter(
    "second_opinion_disagreements", "Texts whose label the second opinion changed, other than from unknown."
)
SECOND_OPINION_UNSUPPORTED = _create_counter(
    "second_opinion_unsupported", "Texts that the second opinion labelled because the model lacks their language."
)

# The shadow model.
SHADOW_EVENTS = _create_counter("shadow_events", "Sampled messages by the shadow model's label.", "model", "label")
SHADOW_AGREEMENTS = _create_counter("shadow_agreements", "Sampled messages on which both models agree.", "model")

SHADOW_METRICS = (SHADOW_EVENTS, SHADOW_AGREEMENTS)
