"""The limits and formats of input messages, and the reasons for skipping or rejecting one."""

from typing import Literal, get_args

MAX_MESSAGE_BYTES = 1 << 20
INPUT_FORMATS: tuple[str, ...] = (
    "auto",
    "text",
    "plain",
    "amazon",
    "baby",
    "cloudevents",
    "connect",
    "debezium",
    "jetstream",
    "mastodon",
    "reddit",
    "twitter",
    "x",
    "yelp",
)

SkipReason = Literal[
    "tombstone", "keep_alive", "empty_text", "deleted", "unchanged", "notice", "moodwire_output", "no_subject"
]
RejectReason = Literal[
    "too_large",
    "too_deep",
    "invalid_utf8",
    "invalid_json",
    "avro_or_protobuf",
    "unknown_schema",
    "schema_mismatch",
    "unknown_format",
    "invalid_text",
]
SKIP_REASONS: tuple[SkipReason, ...] = get_args(SkipReason)
REJECT_REASONS: tuple[RejectReason, ...] = get_args(RejectReason)
