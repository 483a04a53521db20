"""The event that a worker writes for each message that it scores.

Class and attribute docstrings are copied into the generated contract files (see contract.py).
"""

from typing import Annotated, Any

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from moodwire_schemas.labels import Label

MODEL_CONFIG = ConfigDict(frozen=True, strict=True, extra="ignore", use_attribute_docstrings=True)


class SubjectSentiment(BaseModel):
    """What a message says of one subject, judged by the clauses that name it."""

    model_config = MODEL_CONFIG

    name: str
    """The subject's name, as it was configured."""
    label: Label
    """`unknown` when the model cannot read the message."""
    score: Annotated[float, Field(ge=-1, le=1)] | None = None
    """P(positive) - P(negative), to 4 decimals. Absent when the label is `unknown`."""


class Event(BaseModel):
    """One message's sentiment. Absent values are left out, never null. Later versions may add fields."""

    model_config = MODEL_CONFIG

    id: str
    """The message's own id, else its key in a compacted topic, else its position in the input."""
    label: Label
    """`unknown` when the model lacks the message's language or its words."""
    score: Annotated[float, Field(ge=-1, le=1)] | None = None
    """P(positive) - P(negative), to 4 decimals. Absent when the label is `unknown`."""
    confidence: Annotated[float, Field(ge=0, le=1)] | None = None
    """The probability of the label, to 4 decimals. Absent when the label is `unknown`."""
    model: str
    """The content hash of the model that gave the label, or a second opinion's NAME@REVISION."""
    subjects: list[SubjectSentiment] | None = None
    """Each configured subject that the text names, once, in the order of first mention. Absent when it names none."""
    created_at: AwareDatetime | None = None
    """The message's own time, in UTC."""
    lang: str | None = None
    """The language that the message declares."""
    topic: str | None = None
    """The source record's topic. Absent, like its partition, offset and timestamp, in `moodwire score` output."""
    partition: Annotated[int, Field(ge=0)] | None = None
    """The source record's partition."""
    offset: Annotated[int, Field(ge=0)] | None = None
    """The source record's offset."""
    timestamp: int | None = None
    """The source record's timestamp, in milliseconds since 1970."""
    text: str | None = None
    """The text that was scored. Only with `--include-text`."""
    fields: dict[str, Any] | None = None
    """Values copied from the message, keyed by their path."""
    # A new field goes last, so that the Avro encoding of the earlier ones does not change.
    repost_of: str | None = None
    """The original post's id, if the message is a repost (a retweet or a boost). The labels are the original's."""


def parse_event(value: bytes | str) -> Event:
    """Parse a JSON event.

    Raises:
        pydantic.ValidationError: `value` is not a valid event. This is a subclass of ValueError.
    """
    return Event.model_validate_json(value)
