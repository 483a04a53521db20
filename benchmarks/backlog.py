"""Fills a topic on a single broker with repeated messages, encoding each record batch only once.

A client library would compress every repetition again and send one partition a request, which takes minutes.
"""

import itertools
import math
import socket
import struct
import time

from confluent_kafka import Consumer, TopicPartition
from kafka.record.default_records import DefaultRecordBatchBuilder

from tests.support.polling import wait_until

BATCH_BYTES = 16_384  # The Java producer's default.
CYCLE_MULTIPLE = 100  # A property of every 10th or 50th message then holds across repetitions.

_CODEC_IDS = {"none": 0, "lz4": 3, "zstd": 4}
# API key 0, version 7, correlation id 0, no client id, no transactional id, acks=0, a timeout, and one topic.
_PRODUCE_HEADER = struct.pack(">hhihhhii", 0, 7, 0, -1, -1, 0, 60_000, 1)


def write_messages(pipeline, messages, count, partition_count, codec, max_batch_records):
    """Write `count` messages to the pipeline's new input topic. Message n goes to partition n % partition_count."""
    topic = pipeline.create_topic(partitions=partition_count).input_topic

    def encode_requests(values):
        partitions = (values[index::partition_count] for index in range(partition_count))
        batch_lists = [list(_iter_batches(partition, codec, max_batch_records)) for partition in partitions]
        return b"".join(_encode_request(topic, batches) for batches in itertools.zip_longest(*batch_lists))

    cycle_length = len(messages) - len(messages) % math.lcm(partition_count, CYCLE_MULTIPLE)
    cycle_count, remaining_count = divmod(count, cycle_length) if count > len(messages) else (0, count)
    cycle_requests = encode_requests(messages[:cycle_length]) if cycle_count else b""
    host, port = pipeline.settings.bootstrap_servers.rsplit(":", 1)
    consumer = Consumer(pipeline.config | {"group.id": topic})
    partitions = [TopicPartition(topic, index) for index in range(partition_count)]
    with socket.create_connection((host, int(port))) as connection:
        for _ in range(cycle_count):
            connection.sendall(cycle_requests)
        connection.sendall(encode_requests(messages[:remaining_count]))
        wait_until(lambda: sum(consumer.get_watermark_offsets(each, 30)[1] for each in partitions) == count)
    consumer.close()


def _iter_batches(values, codec, max_records):
    timestamp = int(time.time() * 1000)
    start = 0
    while start < len(values):
        builder = DefaultRecordBatchBuilder(2, _CODEC_IDS[codec], False, -1, -1, -1, BATCH_BYTES)
        for offset in range(min(max_records, len(values) - start)):
            if not builder.append(offset, timestamp, None, values[start], []):
                break
            start += 1
        yield builder.build()


def _encode_request(topic, batches):
    """Encode a Produce request. `batches` has one record batch, or None, for each partition."""
    partitions = [struct.pack(">ii", index, len(batch)) + batch for index, batch in enumerate(batches) if batch]
    name = topic.encode()
    body = b"".join([_PRODUCE_HEADER, struct.pack(f">h{len(name)}si", len(name), name, len(partitions)), *partitions])
    return struct.pack(">i", len(body)) + body
