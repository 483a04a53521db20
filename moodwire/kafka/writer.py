"""A producer of complete record batches, which is transactional if it has a transactional id."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kafka import KafkaProducer, OffsetAndMetadata, TopicPartition
from kafka.errors import (
    InvalidRecordError,
    KafkaError,
    KafkaTimeoutError,
    MessageSizeTooLargeError,
    RecordListTooLargeError,
    TopicAuthorizationFailedError,
    UnsupportedVersionError,
)

from moodwire.config.kafka import ClusterSettings
from moodwire.errors import ConfigurationError
from moodwire.jit.decorators import Int64Array
from moodwire.kafka.clients import open_producer
from moodwire.kafka.codec.records import EncodedBatch, RecordAccumulator, RecordContents
from moodwire.kafka.errors import AT_LEAST_ONCE_HINT, list_denied_topics, translate_topic_acl_errors
from moodwire.kafka.patches import kafka_producer
from moodwire.kafka.topics import DEFAULT_MAX_BATCH_BYTES


class WriteRejectedError(KafkaError):  # type: ignore[misc]
    """A batch violates the configuration of `topic`."""

    def __init__(self, topic: str, reason: str) -> None:
        super().__init__(f"topic {topic} rejected a write: {reason}")
        self.topic = topic


class BatchTooLargeError(WriteRejectedError):
    """A batch exceeds the topic's max.message.bytes."""


class MissingKeyError(WriteRejectedError):
    """A record for a compacted topic has a null key."""


class WriteDeniedError(WriteRejectedError):
    """The principal is not authorized to write to the writer's `optional_topic`."""


class BatchWriter:
    """Accumulates records into batches, sends them, and commits them.

    Discard it after any error: kafka-python would commit an aborted transaction's offsets with the next transaction.

    Args:
        producer: The client that sends the batches.
        optional_topic: A topic for which a missing ACL raises WriteDeniedError, and not the fatal MissingAclError.
    """

    def __init__(self, producer: KafkaProducer, optional_topic: str | None = None) -> None:
        self._producer = producer
        self._optional_topic = optional_topic
        self.is_transactional = producer.config["transactional_id"] is not None
        self._is_initialized = False
        self._in_transaction = False
        self._accumulators: dict[str, RecordAccumulator] = defaultdict(RecordAccumulator)  # By topic.
        self._pending_futures: list[tuple[str, Any]] = []  # The topic and the future of each unacknowledged batch.

    def init_transactions(self) -> None:
        """Fence earlier producers with this transactional id, and abort their open transaction. Idempotent."""
        if self.is_transactional and not self._is_initialized:
            try:
                self._producer.init_transactions()
            except KafkaTimeoutError:
                raise KafkaTimeoutError(f"the cluster does not start transactions{AT_LEAST_ONCE_HINT}") from None
            except UnsupportedVersionError:
                raise ConfigurationError(f"the cluster cannot start transactions{AT_LEAST_ONCE_HINT}") from None
            self._is_initialized = True

    def send_records(
        self,
        topic: str,
        partitions: Int64Array,
        contents: RecordContents,
        max_batch_bytes: int = DEFAULT_MAX_BATCH_BYTES,
    ) -> None:
        """Add record i to a batch for `partitions[i]`. A batch is sent when it is full, or at the next flush."""
        if len(partitions):
            with self._translate_write_errors():
                max_bytes = min(max_batch_bytes, DEFAULT_MAX_BATCH_BYTES)
                full_batches = list(self._accumulators[topic].add_records(partitions, contents, max_bytes))
                self._enqueue_batches(topic, full_batches)

    def commit(self) -> None:
        """Flush all batches, and commit the open transaction, if there is one."""
        self.flush_batches()
        if self._in_transaction:
            with self._translate_write_errors():
                kafka_producer.commit_transaction(self._producer)
            self._in_transaction = False

    def flush_batches(self) -> None:
        """Send the open batches, and wait until all are acknowledged. kafka-python's commit does not ensure that."""
        with self._translate_write_errors():
            for topic in list(self._accumulators):
                self._enqueue_batches(topic, list(self._accumulators.pop(topic).open_batches.values()))
            deadline = time.monotonic() + self._producer.config["max_block_ms"] / 1000
            for _, future in self._pending_futures:
                if error := kafka_producer.get_batch_error(future, deadline - time.monotonic()):
                    raise error
            self._pending_futures.clear()

    def send_offsets(self, offsets: dict[TopicPartition, OffsetAndMetadata], group_metadata: Any) -> None:
        """Add a consumer's `offsets` to the transaction. `group_metadata` is from `KafkaConsumer.group_metadata`."""
        with self._translate_write_errors():
            self._ensure_transaction()
            kafka_producer.send_offsets(self._producer, offsets, group_metadata)

    def _enqueue_batches(self, topic: str, batches: list[EncodedBatch]) -> None:
        if not batches:
            return
        self._ensure_transaction()
        self._producer.partitions_for(topic)  # Loads the metadata: the sender skips topics with unknown leaders.
        for batch in batches:
            topic_partition = TopicPartition(topic, batch.partition)
            future = kafka_producer.send_batch(self._producer, topic_partition, batch.encoded, batch.record_count)
            self._pending_futures.append((topic, future))
        kafka_producer.wake_sender(self._producer)

    def _ensure_transaction(self) -> None:
        if self.is_transactional and not self._in_transaction:
            self.init_transactions()
            self._producer.begin_transaction()
            self._in_transaction = True

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        """Raise the root cause of an error. After a transaction has failed, kafka-python reports only that state."""
        with translate_topic_acl_errors("Write"):
            try:
                yield
            except KafkaError as error:
                for topic, future in self._pending_futures:
                    cause = kafka_producer.get_batch_error(future, 0)
                    if isinstance(cause, MessageSizeTooLargeError | RecordListTooLargeError):
                        raise BatchTooLargeError(topic, "it is larger than the topic's max.message.bytes") from None
                    if isinstance(cause, InvalidRecordError) and "key" in str(cause):
                        raise MissingKeyError(topic, "the topic is compacted, and a record has no key") from None
                root_cause = kafka_producer.get_transaction_error(self._producer) or error
                is_denied = isinstance(root_cause, TopicAuthorizationFailedError)
                if self._optional_topic and is_denied and list_denied_topics(root_cause) == [self._optional_topic]:
                    raise WriteDeniedError(self._optional_topic, "this user has no Write ACL for it") from None
                raise root_cause from None


@contextmanager
def open_writer(
    settings: ClusterSettings, transactional_id: str | None = None, optional_topic: str | None = None
) -> Iterator[BatchWriter]:
    """Open a writer. Records that are not committed when the block ends may be discarded."""
    with open_producer(settings, transactional_id=transactional_id) as producer:
        yield BatchWriter(producer, optional_topic)
