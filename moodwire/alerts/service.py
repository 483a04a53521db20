"""The loop of `moodwire alert`: read to the end offsets, evaluate the window that ends now, and send what is due."""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Collection
from datetime import UTC, datetime, timedelta
from functools import partial

import msgspec
from kafka import KafkaAdminClient

from moodwire.alerts.delivery import WebhookError
from moodwire.alerts.event_reader import fetch_events, get_partitions
from moodwire.alerts.evidence import build_firing_alert
from moodwire.alerts.history import AlertHistory
from moodwire.alerts.incidents import IncidentTracker, to_datetime, to_milliseconds
from moodwire.alerts.message import Alert, AlertRecord, Destination
from moodwire.alerts.monitoring import AlertMonitor
from moodwire.alerts.recent_posts import RecentPosts, SlotTable
from moodwire.alerts.settings import AlertSettings
from moodwire.errors import ThrottledLogger
from moodwire.event_stream import TopicReader, create_event_deserializer, tolerate_unreadable_deletions
from moodwire.events import decode_deletions, decode_optional_events
from moodwire.kafka.clients import open_admin
from moodwire.kafka.errors import TRANSIENT_ERRORS, translate_fatal_errors
from moodwire.probes import serve_probes

_MAX_INTERVAL_SECONDS = 5
_EVALUATIONS_PER_WINDOW = 5  # At least, for short windows.
_KAFKA_RETRY_SECONDS = 1
_MAX_BACKOFF_SECONDS = 60
_MAX_ATTEMPTS_WITH_ONCE = 5
_MAX_SENDING_SECONDS = 10  # Then new deletions are read before further posts are quoted.
_DELAY_NOTE_THRESHOLD = timedelta(minutes=2)

log = logging.getLogger(__name__)


class AlertService:
    """Sends the alerts of a pipeline.

    Args:
        settings: The pipeline, the window and the baseline.
        subjects: The subjects to evaluate. If it is empty, all are.
        deliver: Delivers an alert. It raises WebhookError to have it retried.
        stop_event: Ends the run.
    """

    def __init__(
        self,
        settings: AlertSettings,
        subjects: Collection[str],
        deliver: Callable[[Alert], None],
        stop_event: threading.Event,
    ) -> None:
        destination: Destination = "webhook" if settings.get_webhook_url() else "stdout"
        self._settings = settings
        self._subjects = subjects
        self._deliver = deliver
        self._stop_event = stop_event
        self._tracker = IncidentTracker(settings.window_ms, settings.baseline_ms, destination, subjects)
        self._history = AlertHistory(settings, destination)
        self._monitor = AlertMonitor()
        self._deserialize_events = create_event_deserializer(settings)
        self._logged_warnings: set[str] = set()
        self._sent_count = 0
        self._failure_count = 0
        self._webhook_error: WebhookError | None = None
        self._retry_time = 0.0
        self._reset_posts()

    def run_once(self) -> None:
        """Send the alerts that are due now.

        Raises:
            WebhookError: _MAX_ATTEMPTS_WITH_ONCE consecutive requests failed.
        """
        with open_admin(self._settings) as admin:
            while self._run_cycle(admin):
                if self._webhook_error and self._failure_count >= _MAX_ATTEMPTS_WITH_ONCE:
                    raise self._webhook_error
                if self._stop_event.wait(max(self._retry_time - time.monotonic(), 0)):
                    break
        if not self._sent_count:
            log.info("No new alert.")

    def run_forever(self) -> None:
        """Evaluate every few seconds, serve the probes, and retry while the cluster or the webhook is unavailable."""
        settings = self._settings
        interval_seconds = min(settings.window_ms / 1000 / _EVALUATIONS_PER_WINDOW, _MAX_INTERVAL_SECONDS)
        error_log = ThrottledLogger(log)
        with serve_probes(self._monitor, self._monitor.registry, settings.metrics_host, settings.metrics_port):
            log.info("Comparing the last %s with the %s before it.", settings.window, settings.baseline)
            while not self._stop_event.is_set():
                try:
                    with translate_fatal_errors(), open_admin(settings) as admin:
                        while not self._stop_event.is_set():
                            next_cycle_time = time.monotonic() + interval_seconds
                            if self._run_cycle(admin):
                                next_cycle_time = min(next_cycle_time, self._retry_time)
                            self._stop_event.wait(next_cycle_time - time.monotonic())
                except TRANSIENT_ERRORS as error:
                    error_log.warn(f"Waiting: {error}")
                    self._monitor.unready_reason = str(error)
                    self._monitor.record_heartbeat()
                    self._stop_event.wait(_KAFKA_RETRY_SECONDS)

    def _reset_posts(self) -> None:
        settings = self._settings
        self._posts = RecentPosts(settings.window_ms, self._tracker.detector.slot_count, self._subjects)
        self._event_reader = TopicReader(settings, settings.output_topic)
        self._deletion_reader = TopicReader(settings, settings.deletion_topic)

    def _run_cycle(self, admin: KafkaAdminClient) -> bool:
        """Read, evaluate and send. Return whether alerts remain due."""
        self._monitor.record_heartbeat()
        now = to_milliseconds(datetime.now(UTC))  # Before the end offsets, so that the window is read completely.
        self._read_events(admin, now)
        if self._stop_event.is_set():
            return False
        self._history.refresh_records(admin)
        table = self._posts.count_slots(now)
        self._warn_about_subjects(table)
        due_records = self._tracker.find_due_records(table, self._history.latest_records, to_datetime(now))
        self._monitor.evaluation_time.set(now / 1000)
        self._monitor.unready_reason = None
        pending_count = self._send_records(admin, due_records, table)
        self._monitor.pending_alerts.set(pending_count)
        self._monitor.incidents.set(sum(record.status == "firing" for record in self._history.latest_records.values()))
        return pending_count > 0

    def _read_events(self, admin: KafkaAdminClient, now: int) -> None:
        if self._event_reader.is_topic_replaced(admin):
            self._reset_posts()
        self._read_deletions(admin, now)  # First, because a post that has been reduced to a count cannot be removed.
        end_offsets = self._event_reader.refresh_partitions(admin, to_datetime(self._posts.compute_start_time(now)))
        for records in self._event_reader.read_records(end_offsets):
            values = self._deserialize_events(records)
            decoded_events = decode_optional_events(values)
            events = list(filter(None, decoded_events))
            partitions = list(itertools.compress(get_partitions(records), decoded_events))
            offsets = list(itertools.compress(records.offsets.tolist(), decoded_events))
            ignored_counts = self._posts.add_events(events, partitions, offsets, now)
            for reason, count in (ignored_counts | {"invalid": len(values) - len(events)}).items():
                self._monitor.ignored_events.labels(reason).inc(count)
            if ignored_counts["future"]:
                self._warn_once("Events that are dated more than one window in the future are ignored.")
            self._monitor.events.inc(len(values))
            self._monitor.record_heartbeat()
            if self._stop_event.is_set():
                return
        self._read_deletions(admin, now)

    def _read_deletions(self, admin: KafkaAdminClient, now: int) -> None:
        since = to_datetime(self._posts.compute_start_time(now))
        with tolerate_unreadable_deletions(self._warn_once):
            end_offsets = self._deletion_reader.refresh_partitions(admin, since)
            for records in self._deletion_reader.read_records(end_offsets):
                self._posts.add_deletions(decode_deletions(list(filter(None, records.contents.values.to_list()))), now)
                self._monitor.record_heartbeat()

    def _send_records(self, admin: KafkaAdminClient, records: list[AlertRecord], table: SlotTable) -> int:
        """Send `records` until one fails or _MAX_SENDING_SECONDS elapse. Return the number that remain."""
        if not records:
            self._failure_count = 0
        deadline = time.monotonic() + _MAX_SENDING_SECONDS
        # Each retry starts at another record, so that one that the webhook rejects does not block the others.
        first_index = self._failure_count % max(len(records), 1)
        for index, record in enumerate(records[first_index:] + records[:first_index]):
            if self._stop_event.is_set() or not self._retry_time <= time.monotonic() <= deadline:
                return len(records) - index
            self._monitor.record_heartbeat()
            deliver = partial(self._deliver, self._build_alert(record, table))
            try:
                is_sent = self._history.send_once(admin, record, deliver)
            except WebhookError as error:
                self._schedule_retry(error)
                return len(records) - index
            self._failure_count = 0
            if is_sent:
                self._sent_count += 1
                self._monitor.sent_alerts.labels(record.status).inc()
                log.info("Sent the %s alert for subject %r.", record.status, record.subject)
        return 0

    def _build_alert(self, record: AlertRecord, table: SlotTable) -> Alert:
        if record.status == "resolved":
            is_silent = not table.is_observed[0]
            return Alert(record=record, notes=["The whole stream is silent: check the pipeline."] * is_silent)
        fetch = partial(fetch_events, self._settings)
        alert = build_firing_alert(record, self._posts, self._settings.baseline_ms, fetch)
        if datetime.now(UTC) - record.until > _DELAY_NOTE_THRESHOLD:
            delay_note = f"This alert was delayed. Its counts are from {record.until:%Y-%m-%d %H:%M} UTC."
            return msgspec.structs.replace(alert, notes=[*alert.notes, delay_note])
        return alert

    def _schedule_retry(self, error: WebhookError) -> None:
        backoff_seconds = min(2**self._failure_count, _MAX_BACKOFF_SECONDS)
        self._failure_count += 1
        self._webhook_error = error
        self._retry_time = time.monotonic() + backoff_seconds
        self._monitor.webhook_failures.inc()
        log.warning("Attempt %d to send an alert failed: %s.", self._failure_count, error)

    def _warn_about_subjects(self, table: SlotTable) -> None:
        baseline = self._settings.baseline
        if not table.is_observed.any():
            self._warn_once(f"Topic {self._settings.output_topic} has no event from the last {baseline}.")
        elif not self._subjects and not table.get_subjects():
            self._warn_once(f"No event from the last {baseline} has a subject; pass --subject to the workers.")
        else:
            for subject in sorted({*self._subjects} - {*table.get_subjects()}):
                self._warn_once(f"No event from the last {baseline} has the subject {subject!r}.")

    def _warn_once(self, message: str) -> None:
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            log.warning("%s", message)
