"""The columnar codec agrees with kafka-python's batch builder, and rejects corrupt input."""

import contextlib
import gzip
from typing import NamedTuple

import lz4.frame
import numpy as np
import pytest
import zstandard
from crc32c import crc32c
from hypothesis import given
from hypothesis import strategies as st
from kafka import TopicPartition
from kafka.errors import CorruptRecordError
from kafka.record.default_records import DefaultRecordBatchBuilder

from moodwire.jit.columns import BinaryColumn
from moodwire.kafka.codec import record_format
from moodwire.kafka.codec.record_format import BATCH_HEADER_BYTES, decode_headers, encode_headers
from moodwire.kafka.codec.records import FetchResult, RecordAccumulator, RecordContents, iter_micro_batches


class Record(NamedTuple):
    key: bytes | None
    value: bytes | None
    headers: list


TOPIC_PARTITION = TopicPartition("posts", 0)
FIELDS = st.none() | st.binary(max_size=200)
HEADER_NAMES = st.sampled_from([b"traceparent", b"tracestate", b"trace", b"traceparents", b""])
HEADER_LISTS = st.lists(st.tuples(HEADER_NAMES, FIELDS), max_size=3)
RECORD_LISTS = st.lists(st.builds(Record, key=FIELDS, value=FIELDS, headers=HEADER_LISTS), min_size=1, max_size=80)


def build_reference_batch(records):
    """Encode an uncompressed batch with kafka-python."""
    builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, 10**9)
    for offset, record in enumerate(records):
        builder.append(offset, 0, record.key, record.value, [(name.decode(), value) for name, value in record.headers])
    return bytes(builder.build())


def build_contents(records):
    return RecordContents.from_lists(
        values=[record.value for record in records],
        keys=[record.key for record in records],
        headers=[record.headers for record in records],
    )


def build_fetch_result(batch, payload, codec):
    """Replace the records and the codec of `batch`, and update its length and checksum."""
    checksummed = codec.to_bytes(2) + batch[23:BATCH_HEADER_BYTES] + payload
    length = (len(checksummed) + 9).to_bytes(4)
    new_batch = batch[:8] + length + batch[12:17] + crc32c(checksummed).to_bytes(4) + checksummed
    return FetchResult.from_bytes(TOPIC_PARTITION, 0, new_batch, [])


@given(st.lists(st.none() | st.binary() | st.text() | st.sampled_from(["x" * 31, "x" * 256, b"x" * 70_000])))
def test_binary_column_round_trip(items):
    expected = [item.encode() if isinstance(item, str) else item for item in items]
    assert BinaryColumn.from_items(items).to_list() == expected


@given(st.lists(RECORD_LISTS, min_size=1, max_size=3), st.integers(200, 20_000), st.randoms())
def test_accumulated_batches_match_reference_within_size_limit(record_lists, max_batch_bytes, rng):
    accumulator = RecordAccumulator()
    full_batches = []
    expected_by_partition = {0: [], 1: [], 2: []}
    for records in record_lists:
        partitions = [rng.randrange(3) for _ in records]
        full_batches += accumulator.add_records(np.array(partitions), build_contents(records), max_batch_bytes)
        for partition, record in zip(partitions, records, strict=True):
            expected_by_partition[partition].append(record)
    for batch in [*full_batches, *accumulator.open_batches.values()]:
        expected_records = [expected_by_partition[batch.partition].pop(0) for _ in range(batch.record_count)]
        reference_batch = build_reference_batch(expected_records)
        assert batch.encoded == reference_batch[BATCH_HEADER_BYTES:]
        assert len(reference_batch) <= max_batch_bytes or batch.record_count == 1
    assert not any(expected_by_partition.values())


@given(RECORD_LISTS)
def test_filter_retains_only_trace_headers(records):
    trace_headers, counts = record_format.filter_trace_headers(build_contents(records).headers)
    expected = [
        [(name, value) for name, value in record.headers if name in (b"traceparent", b"tracestate")]
        for record in records
    ]
    assert [decode_headers(encoded) for encoded in trace_headers.to_list()] == expected
    assert counts.tolist() == [len(headers) for headers in expected]


@given(RECORD_LISTS, st.data())
def test_corrupt_records_stay_within_buffer_bounds(records, draws):
    payload = bytearray(build_reference_batch(records)[BATCH_HEADER_BYTES:])
    start = draws.draw(st.integers(0, len(payload) - 1))
    end = start + draws.draw(st.integers(0, 4))
    payload[start:end] = draws.draw(st.binary(max_size=11) | st.just(b"\xff" * 9 + b"\1"))
    data = np.frombuffer(payload, np.uint8)
    batches = np.zeros(1, record_format.BATCH_HEADER_DTYPE)
    with contextlib.suppress(ValueError):
        columns = record_format.parse_records(data, np.array([len(data)]), batches)
        for column in (columns.keys, columns.values):
            assert (column.lengths >= -1).all()
            assert (column.starts + column.lengths <= len(data)).all()
        record_format.filter_trace_headers(columns.headers)


@given(st.binary(min_size=50, max_size=400))
def test_batch_headers_of_random_bytes_stay_within_buffer_bounds(data):
    batches = record_format.parse_batch_headers(np.frombuffer(data, np.uint8))
    assert (batches["end"] <= len(data)).all()


def test_truncated_last_batch_is_ignored():
    batch = build_reference_batch([Record(b"k", b"value", [])])
    assert FetchResult.from_bytes(TOPIC_PARTITION, 0, batch + batch[:-1], []).next_offset == 1


def test_invalid_checksum_is_rejected():
    batch = build_reference_batch([Record(b"k", b"value", [])])
    with pytest.raises(CorruptRecordError, match="checksum"):
        FetchResult.from_bytes(TOPIC_PARTITION, 0, batch.replace(b"value", b"vAlue"), [])


@given(st.lists(st.tuples(st.binary(), FIELDS)))
def test_headers_round_trip(headers):
    assert decode_headers(encode_headers(headers)) == headers


@pytest.mark.parametrize(("codec", "compress"), [(1, gzip.compress), (3, lz4.frame.compress), (4, zstandard.compress)])
def test_multiple_frames_are_decompressed_and_record_count_is_verified(codec, compress):
    batch = build_reference_batch([Record(None, b"one", []), Record(None, b"two", [])])
    payload = batch[BATCH_HEADER_BYTES:]
    first_frame = compress(payload[: len(payload) // 2])
    second_frame = compress(payload[len(payload) // 2 :])
    (micro_batch,) = iter_micro_batches([build_fetch_result(batch, first_frame + second_frame, codec)])
    assert micro_batch.contents.values.to_list() == [b"one", b"two"]
    with pytest.raises(CorruptRecordError, match="does not match the record count"):
        list(iter_micro_batches([build_fetch_result(batch, first_frame, codec)]))
