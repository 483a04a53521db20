"""Decompression of record batches in bounded memory, at any compression ratio."""

import gzip
import io
import zlib
from collections.abc import Iterable, Iterator

import lz4.frame
import zstandard
from kafka.errors import CorruptRecordError

from moodwire.kafka.codec.record_format import CONTENT_DROPPED
from moodwire.kafka.patches.internals import decode_varint, encode_varint, snappy_decode

type RecordChunk = bytes | memoryview  # Complete, uncompressed records of one batch.

MAX_RECORD_BYTES = 8 * 2**20
_CHUNK_BYTES = 2**20
_MAX_ONE_SHOT_RATIO = 64  # A batch with a higher compression ratio is decompressed as a stream.
_RECORD_PREFIX_BYTES = 16  # Covers the attributes, the timestamp delta and the offset delta.
_NULL_KEY_VALUE_AND_NO_HEADERS = b"\x01\x01\x00"

# Kafka's codec ids. 0 means no compression.
_GZIP = 1
_SNAPPY = 2
_LZ4 = 3
_ZSTD = 4


class BatchDecompressor:
    """Reuses the codecs' contexts across batches. Not thread-safe."""

    def __init__(self) -> None:
        self._lz4_context = lz4.frame.create_decompression_context()
        self._zstd = zstandard.ZstdDecompressor()

    def decompress_chunks(self, codec: int, payload: memoryview) -> Iterable[RecordChunk]:
        """Return the records of a batch as one chunk, or lazily as several if they are large.

        Args:
            codec: Kafka's codec id, from the batch's attributes.
            payload: The batch without its header.
        """
        max_bytes = min(_MAX_ONE_SHOT_RATIO * len(payload), MAX_RECORD_BYTES)
        decompressed: RecordChunk
        if codec == _LZ4:
            decompressed, consumed_bytes, is_frame_end = lz4.frame.decompress_chunk(
                self._lz4_context, payload, max_bytes
            )
            if is_frame_end and consumed_bytes == len(payload):
                return (decompressed,)
            lz4.frame.reset_decompression_context(self._lz4_context)
            return _iter_chunks(lz4.frame.open(io.BytesIO(payload)))
        if codec == _ZSTD:
            decompressed = self._zstd.stream_reader(payload, read_across_frames=True).read(max_bytes)
            if len(decompressed) < max_bytes:
                return (decompressed,)
            return _iter_chunks(io.BufferedReader(self._zstd.stream_reader(payload, read_across_frames=True)))
        if codec == _GZIP:
            first_member = zlib.decompressobj(wbits=31)
            decompressed = first_member.decompress(payload, max_bytes)
            if len(decompressed) < max_bytes and not first_member.unused_data:  # Unused data is another member.
                return (decompressed,)
            return _iter_chunks(gzip.open(io.BytesIO(payload)))
        # Snappy needs no limit: its compression ratio cannot exceed about 20.
        decompressed = snappy_decode(bytes(payload)) if codec == _SNAPPY else payload
        return (decompressed,) if len(decompressed) < max_bytes else _iter_chunks(io.BytesIO(decompressed))


def _iter_chunks(stream: io.BufferedIOBase) -> Iterator[bytes]:
    """Split a record stream into chunks of about _CHUNK_BYTES. Drop the content of records above MAX_RECORD_BYTES."""
    chunk = bytearray()
    while size_varint := stream.read(1):
        while size_varint[-1] & 0x80:
            size_varint += _read_exactly(stream, 1)
        size, _ = decode_varint(size_varint)
        record = _read_exactly(stream, size) if size <= MAX_RECORD_BYTES else _drop_content(stream, size)
        encode_varint(len(record), chunk.append)
        chunk += record
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


def _drop_content(stream: io.BufferedIOBase, size: int) -> bytes:
    """Consume a record of `size` bytes. Return one with only its timestamp and offset, flagged CONTENT_DROPPED."""
    prefix = _read_exactly(stream, _RECORD_PREFIX_BYTES)
    for remaining_bytes in range(size - len(prefix), 0, -_CHUNK_BYTES):
        _read_exactly(stream, min(remaining_bytes, _CHUNK_BYTES))
    _, timestamp_delta_end = decode_varint(prefix, 1)
    _, offset_delta_end = decode_varint(prefix, timestamp_delta_end)
    return bytes([CONTENT_DROPPED]) + prefix[1:offset_delta_end] + _NULL_KEY_VALUE_AND_NO_HEADERS


def _read_exactly(stream: io.BufferedIOBase, size: int) -> bytes:
    data = stream.read(max(size, 0))
    if len(data) != size:
        raise CorruptRecordError(f"a record is truncated: expected {size} bytes, got {len(data)}")
    return data
