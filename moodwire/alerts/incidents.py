"""Decides which alerts are due, from the current counts and the alerts that were already sent."""

from collections.abc import Collection, Mapping
from datetime import UTC, datetime, timedelta

import msgspec

from moodwire.alerts.detection import SUSTAINED_WINDOW_COUNT, IncidentDetector, Rise
from moodwire.alerts.message import AlertRecord, Destination
from moodwire.alerts.recent_posts import SlotTable
from moodwire_schemas.labels import DECIMALS

_EPOCH = datetime.fromtimestamp(0, UTC)
_MILLISECOND = timedelta(milliseconds=1)


def to_datetime(timestamp_ms: int) -> datetime:
    """Convert milliseconds since 1970 to a time in UTC."""
    return _EPOCH + timestamp_ms * _MILLISECOND


def to_milliseconds(time: datetime) -> int:
    """Convert `time` to milliseconds since 1970."""
    return (time - _EPOCH) // _MILLISECOND


class IncidentTracker:
    """Alternates each subject between firing and resolved. An empty `subjects` tracks every subject."""

    def __init__(
        self, window_ms: int, baseline_ms: int, destination: Destination, subjects: Collection[str] = ()
    ) -> None:
        self.detector = IncidentDetector(window_ms, baseline_ms)
        self._window = window_ms * _MILLISECOND
        self._baseline = baseline_ms * _MILLISECOND
        self._destination: Destination = destination
        self._subjects = subjects
        # An incident is still reported if it ends while the webhook is failing.
        self._unsent_incidents: dict[str, AlertRecord] = {}

    def find_due_records(
        self, table: SlotTable, latest_records: Mapping[str, AlertRecord], now: datetime
    ) -> list[AlertRecord]:
        """Return the records to send, given the last one that was sent for each subject. `table` ends at `now`."""
        due_records = []
        for subject in sorted(self._subjects or {*table.get_subjects(), *latest_records, *self._unsent_incidents}):
            latest = latest_records.get(subject)
            unsent = self._unsent_incidents.pop(subject, None)
            if latest and latest.until >= now:  # Another replica has evaluated a later window.
                continue
            if latest and latest.status == "firing":
                record = self._find_resolution(table, latest, now)
            else:
                if unsent and latest and latest.until >= unsent.started_at:
                    unsent = None
                record = self._find_incident(table, subject, latest, now) or unsent
                if record:
                    self._unsent_incidents[subject] = record
            if record:
                due_records.append(record)
        return due_records

    def _find_incident(
        self, table: SlotTable, subject: str, resolution: AlertRecord | None, now: datetime
    ) -> AlertRecord | None:
        # The posts of a resolved incident must not start another one.
        test_sustained = resolution is None or resolution.since <= now - SUSTAINED_WINDOW_COUNT * self._window
        rise = self.detector.find_rise(table.get_slot_counts(subject), test_sustained=test_sustained)
        return self._build_firing_record(table, subject, rise, now) if rise else None

    def _find_resolution(self, table: SlotTable, incident: AlertRecord, now: datetime) -> AlertRecord | None:
        counts = table.get_slot_counts(incident.subject)
        # A level that has lasted for the whole baseline is the new usual level.
        if now - incident.started_at < self._baseline and self.detector.is_elevated(counts, incident.baseline):
            return None
        rise = Rise(triggers=incident.triggers, window_count=1, expectation=incident.baseline)
        record = self._build_firing_record(table, incident.subject, rise, now)
        return msgspec.structs.replace(record, status="resolved", started_at=incident.started_at)

    def _build_firing_record(self, table: SlotTable, subject: str, rise: Rise, now: datetime) -> AlertRecord:
        counts = table.sum_period(subject, rise.window_count)
        return AlertRecord(
            subject=subject,
            status="firing",
            triggers=rise.triggers,
            started_at=now,
            since=now - rise.window_count * self._window,
            until=now,
            count=counts.count,
            complaints=counts.complaints,
            share=round(counts.complaints / counts.known, DECIMALS) if counts.known else None,
            reposts=counts.reposts,
            baseline=rise.expectation,
            window_seconds=self._window.total_seconds(),
            destination=self._destination,
        )
