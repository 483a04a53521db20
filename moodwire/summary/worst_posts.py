"""Selects the most negative posts, and bounds what is displayed of each."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from moodwire.events import EventView
from moodwire_schemas.labels import DECIMALS

MAX_TEXT_CHARACTERS = 2000
MAX_FIELDS = 8
_MAX_FIELD_CHARACTERS = 300


class ScoredPost(NamedTuple):
    """An event with its time, and its score within a group: for a subject, the subject's score."""

    event: EventView
    score: float | None
    time: datetime | None


@dataclass(kw_only=True)
class NegativePost:
    """One of a group's most negative posts. The field names are keys of `summary --json`."""

    id: str
    score: float | None
    time: datetime | None
    text: str | None
    fields: dict[str, Any]
    words: list[str] = field(default_factory=list)
    model: str
    words_model: str | None = None  # The version of the model that selected `words`.


def select_worst_posts(posts: Iterable[ScoredPost], count: int) -> list[NegativePost]:
    """Return the `count` posts with the lowest scores and distinct texts. Equal scores keep their order."""
    selected: dict[tuple[str | None, str | None], NegativePost] = {}
    for event, score, time in sorted(posts, key=lambda post: post.score or 0):
        if len(selected) == count:
            break
        post = NegativePost(
            id=event.id,
            score=None if score is None else round(score, DECIMALS),
            time=time,
            text=event.text and event.text[:MAX_TEXT_CHARACTERS],
            fields=limit_fields(event),
            model=event.model,
        )
        selected.setdefault((post.text, None if post.text else event.post_id), post)
    return list(selected.values())


def limit_fields(event: EventView) -> dict[str, Any]:
    """Return up to MAX_FIELDS of the copied fields that are short and are not the text, web addresses first."""
    items = [
        (name, value)
        for name, value in (event.fields or {}).items()
        if value != event.text and len(msgspec.json.encode([name, value])) <= _MAX_FIELD_CHARACTERS
    ]
    return dict(sorted(items, key=lambda item: not str(item[1]).startswith("http"))[:MAX_FIELDS])
