"""Reddit comments and submissions: at the top level, as in data dumps, or under `data`, as in API responses."""

from typing import Any

from msgspec import Raw

from moodwire.parsing.markup import Markup
from moodwire.parsing.message_schema import MessageSchema
from moodwire.parsing.sources import FieldSources, PayloadSources


class RedditComment(MessageSchema, kw_only=True):
    """A comment."""

    created_utc: Any
    body: Any

    sources = (FieldSources(text=("body",), created_at=("created_utc",), markup=Markup.ENTITIES),)


class RedditSubmission(MessageSchema, kw_only=True):
    """A submission. A removal marker in its title or its body deletes all of it."""

    created_utc: Any
    selftext: Any
    title: Any = None

    sources = (FieldSources(text=("selftext",), title=("title",), created_at=("created_utc",), markup=Markup.ENTITIES),)


class RedditLink(RedditSubmission, kw_only=True):
    """A submission with no `selftext` key, which some dumps omit if it is empty."""

    ranks_below_plain = True
    selftext: Any = None
    title: Any


class RedditThing(MessageSchema, kw_only=True):
    """The API's envelope around a comment or a submission."""

    ranks_below_plain = True
    kind: Any
    data: Raw

    sources = (PayloadSources("data"),)
