"""Envelopes around a message of any other format: CloudEvents, Kafka Connect and Debezium."""

import re
from typing import Any, Literal, override

from msgspec import Raw, json

from moodwire.parsing.framing import unframe_value
from moodwire.parsing.message_schema import RAW_NULL, MessageSchema, NestedStruct, WrappedMessage
from moodwire.parsing.results import Rejection
from moodwire.parsing.sources import PayloadSources
from moodwire_schemas.messages import MAX_MESSAGE_BYTES, SkipReason

_CONNECT_STRING_SCHEMA = re.compile(rb'\{[^{]*?"type"\s*:\s*"string"')
_CLOUDEVENT_SOURCES = PayloadSources("data", created_at=("time",))
_CONNECT_SOURCES = PayloadSources("payload")
_DEBEZIUM_SOURCES = PayloadSources("after", id=(), created_at=(), where={"op": ("c", "u", "r")})


class CloudEvent(MessageSchema, kw_only=True):
    """A CloudEvent in structured mode. In binary mode the value is the message, and the id and time are headers."""

    specversion: Any
    data: Raw
    time: Any = None
    datacontenttype: Any = None

    sources = (_CLOUDEVENT_SOURCES,)

    @override
    def extract_post(self) -> WrappedMessage:
        return self.wrap_payload(_CLOUDEVENT_SOURCES, _may_be_text(self.datacontenttype))


class Base64CloudEvent(MessageSchema, kw_only=True):
    """A CloudEvent in structured mode with base64-encoded data."""

    specversion: Any
    data_base64: bytes
    time: Any = None
    datacontenttype: Any = None

    @override
    def extract_post(self) -> WrappedMessage | Rejection:
        text = unframe_value(self.data_base64, MAX_MESSAGE_BYTES)
        if not isinstance(text, str):
            return text
        return WrappedMessage(Raw(json.encode(text)), self.id, self.time, _may_be_text(self.datacontenttype))


def _may_be_text(content_type: Any) -> bool:
    return str(content_type or "text/plain").startswith(("text/plain", "application/json"))


class ConnectEnvelope(MessageSchema, kw_only=True):
    """The envelope of Kafka Connect's JSON converter."""

    ranks_below_plain = True
    payload: Raw
    schema: Raw = RAW_NULL

    sources = (_CONNECT_SOURCES,)

    @override
    def extract_post(self) -> WrappedMessage:
        has_string_schema = _CONNECT_STRING_SCHEMA.match(self.schema) is not None
        return self.wrap_payload(_CONNECT_SOURCES, has_string_schema)


class DebeziumChange(MessageSchema, kw_only=True):
    """A Debezium change event, which may itself be inside a ConnectEnvelope."""

    ranks_below_plain = True
    op: Any
    after: Raw
    before: Raw = RAW_NULL

    sources = (_DEBEZIUM_SOURCES,)

    @override
    def extract_post(self) -> WrappedMessage:
        if self.op in ("d", "t"):  # A delete, or a truncated table, which has no `before`.
            return WrappedMessage(self.before, is_deleted=True)
        return self.wrap_payload(_DEBEZIUM_SOURCES)


class DebeziumRowlessChange(MessageSchema, kw_only=True):
    """A Debezium event with no row in `after`: a delete, a truncation or a message in the database log."""

    ranks_below_plain = True
    op: Literal["d", "t", "m"]
    source: NestedStruct
    before: Raw = RAW_NULL

    @override
    def extract_post(self) -> WrappedMessage | SkipReason:
        return "notice" if self.op == "m" else WrappedMessage(self.before, is_deleted=True)
