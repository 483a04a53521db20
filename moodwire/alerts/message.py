"""An alert's JSON, and its text for a chat or a terminal."""

import re
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, Literal

import msgspec

from moodwire.alerts.detection import Expectation, Trigger
from moodwire.terminal import sanitize_text

_MAX_QUOTED_CHARACTERS = 280
_MAX_PHRASES_IN_TEXT = 5
_DURATION_UNITS = {"h": 3600, "m": 60, "s": 1}

# Slack and Mattermost interpret <...> even in a code span, and Mattermost would display an entity there literally.
_LOOKALIKES = str.maketrans("<>`", "‹›'")
# The positions inside a mention, an entity, a Markdown link, a URL and a host name.
_MARKUP_POSITIONS = re.compile(r"(?<=@)|(?<=&)(?=#?\w+;)|(?<=\])(?=\()|(?<=:)(?=//)|(?<=[\w-]\.)(?=[^\W\d]{2})")
_ZERO_WIDTH_SPACE = "\u200b"

type Destination = Literal["webhook", "stdout"]


class AlertRecord(msgspec.Struct, frozen=True, kw_only=True):
    """What `<output>.alerts` stores. It has no text of any post, so that erasing a post does not concern it.

    Attributes:
        started_at: The end of the window in which the incident was detected. It identifies the incident.
        since: The start of the period that the counts cover.
        until: Its end.
        count: The period's distinct live posts.
        complaints: The negative ones.
        share: The fraction of complaints among the posts with a known label.
        baseline: What the baseline predicted for one window at `started_at`.
        destination: With `subject` and `window_seconds`, it identifies a sequence of alternating statuses.
    """

    subject: str
    status: Literal["firing", "resolved"]
    triggers: list[Trigger]
    started_at: datetime
    since: datetime
    until: datetime
    count: int
    complaints: int
    share: float | None
    reposts: int
    baseline: Expectation
    window_seconds: float
    destination: Destination


class RisingPhrase(msgspec.Struct, frozen=True, kw_only=True):
    """A phrase, with the fractions of the period's complaints and of the baseline's posts that contain it."""

    phrase: str
    share: float
    baseline_share: float


class QuotedPost(msgspec.Struct, frozen=True, kw_only=True):
    """One of the most negative posts. `text` is None if it is unavailable, and `fields` are the copied fields."""

    id: str
    score: float | None
    time: datetime | None
    text: str | None
    fields: dict[str, Any] | None


class Alert(msgspec.Struct, frozen=True, kw_only=True):
    """A record, and the evidence that is sent with it. `notes` are sentences without any user's text."""

    record: AlertRecord
    rising_phrases: list[RisingPhrase] = []
    worst: list[QuotedPost] = []
    notes: list[str] = []


def encode_alert(alert: Alert) -> bytes:
    """Return the JSON for a webhook. Only its `text` is escaped."""
    evidence = msgspec.structs.asdict(alert)
    record = msgspec.structs.asdict(evidence.pop("record"))
    return msgspec.json.encode({"text": format_alert(alert, quote_for_chat)} | record | evidence)


def format_alert(alert: Alert, quote: Callable[[str], str]) -> str:
    """Return the lines that describe `alert`. `quote` formats each string that comes from an event."""
    record = alert.record
    period = record.until - record.since
    counts = f"{record.complaints:,} of {record.count:,} posts in the last {format_duration(period)} are negative"
    if record.status == "resolved":
        elapsed = format_duration(record.until - record.started_at)
        state = counts if record.count else f"No posts in the last {format_duration(period)}"
        lines = [
            f"Resolved: complaints about {quote(record.subject)} are at their usual level after {elapsed}. {state}."
        ]
    else:
        lines = [f"Complaints about {quote(record.subject)} are up: {counts}. {_format_baseline(record)}"]
    if alert.rising_phrases:
        phrases = alert.rising_phrases[:_MAX_PHRASES_IN_TEXT]
        descriptions = (f"{quote(item.phrase)} ({item.share:.0%}, was {item.baseline_share:.0%})" for item in phrases)
        lines.append(f"Rising phrases: {', '.join(descriptions)}")
    lines += [f"• {quote(post.text or f'post {post.id}')}" for post in alert.worst]
    return "\n".join(lines + alert.notes)


def quote_for_chat(text: str) -> str:
    """Return `text` as a code span in which neither Slack nor Mattermost finds a mention, a link or formatting."""
    span = _MARKUP_POSITIONS.sub(_ZERO_WIDTH_SPACE, _shorten_text(text).translate(_LOOKALIKES))
    return f"`{span or '…'}`"


def quote_for_terminal(text: str) -> str:
    """Return `text` in quotation marks, without control characters."""
    return f'"{_shorten_text(text)}"'


def format_duration(duration: timedelta) -> str:
    """Return `duration` in its largest two units, without seconds from five minutes on.

    >>> [format_duration(timedelta(seconds=seconds)) for seconds in (0, 90, 905, 3600, 93_000)]
    ['0s', '1m 30s', '15m', '1h', '25h 50m']
    """
    seconds = round(duration.total_seconds())
    remaining_seconds = seconds if seconds < 300 else seconds - seconds % 60
    components = []
    for unit, unit_seconds in _DURATION_UNITS.items():
        amount, remaining_seconds = divmod(remaining_seconds, unit_seconds)
        if amount:
            components.append(f"{amount}{unit}")
    return " ".join(components) or "0s"


def _shorten_text(text: str) -> str:
    line = " ".join(sanitize_text(text).split())
    return line if len(line) <= _MAX_QUOTED_CHARACTERS else line[: _MAX_QUOTED_CHARACTERS - 1] + "…"


def _format_baseline(record: AlertRecord) -> str:
    baseline = record.baseline
    usual_share = f"{baseline.share:.0%}"
    if baseline.complaints is None:
        return f"Usual: {usual_share}." if baseline.sample_size else "The subject has no baseline."
    window_count = (record.until - record.since).total_seconds() / record.window_seconds
    expected_count = baseline.complaints * window_count
    usual_count = f"about {expected_count:,.0f}" if expected_count >= 1 else "fewer than 1"
    return f"Usual: {usual_count}, or {usual_share}." if baseline.sample_size else f"Usual: {usual_count}."
