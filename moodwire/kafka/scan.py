"""Reading of offset ranges, without a consumer group."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from uuid import UUID

from kafka import KafkaConsumer, TopicPartition
from kafka.errors import KafkaTimeoutError, OffsetOutOfRangeError

from moodwire.config.kafka import ClusterSettings
from moodwire.errors import UnreachableError
from moodwire.kafka import topics
from moodwire.kafka.clients import OPERATION_TIMEOUT_MS, open_admin, open_consumer
from moodwire.kafka.codec.records import FetchResult, MicroBatch, PartitionOffsets, iter_micro_batches
from moodwire.kafka.patches.kafka_consumer import fetch_by_topic_id

POLL_TIMEOUT_MS = 500


def poll_fetches(consumer: KafkaConsumer, timeout_ms: int = POLL_TIMEOUT_MS) -> list[FetchResult]:
    """Poll a consumer from `open_consumer`, and return the results of all partitions."""
    return [fetch for fetches in consumer.poll(timeout_ms).values() for fetch in fetches]


def get_offset_range(settings: ClusterSettings, topic: str) -> tuple[PartitionOffsets, PartitionOffsets]:
    """Return the start offsets and the last stable offsets of the partitions of `topic`."""
    with open_admin(settings) as admin:
        partitions = topics.list_partitions(topics.get_partition_counts(admin, [topic]))
        if not partitions:
            raise UnreachableError(f"topic {topic} does not exist")
        return topics.get_start_offsets(admin, partitions), topics.get_end_offsets(admin, partitions)


def read_latest_values(
    settings: ClusterSettings, start_offsets: PartitionOffsets, end_offsets: PartitionOffsets
) -> dict[bytes, bytes]:
    """Return the last value of each key in a range of a small compacted topic, without the deleted keys."""
    latest_values: dict[bytes | None, bytes | None] = {}
    for records in scan_partitions(settings, start_offsets, end_offsets):
        latest_values.update(zip(records.contents.keys.to_list(), records.contents.values.to_list(), strict=True))
    return {key: value for key, value in latest_values.items() if key and value}


def scan_partitions(
    settings: ClusterSettings,
    start_offsets: PartitionOffsets,
    end_offsets: Mapping[TopicPartition, float],
    topic_ids: Mapping[str, UUID | None] | None = None,
    skip_to: Callable[[TopicPartition, int], int] | None = None,
) -> Iterator[MicroBatch]:
    """Yield the committed records in a range of each partition.

    Args:
        settings: The cluster to read from.
        start_offsets: The first offset of each partition to read. Offsets that retention has deleted are skipped.
        end_offsets: The exclusive end of each range. With infinity, the scan follows the partition, and yields a
            micro-batch, which may be empty, at least once a second.
        topic_ids: The expected id of each topic. The scan raises KafkaError if a topic has another one.
        skip_to: Called after each fetch with the partition and its next offset. Returns the offset to resume from,
            which may be a later one.
    """
    pending_ends = {
        partition: end_offsets[partition]
        for partition, start in start_offsets.items()
        if start < end_offsets[partition]
    }
    if not pending_ends:
        return
    with open_consumer(settings) as consumer:

        def finish_if_at_end(partition: TopicPartition, offset: int) -> bool:
            is_at_end = offset >= pending_ends.get(partition, math.inf)
            if is_at_end:
                del pending_ends[partition]
                consumer.pause(partition)
            return is_at_end

        if topic_ids:
            fetch_by_topic_id(consumer, topic_ids)
        consumer.assign(list(pending_ends))
        for partition in pending_ends:
            consumer.seek(partition, start_offsets[partition])
        last_progress_time = time.monotonic()
        while pending_ends:
            try:
                fetches = poll_fetches(consumer)
            except OffsetOutOfRangeError as error:  # Retention has deleted the records at the position.
                for partition, log_start_offset in consumer.beginning_offsets(list(error.args[0])).items():
                    consumer.seek(partition, log_start_offset)
                    finish_if_at_end(partition, log_start_offset)
                continue
            if not fetches:
                if math.inf in pending_ends.values():
                    yield MicroBatch.create_empty()
                elif time.monotonic() - last_progress_time > OPERATION_TIMEOUT_MS / 1000:
                    topic = next(iter(pending_ends)).topic
                    raise KafkaTimeoutError(f"the broker sent no records of topic {topic} in {OPERATION_TIMEOUT_MS} ms")
            for records in iter_micro_batches(fetches):
                yield records.truncate_to_offsets([end_offsets[partition] for partition in records.topic_partitions])
                last_progress_time = time.monotonic()
            for fetch in fetches:
                offset = skip_to(fetch.topic_partition, fetch.next_offset) if skip_to else fetch.next_offset
                if not finish_if_at_end(fetch.topic_partition, offset) and offset > fetch.next_offset:
                    consumer.seek(fetch.topic_partition, offset)
