"""The patched batch clients agree with kafka-python's per-record API, and with confluent-kafka."""

import random
import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest
from kafka import KafkaConsumer, TopicPartition

from moodwire.kafka import scan
from moodwire.kafka.clients import open_consumer
from moodwire.kafka.codec.decompression import MAX_RECORD_BYTES
from moodwire.kafka.codec.record_format import decode_headers
from moodwire.kafka.codec.records import RecordContents, iter_micro_batches
from moodwire.kafka.cursor_store import CursorStore
from moodwire.kafka.writer import BatchTooLargeError, open_writer
from tests.support.polling import wait_until

CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]


class Row(NamedTuple):
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: list


def generate_records(count, seed=0):
    rng = random.Random(seed)

    def generate_field():
        return rng.choice([None, b"", b"word " * rng.randrange(60), rng.randbytes(rng.randrange(130))])

    return [
        {
            "key": generate_field(),
            "value": generate_field(),
            "headers": [(f"h{index}é", generate_field()) for index in range(rng.choice([0, 0, 1, 3]))],
        }
        for _ in range(count)
    ]


def build_contents(records):
    return RecordContents.from_lists(
        values=[record["value"] for record in records],
        keys=[record["key"] for record in records],
        headers=[[(name.encode(), value) for name, value in record["headers"]] for record in records],
    )


def extract_rows(batches):
    rows = []
    for batch in batches:
        keys = batch.contents.keys.to_list()
        values = batch.contents.values.to_list()
        for index, encoded_headers in enumerate(batch.contents.headers.to_list()):
            headers = [(name.decode(), value) for name, value in decode_headers(encoded_headers)]
            assert batch.contents.header_counts[index] == len(headers)
            row = Row(
                offset=int(batch.offsets[index]),
                timestamp=int(batch.timestamps[index]),
                key=keys[index],
                value=values[index],
                headers=headers,
            )
            rows.append(row)
    return rows


def get_end_offset(pipeline):
    _, end_offsets = scan.get_offset_range(pipeline.settings, pipeline.input_topic)
    return end_offsets[TopicPartition(pipeline.input_topic, 0)]


def scan_input_topic(pipeline):
    start_offsets, end_offsets = scan.get_offset_range(pipeline.settings, pipeline.input_topic)
    return scan.scan_partitions(pipeline.settings, start_offsets, end_offsets)


def read_micro_batches(pipeline, start_offset=0, **limits):
    partition = TopicPartition(pipeline.input_topic, 0)
    end_offset = get_end_offset(pipeline)
    batches = []
    with open_consumer(pipeline.settings) as consumer:
        consumer.assign([partition])
        consumer.seek(partition, start_offset)
        while not batches or batches[-1].next_offsets[partition] < end_offset:
            batches += iter_micro_batches(scan.poll_fetches(consumer), **limits)
    return batches


def read_sizes_and_next_offsets(pipeline, start_offset=0, **limits):
    partition = TopicPartition(pipeline.input_topic, 0)
    batches = read_micro_batches(pipeline, start_offset, **limits)
    return [(len(batch), batch.next_offsets[partition]) for batch in batches]


def read_with_kafka_python(pipeline, start_offset):
    partition = TopicPartition(pipeline.input_topic, 0)
    servers = pipeline.settings.bootstrap_servers
    records = []
    with KafkaConsumer(bootstrap_servers=servers, isolation_level="read_committed") as consumer:
        consumer.assign([partition])
        consumer.seek(partition, start_offset)
        end_offset = consumer.end_offsets([partition])[partition]
        while consumer.position(partition) < end_offset:
            records += consumer.poll(100).get(partition, [])
    return [Row(**{name: getattr(record, name) for name in Row._fields}) for record in records]


def read_with_confluent_kafka(pipeline, start_offset):
    return [
        Row(
            offset=record.offset(),
            timestamp=record.timestamp()[1],
            key=record.key(),
            value=record.value(),
            headers=record.headers() or [],
        )
        for record in pipeline.read_records(pipeline.input_topic)
        if record.offset() >= start_offset
    ]


def read_verified_rows(pipeline, start_offset=0, **limits):
    """Read the input topic with the patched consumer, and assert that both reference clients read the same rows."""
    rows = extract_rows(read_micro_batches(pipeline, start_offset, **limits))
    assert rows == read_with_kafka_python(pipeline, start_offset)
    assert rows == read_with_confluent_kafka(pipeline, start_offset)
    return rows


@pytest.mark.parametrize("codec", CODECS)
def test_reads_each_codec_with_null_fields_and_headers(pipeline, codec):
    pipeline.create_topic(partitions=1).produce(generate_records(600), compression_type=codec, batch_num_messages=70)
    assert len(read_verified_rows(pipeline)) == 600


def test_reads_snappy_with_java_framing(pipeline):
    pipeline.create_topic(partitions=1, compression_type="snappy").produce(generate_records(900))
    assert len(read_verified_rows(pipeline)) == 900


def test_log_append_time_overrides_record_timestamps(pipeline):
    pipeline.create_topic(partitions=1, message_timestamp_type="LogAppendTime")
    pipeline.produce([{"value": b"a", "timestamp": 5}] * 3)
    assert [row.timestamp > 10**12 for row in read_verified_rows(pipeline)] == [True] * 3


def test_micro_batches_start_and_split_inside_record_batch(pipeline):
    pipeline.create_topic(partitions=1).produce(generate_records(100), compression_type="lz4", linger_ms=500)
    assert read_verified_rows(pipeline, start_offset=37, max_records=10)[0].offset == 37
    assert read_sizes_and_next_offsets(pipeline, start_offset=37, max_records=25) == [(25, 62), (25, 87), (13, 100)]


def test_micro_batches_respect_max_bytes(pipeline):
    pipeline.create_topic(partitions=1).produce([b"x" * 1000] * 50, batch_num_messages=5, linger_ms=500)
    assert read_sizes_and_next_offsets(pipeline, max_bytes=10_000) == [(10, offset) for offset in range(10, 51, 10)]


def test_aborted_transactions_are_skipped_among_committed_ones(pipeline):
    pipeline.create_topic(partitions=1)
    producers = [pipeline.create_producer(transactional_id=f"{pipeline.input_topic}-{index}") for index in range(2)]
    rng = random.Random(1)
    expected_values = []
    for producer in producers:
        producer.init_transactions(60)
    for iteration in range(8):
        commit_flags = [rng.random() < 0.5 and iteration < 7 for _ in producers]
        for producer in producers:
            producer.begin_transaction()
        for record_index in range(4):
            producer_index = record_index % 2
            value = b"%d.%d" % (iteration, record_index)
            producers[producer_index].produce(pipeline.input_topic, value)
            producers[producer_index].flush()
            if commit_flags[producer_index]:
                expected_values.append(value)
        for producer, should_commit in zip(producers, commit_flags, strict=True):
            if should_commit:
                producer.commit_transaction(60)
            else:
                producer.abort_transaction(60)
    wait_until(lambda: get_end_offset(pipeline) == 8 * 6)  # Each iteration writes 4 records and 2 markers.
    assert 0 < len(expected_values) < 32
    assert [row.value for row in read_verified_rows(pipeline)] == expected_values
    for start_offset in (1, 9, 20):
        read_verified_rows(pipeline, start_offset)


def test_reads_compacted_topic_with_offset_gaps_and_empty_batches(pipeline):
    pipeline.create_topic(partitions=1, cleanup_policy="compact", segment_ms=1, min_cleanable_dirty_ratio=0)
    for iteration in range(4):  # Compaction retains each producer's last batch, even if it has no records.
        keys = [b"%d" % number for number in range(20)] + ([b"only-1"] if iteration == 1 else [])
        records = [{"key": key, "value": b"%d" % iteration} for key in keys]
        pipeline.produce(records, compression_type="lz4", linger_ms=100)
    pipeline.produce([{"key": b"last", "value": b"closes the segment"}])
    wait_until(lambda: len(pipeline.read_records(pipeline.input_topic)) == 22)
    assert len(read_verified_rows(pipeline)) == 22
    assert len(read_verified_rows(pipeline, start_offset=45)) == 21


@pytest.mark.parametrize("codec", ["gzip", "lz4", "zstd"])
def test_memory_is_bounded_at_high_compression_ratio(pipeline, codec):
    values = [b"%03d" % number + b"a" * 500_000 for number in range(120)]
    pipeline.create_topic(partitions=1).produce(values, compression_type=codec, batch_size=10**8, linger_ms=5000)
    assert [row.value for row in read_verified_rows(pipeline)] == values
    tracemalloc.start()
    record_count = sum(len(batch) for batch in scan_input_topic(pipeline))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert record_count == 120
    assert peak_bytes < 30e6


def test_oversized_record_retains_offset_and_does_not_affect_others(pipeline):
    values = [b"before", b"a" * (MAX_RECORD_BYTES - 100), b"a" * (MAX_RECORD_BYTES + 1), b"after"]
    pipeline.create_topic(partitions=1).produce(values, compression_type="zstd", batch_size=10**8, linger_ms=2000)
    batches = list(scan_input_topic(pipeline))
    assert [row.value for row in extract_rows(batches)] == [*values[:2], None, b"after"]
    assert [batch.offsets[row] for batch in batches for row in batch.dropped_rows] == [2]


@pytest.mark.parametrize("is_transactional", [True, False])
def test_written_batches_round_trip(pipeline, is_transactional):
    records = generate_records(3000)
    pipeline.create_topic(partitions=1, max_message_bytes=20_000)
    with open_writer(pipeline.settings, pipeline.input_topic if is_transactional else None) as writer:
        for chunk in (records[:1], records[1:]):
            writer.send_records(pipeline.input_topic, np.zeros(len(chunk), np.int64), build_contents(chunk), 20_000)
            writer.commit()
    wait_until(lambda: len(pipeline.read_records(pipeline.input_topic)) == 3000)
    rows = read_verified_rows(pipeline)
    assert [{"key": row.key, "value": row.value, "headers": row.headers} for row in rows] == records


def test_rejected_batch_fails_commit(pipeline):
    pipeline.create_topic(partitions=1, max_message_bytes=2000)
    with open_writer(pipeline.settings, pipeline.input_topic) as writer, pytest.raises(BatchTooLargeError):
        writer.send_records(pipeline.input_topic, np.zeros(500, np.int64), build_contents(generate_records(500)))
        writer.commit()


def test_cursor_is_found_before_many_later_records(pipeline):
    topic = f"{pipeline.input_topic}.bookmarks"
    records = [{"key": "old", "value": "1"}, *[{"key": "new", "value": "2"}] * 5000]
    pipeline.create_topic(topic, 1).produce(records, topic)
    for name, expected_cursor in {"old": b"1", "new": b"2", "none": None}.items():
        assert CursorStore(pipeline.settings, pipeline.input_topic, name).read_cursor() == expected_cursor
