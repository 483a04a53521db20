"""Converts events from JSON to Avro and back. Both directions follow the schema, so neither names an event's field.

A kernel writes the Avro, because fastavro takes 10 µs for an event: four times as long as all other processing. Rows
are passed to the kernel as MessagePack, as columns are.
"""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from io import BytesIO
from typing import Any

import msgspec
import numpy as np
from fastavro import parse_schema, schemaless_writer
from numpy.typing import NDArray

from moodwire.jit.buffers import copy_bytes, read_big_endian
from moodwire.jit.columns import BinaryColumn
from moodwire.jit.decorators import ByteArray, Int64Array, inline_kernel, kernel
from moodwire.kafka.codec.record_format import write_varint
from moodwire_schemas.avro import JSON_TEXT_TYPE, TIMESTAMP_TYPE, build_avro_schema

# MessagePack's type markers.
_FIXSTR = 0xA0
_NIL = 0xC0
_BIN8 = 0xC4
_BIN32 = 0xC6
_FLOAT64 = 0xCB
_UINT8 = 0xCC
_INT8 = 0xD0
_INT64 = 0xD3
_STR8 = 0xD9
_ARRAY16 = 0xDC
_ARRAY32 = 0xDD
_NEGATIVE_FIXINT = 0xE0
_MAX_VALUE_GROWTH_BYTES = 2  # From MessagePack to Avro: a union's branch index, and one more byte of a varint.

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_PRIMITIVE_TYPES = {"string": str, "long": int, "double": float}
_EVENT_FIELDS = build_avro_schema()["fields"]
_IS_NULLABLE = np.array(["default" in field for field in _EVENT_FIELDS])
_FIELD_TYPES = {field["name"]: field["type"][1] if "default" in field else field["type"] for field in _EVENT_FIELDS}
_JSON_TEXT_FIELDS = {name for name, avro_type in _FIELD_TYPES.items() if avro_type == JSON_TEXT_TYPE}


class AvroEventEncoder:
    """Converts JSON events to Avro records that are framed with `schema_id`."""

    def __init__(self, schema_id: int) -> None:
        self._frame = np.frombuffer(b"\0" + schema_id.to_bytes(4), np.uint8)
        self._converters: dict[str, Callable[[Any], Any]] = {}
        fields = []
        for name, avro_type in _FIELD_TYPES.items():
            python_type, converter = _build_field_converter(avro_type)
            fields.append((name, python_type, None))
            if converter:
                self._converters[name] = converter
        self._decode_lines = msgspec.json.Decoder(msgspec.defstruct("Event", fields, gc=False)).decode_lines
        encode_avro_rows(self._frame, [], _IS_NULLABLE)  # Compiles the kernel before the worker joins its group.

    def encode_events(self, events: BinaryColumn) -> BinaryColumn:
        """Return one Avro record for each event. `events.data` must be JSON Lines."""
        rows: list[Any] = self._decode_lines(events.data.data)
        for name, convert in self._converters.items():
            for row in rows:
                if (value := getattr(row, name)) is not None:
                    setattr(row, name, convert(value))
        return encode_avro_rows(self._frame, list(map(msgspec.structs.astuple, rows)), _IS_NULLABLE)


def _build_field_converter(avro_type: Any) -> tuple[Any, Callable[[Any], Any] | None]:
    """Return the type to decode a field's JSON as, and its converter to a value of `encode_avro_rows`, if needed."""
    if isinstance(avro_type, str):
        return _PRIMITIVE_TYPES[avro_type] | None, None
    if avro_type == TIMESTAMP_TYPE:
        return datetime | None, lambda time: (time - _EPOCH) // _MILLISECOND
    if avro_type == JSON_TEXT_TYPE:
        return msgspec.Raw, lambda raw: str(raw, "utf-8")
    schema = parse_schema({"type": "record", "name": "Wrapper", "fields": [{"name": "value", "type": avro_type}]})

    def encode_value(value: Any) -> bytes:
        stream = BytesIO()
        schemaless_writer(stream, schema, {"value": value})
        return stream.getvalue()

    return Any, encode_value


def to_json_event(decoded: bytes) -> bytes:
    """Convert the output of `avro.build_decoder` for an event to the JSON event. Other input is returned unchanged."""
    try:
        event = _remove_nulls(msgspec.json.decode(decoded, type=dict))
        json_fields = {name: msgspec.json.decode(event[name]) for name in event.keys() & _JSON_TEXT_FIELDS}
        return msgspec.json.encode(event | json_fields)
    except ValueError, TypeError, RecursionError:  # Another producer wrote the record.
        return decoded


def _remove_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _remove_nulls(member) for name, member in value.items() if member is not None}
    return list(map(_remove_nulls, value)) if isinstance(value, list) else value


def encode_avro_rows(frame: ByteArray, rows: list[tuple[Any, ...]], is_nullable: NDArray[np.bool_]) -> BinaryColumn:
    """Encode flat `rows` as Avro records.

    Args:
        frame: The prefix of each record.
        rows: Each value is a str, an int, a float, None, or bytes that are already Avro.
        is_nullable: For each field, whether its type is a union of the form ["null", type].
    """
    packed = np.frombuffer(msgspec.msgpack.encode(rows), np.uint8)
    data, starts, lengths = _write_rows(frame, packed, len(rows), is_nullable)
    return BinaryColumn(data, starts, lengths)


@inline_kernel
def _skip_array_header(packed: ByteArray, offset: int) -> int:
    """Return the offset of the first element of the MessagePack array at `offset`."""
    return offset + (5 if packed[offset] == _ARRAY32 else 3 if packed[offset] == _ARRAY16 else 1)


@inline_kernel
def _write_value(output: ByteArray, write_offset: int, packed: ByteArray, read_offset: int) -> tuple[int, int]:
    """Transcode one non-nil MessagePack scalar to Avro, and return the next `write_offset` and `read_offset`."""
    marker = read_big_endian(packed, read_offset, 1)
    body_offset = read_offset + 1
    if marker < _FIXSTR or marker >= _NEGATIVE_FIXINT:
        return write_varint(output, write_offset, marker if marker < _FIXSTR else marker - 256), body_offset
    if marker == _FLOAT64:
        for index in range(8):  # Avro is little-endian.
            output[write_offset + index] = packed[body_offset + 7 - index]
        return write_offset + 8, body_offset + 8
    if _UINT8 <= marker <= _INT64:
        width = 1 << (marker - _UINT8) % 4
        sign_extension_bits = 64 - 8 * width if marker >= _INT8 else 0
        number = read_big_endian(packed, body_offset, width) << sign_extension_bits >> sign_extension_bits
        return write_varint(output, write_offset, number), body_offset + width
    is_avro = _BIN8 <= marker <= _BIN32
    width = 0 if marker < _NIL else 1 << marker - (_BIN8 if is_avro else _STR8)
    length = read_big_endian(packed, body_offset, width) if width else marker - _FIXSTR
    if not is_avro:
        write_offset = write_varint(output, write_offset, length)
    return copy_bytes(output, write_offset, packed, body_offset + width, length), body_offset + width + length


@kernel
def _write_rows(
    frame: ByteArray, packed: ByteArray, row_count: int, is_nullable: NDArray[np.bool_]
) -> tuple[ByteArray, Int64Array, Int64Array]:
    """Transcode `packed`, a MessagePack array of `row_count` arrays that each have `len(is_nullable)` scalars.

    Returns:
        The data, starts and lengths of a BinaryColumn with one framed Avro record for each row.
    """
    output = np.empty(len(packed) + row_count * (len(frame) + _MAX_VALUE_GROWTH_BYTES * len(is_nullable)), np.uint8)
    starts = np.empty(row_count, np.int64)
    lengths = np.empty(row_count, np.int64)
    write_offset = 0
    read_offset = _skip_array_header(packed, 0)
    for row in range(row_count):
        starts[row] = write_offset
        write_offset = copy_bytes(output, write_offset, frame, 0, len(frame))
        read_offset = _skip_array_header(packed, read_offset)
        for is_union in is_nullable:
            if is_union:
                write_offset = write_varint(output, write_offset, int(packed[read_offset] != _NIL))
            if packed[read_offset] == _NIL:
                read_offset += 1
            else:
                write_offset, read_offset = _write_value(output, write_offset, packed, read_offset)
        lengths[row] = write_offset - starts[row]
    return output[:write_offset], starts, lengths
