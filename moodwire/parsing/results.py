"""The results of parsing. Each record value becomes a text to score, a skip or a rejection."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from moodwire_schemas.messages import RejectReason, SkipReason


class Rejection(NamedTuple):
    """The cause of a dead letter. `detail` is one line, and never contains message content."""

    reason: RejectReason
    detail: str


@dataclass(slots=True, kw_only=True)
class ParsedBatch:
    """Columns with one item for each text to score, in input order.

    An optional column is None if no message has a value for it. All other input values are in `skips` or `rejections`,
    keyed by their input index.
    """

    texts: Sequence[str]
    ids: Sequence[str | int | None]
    created_at: list[str | None] | None = None  # RFC 3339, in UTC.
    languages: list[str | None] | None = None  # The declared language tags, comma-separated.
    repost_of: list[str | None] | None = None  # For a repost, the id of the original post.
    fields: list[dict[str, Any] | None] | None = None  # Copied values, keyed by path.
    skips: dict[int, SkipReason] = field(default_factory=dict)
    # The ids of the posts that an input deletes, as their events spell them. Each key is also in `skips`.
    deletions: dict[int, Sequence[str]] = field(default_factory=dict)
    rejections: dict[int, Rejection] = field(default_factory=dict)
    labels: list[Any] | None = None
    ratings: list[float | None] | None = None

    def get_primary_languages(self) -> list[str | None] | None:
        """Return the first declared language tag of each text, which is the event's `lang`."""
        if not self.languages or not any("," in tags for tags in set(self.languages) if tags):
            return self.languages
        return [tags and tags.partition(",")[0] for tags in self.languages]
