"""The metric values of a micro-batch, which are recorded only after it is committed."""

import time
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from moodwire.inference.scoring import ScoredBatch
from moodwire.jit.decorators import Int64Array
from moodwire_schemas.labels import LABELS, UNKNOWN
from moodwire_schemas.messages import REJECT_REASONS, SKIP_REASONS
from moodwire_worker.model_watcher import ServingModels
from moodwire_worker.monitoring import metrics


@dataclass(frozen=True, kw_only=True)
class BatchMetrics:
    """One micro-batch's contribution to the metrics.

    Attributes:
        event_labels: The label index of each written event. Events that were too large are excluded.
        subject_label_counts: The counts of those events that are not reposts, with shape (subjects, labels), or None
            without subjects.
        deletion_counts: The number of deletions by outcome.
        skip_counts: The number of skipped records by reason.
        dead_letter_counts: The number of dead letters by reason.
        timestamps: The timestamp of each input record in milliseconds, or a negative value if it has none.
        shadow_labels: The shadow model's label index for each sampled text.
        shadow_agreement_count: The number of sampled texts to which both models assigned the same label.
    """

    serving: ServingModels
    scored: ScoredBatch
    event_labels: Int64Array
    subject_label_counts: Int64Array | None
    deletion_counts: Counter[str]
    skip_counts: Counter[str]
    dead_letter_counts: Counter[str]
    timestamps: Int64Array
    shadow_labels: Int64Array
    shadow_agreement_count: int


class MetricsRecorder:
    """Updates the Prometheus metrics, and keeps per-model series only for the models in use."""

    def __init__(self) -> None:
        self._exported_models: ServingModels | None = None
        # A series that starts at zero lets `rate` detect its first increase.
        metrics.LATENCY.observe(np.empty(0))
        for counter, label_values in (
            (metrics.MESSAGES, ("event", "skip", "dead_letter")),
            (metrics.EVENTS, LABELS),
            (metrics.DELETIONS, ("written", "dropped", "no_id")),
            (metrics.SKIPS, SKIP_REASONS),
            (metrics.DEAD_LETTERS, REJECT_REASONS),
        ):
            for label_value in label_values:
                counter.labels(label_value)

    def record_batch(self, batch: BatchMetrics) -> None:
        """Add a committed micro-batch to the metrics."""
        self.export_model_metrics(batch.serving)
        _record_outcomes(batch)
        _record_predictions(batch)

    def export_model_metrics(self, serving: ServingModels) -> None:
        """Export the info and reference series of `serving`, and remove the series of the models that it replaces."""
        if serving is self._exported_models:
            return
        metrics.MODEL_INFO.clear()
        if self._exported_models:
            previous_versions = self._exported_models.get_versions_by_role()
            for role, version in previous_versions.items() - serving.get_versions_by_role().items():
                for metric in metrics.SHADOW_METRICS if role == "shadow" else metrics.DRIFT_METRICS:
                    metric.remove_by_labels({"model": version})
        self._exported_models = serving

        version = serving.current.version
        reference = serving.current.card.reference
        metrics.MODEL_FALLBACK.set(serving.is_fallback)
        metrics.MODEL_INFO.labels(version, "current", serving.source, serving.current.card.recipe).set(1)
        metrics.REFERENCE_UNKNOWN.labels(version).set(reference.unknown_token_share)
        for bound, fraction in zip(metrics.CONFIDENCE_BUCKETS, accumulate(reference.confidence_shares), strict=True):
            metrics.REFERENCE_CONFIDENCE.labels(version, str(bound)).set(fraction)
        for label in LABELS:
            metrics.REFERENCE_LABELS.labels(version, label).set(reference.label_shares.get(label, 0))
            metrics.MODEL_EVENTS.labels(version, label)
        if serving.shadow:
            metrics.MODEL_INFO.labels(serving.shadow.version, "shadow", "store", serving.shadow.card.recipe).set(1)


def _record_outcomes(batch: BatchMetrics) -> None:
    if len(batch.timestamps):
        metrics.BATCH_RECORDS.observe(len(batch.timestamps))
    metrics.MESSAGES.labels("event").inc(len(batch.event_labels))
    for reason, count in batch.skip_counts.items():
        metrics.MESSAGES.labels("skip").inc(count)
        metrics.SKIPS.labels(reason).inc(count)
    for outcome, count in batch.deletion_counts.items():
        metrics.DELETIONS.labels(outcome).inc(count)
    for reason, count in batch.dead_letter_counts.items():
        metrics.MESSAGES.labels("dead_letter").inc(count)
        metrics.DEAD_LETTERS.labels(reason).inc(count)
    for label, count in _count_labels(batch.event_labels).items():
        metrics.EVENTS.labels(label).inc(count)
    if batch.subject_label_counts is not None:
        metrics.SUBJECT_EVENTS.add_counts(batch.subject_label_counts)
    timestamp_seconds = batch.timestamps[batch.timestamps >= 0] / 1000
    metrics.LATENCY.observe(np.maximum(time.time() - timestamp_seconds, 0))


def _record_predictions(batch: BatchMetrics) -> None:
    version = batch.serving.current.version
    model_scores = batch.scored.model_scores
    for label, count in _count_labels(model_scores.labels).items():
        metrics.MODEL_EVENTS.labels(version, label).inc(count)
    if len(batch.scored.model_versions) > 1:
        metrics.SECOND_OPINIONS.inc(int(batch.scored.model_indexes.sum()))
        replaced_labels = model_scores.labels[batch.scored.scores.labels != model_scores.labels]
        metrics.SECOND_OPINION_DISAGREEMENTS.inc(int((replaced_labels != UNKNOWN).sum()))
        metrics.SECOND_OPINION_UNSUPPORTED.inc(int((replaced_labels == UNKNOWN).sum()))
    metrics.TOKENS.labels(version).inc(model_scores.token_count)
    metrics.UNKNOWN_TOKENS.labels(version).inc(model_scores.unknown_token_count)
    metrics.CONFIDENCE.observe(model_scores.confidences[model_scores.labels != UNKNOWN], version)
    if shadow := batch.serving.shadow:
        metrics.SHADOW_AGREEMENTS.labels(shadow.version).inc(batch.shadow_agreement_count)
        for label, count in _count_labels(batch.shadow_labels).items():
            metrics.SHADOW_EVENTS.labels(shadow.version, label).inc(count)


def _count_labels(label_indexes: Int64Array) -> dict[str, int]:
    return dict(zip(LABELS, np.bincount(label_indexes, minlength=len(LABELS)).tolist(), strict=True))
