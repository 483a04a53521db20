"""Mastodon: statuses, and the streaming API's events."""

from typing import Any, override

from msgspec import Raw

from moodwire.parsing.framing import unquote_json_object
from moodwire.parsing.markup import Markup
from moodwire.parsing.message_schema import RAW_NULL, MessageSchema, NestedStruct, Post, WrappedMessage
from moodwire.parsing.sources import FieldSources
from moodwire_schemas.messages import SkipReason

_NOTICE_EVENTS = (
    *("notification", "notifications_merged", "filters_changed", "conversation", "encrypted_message"),
    *("announcement", "announcement.reaction", "announcement.delete"),
)


def _build_sources(original_prefix: str) -> FieldSources:
    return FieldSources(
        text=(f"{original_prefix}content",),
        title=(f"{original_prefix}spoiler_text",),
        lang=(f"{original_prefix}language",),
        markup=Markup.HTML,
    )


_STATUS_SOURCES = _build_sources("")._replace(where={"reblog": (None,)})
_BOOST_SOURCES = _build_sources("reblog.")._replace(repost_of=("reblog.id",), where={"reblog.content": str})


class MastodonReblog(NestedStruct):
    """The original status of a boost."""

    content: Any
    id: Any = None
    spoiler_text: Any = None
    language: Any = None


class MastodonStatus(MessageSchema, kw_only=True):
    """A status. A boost has the text and language of its original."""

    spoiler_text: Any
    content: Any
    language: Any = None
    reblog: MastodonReblog | None = None

    sources = (_STATUS_SOURCES, _BOOST_SOURCES)

    @override
    def extract_post(self) -> Post:
        return self.read_fields(_BOOST_SOURCES if self.reblog else _STATUS_SOURCES)


class MastodonStreamEvent(MessageSchema, kw_only=True):
    """An event of the streaming API."""

    ranks_below_plain = True
    stream: list[str]
    event: str
    payload: Raw = RAW_NULL

    @override
    def extract_post(self) -> WrappedMessage | SkipReason:
        if self.event in ("update", "status.update"):
            return WrappedMessage(self.payload)
        return _wrap_deleted_post(self.payload) if self.event == "delete" else "notice"


class MastodonGenericEvent(MessageSchema, kw_only=True):
    """An event with no `stream` key. Other producers use the same keys, so only Mastodon's event names are skipped."""

    ranks_below_plain = True
    event: Any
    payload: Raw

    @override
    def extract_post(self) -> WrappedMessage | SkipReason:
        if self.event == "delete":
            return _wrap_deleted_post(self.payload)
        return "notice" if self.event in _NOTICE_EVENTS else WrappedMessage(self.payload, self.id, self.created_at)


def _wrap_deleted_post(payload: Raw) -> WrappedMessage:
    """Wrap the payload of a delete event: the id of a status, or from other producers the deleted message."""
    value = unquote_json_object(bytes(payload))
    return WrappedMessage(Raw(value if value.startswith(b"{") else b'{"id":%s}' % value), is_deleted=True)
