"""Checks and repairs that precede JSON decoding: size and depth limits, prefixes, encodings and invalid tokens."""

import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import accumulate, filterfalse
from typing import Any

from msgspec import DecodeError, json

from moodwire.parsing.results import Rejection

MAX_DEPTH = 128
TOO_DEEP_REJECTION = Rejection("too_deep", f"JSON is nested more than {MAX_DEPTH} levels deep")
OBJECT_START = re.compile(rb'\s*+\{\s*+["}]')

_CONFLUENT_PREFIX_BYTES = 5  # A zero byte, then the schema id.
_CONFLUENT_GUID_PREFIX_BYTES = 17  # A one byte, then the schema GUID.
_CONFLUENT_JSON = re.compile(rb"\x00.{4}(?=%s)" % OBJECT_START.pattern, re.DOTALL)
_AVRO_MAGIC = (b"Obj\x01", b"\xc3\x01")
_UTF16_PREFIXES = (BOM_UTF16_LE, BOM_UTF16_BE, b"{\x00", b"\x00{\x00")
_FRAME_PREFIXES = (b"\x00", b"\x01", BOM_UTF8, *_AVRO_MAGIC, *_UTF16_PREFIXES)  # Of values that are not just UTF-8.
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_DELTAS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # +1 and -1, as signed bytes.
_MIN_TOO_DEEP_BYTES = 2 * (MAX_DEPTH + 1)
_LONE_SURROGATE = re.compile(
    rb"\\ud(?:[89ab][0-9a-f]{2}(?!\\ud[c-f][0-9a-f]{2})|(?<!\\ud[89ab][0-9a-f]{2}\\ud)[c-f][0-9a-f]{2})", re.IGNORECASE
)
# The first branch matches a whole run of strings, punctuation and numbers that are too short to overflow.
# Group 1 is a non-finite literal, and group 2 a number that may overflow.
_STRING_OR_NUMBER = re.compile(
    rb'(?:"(?:[^"\\]++|\\.)*+"?|[^"0-9NI-]++|-?[0-9]{1,200}+(?:\.[0-9]++)?+(?:[eE][-+]?[0-9]{1,2})?+(?![0-9eE]))++'
    rb"|(NaN|-?Infinity)|(-?[0-9]++(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?)"
)
_MAY_NEED_REPAIR = re.compile(rb"\\u[dD]|NaN|Infinity")
_decode_object = json.Decoder(dict[str, Any]).decode


def map_or_none[Input, Output](
    function: Callable[[Input], Output], values: Iterable[Input]
) -> tuple[list[Output | None], list[int]]:
    """Apply `function` to each of `values`, with no Python-level loop over those that succeed.

    Returns:
        The results, with None where `function` raised ValueError or DecodeError, and the indexes of those failures.
    """
    results: list[Output | None] = []
    failed_indexes: list[int] = []
    remaining_results = map(function, values)
    while True:
        try:
            results.extend(remaining_results)  # On an error, the results before it are retained.
        except ValueError, DecodeError:
            failed_indexes.append(len(results))
            results.append(None)
        else:
            return results, failed_indexes


def blank_invalid_values(values: list[bytes], max_bytes: int, indexes_to_validate: list[int] | None) -> list[bytes]:
    """Return `values` with b"" for each one that is too large, too deep or not UTF-8, which a decoder may accept.

    Only the values at `indexes_to_validate` are checked, or all if it is None. `values` is not modified.
    """
    # If the first value has a prefix, most do. Any other prefixed value is handled later, as a schema mismatch.
    if values and values[0].startswith(_FRAME_PREFIXES):
        values = [_strip_prefix(value) if len(value) <= max_bytes else b"" for value in values]
    if indexes_to_validate is None:
        return _validate_values(values, max_bytes)
    validated_values = _validate_values([values[index] for index in indexes_to_validate], max_bytes)
    values = values.copy()
    for index, value in zip(indexes_to_validate, validated_values, strict=True):
        values[index] = value
    return values


def _validate_values(values: list[bytes], max_bytes: int) -> list[bytes]:
    max_length = max(map(len, values), default=0)
    if max_length > max_bytes:
        values = [value if len(value) <= max_bytes else b"" for value in values]
    if max_length >= _MIN_TOO_DEEP_BYTES:
        values = [b"" if len(value) >= _MIN_TOO_DEEP_BYTES and is_too_deep(value) else value for value in values]
    invalid_values = set()
    remaining_texts = map(bytes.decode, filterfalse(bytes.isascii, values))
    while True:
        try:
            deque(remaining_texts, maxlen=0)
        except UnicodeDecodeError as error:
            invalid_values.add(error.object)
        else:
            return [b"" if value in invalid_values else value for value in values] if invalid_values else values


def is_too_deep(value: bytes) -> bool:
    """Return whether the JSON in `value` is nested more than MAX_DEPTH levels deep."""
    # Counts opening brackets by deleting them: that uses memchr, which is several times as fast as bytes.count.
    if 2 * len(value) - len(value.replace(b"{", b"")) - len(value.replace(b"[", b"")) <= MAX_DEPTH:
        return False
    structure = value.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_DEPTH_DELTAS, _NON_STRUCTURAL_BYTES)
    deltas_outside_strings = b"".join(structure.split(b'"')[::2])
    return MAX_DEPTH + 1 in accumulate(memoryview(deltas_outside_strings).cast("b"))


def unframe_value(value: bytes, max_bytes: int) -> str | Rejection:
    """Decode `value` as UTF-8, after removing a Confluent prefix or a byte order mark."""
    if len(value) > max_bytes:
        return Rejection("too_large", f"the message has {len(value):,} bytes, and the limit is {max_bytes:,}")
    if value.startswith(_FRAME_PREFIXES):
        if not _CONFLUENT_JSON.match(value) and (rejection := _detect_unsupported_encoding(value)):
            return rejection
        value = _strip_prefix(value)
    try:
        return value.decode()
    except UnicodeDecodeError as error:
        return Rejection("invalid_utf8", f"the message is not UTF-8: {error.reason} (byte {error.start})")


def _strip_prefix(value: bytes) -> bytes:
    return value[_CONFLUENT_PREFIX_BYTES:] if _CONFLUENT_JSON.match(value) else value.removeprefix(BOM_UTF8)


def _detect_unsupported_encoding(value: bytes) -> Rejection | None:
    if value.startswith(_UTF16_PREFIXES):
        return Rejection("invalid_utf8", "the message looks like UTF-16, and only UTF-8 is read")
    if value.startswith(_AVRO_MAGIC):
        return Rejection("avro_or_protobuf", "the message is Avro with a header of its own, not a Schema Registry's")
    if value.startswith(b"\x01") and len(value) > _CONFLUENT_GUID_PREFIX_BYTES:
        description = "probably Avro or Protobuf, with a Confluent schema GUID"
    elif value.startswith(b"\x00") and len(value) > _CONFLUENT_PREFIX_BYTES:
        # In Protobuf, the prefix is followed by the index of the message type, which is nearly always 0.
        encoding = "Avro" if value[_CONFLUENT_PREFIX_BYTES] else "Protobuf"
        schema_id = int.from_bytes(value[1:_CONFLUENT_PREFIX_BYTES])
        description = f"probably {encoding}, with Confluent schema id {schema_id}"
    else:
        return None
    return Rejection("avro_or_protobuf", f"the message is {description}; give --schema-registry-url to read it")


def repair_json(value: bytes) -> bytes:
    """Replace each lone surrogate escape with U+FFFD, and each non-finite number (NaN, 1e999) with null."""
    # With a temporary space after each escaped backslash, every remaining `\u` starts an escape.
    value = _LONE_SURROGATE.sub(rb"\\ufffd", value.replace(rb"\\", rb"\\ ")).replace(rb"\\ ", rb"\\")
    return _STRING_OR_NUMBER.sub(_replace_non_finite_number, value)


def _replace_non_finite_number(token: re.Match[bytes]) -> bytes:
    return b"null" if token[1] or (token[2] and abs(float(token[2])) == float("inf")) else token[0]


def may_need_repair(value: bytes, error: DecodeError) -> bool:
    """Return whether `repair_json` might fix the `error` that decoding `value` raised."""
    return is_out_of_range(error) or _MAY_NEED_REPAIR.search(value) is not None


def is_out_of_range(error: DecodeError) -> bool:
    """Return whether msgspec raised `error` for a number that overflows."""
    return "out of range" in str(error)


def unquote_json_object(value: bytes) -> bytes:
    """Return the object inside a double-encoded JSON string. Any other `value` is returned unchanged."""
    if value.startswith(b'"{'):
        with suppress(DecodeError):
            return json.decode(repair_json(value), type=str).encode()
    return value


def decode_json_object(value: bytes) -> dict[str, Any] | None:
    """Decode `value`, repairing it if necessary. Return None if it is not a JSON object, or is nested too deeply."""
    value = unquote_json_object(value)
    if len(value) > MAX_DEPTH and is_too_deep(value):
        return None
    try:
        return _decode_object(value)
    except DecodeError, ValueError:
        with suppress(DecodeError, ValueError):
            return _decode_object(repair_json(value))
    return None
