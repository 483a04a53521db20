"""Producer patches: sending encoded batches, and transaction requests with a timeout."""

import contextlib
import time
from typing import Any

from kafka import KafkaProducer, OffsetAndMetadata, TopicPartition
from kafka.errors import KafkaTimeoutError
from kafka.producer.producer_batch import ProducerBatch
from kafka.record.memory_records import MemoryRecordsBuilder

from moodwire.kafka.patches.internals import patch_attribute


def disable_batch_splitting(producer: KafkaProducer) -> None:
    """Make an oversized batch fail. If the sender split it, its future would never complete."""
    patch_attribute(producer._sender, "_can_split", lambda *_: False)


def send_batch(producer: KafkaProducer, topic_partition: TopicPartition, encoded: bytearray, record_count: int) -> Any:
    """Enqueue `encoded` records as one batch with the current time, and return its future. Then call `wake_sender`."""
    builder = MemoryRecordsBuilder(2, producer.config["compression_attrs"], batch_size=0)
    batch_builder = builder._builder
    batch_builder._buffer += encoded
    now_ms = int(time.time() * 1000)
    patch_attribute(batch_builder, "_num_records", record_count)
    patch_attribute(batch_builder, "_last_offset", record_count - 1)
    patch_attribute(batch_builder, "_first_timestamp", now_ms)
    patch_attribute(batch_builder, "_max_timestamp", now_ms)
    patch_attribute(builder, "_next_offset", record_count)
    batch = ProducerBatch(topic_partition, builder)
    if producer.config["transactional_id"]:
        producer._transaction_manager.maybe_add_partition_to_transaction(topic_partition)
    accumulator = producer._accumulator
    with accumulator._tp_lock(topic_partition):
        accumulator._incomplete.add(batch)
        accumulator._batches[topic_partition].append(batch)
    return batch.produce_future


def wake_sender(producer: KafkaProducer) -> None:
    """Make the sender thread process the enqueued batches and requests."""
    producer._sender.wakeup()


def get_batch_error(future: Any, timeout_seconds: float) -> Any:
    """Wait for a future from `send_batch`. Return the batch's error, a KafkaTimeoutError, or None on success."""
    if not future.wait(timeout_seconds):
        return KafkaTimeoutError(f"a write to topic {future.topic_partition.topic} was not acknowledged in time")
    # The future succeeds even if the batch failed. Its value then contains a function from record index to error.
    get_record_error = future.value[2]
    return get_record_error(0) if get_record_error else None


def send_offsets(
    producer: KafkaProducer, offsets: dict[TopicPartition, OffsetAndMetadata], group_metadata: Any
) -> None:
    """Add `offsets` to the open transaction, within max_block_ms."""
    _wait_for_request(producer, producer._transaction_manager.send_offsets_to_transaction(offsets, group_metadata))


def commit_transaction(producer: KafkaProducer) -> None:
    """Commit the open transaction, within max_block_ms."""
    _wait_for_request(producer, producer._transaction_manager.begin_commit())


def abort_transaction(producer: KafkaProducer) -> None:
    """Abort the open transaction, within max_block_ms."""
    _wait_for_request(producer, producer._transaction_manager.begin_abort())


def _wait_for_request(producer: KafkaProducer, request: Any) -> None:
    wake_sender(producer)
    timeout_ms = producer.config["max_block_ms"]
    if not request.wait(timeout_ms):
        raise KafkaTimeoutError(f"the broker did not complete a transaction request within {timeout_ms} ms")


def get_transaction_error(producer: KafkaProducer) -> Exception | None:
    """Return the error that failed the transaction, if any. kafka-python's later errors contain only its text."""
    manager = producer._transaction_manager
    return manager.last_error if manager else None


def force_close_producer(producer: KafkaProducer) -> None:
    """Close `producer` without waiting for unsent records. Its sender thread exits within request_timeout_ms."""
    patch_attribute(producer, "_closed", True)
    producer._unregister_cleanup()
    with contextlib.suppress(OSError):
        producer._sender.force_close()
    producer._sender.join(1)
