"""Reads a text that is not a simple string: an array of spans, or a string that contains JSON."""

import re
from typing import Any

from msgspec import DecodeError, Raw, json

from moodwire.parsing import field_aliases, framing

_JSON_OBJECT_START = re.compile(r'\s*+\{\s*+"(?:[^"\\]++|\\.)*+"\s*+:')
_SPAN_CONTENT_KEYS = ("text", "content", "value", "insert", "children", "elements")
_INVALID_SUFFIX = bytes(12)  # As long as the longest token that is checked at once, an escaped surrogate pair.
_validate_json = json.Decoder(Raw).decode


def is_json_object(text: str) -> bool:
    """Return whether `text` is a JSON object, or a truncated one, and not prose that starts like one.

    >>> is_json_object('{"text": "Love'), is_json_object('{"mood": "happy"} is how I feel')
    (True, False)
    """
    if not _JSON_OBJECT_START.match(text):
        return False
    value = text.encode()
    if framing.is_too_deep(value):
        return True
    if not _find_json_error(value):
        return True
    value = framing.repair_json(value)
    error = _find_json_error(value)
    # Only if the decoder ran out of input can appended bytes change its error.
    return not error or error != _find_json_error(value + _INVALID_SUFFIX)


def _find_json_error(value: bytes) -> str | None:
    try:
        _validate_json(value)
    except DecodeError as error:
        return str(error)
    return None


def join_spans(spans: list[Any], key: str, is_one_post: bool) -> str | None:
    """Return the text of the rich-text `spans`, or None if they are separate messages or texts, or contain no text.

    Args:
        spans: Strings, and objects whose text is a string or more spans.
        key: The key of `spans` in their message. A plural such as "reviews" indicates separate items.
        is_one_post: Whether the message has an id or a time. Only then is a list of strings the lines of one text.

    >>> join_spans(["Support is ", {"type": "bold", "text": "useless"}], "text", is_one_post=False)
    'Support is useless'
    """
    if not spans:
        return ""
    if field_aliases.is_list_name(key) or not set(map(type, spans)) <= {str, dict}:
        return None
    objects = [span for span in spans if type(span) is dict]
    if not objects:
        return "\n".join(spans) if is_one_post else None
    if any(field_aliases.select_fields(keys).keys() & {"id", "time"} for keys in set(map(tuple, objects))):
        return None
    return _read_span(spans).rstrip("\n") or None


def _read_span(span: Any) -> str:
    """Return the text of a span. One with nested spans is a block, such as a paragraph, so it ends with a newline."""
    if type(span) is list:
        return "".join(map(_read_span, span)) + "\n"
    if type(span) is dict:
        key = next((key for key in _SPAN_CONTENT_KEYS if key in span), None)
        return _read_span(span[key]) if key else ""
    return span if type(span) is str else ""
