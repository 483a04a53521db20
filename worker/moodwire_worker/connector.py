"""Opens a session's Kafka clients, and adapts kafka-python to the protocols in `protocols.py`."""

import uuid
from collections.abc import Iterable
from contextlib import ExitStack
from typing import override

from kafka import KafkaAdminClient, KafkaConsumer, OffsetAndMetadata, TopicPartition
from kafka.structs import ConsumerGroupMetadata

from moodwire.errors import MoodwireError
from moodwire.kafka import scan
from moodwire.kafka.clients import OPERATION_TIMEOUT_MS, open_admin, open_consumer
from moodwire.kafka.codec.records import FetchResult, PartitionOffsets
from moodwire.kafka.patches import kafka_consumer
from moodwire.kafka.topics import TopicMetadata, get_end_offsets
from moodwire.kafka.writer import open_writer
from moodwire_worker.offsets import CommitOffsets, OffsetMetadataCodec, initialize_group_offsets
from moodwire_worker.protocols import AdminClient, Connection, ConsumerClient
from moodwire_worker.settings import WorkerSettings
from moodwire_worker.topics import (
    InferredTopicLimits,
    find_input_topics,
    find_replay_topic,
    prepare_deletion_topic,
    prepare_topics,
)

_ADMIN_TIMEOUT_MS = 4000
_FENCE_CHECK_TIMEOUT_MS = 1000
# With a second opinion, most of a larger fetch would be rewound and fetched again.
_SECOND_OPINION_FETCH_BYTES = 2**17


class KafkaConnector:
    """Opens the clients of successive sessions, and carries the Kafka state from one session to the next."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        # With a constant instance id, new clients replace the closed ones immediately and without a rebalance.
        self._instance_id = settings.instance_id or uuid.uuid4().hex[:12]
        self._previous_inputs: dict[str, TopicMetadata] | None = None
        self.inferred_topic_limits = InferredTopicLimits()

    def open_connection(self, resources: ExitStack) -> Connection:
        """Prepare the topics and the group's offsets, and open clients that are closed with `resources`."""
        settings = self._settings
        admin = resources.enter_context(open_admin(settings, request_timeout_ms=_ADMIN_TIMEOUT_MS))
        topics = prepare_topics(admin, settings, self.inferred_topic_limits)
        committed_partitions = initialize_group_offsets(admin, settings, topics, self._previous_inputs)
        self._previous_inputs = {partition.topic: topics.inputs[partition.topic] for partition in committed_partitions}
        consumer = self._open_consumer(resources, topics.inputs)
        transactional_id = settings.get_transactional_id(f"{settings.group_id}.{self._instance_id}")
        writer = resources.enter_context(
            open_writer(settings, transactional_id, optional_topic=settings.deletion_topic)
        )
        return Connection(
            consumer=_ConsumerAdapter(consumer),
            writer=writer,
            admin=_AdminAdapter(admin, settings, self.inferred_topic_limits),
            topics=topics,
            offset_codec=OffsetMetadataCodec(settings, topics.inputs, kafka_consumer.get_cluster_id(consumer)),
            has_new_partitions=committed_partitions != set(topics.list_input_partitions()),
        )

    def _open_consumer(self, resources: ExitStack, inputs: dict[str, TopicMetadata]) -> KafkaConsumer:
        options: dict[str, object] = {
            "group_id": self._settings.group_id,
            "group_instance_id": self._instance_id,
            "partition_assignment_strategy": kafka_consumer.ASSIGNORS,
        }
        if self._settings.second_opinion:
            options["max_partition_fetch_bytes"] = _SECOND_OPINION_FETCH_BYTES
        consumer = resources.enter_context(open_consumer(self._settings, **options))
        kafka_consumer.fetch_by_topic_id(consumer, {name: topic.id for name, topic in inputs.items()})
        consumer.subscribe(list(inputs))
        # A group leader without metadata assigns no partitions, and then rebalances again.
        kafka_consumer.refresh_metadata(consumer, OPERATION_TIMEOUT_MS)
        return consumer


class _ConsumerAdapter(ConsumerClient):
    def __init__(self, consumer: KafkaConsumer) -> None:
        self._consumer = consumer

    @override
    def is_rejoin_needed(self) -> bool:
        return kafka_consumer.is_rejoin_needed(self._consumer)

    @override
    def join_group(self) -> None:
        kafka_consumer.join_group(self._consumer, scan.POLL_TIMEOUT_MS)

    @override
    def request_rejoin(self) -> None:
        kafka_consumer.request_rejoin(self._consumer)

    @override
    def get_membership(self) -> ConsumerGroupMetadata:
        return self._consumer.group_metadata()

    @override
    def get_assignment(self) -> set[TopicPartition]:
        return set(self._consumer.assignment())

    @override
    def poll_fetches(self, timeout_ms: int) -> list[FetchResult]:
        return scan.poll_fetches(self._consumer, timeout_ms)

    @override
    def is_fetching(self) -> bool:
        return kafka_consumer.is_fetching(self._consumer)

    @override
    def prefetch_records(self) -> None:
        kafka_consumer.prefetch_records(self._consumer)

    @override
    def get_high_watermark(self, partition: TopicPartition) -> int:
        return self._consumer.highwater(partition) or 0

    @override
    def seek_partition(self, partition: TopicPartition, position: OffsetAndMetadata) -> None:
        kafka_consumer.seek_with_epoch(self._consumer, partition, position)

    @override
    def set_paused_partitions(self, partitions: set[TopicPartition]) -> None:
        self._consumer.resume(*(self._consumer.paused() - partitions))
        self._consumer.pause(*(partitions & self._consumer.assignment()))

    @override
    def fetch_committed_offsets(self, partitions: set[TopicPartition]) -> CommitOffsets:
        return kafka_consumer.fetch_committed_offsets(self._consumer, partitions, OPERATION_TIMEOUT_MS)

    @override
    def fetch_start_offsets(self, partitions: list[TopicPartition]) -> PartitionOffsets:
        return dict(self._consumer.beginning_offsets(partitions, OPERATION_TIMEOUT_MS))

    @override
    def commit_offsets(self, offsets: CommitOffsets) -> None:
        self._consumer.commit(offsets, OPERATION_TIMEOUT_MS)

    @override
    def reset_poll_timer(self) -> None:
        kafka_consumer.reset_poll_timer(self._consumer)

    @override
    def is_fenced(self) -> bool:
        return kafka_consumer.is_fenced(self._consumer, _FENCE_CHECK_TIMEOUT_MS)

    @override
    def set_leave_on_close(self, should_leave: bool) -> None:
        kafka_consumer.set_leave_on_close(self._consumer, should_leave)


class _AdminAdapter(AdminClient):
    def __init__(self, admin: KafkaAdminClient, settings: WorkerSettings, inferred_limits: InferredTopicLimits) -> None:
        self._admin = admin
        self._inferred_limits = inferred_limits
        self._settings = settings
        self.metadata_max_age_seconds = admin.config["metadata_max_age_ms"] / 1000

    @override
    def find_inputs(self) -> dict[str, TopicMetadata]:
        inputs = find_input_topics(self._admin, self._settings)
        return inputs | (find_replay_topic(self._admin, self._settings) or {})

    @override
    def try_prepare_deletion_topic(self, partition_count: int) -> bool:
        try:
            prepare_deletion_topic(self._admin, self._settings, self._inferred_limits, partition_count)
        except MoodwireError:
            return False
        return True

    @override
    def fetch_end_offsets(self, partitions: Iterable[TopicPartition], *, stable: bool) -> PartitionOffsets:
        return get_end_offsets(self._admin, partitions, stable=stable)

    @override
    def fetch_group_offsets(self, partitions: list[TopicPartition]) -> PartitionOffsets:
        group_id = self._settings.group_id
        committed = self._admin.list_group_offsets({group_id: partitions})[group_id]
        return {partition: position.offset for partition, position in committed.items()}
