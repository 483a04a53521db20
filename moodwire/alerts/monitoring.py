"""The metrics and probes of `moodwire alert`."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, disable_created_metrics

_LIVENESS_TIMEOUT_SECONDS = 300  # Exceeds the sum of the timeouts that sending one alert can reach.


class AlertMonitor:
    """Holds the metrics, and derives the probes from the last heartbeat and the last error.

    Attributes:
        unready_reason: Why alerts are not being evaluated or delivered, or None.
    """

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.events = Counter("moodwire_alert_events", "Records read from the output topic.", registry=registry)
        self.ignored_events = Counter(
            "moodwire_alert_ignored_events", "Records that cannot be counted.", ["reason"], registry=registry
        )
        self.sent_alerts = Counter(
            "moodwire_alert_sent", "Alerts that this replica sent.", ["status"], registry=registry
        )
        self.webhook_failures = Counter("moodwire_alert_webhook_failures", "Failed requests.", registry=registry)
        self.pending_alerts = Gauge("moodwire_alert_pending", "Alerts that are due but not sent.", registry=registry)
        self.incidents = Gauge("moodwire_alert_incidents", "Subjects whose last alert is firing.", registry=registry)
        self.evaluation_time = Gauge(
            "moodwire_alert_evaluation_timestamp_seconds", "The end of the last evaluated window.", registry=registry
        )
        for reason in ("invalid", "undated", "future"):
            self.ignored_events.labels(reason)
        for status in ("firing", "resolved"):
            self.sent_alerts.labels(status)
        self.unready_reason: str | None = "reading the baseline"
        self.record_heartbeat()

    def record_heartbeat(self) -> None:
        """Report live for the next _LIVENESS_TIMEOUT_SECONDS."""
        self._last_heartbeat_time = time.monotonic()

    def get_liveness_failure(self) -> str | None:
        """Return why the process is not live, or None if it is."""
        is_blocked = time.monotonic() - self._last_heartbeat_time > _LIVENESS_TIMEOUT_SECONDS
        return "the loop is blocked" if is_blocked else None

    def get_readiness_failure(self) -> str | None:
        """Return why the process is not ready, or None if it is."""
        return self.get_liveness_failure() or self.unready_reason
