"""Selects the rising phrases and the worst posts of an incident."""

from collections.abc import Callable, Collection

import polars as pl

from moodwire.alerts.incidents import to_datetime, to_milliseconds
from moodwire.alerts.message import Alert, AlertRecord, QuotedPost, RisingPhrase
from moodwire.alerts.recent_posts import RecentPosts
from moodwire.events import EventView
from moodwire.summary.phrases import find_rising_phrases
from moodwire.summary.worst_posts import ScoredPost, select_worst_posts
from moodwire_schemas.labels import DECIMALS

_WORST_POST_COUNT = 3
_WORST_CANDIDATE_COUNT = 30  # Copies of a text are quoted once.
_COMPLAINT_SAMPLE_SIZE = 300
_MIN_BASELINE_SAMPLE = 100
_MAX_BASELINE_SAMPLE = 600

type EventPosition = tuple[int, int]  # A partition and an offset of the output topic.
type EventFetcher = Callable[[Collection[EventPosition]], dict[EventPosition, EventView]]


def build_firing_alert(record: AlertRecord, posts: RecentPosts, baseline_ms: int, fetch_events: EventFetcher) -> Alert:
    """Return `record` with its evidence. `fetch_events` returns the events that still exist, with their texts."""
    since = to_milliseconds(record.since)
    complaints = posts.select_posts(record.subject, since, to_milliseconds(record.until)).filter("is_complaint")
    worst_rows = complaints.sort("score", nulls_last=True).head(_WORST_CANDIDATE_COUNT)
    baseline_rows = posts.select_posts(record.subject, since - baseline_ms, since)
    # Against complaints, words that only express anger do not rise. Other posts fill the sample if those are few.
    baseline_rows = baseline_rows.sort("is_complaint", descending=True, maintain_order=True)
    baseline_size = min(max(int(baseline_rows["is_complaint"].sum()), _MIN_BASELINE_SAMPLE), _MAX_BASELINE_SAMPLE)
    worst_positions = _get_positions(worst_rows)
    complaint_positions = _get_positions(complaints.head(_COMPLAINT_SAMPLE_SIZE))
    baseline_positions = _get_positions(baseline_rows.head(baseline_size))
    events = fetch_events({*worst_positions, *complaint_positions, *baseline_positions})

    def get_texts(positions: list[EventPosition]) -> list[str]:
        return [text for position in positions if position in events and (text := events[position].text)]

    texts = get_texts(complaint_positions)
    phrases = find_rising_phrases(texts, get_texts(baseline_positions), record.subject)
    candidates = [
        ScoredPost(event=events[position], score=score, time=to_datetime(time))
        for position, score, time in zip(worst_positions, worst_rows["score"], worst_rows["time"], strict=True)
        if position in events
    ]
    return Alert(
        record=record,
        rising_phrases=[
            RisingPhrase(
                phrase=phrase.text,
                share=round(phrase.ratio, DECIMALS),
                baseline_share=round(phrase.reference_ratio, DECIMALS),
            )
            for phrase in phrases
        ],
        worst=[
            QuotedPost(id=post.id, score=post.score, time=post.time, text=post.text, fields=post.fields)
            for post in select_worst_posts(candidates, _WORST_POST_COUNT)
        ],
        notes=[] if texts or complaints.is_empty() else ["The texts of the posts are unavailable."],
    )


def _get_positions(rows: pl.DataFrame) -> list[EventPosition]:
    return list(zip(rows["event_partition"], rows["event_offset"], strict=True))
