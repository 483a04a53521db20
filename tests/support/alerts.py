"""Events for alert tests, the alert logic on a simulated clock, and a webhook on loopback."""

import itertools
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from moodwire.alerts.evidence import build_firing_alert
from moodwire.alerts.incidents import IncidentTracker, to_datetime
from moodwire.alerts.recent_posts import RecentPosts
from moodwire.events import DeletionView, EventView, SubjectView

MINUTE_MS = 60_000
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS
WINDOW_MS = 15 * MINUTE_MS
_SCORES = {"negative": -0.5, "neutral": 0.0, "positive": 0.5, "unknown": None}
_event_numbers = itertools.count()


def build_event(time_ms, label="negative", subject="acme", score=None, **fields):
    """Return an event with a unique id, whose message and source record both have the time `time_ms`."""
    number = next(_event_numbers)
    score = score or _SCORES[label]
    defaults = {"id": f"post-{number}", "created_at": to_datetime(time_ms).isoformat(), "timestamp": time_ms}
    subjects = [SubjectView(name, label, score) for name in subject.split()]
    return EventView(label=label, score=score, model="m", subjects=subjects, offset=number, **defaults | fields)


class AlertSimulation:
    """The service's cycle without Kafka. `records` has every alert that it sent."""

    def __init__(self, window_ms=WINDOW_MS, baseline_ms=DAY_MS, subjects=()):
        self.tracker = IncidentTracker(window_ms, baseline_ms, "stdout", subjects)
        self.posts = RecentPosts(window_ms, self.tracker.detector.slot_count, subjects)
        self.baseline_ms = baseline_ms
        self.events = []
        self.records = []

    def add_events(self, events, now):
        offsets = range(len(self.events), len(self.events) + len(events))
        self.events += events
        return self.posts.add_events(events, [0] * len(events), offsets, now)

    def delete_posts(self, ids, now):
        self.posts.add_deletions([DeletionView(id=post_id, deleted=True, timestamp=now) for post_id in ids], now)

    def find_due_records(self, now):
        latest_records = {record.subject: record for record in self.records}
        return self.tracker.find_due_records(self.posts.count_slots(now), latest_records, to_datetime(now))

    def evaluate_window(self, now):
        records = self.find_due_records(now)
        self.records += records
        return records

    def replay_events(self, events, start, end, step_ms=MINUTE_MS):
        """Add each event when its record's timestamp has passed, and evaluate at every step from `start` to `end`."""
        remaining_events = sorted(events, key=lambda event: -event.timestamp)
        for now in range(start, end + 1, step_ms):
            batch = []
            while remaining_events and remaining_events[-1].timestamp <= now:
                batch.append(remaining_events.pop())
            self.add_events(batch, now)
            self.evaluate_window(now)
        return self.records

    def build_alert(self, record):
        def fetch_events(positions):
            return {position: self.events[position[1]] for position in positions}

        return build_firing_alert(record, self.posts, self.baseline_ms, fetch_events)


class WebhookServer(ThreadingHTTPServer):
    """Returns the `failure_statuses` in order, and then 200. `messages` has the JSON of each accepted request."""

    SECRET = "s3cr3t-t0ken"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _WebhookHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/hooks/{self.SECRET}"
        self.failure_statuses = []
        self.messages = []
        self.before_response = lambda: None


class _WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.failure_statuses.pop(0) if self.server.failure_statuses else 200
        if status == 200 and self.headers["Content-Type"] == "application/json":
            self.server.messages.append(message)
        self.server.before_response()
        self.send_response(status)
        self.end_headers()
        self.wfile.write(self.path.encode())

    def log_message(self, *_):
        pass
