"""The consumer group's committed offsets: their initial values, and the pipeline that they belong to."""

import logging
from collections.abc import Mapping
from datetime import datetime

from kafka import KafkaAdminClient, OffsetAndMetadata, TopicPartition
from kafka.errors import CommitFailedError

from moodwire.errors import ConfigurationError
from moodwire.kafka.clients import OPERATION_TIMEOUT_MS, open_consumer
from moodwire.kafka.codec.records import PartitionOffsets
from moodwire.kafka.offset_metadata import format_offset_metadata, parse_offset_metadata
from moodwire.kafka.patches.kafka_consumer import fetch_committed_offsets, get_cluster_id
from moodwire.kafka.topics import (
    TopicMetadata,
    get_end_offsets,
    get_offsets_for_time,
    get_start_offsets,
    list_partitions,
)
from moodwire_worker.settings import WorkerSettings
from moodwire_worker.topics import OutputTopic, PipelineTopics

NO_EPOCH = -1
log = logging.getLogger(__name__)

type CommitOffsets = dict[TopicPartition, OffsetAndMetadata]


class OffsetMetadataCodec:
    """Adds this pipeline's metadata to the offsets that it commits, and validates those that it reads."""

    def __init__(self, settings: WorkerSettings, inputs: Mapping[str, TopicMetadata], cluster_id: str) -> None:
        self._settings = settings
        self._cluster_id = cluster_id
        self._metadata_by_topic = {
            name: format_offset_metadata(
                output_topic=settings.output_topic, cluster_id=cluster_id, input_topic_id=topic.id
            )
            for name, topic in inputs.items()
        }

    def encode_offset(self, partition: TopicPartition, offset: int, leader_epoch: int = NO_EPOCH) -> OffsetAndMetadata:
        """Return `offset` in the form that is committed."""
        return OffsetAndMetadata(offset, self._metadata_by_topic[partition.topic], leader_epoch)

    def validate_offset(self, partition: TopicPartition, committed: OffsetAndMetadata) -> OffsetAndMetadata | None:
        """Return the position at which to resume, or None if `committed` refers to a deleted topic of the same name.

        Raises:
            ConfigurationError: A pipeline with another output topic committed the offset.
        """
        metadata = parse_offset_metadata(committed.metadata)
        if metadata and metadata.output_topic != self._settings.output_topic:
            raise ConfigurationError(
                f"group {self._settings.group_id} already labels {partition.topic} into topic "
                f"{metadata.output_topic}, and two pipelines in one group would split the partitions between them; "
                "choose another --group-id"
            )
        if metadata and metadata.cluster_id == self._cluster_id:
            return committed if committed.metadata == self._metadata_by_topic[partition.topic] else None
        # Committed by release 0.1.0, reset by an operator, or mirrored from another cluster.
        return OffsetAndMetadata(committed.offset, "", NO_EPOCH)


def initialize_group_offsets(
    admin: KafkaAdminClient,
    settings: WorkerSettings,
    topics: PipelineTopics,
    previous_inputs: Mapping[str, TopicMetadata] | None,
) -> set[TopicPartition]:
    """Commit a new group's start offsets before any event exists, and return the partitions that have an offset.

    From then on, a partition without an offset is a new one, and is read from its start. `previous_inputs` contains the
    inputs that had offsets in this worker's previous session, and is None in the first session.

    Raises:
        ConfigurationError: The group belongs to another pipeline, or has lost its offsets.
    """
    partitions = topics.list_input_partitions()
    is_first_session = previous_inputs is None
    if previous_inputs is None:
        # Read before the offsets, so that the output of a worker that starts concurrently is not mistaken for a loss.
        expects_offsets = not settings.start_from and _has_been_written(admin, topics.events)
    else:
        expects_offsets = _check_previous_inputs(topics.inputs, previous_inputs)
    # read_committed would wait for a transaction that this worker left open when it was killed.
    with open_consumer(settings, group_id=settings.group_id, isolation_level="read_uncommitted") as non_member:
        committed_offsets = fetch_committed_offsets(non_member, partitions, OPERATION_TIMEOUT_MS)
        codec = OffsetMetadataCodec(settings, topics.inputs, get_cluster_id(non_member))
        for partition, committed in committed_offsets.items():
            codec.validate_offset(partition, committed)
        if committed_offsets:
            if is_first_session and settings.start_from:
                log.info("Group %s has offsets, so it resumes from those, not from --start-from.", settings.group_id)
            return set(committed_offsets)
        if expects_offsets:
            raise ConfigurationError(
                f"group {settings.group_id} has no offsets for its input, but topic {settings.output_topic} has been "
                "written to. Kafka deletes the offsets of a group that is idle for 7 days. Pass --start-from earliest "
                "to label the entire input again, or --start-from latest to label only new messages"
            )
        start_offsets = _resolve_start_offsets(admin, partitions, settings.start_from if is_first_session else None)
        positions = {partition: codec.encode_offset(partition, offset) for partition, offset in start_offsets.items()}
        try:
            non_member.commit(positions, OPERATION_TIMEOUT_MS)
        except CommitFailedError:  # Only an empty group accepts this commit, so no progress is ever overwritten.
            return set()
        return set(partitions)


def _has_been_written(admin: KafkaAdminClient, topic: OutputTopic) -> bool:
    partitions = list_partitions({topic.name: topic.partition_count})
    return any(get_end_offsets(admin, partitions, stable=False).values())


def _check_previous_inputs(inputs: Mapping[str, TopicMetadata], previous_inputs: Mapping[str, TopicMetadata]) -> bool:
    """Log the recreated topics, whose offsets Kafka has deleted, and return whether any topic is provably unchanged."""
    has_unchanged_topic = False
    for name, topic in inputs.items():
        if name not in previous_inputs:
            continue
        if topic.id != previous_inputs[name].id:
            log.warning("Input topic %s was deleted and created again, and is read from its start.", name)
        elif topic.id:
            has_unchanged_topic = True
    return has_unchanged_topic


def _resolve_start_offsets(
    admin: KafkaAdminClient, partitions: list[TopicPartition], start_from: str | None
) -> PartitionOffsets:
    if start_from is None or start_from == "earliest":
        return get_start_offsets(admin, partitions)
    if start_from == "latest":
        return get_end_offsets(admin, partitions)
    return get_offsets_for_time(admin, partitions, datetime.fromisoformat(start_from))
