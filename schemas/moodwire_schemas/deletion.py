"""The record that a worker writes to `<output>.deletions` for each deleted post.

Class and attribute docstrings are copied into the generated contract files (see contract.py).
"""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from moodwire_schemas.event import MODEL_CONFIG


class Deletion(BaseModel):
    """A post was deleted at its source. Absent values are left out, never null. Later versions may add fields."""

    model_config = MODEL_CONFIG

    id: str
    """The deleted post's id, as in its events' `id` and in its reposts' `repost_of`."""
    deleted: Literal[True]
    """Always true. It distinguishes a deletion from an event in `moodwire score` output."""
    topic: str | None = None
    """The deletion notice's topic. Absent, like its partition, offset and timestamp, in `moodwire score` output."""
    partition: Annotated[int, Field(ge=0)] | None = None
    """The deletion notice's partition."""
    offset: Annotated[int, Field(ge=0)] | None = None
    """The deletion notice's offset."""
    timestamp: int | None = None
    """The deletion notice's timestamp, in milliseconds since 1970."""


def parse_deletion(value: bytes | str) -> Deletion:
    """Parse a JSON deletion.

    Raises:
        pydantic.ValidationError: `value` is not a valid deletion. This is a subclass of ValueError.
    """
    return Deletion.model_validate_json(value)
