"""Read-only views of events and deletions, for the commands that read them. They decode faster than the models."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from moodwire_schemas.labels import DECIMALS, LABELS, UNKNOWN, Label

MAX_TIMESTAMP_MS = 10**14  # In the year 5138. A larger record timestamp is in a unit finer than milliseconds.

type _EventScore = Annotated[float, msgspec.Meta(ge=-1, le=1)]
type _NonNegativeInt = Annotated[int, msgspec.Meta(ge=0, le=2**62)]

_DECODE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)


class SubjectView(msgspec.Struct, gc=False, omit_defaults=True):
    """The prediction for one subject of an event."""

    name: str
    label: Label
    score: _EventScore | None = None


class EventView(msgspec.Struct, gc=False, kw_only=True, omit_defaults=True):
    """The fields of an event that readers use, declared in the worker's output order, which decodes fastest."""

    id: str
    label: Label
    score: _EventScore | None = None
    confidence: float | None = None
    model: str
    subjects: list[SubjectView] | None = None
    created_at: str | None = None
    lang: str | None = None
    fields: dict[str, Any] | None = None
    text: str | None = None
    repost_of: str | None = None
    topic: str | None = None
    partition: _NonNegativeInt | None = None
    offset: _NonNegativeInt | None = None
    timestamp: _NonNegativeInt | None = None
    reposts: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] = 0  # Only `export` writes it.

    @property
    def post_id(self) -> str:
        """The id that an original shares with its reposts."""
        return self.repost_of or self.id


class DeletionView(msgspec.Struct, gc=False, kw_only=True):
    """The fields of a deletion that readers use. `offset` and `timestamp` are those of the notice's source record."""

    id: str
    deleted: Literal[True]
    offset: _NonNegativeInt | None = None
    timestamp: _NonNegativeInt | None = None


_decode_json = msgspec.json.Decoder(EventView).decode
_decode_deletion_json = msgspec.json.Decoder(DeletionView).decode


def decode_event(value: bytes) -> EventView | None:
    """Decode a JSON event. Return None if `value` is not a valid event."""
    try:
        return _decode_json(value)
    except _DECODE_ERRORS:
        return None


def decode_optional_events(values: list[bytes]) -> list[EventView | None]:
    """Return the result of `decode_event` for each of `values`."""
    try:
        return list(map(_decode_json, values))
    except _DECODE_ERRORS:
        return list(map(decode_event, values))


def decode_events(values: list[bytes]) -> list[EventView]:
    """Decode JSON events, omitting the values that are not valid events."""
    return list(filter(None, decode_optional_events(values)))


def decode_deletion(value: bytes) -> DeletionView | None:
    """Decode a JSON deletion. Return None if `value` is not a valid deletion."""
    try:
        return _decode_deletion_json(value)
    except _DECODE_ERRORS:
        return None


def decode_deletions(values: list[bytes]) -> list[DeletionView]:
    """Decode JSON deletions, omitting the values that are not valid deletions."""
    return list(filter(None, map(decode_deletion, values)))


@dataclass(slots=True, kw_only=True)
class LabelCounts:
    """The number of events with each label."""

    negative: int = 0
    neutral: int = 0
    positive: int = 0
    unknown: int = 0

    @property
    def total(self) -> int:
        """The number of all events."""
        return self.known + self.unknown

    @property
    def known(self) -> int:
        """The number of events whose label is not unknown."""
        return self.negative + self.neutral + self.positive

    @property
    def net(self) -> float | None:
        """The net sentiment, (positive - negative) / known, or None if `known` is 0."""
        return round((self.positive - self.negative) / self.known, DECIMALS) if self.known else None

    def compute_ratios(self) -> dict[str, float]:
        """Return each sentiment label's fraction of `known`, or an empty dictionary if `known` is 0."""
        if not self.known:
            return {}
        return {label: round(getattr(self, label) / self.known, DECIMALS) for label in LABELS[:UNKNOWN]}
