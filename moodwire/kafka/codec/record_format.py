"""Kernels that read and write Kafka's record format (version 2) as columns.

A record consists of: size, attributes, timestamp delta, offset delta, key, value, header count, headers. Integers are
zigzag varints. A key, a value, a header name and a header value are each a field: a length (-1 for null), followed by
that many bytes.

In this module, `position` is an index into a buffer, and `offset` is a Kafka offset.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from moodwire.jit.buffers import copy_bytes, is_byte_range_equal, read_big_endian
from moodwire.jit.columns import NULL_LENGTH, BinaryColumn
from moodwire.jit.decorators import ByteArray, Int64Array, RecordArray, inline_kernel, kernel
from moodwire.kafka.patches.internals import decode_varint, encode_varint

type RecordHeader = tuple[bytes, bytes | None]  # Name and value.

FORMAT_VERSION = 2
BATCH_HEADER_BYTES = 61
RECORD_OVERHEAD_BYTES = 32  # An upper bound on a record's size, excluding its key, value and headers.
CRC_START_OFFSET = 21  # A batch's checksum covers its bytes from this one on.

# Bits of a batch's attributes.
CODEC_MASK = 0x07
LOG_APPEND_TIME = 0x08
TRANSACTIONAL = 0x10
CONTROL = 0x20

CONTENT_DROPPED = 1  # Moodwire's flag in a record's attributes, which Kafka leaves at zero.
SCHEMA_HEADER = np.frombuffer(b"__value_schema_id", np.uint8)  # Confluent's serializers may put the schema id in it.
KEY_SCHEMA_HEADER = np.frombuffer(b"__key_schema_id", np.uint8)

BATCH_HEADER_DTYPE = np.dtype(
    [
        ("start", np.int64),  # The position of the batch, including its header, in the fetched buffer.
        ("end", np.int64),
        ("leader_epoch", np.int64),
        ("magic", np.int64),  # The format version.
        ("crc", np.int64),
        ("attributes", np.int64),
        ("base_offset", np.int64),
        ("next_offset", np.int64),
        ("base_timestamp", np.int64),
        ("max_timestamp", np.int64),
        ("producer_id", np.int64),
        ("record_count", np.int64),
    ]
)
# The batch that is being filled for a partition. `size` is in bytes and excludes the batch header.
OPEN_BATCH_DTYPE = np.dtype([("record_count", np.int64), ("size", np.int64)])
# Consecutive encoded records that belong to one batch.
RUN_DTYPE = np.dtype(
    [
        ("partition", np.int64),
        ("starts_batch", np.int64),  # 1 if the run is the first of its batch, otherwise 0.
        ("batch_record_count", np.int64),  # Including earlier runs of the batch.
        ("start", np.int64),
        ("end", np.int64),
    ]
)

_LOG_OVERHEAD_BYTES = 12  # The base offset and the length, which a batch's length does not include.
_MIN_RECORD_BODY_BYTES = 6
_INVALID_VARINT = -(2**62)
_TRACEPARENT = np.frombuffer(b"traceparent", np.uint8)
_TRACESTATE = np.frombuffer(b"tracestate", np.uint8)


class RecordColumns(NamedTuple):
    """The fields of parsed records. Each is a contiguous column with one item per record."""

    chunk_indexes: Int64Array
    attributes: Int64Array
    offsets: Int64Array
    timestamps: Int64Array
    keys: BinaryColumn
    values: BinaryColumn
    headers: BinaryColumn  # All headers of a record, in wire format.
    header_counts: Int64Array

    def take_rows(self, rows: Int64Array | slice) -> RecordColumns:
        """Return the records at `rows`, without copying their bytes."""
        return RecordColumns(
            chunk_indexes=self.chunk_indexes[rows],
            attributes=self.attributes[rows],
            offsets=self.offsets[rows],
            timestamps=self.timestamps[rows],
            keys=self.keys.take_rows(rows),
            values=self.values.take_rows(rows),
            headers=self.headers.take_rows(rows),
            header_counts=self.header_counts[rows],
        )


@inline_kernel
def _read_varint(data: ByteArray, position: int, end: int) -> tuple[int, int]:
    """Return the varint at `position` and the next position, which exceeds `end` if the varint is invalid."""
    zigzag = 0
    shift = 0
    while position < end and shift < 64:
        byte = data[np.uint64(position)]
        zigzag |= (byte & 0x7F) << shift
        position += 1
        shift += 7
        if byte < 0x80:
            return (zigzag >> 1 & 0x7FFF_FFFF_FFFF_FFFF) ^ -(zigzag & 1), position
    return _INVALID_VARINT, end + 1


@inline_kernel
def _read_field(data: ByteArray, position: int, end: int) -> tuple[int, int, int]:
    """Return a field's start, its length, and the next position, which exceeds `end` if the field is invalid."""
    length, start = _read_varint(data, position, end)
    next_position = start + max(length, 0) if NULL_LENGTH <= length <= end - start else end + 1
    return start, length, next_position


@inline_kernel
def write_varint(output: ByteArray, position: int, number: int) -> int:
    """Write `number` as a zigzag varint of up to 10 bytes, and return the next position."""
    zigzag = number << 1 ^ number >> 63
    while zigzag & ~0x7F:
        output[np.uint64(position)] = zigzag & 0x7F | 0x80
        position += 1
        zigzag = zigzag >> 7 & 0x01FF_FFFF_FFFF_FFFF  # A logical shift: the sign bit is data.
    output[np.uint64(position)] = zigzag
    return position + 1


@inline_kernel
def _compute_varint_size(number: int) -> int:
    """Return the encoded size of `number`, which must be at least -1."""
    size = 1
    while number >= 64:
        size += 1
        number >>= 7
    return size


@inline_kernel
def _is_field_equal(data: ByteArray, start: int, length: int, expected: ByteArray) -> bool:
    return length == len(expected) and is_byte_range_equal(data, start, expected, 0, length)


@kernel
def parse_batch_headers(data: ByteArray) -> RecordArray:
    """Return a BATCH_HEADER_DTYPE item for each complete batch in `data`. A fetch may end with a truncated one."""
    batches = np.empty(len(data) // BATCH_HEADER_BYTES, BATCH_HEADER_DTYPE)
    batch_count = 0
    start = 0
    while start + BATCH_HEADER_BYTES <= len(data):
        end = start + max(_LOG_OVERHEAD_BYTES + read_big_endian(data, start + 8, 4), BATCH_HEADER_BYTES)
        if end > len(data):
            break
        batch = batches[batch_count]
        batch["start"] = start
        batch["end"] = end
        batch["base_offset"] = read_big_endian(data, start, 8)
        batch["leader_epoch"] = np.int32(read_big_endian(data, start + 12, 4))
        batch["magic"] = data[start + 16]
        batch["crc"] = read_big_endian(data, start + 17, 4)
        batch["attributes"] = read_big_endian(data, start + 21, 2)
        batch["next_offset"] = batch["base_offset"] + read_big_endian(data, start + 23, 4) + 1
        batch["base_timestamp"] = read_big_endian(data, start + 27, 8)
        batch["max_timestamp"] = read_big_endian(data, start + 35, 8)
        batch["producer_id"] = read_big_endian(data, start + 43, 8)
        batch["record_count"] = read_big_endian(data, start + 57, 4)
        batch_count += 1
        start = end
    return batches[:batch_count].copy()


@kernel
def _count_records(data: ByteArray, chunk_ends: Int64Array) -> int:
    """Count the records in `data`. Raise ValueError unless each lies within its chunk."""
    record_count = 0
    position = 0
    for chunk_end in chunk_ends:
        while position < chunk_end:
            _, size, position = _read_field(data, position, chunk_end)
            if position > chunk_end or size < _MIN_RECORD_BODY_BYTES:
                raise ValueError("a record's size is inconsistent with its batch")
            record_count += 1
    return record_count


@kernel
def parse_records(data: ByteArray, chunk_ends: Int64Array, chunk_batches: RecordArray) -> RecordColumns:
    """Parse decompressed records into columns that reference `data`.

    Args:
        data: Concatenated chunks, each of which contains complete records of one batch.
        chunk_ends: The end position of each chunk in `data`, ascending. Shape (chunk_count,).
        chunk_batches: The BATCH_HEADER_DTYPE header of each chunk's batch. Shape (chunk_count,).

    Raises:
        ValueError: A record exceeds its chunk, or a field exceeds its record. Individual headers are not validated.
    """
    record_count = _count_records(data, chunk_ends)
    chunk_indexes, attributes, offsets, timestamps, header_counts = np.empty((5, record_count), np.int64)
    key_starts, value_starts, header_starts = np.empty((3, record_count), np.int64)
    key_lengths, value_lengths, header_lengths = np.empty((3, record_count), np.int64)
    row = 0
    record_end = 0
    for chunk_index in range(len(chunk_ends)):
        batch = chunk_batches[chunk_index]
        uses_log_append_time = batch["attributes"] & LOG_APPEND_TIME
        while record_end < chunk_ends[chunk_index]:
            position, _, record_end = _read_field(data, record_end, chunk_ends[chunk_index])
            chunk_indexes[row] = chunk_index
            attributes[row] = data[position]
            time_delta, position = _read_varint(data, position + 1, record_end)
            offset_delta, position = _read_varint(data, position, record_end)
            timestamps[row] = batch["max_timestamp"] if uses_log_append_time else batch["base_timestamp"] + time_delta
            offsets[row] = batch["base_offset"] + offset_delta
            key_starts[row], key_lengths[row], position = _read_field(data, position, record_end)
            value_starts[row], value_lengths[row], position = _read_field(data, position, record_end)
            header_counts[row], position = _read_varint(data, position, record_end)
            header_starts[row] = position
            header_lengths[row] = record_end - position
            if position > record_end or not 0 <= header_counts[row] <= record_end - position:
                raise ValueError("a record's fields exceed its size")
            row += 1
    return RecordColumns(
        chunk_indexes=chunk_indexes,
        attributes=attributes,
        offsets=offsets,
        timestamps=timestamps,
        keys=BinaryColumn(data, key_starts, key_lengths),
        values=BinaryColumn(data, value_starts, value_lengths),
        headers=BinaryColumn(data, header_starts, header_lengths),
        header_counts=header_counts,
    )


@kernel
def filter_trace_headers(headers: BinaryColumn) -> tuple[BinaryColumn, Int64Array]:
    """Return each record's W3C Trace Context headers, in wire format like `headers`, and their count."""
    data = headers.data
    output = np.empty(headers.lengths.sum(), np.uint8)
    starts, lengths, counts = np.zeros((3, len(headers.starts)), np.int64)
    output_position = 0
    for row in range(len(starts)):
        starts[row] = output_position
        position = headers.starts[row]
        end = position + headers.lengths[row]
        while position < end:
            name_start, name_length, name_end = _read_field(data, position, end)
            _, _, header_end = _read_field(data, name_end, end)
            if header_end <= end and (
                _is_field_equal(data, name_start, name_length, _TRACEPARENT)
                or _is_field_equal(data, name_start, name_length, _TRACESTATE)
            ):
                output_position = copy_bytes(output, output_position, data, position, header_end - position)
                counts[row] += 1
            position = header_end
        lengths[row] = output_position - starts[row]
    return BinaryColumn(output, starts, lengths), counts


@kernel
def get_header_values(headers: BinaryColumn, name: ByteArray) -> BinaryColumn:
    """Return the value of each record's last header called `name`, or null. `headers` is in wire format."""
    starts = np.zeros(len(headers.starts), np.int64)
    lengths = np.full(len(headers.starts), NULL_LENGTH)
    for row in range(len(starts)):
        position = headers.starts[row]
        end = position + headers.lengths[row]
        while position < end:
            name_start, name_length, position = _read_field(headers.data, position, end)
            value_start, value_length, position = _read_field(headers.data, position, end)
            if position <= end and _is_field_equal(headers.data, name_start, name_length, name):
                starts[row] = value_start
                lengths[row] = value_length
    return BinaryColumn(headers.data, starts, lengths)


@kernel
def write_records(
    keys: BinaryColumn,
    values: BinaryColumn,
    headers: BinaryColumn,
    header_counts: Int64Array,
    partitions: Int64Array,
    open_batches: RecordArray,
    max_bytes: int,
) -> tuple[ByteArray, RecordArray]:
    """Encode records that continue each partition's open batch, or start a new batch if that one is full.

    Args:
        keys: The key of each record.
        values: The value of each record.
        headers: The headers of each record, in wire format. Never null.
        header_counts: The number of headers of each record. Shape (record_count,).
        partitions: The destination of each record, a valid index into `open_batches`. Shape (record_count,).
        open_batches: An OPEN_BATCH_DTYPE item for each partition. Updated in place.
        max_bytes: The maximum size of a batch without its header. Only a batch of one record may exceed it.

    Returns:
        A buffer with the encoded records in input order, and the RUN_DTYPE runs that divide it among the batches.
    """
    record_count = len(partitions)
    # The 2 extra bytes per record offset the lengths of a null key and a null value.
    overhead_bytes = (RECORD_OVERHEAD_BYTES + 2) * record_count
    output = np.empty(keys.lengths.sum() + values.lengths.sum() + headers.lengths.sum() + overhead_bytes, np.uint8)
    runs = np.empty(record_count, RUN_DTYPE)
    run_index = -1
    position = 0
    for row in range(record_count):
        key_length = keys.lengths[row]
        value_length = values.lengths[row]
        content_bytes = max(key_length, 0) + max(value_length, 0) + headers.lengths[row]
        batch = open_batches[partitions[row]]
        if batch["size"] + content_bytes + RECORD_OVERHEAD_BYTES > max_bytes:
            batch["record_count"] = 0
            batch["size"] = 0
        offset_delta = batch["record_count"]
        if row == 0 or offset_delta == 0 or partitions[row] != partitions[row - 1]:
            run_index += 1
            runs[run_index]["partition"] = partitions[row]
            runs[run_index]["starts_batch"] = offset_delta == 0
            runs[run_index]["start"] = position
        varint_bytes = (
            _compute_varint_size(offset_delta)
            + _compute_varint_size(key_length)
            + _compute_varint_size(value_length)
            + _compute_varint_size(header_counts[row])
        )
        record_start = position
        position = write_varint(output, position, 2 + varint_bytes + content_bytes)
        output[position] = 0  # Attributes.
        output[position + 1] = 0  # Timestamp delta.
        position = write_varint(output, position + 2, offset_delta)
        position = write_varint(output, position, key_length)
        position = copy_bytes(output, position, keys.data, keys.starts[row], key_length)
        position = write_varint(output, position, value_length)
        position = copy_bytes(output, position, values.data, values.starts[row], value_length)
        position = write_varint(output, position, header_counts[row])
        position = copy_bytes(output, position, headers.data, headers.starts[row], headers.lengths[row])
        batch["record_count"] = offset_delta + 1
        batch["size"] += position - record_start
        runs[run_index]["batch_record_count"] = offset_delta + 1
        runs[run_index]["end"] = position
    return output, runs[: run_index + 1]


def encode_headers(headers: Iterable[RecordHeader]) -> bytes:
    """Convert one record's headers to wire format, without their count."""
    encoded = bytearray()
    for header in headers:
        for field in header:
            encode_varint(NULL_LENGTH if field is None else len(field), encoded.append)
            encoded += field or b""
    return bytes(encoded)


def decode_headers(encoded: bytes) -> list[RecordHeader]:
    """Convert one record's headers from wire format. The inverse of `encode_headers`."""
    headers = []
    position = 0
    while position < len(encoded):
        name_length, name_start = decode_varint(encoded, position)
        name_end = name_start + name_length
        value_length, value_start = decode_varint(encoded, name_end)
        position = value_start + max(value_length, 0)
        value = None if value_length < 0 else encoded[value_start:position]
        headers.append((encoded[name_start:name_end], value))
    return headers
